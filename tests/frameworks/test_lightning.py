import importlib
import itertools
import json
from dataclasses import dataclass

import pytest
import torch

from safeloader import LoaderWarning, SafeDataLoader2, StateError

from tests.frameworks.recipes import Interrupted, Model, batches, kill_self, launched, recipe, source_of
from tests.support import IP, MP, RANK_SERVICES, Crashed, W, in_processes, on_ranks, run_script

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
docs = recipe("Lightning")
released = importlib.import_module("tests.frameworks.released_lightning")
SOAK = pytest.mark.soak

EPOCHS, BATCHES = 3, 4


class Module(L.LightningModule):
    def __init__(self, interrupt_after=None):
        super().__init__()
        self.model = Model(interrupt_after)
        self.trained = []
        self.validated_after = []

    def training_step(self, batch, index):
        loss = self.model(batch)
        self.trained.append((self.current_epoch, index, batch.tolist()))
        return loss

    def validation_step(self, batch, index):
        if index == 0 and not self.trainer.sanity_checking:
            self.validated_after.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@dataclass
class Checkpoint:
    hook: str
    steps: int
    path: str


class SaveEverywhere(L.Callback):
    """In every hook of all epochs but the last."""

    def __init__(self, folder):
        self.folder = folder
        self.checkpoints = []

    def save(self, trainer, hook):
        if trainer.current_epoch < EPOCHS - 1:
            path = str(self.folder / f"{hook}-{trainer.global_step}.ckpt")
            trainer.save_checkpoint(path)
            self.checkpoints.append(Checkpoint(hook, trainer.global_step, path))

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "epoch start")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, module):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch end")


def keep_all(sample):
    return True


def make_trainer(callbacks, ranks=1, **options):
    return L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        callbacks=[each for each in callbacks if each],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        **{"max_epochs": EPOCHS, **options},
    )


def fit(saver=None, resume=None, *, exact=docs, sized=True, seeded=True, service=IP, ranks=1, **options):
    torch.manual_seed(2 if resume else 1)  # An unseeded loader must not depend on this being restored.
    samples = W(ranks * BATCHES * 8).shuffle().sharding_filter()
    pipe = (samples if sized else samples.filter(keep_all)).batch(8).collate()
    module = Module()
    with SafeDataLoader2(pipe, reading_service=service()) as loader:
        if seeded:
            loader.seed(3)
        trainer = make_trainer([exact and exact.ExactResume(loader), saver], ranks, **options)
        trainer.fit(module, loader, [0] if "val_check_interval" in options else None, ckpt_path=resume)
    return module


def assert_resumes_exactly(folder, hooks=None, **options):
    saver = SaveEverywhere(folder)
    unbroken = fit(saver, **options)
    checkpoints = [each for each in saver.checkpoints if hooks is None or each.hook in hooks]
    assert len(checkpoints) >= 2 * 3
    for checkpoint in checkpoints:
        resumed = fit(resume=checkpoint.path, **options)
        assert resumed.trained == unbroken.trained[checkpoint.steps :], checkpoint
        assert resumed.model.weight.item() == unbroken.model.weight.item(), checkpoint
    return unbroken.trained


def samples_of(trained, epoch):
    return [sample for number, _, batch in trained if number == epoch for sample in batch]


def two_workers():
    return MP(2, "fork")


def as_launched(function):
    return launched(lambda rank: function())


OPTIONS = {
    "validation": {"val_check_interval": 2},
    "unseeded": {"seeded": False},
    "limit_train_batches": {"limit_train_batches": 3},
    "max_steps": {"max_steps": EPOCHS * BATCHES},
}
CALLBACKS = {"current": docs, "released": released}
QUICK = [
    ("current", True, "validation"),
    ("current", False, "unseeded"),
    ("current", False, "limit_train_batches"),
    ("current", True, "max_steps"),
    ("released", False, "validation"),
]


def quick_or_soak(quick, *axes):
    return [pytest.param(*case, marks=() if case in quick else SOAK) for case in itertools.product(*axes)]


@pytest.mark.parametrize(
    ("version", "sized", "case"), quick_or_soak(QUICK, CALLBACKS, [True, False], OPTIONS)
)
@pytest.mark.one_in(3)
def test_the_callback_resumes_exactly_from_every_checkpoint(tmp_path, version, sized, case):
    options = OPTIONS[case]
    trained = assert_resumes_exactly(tmp_path, exact=CALLBACKS[version], sized=sized, **options)
    assert len(trained) == EPOCHS * options.get("limit_train_batches", BATCHES)
    assert len({tuple(samples_of(trained, epoch)) for epoch in range(EPOCHS)}) == EPOCHS


@pytest.mark.parametrize(("version", "sized"), quick_or_soak([("current", False)], CALLBACKS, [True, False]))
@pytest.mark.soak
def test_every_rank_resumes_from_the_checkpoint_of_rank_0(tmp_path, version, sized):
    options = {"sized": sized, "seeded": sized, "service": RANK_SERVICES["DI"], "ranks": 2}
    options["exact"] = CALLBACKS[version]
    first, second = on_ranks(as_launched(lambda: assert_resumes_exactly(tmp_path, **options)))
    for epoch in range(EPOCHS):
        assert sorted(samples_of(first + second, epoch)) == list(range(2 * BATCHES * 8))


@pytest.mark.parametrize("seeded", [True, pytest.param(False, marks=SOAK)], ids=["seeded", "unseeded"])
def test_a_loader_with_a_length_needs_no_callback_within_an_epoch(tmp_path, seeded):
    service = IP if seeded else two_workers  # The recipe's tests have seeded workers.
    options = {"exact": False, "seeded": seeded, "service": service, "val_check_interval": 0.5}
    trained = assert_resumes_exactly(tmp_path, {"batch", "validation"}, **options)
    assert sorted(samples_of(trained, 1)) == list(range(BATCHES * 8))


@SOAK
def test_ranks_with_a_length_need_no_callback_within_an_epoch(tmp_path):
    options = {"exact": False, "service": RANK_SERVICES["DI"], "ranks": 2}
    first, second = on_ranks(as_launched(lambda: assert_resumes_exactly(tmp_path, {"batch"}, **options)))
    assert sorted(samples_of(first + second, 1)) == list(range(2 * BATCHES * 8))


@pytest.mark.parametrize("exact", [docs, released, None], ids=["callback", "released", "no callback"])
@pytest.mark.parametrize("steps", [2, BATCHES + 1])
def test_a_run_that_max_steps_stopped_goes_on_with_the_next_batch(tmp_path, exact, steps):
    saver = SaveEverywhere(tmp_path)
    fit(saver, exact=exact, max_steps=steps).trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    expected = fit().model.seen[steps : 2 * BATCHES]
    for path in (saver.checkpoints[-1].path, tmp_path / "stopped.ckpt"):
        assert fit(resume=path, exact=exact, max_steps=2 * BATCHES).model.seen == expected


def test_lightnings_own_calls_of_iter_do_not_use_up_an_epoch():
    with SafeDataLoader2(batches(BATCHES * 8, 8), reading_service=IP()) as loader:
        loader.seed(3)
        assert fit().model.seen == [batch.tolist() for _ in range(EPOCHS) for batch in loader]


def test_without_the_callback_a_loader_with_no_length_loses_one_batch(tmp_path):
    seen = fit(SaveEverywhere(tmp_path), exact=False, sized=False).model.seen
    assert fit(resume=tmp_path / "batch-1.ckpt", exact=False, sized=False).model.seen == seen[2:]


def test_without_the_callback_an_epochs_end_starts_the_orders_again(tmp_path):
    seen = fit(SaveEverywhere(tmp_path), exact=False).model.seen
    assert fit(resume=tmp_path / "epoch end-4.ckpt", exact=False).model.seen == seen[: 2 * BATCHES]


def test_without_the_callback_a_limited_epoch_is_read_on(tmp_path):
    fit(SaveEverywhere(tmp_path), exact=False, limit_train_batches=2)
    resumed = fit(resume=tmp_path / "batch-2.ckpt", exact=False, limit_train_batches=2)
    assert samples_of(resumed.trained, 1) == samples_of(fit().trained, 0)[2 * 8 :]


class Several(Module):
    def training_step(self, batch, index):
        self.trained.append(
            (self.current_epoch, index, [each is not None and each.tolist() for each in batch])
        )
        return self.model(torch.cat([each for each in batch if each is not None]))


@pytest.mark.parametrize(
    ("mode", "sized"),
    quick_or_soak([("max_size_cycle", False)], ["max_size_cycle", "max_size", "min_size"], [True, False]),
)
def test_several_training_loaders_resume_exactly(tmp_path, mode, sized):
    def run(saver=None, resume=None):
        pipes = [batches(count, 2) if sized else batches(count, 2).filter(keep_all) for count in (4, 10)]
        loaders = [SafeDataLoader2(pipe) for pipe in pipes]
        for loader in loaders:
            loader.seed(3)
        module, combined = Several(), L.pytorch.utilities.CombinedLoader(loaders, mode)
        make_trainer([docs.ExactResume(), saver]).fit(module, combined, ckpt_path=resume)
        return module.trained

    saver = SaveEverywhere(tmp_path)
    unbroken = run(saver)
    assert len(unbroken) == EPOCHS * (2 if mode == "min_size" else 5)
    for checkpoint in saver.checkpoints:
        assert run(resume=checkpoint.path) == unbroken[checkpoint.steps :], checkpoint


class FromHooks(Module):
    """Makes Lightning set up its data early, before it has restored its counters."""

    def train_dataloader(self):
        return SafeDataLoader2(batches(BATCHES * 8, 8).filter(keep_all), reading_service=IP())

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize("interrupt_after", [2, 3, 4])
def test_a_checkpoint_from_a_failed_step_repeats_that_batch(tmp_path, interrupt_after):
    def run(module, resume=None):
        torch.manual_seed(0)
        trainer = make_trainer([docs.ExactResume()])
        try:
            trainer.fit(module, ckpt_path=resume)
        except Interrupted:
            trainer.save_checkpoint(tmp_path / "failed.ckpt")
        return module.trained

    run(FromHooks(interrupt_after))
    assert run(FromHooks(), tmp_path / "failed.ckpt") == run(FromHooks())[interrupt_after:]


def test_the_pipe_is_neither_saved_nor_pickled(tmp_path):
    class Unpicklable:
        def __call__(self, batch):
            return batch

        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            raise AssertionError

    trainer = make_trainer([docs.ExactResume()], max_steps=1)
    trainer.fit(Module(), SafeDataLoader2(batches(8, 2).map(Unpicklable())))
    trainer.save_checkpoint(tmp_path / "small.ckpt")
    loop = torch.load(tmp_path / "small.ckpt", weights_only=True)["loops"]["fit_loop"]
    assert [state["serialized_datapipe"] for state in loop["state_dict"]["combined_loader"]] == [None]


@pytest.mark.parametrize("seeded", [True, False])
def test_overfit_batches_gets_the_same_batches_in_each_epoch(seeded):
    seen = fit(seeded=seeded, overfit_batches=2).model.seen
    assert seen == seen[:2] * EPOCHS


def test_a_checkpoint_of_another_layout_is_reported():
    trainer = fit(max_steps=1).trainer
    callback, checkpoint = trainer.callbacks[0], {"loops": {"fit_loop": {"progress": 1}}}
    with pytest.warns(LoaderWarning, match="does not understand the checkpoint of Lightning"):
        callback.on_save_checkpoint(trainer, None, checkpoint)
    with pytest.raises(StateError, match="does not understand the checkpoint of Lightning"):
        callback.on_load_checkpoint(trainer, None, checkpoint)


def test_a_checkpoint_of_the_released_callback_resumes_with_this_one(tmp_path):
    unbroken = fit(SaveEverywhere(tmp_path), exact=released, sized=False).trained
    for name, steps in ("batch-2", 2), ("epoch end-4", 4):
        assert fit(resume=tmp_path / f"{name}.ckpt", sized=False).trained == unbroken[steps:]


def run_recipe(folder, devices, killed_after=None, version=docs):
    module = Module()
    module.model.register_forward_pre_hook(
        lambda model, _: kill_self() if len(model.seen) == killed_after else None
    )
    val_pipe = W(8).sharding_filter().batch(2).collate()
    version.fit(module, batches(devices * 24, 4), val_pipe, folder, devices)
    return module.trained, module.validated_after, module.model.weight.item()


@pytest.mark.parametrize(
    ("version", "devices"), quick_or_soak([("current", 2), ("released", 1)], CALLBACKS, [1, 2])
)
@pytest.mark.one_in(2)
def test_the_recipe_validates_twice_an_epoch_and_resumes_after_a_kill(
    tmp_path, monkeypatch, version, devices
):
    def run(name, killed_after=None):
        def function():
            return run_recipe(tmp_path / name, devices, killed_after, CALLBACKS[version])

        return on_ranks(as_launched(function)) if devices > 1 else in_processes(function)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert all(isinstance(each, Crashed) for each in run("broken", killed_after=9))
    for unbroken, (resumed, _, weight) in zip(run("unbroken"), run("broken"), strict=True):
        assert unbroken[1] == [3, 6, 9, 12, 15, 18]
        assert (resumed, weight) == (unbroken[0][8:], unbroken[2])


def test_the_guides_opening_example_runs_and_then_has_nothing_left_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for _ in range(2):
        assert in_processes(lambda: recipe("").trainer.global_step) == [20]


SCRIPT = """
import json, pathlib
from tests.frameworks.recipes import batches
from tests.frameworks.test_lightning import Module
from tests.support import W

module = Module()
fit(module, batches(48, 4), W(8).sharding_filter().batch(2).collate(), "broken", devices=2)
pathlib.Path(f"rank-{module.global_rank}.json").write_text(json.dumps(module.trained))
"""


@SOAK
def test_a_ddp_script_resumes_in_mid_epoch_and_exits(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    unbroken = on_ranks(as_launched(lambda: run_recipe(tmp_path / "unbroken", 2)))
    on_ranks(as_launched(lambda: run_recipe(tmp_path / "broken", 2, killed_after=9)))

    # This returns only when both ranks and all their workers have closed the output pipes.
    result = run_script(tmp_path, source_of("Lightning") + SCRIPT)

    assert result.returncode == 0, result.stderr
    for rank, (trained, validated_after, _) in enumerate(unbroken):
        assert validated_after == [3, 6, 9, 12, 15, 18]
        assert [tuple(each) for each in json.loads((tmp_path / f"rank-{rank}.json").read_text())] == trained[
            8:
        ]


@pytest.mark.parametrize(("before", "sized"), quick_or_soak([(1, True)], [1, 2], [True, False]))
def test_a_resume_on_other_devices_finishes_the_epoch_and_validates(tmp_path, before, sized):
    after = 3 - before

    def run(ranks, saver=None, resume=None):
        def function():
            pipe = batches(48, 2) if sized else batches(48, 2).filter(keep_all)
            module, service = Module(), RANK_SERVICES["DI"]() if ranks > 1 else IP()
            with SafeDataLoader2(pipe, reading_service=service) as loader:
                loader.seed(0)
                trainer = make_trainer([docs.ExactResume(), saver], ranks, max_epochs=2)
                trainer.fit(module, loader, [0], ckpt_path=resume)
            return module.trained, len(module.validated_after)

        return on_ranks(as_launched(function)) if ranks > 1 else in_processes(function)

    checkpoints = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: trainer.global_step == 8 and trainer.save_checkpoint(path)
    )
    path = tmp_path / "step-8.ckpt"
    done = [step for trained, _ in run(before, checkpoints) for step in trained[:8]]
    results = run(after, resume=path)
    rest = [step for trained, _ in results for step in trained]
    assert sorted(samples_of(done + rest, 0)) == sorted(samples_of(rest, 1)) == list(range(48))
    assert [validations for _, validations in results] == [2] * after
