import os
import random
import signal
import time

import pytest
import torch

from safeloader import ConfigError, SafeDataLoader2, StateError, from_dataset, pack

from tests.frameworks.recipes import kill_self, launched, recipe
from tests.support import DI, IP, MP, SEQ, Crashed, W, in_processes, on_ranks

transformers = pytest.importorskip("transformers")
docs = recipe("Transformers")

SAMPLES, BATCH, GROUP, EPOCHS = 40, 2, 3, 2


class Model(torch.nn.Module):
    def __init__(self, killed_after=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = []
        self.killed_after = killed_after

    def forward(self, number, labels):
        if self.training:
            if len(self.seen) == self.killed_after:
                kill_self()
            self.seen.append(number.tolist())
        noise = torch.rand(()) * self.training
        return {"loss": (self.weight + noise - labels).square().mean(), "logits": number}


def sample(number):
    return {"number": number, "labels": float(number)}


def augmented(sample):
    return {**sample, "labels": sample["labels"] + random.random()}


def evaluated_numbers(prediction):
    return {"numbers": sorted(prediction.predictions.tolist())}


def train(
    folder, *, ranks=1, sized=True, workers=0, killed_after=None, evaluated=9, callbacks=None, **arguments
):
    """This rank's batches, the weight, and the metrics."""

    def service():
        local = MP(workers, "fork")
        return SEQ(DI(), local) if ranks > 1 else local if workers else None

    os.makedirs(folder, exist_ok=True)
    steps = EPOCHS * -(-SAMPLES // (ranks * BATCH * GROUP))
    defaults = {"num_train_epochs": EPOCHS} if sized else {"max_steps": steps}
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        gradient_accumulation_steps=GROUP,
        disable_tqdm=True,
        report_to=[],
        **{"save_steps": 1, **defaults, **arguments},
    )
    samples = from_dataset(range(SAMPLES), shuffle=True).map(sample).map(augmented)
    pipe = (samples if sized else samples.filter(bool)).batch(BATCH)
    held_out = from_dataset(range(evaluated)).map(sample).batch(BATCH).collate()
    model = Model(killed_after)
    with (
        SafeDataLoader2(pipe, reading_service=service()) as loader,
        SafeDataLoader2(held_out, reading_service=service(), uneven_ranks="keep") as eval_loader,
    ):
        metrics = docs.train(
            model, arguments, loader, eval_loader, compute_metrics=evaluated_numbers, callbacks=callbacks
        )
    return model.seen, model.weight.item(), metrics


def run(folder, ranks=1, **options):
    def function(rank=0):
        return train(folder, ranks=ranks, **options)

    return on_ranks(launched(function, ranks), ranks) if ranks > 1 else in_processes(function)


def flat(batches):
    return [number for batch in batches for number in batch]


@pytest.mark.parametrize(
    ("ranks", "sized", "workers", "kills"),
    [
        (1, True, 0, {7: 6, 21: 20}),
        (1, False, 0, {21: 20}),
        (2, True, 2, {14: 13}),
        (2, False, 0, {4: 3}),
        pytest.param(1, False, 2, {7: 6, 21: 20, 24: 23}, marks=pytest.mark.soak),
        pytest.param(2, True, 0, {4: 3, 11: 10, 14: 13}, marks=pytest.mark.soak),
        pytest.param(2, False, 2, {4: 3, 11: 10, 14: 13}, marks=pytest.mark.soak),
    ],
)
@pytest.mark.one_in(3)
def test_a_killed_run_resumes_with_the_same_batches_and_weights(tmp_path, ranks, sized, workers, kills):
    options = {"ranks": ranks, "sized": sized, "workers": workers}
    unbroken = run(tmp_path / "unbroken", **options)
    steps = SAMPLES // (ranks * BATCH)
    epochs = [flat(batch for seen, *_ in unbroken for batch in seen[n * steps :][:steps]) for n in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(SAMPLES))
    assert epochs[0] != epochs[1]
    for killed_after, saved_after in kills.items():
        folder = tmp_path / str(killed_after)
        assert all(isinstance(each, Crashed) for each in run(folder, killed_after=killed_after, **options))
        for (rest, weight, _), (seen, expected, _) in zip(run(folder, **options), unbroken, strict=True):
            assert (rest, weight) == (seen[saved_after:], expected)


class Terminates(transformers.TrainerCallback):
    """Sends SIGTERM to the last rank in one hook of the third step, and waits until the Trainer knows."""

    def __init__(self, hook):
        setattr(self, hook, self.terminate)

    def terminate(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == args.world_size - 1:
            manager = signal.getsignal(signal.SIGTERM).__self__
            manager.kill_wait = 0
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)


@pytest.mark.parametrize(
    ("hook", "ranks", "sized"),
    [("on_substep_end", 1, True), ("on_substep_end", 2, False), ("on_step_end", 1, False)],
)
@pytest.mark.one_in(2)
def test_a_checkpoint_on_sigterm_loses_no_step(tmp_path, hook, ranks, sized):
    options = {"ranks": ranks, "sized": sized, "enable_jit_checkpoint": True, "save_strategy": "no"}
    unbroken = run(tmp_path / "unbroken", **options)
    stopped = run(tmp_path / "broken", callbacks=[Terminates(hook)], **options)
    resumed = run(tmp_path / "broken", **options)
    for (first, *_), (rest, weight, _), (seen, expected, _) in zip(stopped, resumed, unbroken, strict=True):
        assert first
        assert rest
        assert (first + rest, weight) == (seen, expected)


class StopsInsideAStep(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 6


@pytest.mark.parametrize("sized", [True, False])
def test_a_checkpoint_from_inside_a_step_repeats_its_batches(tmp_path, sized):
    options = {"sized": sized, "save_strategy": "epoch"}
    ((unbroken, *_),) = run(tmp_path / "unbroken", **options)
    run(tmp_path / "broken", callbacks=[StopsInsideAStep()], **options)
    ((resumed, *_),) = run(tmp_path / "broken", **options)
    assert resumed == unbroken[6 * GROUP :]


@pytest.mark.parametrize("evaluated", [9, 1])
def test_evaluation_counts_every_sample_once_on_uneven_ranks(tmp_path, evaluated):
    for _, weight, metrics in run(tmp_path, 2, evaluated=evaluated, max_steps=1):
        assert metrics["eval_numbers"] == list(range(evaluated))
        losses = [(weight - number) ** 2 for number in range(evaluated)]
        assert metrics["eval_loss"] == pytest.approx(sum(losses) / evaluated)


def on_trainers(folder, function, ranks, workers, **arguments):
    """Runs `function(trainer, make_loader)` on each rank."""

    def make_loader(pipe, **options):
        local = MP(workers, "fork") if workers else IP()
        return SafeDataLoader2(pipe, reading_service=SEQ(DI(), local) if ranks > 1 else local, **options)

    def on_rank(rank=0):
        given = transformers.TrainingArguments(str(folder), use_cpu=True, report_to=[], **arguments)
        return function(docs.Trainer(Model(), given, eval_dataset=[]), make_loader)

    return on_ranks(launched(on_rank, ranks), ranks) if ranks > 1 else in_processes(on_rank)


ROWS = [sample(number) for number in range(13)]
PIPES = {
    "batch_size": lambda: from_dataset(ROWS, batch_size=2).map(list).collate(),
    "batch": lambda: from_dataset(ROWS).batch(2),
    "batch before the sharder": lambda: W(len(ROWS)).map(sample).batch(2).sharding_filter(),
    "filter": lambda: from_dataset(ROWS, batch_size=2).filter(bool),
    "shuffle": lambda: from_dataset(ROWS, batch_size=2, shuffle=True),
    "shuffle stage": lambda: W(len(ROWS)).shuffle().map(sample).batch(2).sharding_filter(),
    "sampler": lambda: from_dataset(ROWS, batch_size=2, sampler=range(12, -1, -1)),
}


@pytest.mark.parametrize(
    ("ranks", "workers", "accepted"),
    [
        (1, 0, ["batch_size", "batch", "batch before the sharder", "filter"]),
        (1, 2, ["batch_size", "batch before the sharder"]),
        (2, 2, ["batch_size"]),
        pytest.param(3, 0, ["batch_size", "batch before the sharder"], marks=pytest.mark.soak),
    ],
)
def test_predict_returns_the_datasets_order_or_names_the_pipe_that_does(tmp_path, ranks, workers, accepted):
    def predict(trainer, make_loader):
        results = {}
        for name, pipe in PIPES.items():
            with make_loader(pipe(), uneven_ranks="keep") as loader:
                try:
                    results[name] = trainer.predict(loader).predictions.tolist()
                except ConfigError as error:
                    results[name] = "from_dataset(dataset, batch_size=n)" in str(error) and "refused"
        return results

    expected = {name: list(range(len(ROWS))) if name in accepted else "refused" for name in PIPES}
    assert on_trainers(tmp_path, predict, ranks, workers) == [expected] * ranks


def test_ranks_in_step_evaluate_only_if_they_leave_nothing_out(tmp_path):
    def evaluate(trainer, make_loader):
        trainer.train_dataset = make_loader(from_dataset(ROWS, batch_size=2))
        trainer.eval_dataset = uneven = make_loader(from_dataset(ROWS, batch_size=2))
        for call in (trainer.train, trainer.evaluate, lambda: trainer.predict(uneven)):
            with pytest.raises(ConfigError, match='Give the loader uneven_ranks="keep"'):
                call()
        even = make_loader(from_dataset(ROWS, batch_size=4))
        return trainer.model.seen, trainer.predict(even).predictions.tolist()

    assert on_trainers(tmp_path, evaluate, 2, 0, eval_strategy="epoch") == [([], list(range(len(ROWS))))] * 2


@pytest.mark.filterwarnings("ignore::safeloader.LintWarning")
def test_an_evaluation_that_would_count_a_sample_twice_is_refused(tmp_path):
    def evaluate(trainer, make_loader):
        padded = from_dataset(ROWS, sampler=torch.utils.data.DistributedSampler(ROWS), batch_size=2)
        with pytest.raises(ConfigError, match="A DistributedSampler repeats"):
            trainer.evaluate(make_loader(padded, uneven_ranks="keep"))
        with pytest.raises(ConfigError, match="Every rank reads all"):
            trainer.evaluate(SafeDataLoader2(from_dataset(ROWS, batch_size=2)))

    on_trainers(tmp_path, evaluate, 2, 0)


def test_packed_rows_are_refused_with_a_cache(tmp_path):
    def train(trainer, make_loader):
        trainer.train_dataset = make_loader(pack(from_dataset([[1, 2], [3]]), 4).batch(1).collate())
        with pytest.raises(ConfigError, match="attend to each other"):
            trainer.train()

    on_trainers(tmp_path, train, 1, 0, use_cache=True, max_steps=1)


def test_the_checkpoint_leaves_the_pipe_out_and_is_needed_for_a_resume(tmp_path):
    def function():
        train(tmp_path, max_steps=1)
        path = tmp_path / "checkpoint-1/safeloader.pt"
        assert torch.load(path, weights_only=True)["loader"]["serialized_datapipe"] is None
        path.unlink()
        with pytest.raises(StateError, match="ignore_data_skip=True"):
            train(tmp_path, max_steps=2)
        return len(train(tmp_path, max_steps=2, ignore_data_skip=True)[0])

    assert in_processes(function) == [GROUP]


@pytest.mark.parametrize("sized", [True, False])
def test_the_stock_trainer_names_ours(tmp_path, sized):
    def function():
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], max_steps=1)
        pipe = from_dataset(range(4)).map(sample).batch(2)
        loader = SafeDataLoader2(pipe if sized else pipe.filter(bool))
        trainer = transformers.Trainer(Model(), arguments, train_dataset=loader, eval_dataset=loader)
        for method in (trainer.train, trainer.evaluate):
            with pytest.raises(TypeError, match=r"safeloader\.integrations\.transformers import Trainer"):
                method()
        return "refused"

    assert in_processes(function) == ["refused"]


def test_batches_that_are_no_dicts_are_refused(tmp_path):
    def function():
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
        loader = SafeDataLoader2(from_dataset(range(4)).batch(2).collate())
        with pytest.raises(ConfigError, match="dict of the model's arguments, not a Tensor"):
            docs.train(Model(), arguments, loader, None)

    in_processes(function)


@pytest.mark.parametrize(("before", "after"), [(1, 2), pytest.param(2, 1, marks=pytest.mark.soak)])
def test_a_resume_on_other_ranks_trains_on_every_sample_once_per_epoch(tmp_path, before, after):
    unbroken = run(tmp_path / "unbroken", before)
    run(tmp_path / "broken", before, killed_after=7)
    resumed = [seen for seen, *_ in run(tmp_path / "broken", after)]
    steps = SAMPLES // (after * BATCH)
    first = [batch for seen, *_ in unbroken for batch in seen[:6]]
    first += [batch for seen in resumed for batch in seen[:-steps]]
    second = [batch for seen in resumed for batch in seen[-steps:]]
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(SAMPLES))
