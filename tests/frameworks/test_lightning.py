import importlib
import itertools
import json
import warnings
from dataclasses import dataclass

import pytest
import torch

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, StateError

from tests.frameworks.recipes import Interrupted, Model, batches, kill_self, launched, recipe, source_of
from tests.support import IP, MP, RANK_SERVICES, Crashed, W, in_processes, on_ranks, run_script

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
docs = recipe("Lightning")
integration = importlib.import_module("safeloader.integrations.lightning")
ExactResume = integration.ExactResume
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
            path = str(self.folder / f"{len(self.checkpoints)}.ckpt")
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


def fit(
    saver=None,
    resume=None,
    *,
    exact=None,
    served=True,
    sized=True,
    seeded=True,
    service=IP,
    ranks=1,
    **options,
):
    """`exact` has a callback that the script passes. Unless it is `served`, it gets none from us."""
    torch.manual_seed(2 if resume else 1)  # An unseeded loader must not depend on this being restored.
    samples = W(ranks * BATCHES * 8).shuffle().sharding_filter()
    pipe = (samples if sized else samples.filter(keep_all)).batch(8).collate()
    module = Module()
    with SafeDataLoader2(pipe, reading_service=service()) as loader:
        if seeded:
            loader.seed(3)
        trainer = make_trainer([exact and exact.ExactResume(loader), saver], ranks, **options)
        if not served:
            trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, ExactResume)]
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
CALLBACKS = {"current": None, "passed": integration, "released": released}
RECIPES = {"current": docs, "released": released}
QUICK = [
    ("current", True, "validation"),
    ("current", False, "unseeded"),
    ("current", False, "limit_train_batches"),
    ("passed", True, "max_steps"),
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


def test_an_unseeded_loader_with_workers_resumes_from_validation(tmp_path):
    options = {"seeded": False, "service": two_workers, "val_check_interval": 0.5}
    trained = assert_resumes_exactly(tmp_path, {"validation", "epoch end"}, **options)
    assert sorted(samples_of(trained, 1)) == list(range(BATCHES * 8))


@pytest.mark.parametrize("exact", [None, released], ids=["current", "released"])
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


@pytest.mark.parametrize("sized", [True, False])
def test_the_default_checkpoint_of_a_plain_trainer_resumes_with_the_next_order(tmp_path, sized):
    def run(epochs, resume=None):
        module, loader = Module(), seeded_loader(sized)
        trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path, logger=False)
        trainer.fit(module, loader, ckpt_path=resume)
        return module.trained, trainer.checkpoint_callback.best_model_path

    first, path = run(1)
    assert first + run(EPOCHS, path)[0] == fit(sized=sized).trained


class Data(L.LightningDataModule):
    def __init__(self, make_loader):
        super().__init__()
        self.make_loader = make_loader

    def train_dataloader(self):
        return self.make_loader(self.trainer.current_epoch)


def seeded_loader(sized=True, seed=3, size=8):
    pipe = batches(BATCHES * 8, size)
    loader = SafeDataLoader2(pipe if sized else pipe.filter(keep_all), reading_service=IP())
    loader.seed(seed)
    return loader


def assert_script_resumes_exactly(folder, script, **options):
    """`script()` gives a module and its data. Each run is also resumed from its own first checkpoint."""

    def run(name, resume=None):
        saver, (module, data) = SaveEverywhere(folder / name), script()
        make_trainer([saver], **options).fit(module, data, ckpt_path=resume)
        return module.trained, saver.checkpoints

    unbroken, checkpoints = run("unbroken")
    for checkpoint in checkpoints:
        trained, later = run("resumed", checkpoint.path)
        assert trained == unbroken[checkpoint.steps :], checkpoint
        if later and checkpoint.hook == "epoch end":
            assert run("again", later[0].path)[0] == unbroken[later[0].steps :], later[0]
    return unbroken


@pytest.mark.parametrize(
    ("hook", "sized", "reloads"),
    quick_or_soak(
        [("configure_optimizers", True, 0), ("data setup", False, 0), ("setup", True, 1)],
        ["data setup", "setup", "configure_optimizers", "on_train_start"],
        [True, False],
        [0, 1],
    ),
)
def test_reading_estimated_stepping_batches_keeps_the_position(tmp_path, hook, sized, reloads):
    def script():
        loader = seeded_loader(sized)
        module, data = Module(), Data(lambda epoch: loader)
        owner, name = (data, "setup") if hook == "data setup" else (module, hook)
        original = getattr(owner, name)
        setattr(owner, name, lambda **given: module.trainer.estimated_stepping_batches and original(**given))
        return module, data

    trained = assert_script_resumes_exactly(tmp_path, script, reload_dataloaders_every_n_epochs=reloads)
    assert all(sorted(samples_of(trained, epoch)) == list(range(BATCHES * 8)) for epoch in range(EPOCHS))


@pytest.mark.parametrize(
    ("kind", "sized"),
    quick_or_soak(
        [("new", False), ("one of several", True)], ["new", "alike", "one of several"], [True, False]
    ),
)
def test_reloaded_loaders_resume_exactly(tmp_path, kind, sized):
    def script():
        several = [seeded_loader(sized, size=size) for size in (8, 16, 32)]
        makers = {
            "new": lambda epoch: seeded_loader(sized, epoch, size=8 * (epoch + 1)),
            "alike": lambda epoch: seeded_loader(sized),
            "one of several": several.__getitem__,
        }
        return Module(), Data(makers[kind])

    assert_script_resumes_exactly(tmp_path, script, reload_dataloaders_every_n_epochs=1)


class SeedsEachEpoch(Module):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.seed(self.current_epoch)


@pytest.mark.parametrize("sized", [True, False])
def test_a_seed_from_on_train_epoch_start_counts_for_that_epoch(tmp_path, sized):
    trained = assert_script_resumes_exactly(tmp_path, lambda: (SeedsEachEpoch(), seeded_loader(sized)))
    for epoch in range(EPOCHS):
        assert samples_of(trained, epoch) == torch.cat(list(seeded_loader(sized, epoch))).tolist()


@pytest.mark.parametrize(("sized", "service"), quick_or_soak([(False, IP)], [True, False], [IP, two_workers]))
def test_batches_whose_gradients_were_only_accumulated_come_again(tmp_path, sized, service):
    options = {"sized": sized, "service": service, "accumulate_grad_batches": 3, "val_check_interval": 2}
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(saver, **options)
    for checkpoint in saver.checkpoints:
        resumed = fit(resume=checkpoint.path, **options)
        assert resumed.trained == unbroken.trained[[0, 3, 4, 7, 8][checkpoint.steps] :], checkpoint
        assert resumed.model.weight.item() == unbroken.model.weight.item(), checkpoint


def test_a_stateful_loader_of_another_kind_resumes_beside_ours(tmp_path):
    class Counter:
        start = count = 0

        def __iter__(self):
            self.count, self.start = self.start, 0
            return self

        def __next__(self):
            self.count += 1
            return torch.tensor([self.count])

        def __len__(self):
            return BATCHES

        def state_dict(self):
            return {"count": self.count % BATCHES}

        def load_state_dict(self, state):
            self.start = state["count"]

    saver, unbroken, resumed = SaveEverywhere(tmp_path), Several(), Several()
    make_trainer([saver]).fit(unbroken, [Counter(), seeded_loader()])
    make_trainer([]).fit(resumed, [Counter(), seeded_loader()], ckpt_path=saver.checkpoints[2].path)
    assert resumed.trained == unbroken.trained[2:]


def test_the_callback_is_there_once_however_it_is_passed():
    class Configures(Module):
        def configure_callbacks(self):
            return ExactResume()

    def count():
        return sum(isinstance(each, ExactResume) for each in trainer.callbacks)

    expected = fit().trained
    for passed, appended, module in [(1, 0, Module()), (0, 1, Module()), (0, 0, Configures())]:
        trainer = make_trainer([passed and ExactResume()])
        assert count() == 1
        trainer.callbacks += [ExactResume()] * appended
        trainer.fit(module, seeded_loader())
        assert (count(), module.trained) == (1, expected)


def test_a_fit_on_torchs_dataloader_is_left_alone(tmp_path):
    def run(served):
        trainer, module = make_trainer([], max_epochs=1), Module()
        trainer.callbacks = trainer.callbacks if served else []
        trainer.fit(module, torch.utils.data.DataLoader(range(8), batch_size=2))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        checkpoint = torch.load(tmp_path / "last.ckpt")
        return module.trained, checkpoint["loops"], list(checkpoint)

    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert run(served=True) == run(served=False)


LATE_IMPORT = """
import sys, torch, {package} as L

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def train_dataloader(self):
        from safeloader import SafeDataLoader2, from_dataset

        loader = SafeDataLoader2(from_dataset(range(12), shuffle=True).batch(3).filter(bool).collate())
        loader.seed(0)
        return loader

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        if self.global_step == 6:
            self.trainer.save_checkpoint("inside.ckpt")
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

options = dict(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer, module = L.Trainer(max_epochs=3, enable_model_summary=False, **options), Module()
assert trainer.callbacks == [] and not {{"safeloader", "torchdata"}} & set(sys.modules)
trainer.fit(module, ckpt_path=sys.argv[1] or None)
print(module.seen)
"""


@SOAK
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_a_script_gets_the_callback_only_once_it_uses_safeloader(tmp_path, package):
    def run(resume):
        result = run_script(tmp_path, LATE_IMPORT.format(package=package), resume)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    unbroken = run("")
    assert run("inside.ckpt") == unbroken[6:]
    assert len(unbroken) == 12


def test_the_learning_rate_finder_leaves_whole_epochs(tmp_path):
    module, trainer = Module(), make_trainer([], default_root_dir=tmp_path)
    module.lr, loader = 0.1, seeded_loader(sized=False)
    L.pytorch.tuner.Tuner(trainer).lr_find(module, loader, num_training=6)
    module.trained.clear()
    trainer.fit(module, loader)
    assert len(module.trained) == EPOCHS * BATCHES
    assert all(sorted(samples_of(module.trained, n)) == list(range(BATCHES * 8)) for n in range(EPOCHS))


def test_other_data_is_refused_unless_the_script_drops_the_saved_state(tmp_path):
    class NewData(Module):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    saver, module = SaveEverywhere(tmp_path), NewData()
    fit(saver)
    path = saver.checkpoints[-1].path
    with pytest.raises(StateError):
        make_trainer([]).fit(Module(), seeded_loader(size=4), ckpt_path=path)
    with pytest.warns(LoaderWarning, match="starts afresh"):
        make_trainer([]).fit(module, seeded_loader(size=4), ckpt_path=path)
    assert sorted(samples_of(module.trained, EPOCHS - 1)) == list(range(BATCHES * 8))


class Several(Module):
    def training_step(self, batch, index):
        self.trained.append(
            (self.current_epoch, index, [each is not None and each.tolist() for each in batch])
        )
        return self.model(torch.cat([each for each in batch if each is not None]))


@pytest.mark.parametrize(
    ("mode", "sized", "group"),
    quick_or_soak(
        [("max_size_cycle", False, 4)], ["max_size_cycle", "max_size", "min_size"], [True, False], [1, 4]
    ),
)
def test_several_training_loaders_resume_exactly(tmp_path, mode, sized, group):
    def run(saver=None, resume=None):
        pipes = [batches(count, 2) if sized else batches(count, 2).filter(keep_all) for count in (4, 10)]
        loaders = [SafeDataLoader2(pipe) for pipe in pipes]
        for loader in loaders:
            loader.seed(3)
        module, combined = Several(), L.pytorch.utilities.CombinedLoader(loaders, mode)
        make_trainer([saver], accumulate_grad_batches=group).fit(module, combined, ckpt_path=resume)
        return module.trained

    saver = SaveEverywhere(tmp_path)
    unbroken = run(saver)
    assert len(unbroken) == EPOCHS * (2 if mode == "min_size" else 5)
    step_starts = [count for count, (_, index, _) in enumerate(unbroken) if index % group == 0]
    for checkpoint in saver.checkpoints:
        assert run(resume=checkpoint.path) == unbroken[step_starts[checkpoint.steps] :], checkpoint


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
        trainer = make_trainer([])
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

    trainer = make_trainer([], max_steps=1)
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
    callback, checkpoint = trainer.callbacks[-1], {"loops": {"fit_loop": {"progress": 1}}}
    with pytest.warns(LoaderWarning, match="does not understand the checkpoint of Lightning"):
        callback.on_save_checkpoint(trainer, None, checkpoint)
    with pytest.raises(StateError, match="does not understand the checkpoint of Lightning"):
        callback.on_load_checkpoint(trainer, None, checkpoint)


def test_a_checkpoint_of_the_released_callback_resumes_with_this_one(tmp_path):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(saver, exact=released, served=False, sized=False).trained
    for checkpoint in saver.checkpoints:
        assert fit(resume=checkpoint.path, sized=False).trained == unbroken[checkpoint.steps :], checkpoint


@pytest.mark.parametrize(
    ("sized", "limit"), quick_or_soak([(False, None), (True, 3)], [True, False], [None, 3])
)
def test_a_checkpoint_that_no_callback_saw_resumes_exactly(tmp_path, sized, limit):
    saver, options = SaveEverywhere(tmp_path), {"sized": sized, "limit_train_batches": limit}
    unbroken = fit(saver, served=False, **options).trained
    for checkpoint in saver.checkpoints:
        assert fit(resume=checkpoint.path, **options).trained == unbroken[checkpoint.steps :], checkpoint


class Validates(Module):
    def __init__(self):
        super().__init__()
        self.metric = importlib.import_module("torchmetrics").MeanMetric()

    def validation_step(self, batch, index):
        self.log("by step", batch.double().mean(), sync_dist=True, batch_size=len(batch))
        self.metric.update(batch.double().mean(), weight=len(batch))
        self.log("metric", self.metric, batch_size=len(batch))
        self.validated_after += batch.tolist()

    def on_validation_epoch_end(self):
        mean = sum(self.validated_after) / len(self.validated_after)
        self.log("by rank", mean, sync_dist=True)


def test_what_keep_does_to_a_metric_that_is_averaged_over_ranks():
    def validate():
        pipe = W(5).map([0, 0, 8, 8, 2].__getitem__).batch(2).sharding_filter().collate()
        with SafeDataLoader2(pipe, reading_service=RANK_SERVICES["DI"](), uneven_ranks="keep") as loader:
            return make_trainer([], ranks=2).validate(Validates(), loader, verbose=False)[0]

    expected = {"metric": 18 / 5, "by step": 18 / 4, "by rank": (2 / 3 + 8) / 2}
    assert on_ranks(as_launched(validate)) == [pytest.approx(expected)] * 2


def test_an_evaluation_that_would_miss_a_batch_is_refused_and_a_fit_warns():
    def evaluate():
        pipe = W(5).batch(2).sharding_filter().collate()
        with SafeDataLoader2(pipe, reading_service=RANK_SERVICES["DI"]()) as loader:
            with pytest.raises(ConfigError, match='uneven_ranks="keep"'):
                make_trainer([], ranks=2).validate(Validates(), loader, verbose=False)
            training = SafeDataLoader2(batches(8, 2), reading_service=RANK_SERVICES["DI"]())
            with training, pytest.warns(LoaderWarning, match="could leave out the last samples"):
                make_trainer([], ranks=2, max_epochs=1).fit(Module(), training, loader)

    on_ranks(as_launched(evaluate))


def run_recipe(folder, devices, killed_after=None, version=docs):
    module = Module()
    module.model.register_forward_pre_hook(
        lambda model, _: kill_self() if len(model.seen) == killed_after else None
    )
    val_pipe = W(8).sharding_filter().batch(2).collate()
    version.fit(module, batches(devices * 24, 4), val_pipe, folder, devices)
    return module.trained, module.validated_after, module.model.weight.item()


@pytest.mark.parametrize(
    ("version", "devices"), quick_or_soak([("current", 2), ("released", 1)], RECIPES, [1, 2])
)
@pytest.mark.one_in(2)
def test_the_recipe_validates_twice_an_epoch_and_resumes_after_a_kill(
    tmp_path, monkeypatch, version, devices
):
    def run(name, killed_after=None):
        def function():
            return run_recipe(tmp_path / name, devices, killed_after, RECIPES[version])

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
                trainer = make_trainer([saver], ranks, max_epochs=2)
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
