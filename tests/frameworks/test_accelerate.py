import pytest
import torch

from safeloader import SafeDataLoader2

from tests.frameworks import released
from tests.frameworks.recipes import Model, kill_self, launched, recipe
from tests.support import DI, MP, Crashed, W, in_processes, on_ranks

accelerate = pytest.importorskip("accelerate")

EPOCHS, BATCHES, GROUP = 2, 5, 2
STEPS_AFTER = [2, 4, 5, 7, 9, 10]  # Each epoch's fifth batch is a group of its own.
RECIPES = {"current": recipe("Accelerate"), "released": released}


def test_what_needs_a_torch_dataloader_names_the_way_to_resume():
    def function():
        accelerator, loader = accelerate.Accelerator(cpu=True), SafeDataLoader2(W(4))
        for method in (accelerator.prepare_data_loader, accelerator.skip_first_batches):
            with pytest.raises(AttributeError, match="LoaderState"):
                method(loader)
        return "refused"

    assert in_processes(function) == ["refused"]


def train(folder, ranks, version, killed_after):
    """The batches, how many of them had been seen at each optimizer step, and the final weight."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=GROUP)
    assert accelerator.num_processes == ranks
    model, steps = Model(), []
    model.register_forward_pre_hook(lambda *_: kill_self() if len(model.seen) == killed_after else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.register_step_post_hook(lambda *_: steps.append(len(model.seen)))
    pipe = W(ranks * BATCHES * 4).shuffle().batch(4).sharding_filter()
    if version == "current":
        pipe = pipe.filter(bool)  # Which hides the length.
    service = DI() if ranks > 1 else MP(2, "fork")
    with SafeDataLoader2(pipe.collate(), reading_service=service) as loader:
        assert accelerator.prepare(loader) is loader
        loader.seed(0)
        RECIPES[version].train_accelerated(accelerator, model, optimizer, loader, EPOCHS, folder)
    accelerator.wait_for_everyone()
    return model.seen, steps, model.weight.item()


@pytest.mark.parametrize(
    ("version", "ranks"),
    [
        ("current", 2),
        ("released", 1),
        pytest.param("current", 1, marks=pytest.mark.soak),
        pytest.param("released", 2, marks=pytest.mark.soak),
    ],
)
@pytest.mark.one_in(2)
def test_it_syncs_on_the_last_batch_and_resumes_after_a_kill(tmp_path, version, ranks):
    def run(name, killed_after=None):
        def function(rank=0):  # In a process of its own, since Accelerate keeps global state.
            return train(tmp_path / name, ranks, version, killed_after)

        return on_ranks(launched(function)) if ranks > 1 else in_processes(function)

    unbroken = run("unbroken")
    assert [steps for _, steps, _ in unbroken] == [STEPS_AFTER] * ranks
    assert len({weight for *_, weight in unbroken}) == 1
    samples = [sample for seen, *_ in unbroken for batch in seen[:BATCHES] for sample in batch]
    assert sorted(samples) == list(range(20 * ranks))
    for killed_after, saved_after in [(3, 2), (5, 5), (8, 7)]:
        assert all(isinstance(each, Crashed) for each in run(str(killed_after), killed_after))
        for (rest, _, weight), (seen, _, expected) in zip(run(str(killed_after)), unbroken, strict=True):
            assert (rest, weight) == (seen[saved_after:], expected)
    state = torch.load(tmp_path / "unbroken/custom_checkpoint_0.pkl", weights_only=True)
    assert (state["serialized_datapipe"] is None) == (version == "current")
