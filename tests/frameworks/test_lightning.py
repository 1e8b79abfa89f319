import contextlib
import json
import os
from dataclasses import dataclass

import pytest
import torch

from safeloader import SafeDataLoader2

from tests.frameworks.recipes import Interrupted, Model, batches, recipe, source_of
from tests.support import IP, MP, RANK_SERVICES, W, in_processes, on_ranks, run_script

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
docs = recipe("Lightning")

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


def fit(saver=None, resume=None, *, exact=True, sized=True, seeded=True, service=IP, ranks=1, **options):
    torch.manual_seed(2 if resume else 1)  # An unseeded loader must not depend on this being restored.
    samples = W(ranks * BATCHES * 8).shuffle().sharding_filter()
    pipe = (samples if sized else samples.filter(keep_all)).batch(8).collate()
    module = Module()
    with SafeDataLoader2(pipe, reading_service=service()) as loader:
        if seeded:
            loader.seed(3)
        L.Trainer(
            max_epochs=EPOCHS,
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            callbacks=[*([docs.ExactResume(loader)] if exact else []), *([saver] if saver else [])],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
            **options,
        ).fit(module, loader, [0] if "val_check_interval" in options else None, ckpt_path=resume)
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
    """For `on_ranks`. Lightning starts no processes of its own when it finds these."""

    def on_rank(rank):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        return function()

    return on_rank


@pytest.mark.parametrize("sized", [True, False], ids=["length", "no length"])
@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2},
        {"seeded": False},
        {"limit_train_batches": 3},
        {"max_steps": EPOCHS * BATCHES},
    ],
    ids=["validation", "unseeded", "limit_train_batches", "max_steps"],
)
def test_the_callback_resumes_exactly_from_every_checkpoint(tmp_path, sized, options):
    trained = assert_resumes_exactly(tmp_path, sized=sized, **options)
    assert len(trained) == EPOCHS * options.get("limit_train_batches", BATCHES)
    assert len({tuple(samples_of(trained, epoch)) for epoch in range(EPOCHS)}) == EPOCHS


@pytest.mark.parametrize("sized", [True, False], ids=["length", "no length"])
def test_every_rank_resumes_from_the_checkpoint_of_rank_0(tmp_path, sized):
    options = {"sized": sized, "seeded": sized, "service": RANK_SERVICES["DI"], "ranks": 2}
    first, second = on_ranks(as_launched(lambda: assert_resumes_exactly(tmp_path, **options)))
    for epoch in range(EPOCHS):
        assert sorted(samples_of(first + second, epoch)) == list(range(2 * BATCHES * 8))


@pytest.mark.parametrize("seeded", [True, False], ids=["seeded", "unseeded"])
def test_a_loader_with_a_length_needs_no_callback_within_an_epoch(tmp_path, seeded):
    service = IP if seeded else two_workers  # The recipe's tests have seeded workers.
    options = {"exact": False, "seeded": seeded, "service": service, "val_check_interval": 0.5}
    trained = assert_resumes_exactly(tmp_path, {"batch", "validation"}, **options)
    assert sorted(samples_of(trained, 1)) == list(range(BATCHES * 8))


def test_ranks_with_a_length_need_no_callback_within_an_epoch(tmp_path):
    options = {"exact": False, "service": RANK_SERVICES["DI"], "ranks": 2}
    first, second = on_ranks(as_launched(lambda: assert_resumes_exactly(tmp_path, {"batch"}, **options)))
    assert sorted(samples_of(first + second, 1)) == list(range(2 * BATCHES * 8))


@pytest.mark.parametrize("exact", [True, False], ids=["callback", "no callback"])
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


def run_recipe(folder, devices, interrupt_after=None):
    module = Module(interrupt_after)
    val_pipe = W(8).sharding_filter().batch(2).collate()
    with contextlib.suppress(Interrupted):
        docs.fit(module, batches(devices * 24, 4), val_pipe, folder, devices)
    return module.trained, module.validated_after


def test_the_recipe_validates_twice_an_epoch_and_resumes(tmp_path):
    def runs():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        run_recipe(tmp_path / "broken", 1, interrupt_after=9)
        return run_recipe(tmp_path / "unbroken", 1), run_recipe(tmp_path / "broken", 1)

    (((trained, validated_after), (resumed, _)),) = in_processes(runs)
    assert validated_after == [3, 6, 9, 12, 15, 18]
    assert resumed == trained[8:]


SCRIPT = """
import json, pathlib
from tests.frameworks.recipes import batches
from tests.frameworks.test_lightning import Module
from tests.support import W

module = Module()
fit(module, batches(48, 4), W(8).sharding_filter().batch(2).collate(), "broken", devices=2)
pathlib.Path(f"rank-{module.global_rank}.json").write_text(json.dumps(module.trained))
"""


def test_a_ddp_script_resumes_in_mid_epoch_and_exits(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    unbroken = on_ranks(as_launched(lambda: run_recipe(tmp_path / "unbroken", 2)))
    on_ranks(as_launched(lambda: run_recipe(tmp_path / "broken", 2, interrupt_after=9)))

    # This returns only when both ranks and all their workers have closed the output pipes.
    result = run_script(tmp_path, source_of("Lightning") + SCRIPT)

    assert result.returncode == 0, result.stderr
    for rank, (trained, validated_after) in enumerate(unbroken):
        assert validated_after == [3, 6, 9, 12, 15, 18]
        assert [tuple(each) for each in json.loads((tmp_path / f"rank-{rank}.json").read_text())] == trained[
            8:
        ]
