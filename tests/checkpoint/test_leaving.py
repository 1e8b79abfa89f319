"""What an epoch that is left early hands to the next: the same in every run, at a bounded cost."""

import os
import random
import time
import warnings
import weakref
from functools import partial
from itertools import islice

import pytest
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import LoaderWarning, WorkerError
from safeloader.engine import marking

from torchdata.datapipes.iter import IterDataPipe

from tests.checkpoint.generated import CountsAtTheEnd
from tests.checkpoint.test_exact import assert_resumes, delayed, loader_of, pytestmark  # noqa: F401
from tests.support import DI, IP, MP, SEQ, InMainProcess, W, dispatched, on_ranks, sharded

ALIVE = weakref.WeakSet()


class Sample:
    pass


class HoldsSamples(IterDataPipe):
    """Holds 64 samples, and gives whether its process has kept more than any worker reads ahead."""

    def __init__(self, source):
        self.source, self.held = source, []

    def __iter__(self):
        for _ in self.source:
            ALIVE.add(sample := Sample())
            self.held = [*self.held[-63:], sample]
            yield len(ALIVE) > 20_000


HOLDERS = {
    "alone": lambda pipe: (HoldsSamples(pipe), None),
    "in a thread": lambda pipe: (HoldsSamples(pipe).prefetch(10), None),
    "read ahead": lambda pipe: (HoldsSamples(pipe), IP(prefetch_cnt=10)),
    "worker": lambda pipe: (HoldsSamples(pipe), MP(1, "fork")),
    "worker's thread": lambda pipe: (HoldsSamples(pipe).prefetch(10), MP(1, "fork")),
    "before the main process": lambda pipe: (InMainProcess(HoldsSamples(pipe)), MP(1, "fork")),
    "dispatcher": lambda pipe: (dispatched(HoldsSamples(pipe)).batch(4).map(max), MP(2, "fork")),
    "dispatcher and thread": lambda pipe: (
        dispatched(HoldsSamples(pipe)).batch(4).map(max).prefetch(4),
        MP(2, "fork"),
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.one_in(3)
def test_samples_that_a_stage_has_let_go_of_are_not_kept_once_they_are_delivered(name):
    ALIVE.clear()
    with loader_of(*HOLDERS[name](W(40_000))) as loader:
        assert set(loader) == {False}


def test_nor_are_they_kept_while_a_resume_replays():
    def make():
        return loader_of(HoldsSamples(W(40_000)), MP(1, "fork"))

    with make() as loader:
        list(islice(loader, 39_000))
        state = loader.state_dict(include_datapipe=False)
    with make() as loader:
        loader.load_state_dict(state)
        assert set(loader) == {False}


def second_epoch(pipe, service, taken, pause, length=50):
    """With a pause before the break, the workers have read as far ahead as they may."""
    with loader_of(pipe, service) as loader:
        list(islice(loader, taken))
        time.sleep(pause)
        return list(islice(loader, length))


def two_runs(make_pipe, taken, workers=1, **options):
    """The second epoch, after workers that read ahead little, and after ones that read far."""
    return [
        second_epoch(make_pipe(), MP(workers, "fork", worker_prefetch_cnt=ahead), taken, pause, **options)
        for ahead, pause in [(1, 0), (40, 0.3)]
    ]


class GoesOn(IterDataPipe):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next - 1


class DeclaredGoesOn(GoesOn):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def test_a_dispatched_source_with_a_state_goes_on_from_the_delivered_batches():
    near, far = two_runs(lambda: dispatched(DeclaredGoesOn()).batch(100).map(list), 20, workers=2, length=1)
    assert near == far == [list(range(2000, 2200, 2))]


@pytest.mark.parametrize("optimize", [True, False])
def test_behind_a_thread_that_gives_a_warning(optimize):
    with loader_of(dispatched(DeclaredGoesOn()).prefetch(3), MP(2, "fork"), optimize=optimize) as loader:
        list(islice(loader, 20))
        with pytest.warns(LoaderWarning, match="before sharding_round_robin_dispatch carry something"):
            iter(loader)


class CountsFromTheSecond:
    def __init__(self):
        self.count = 0

    def __call__(self, item):
        self.count += item > 0
        return self.count


@pytest.fixture
def no_early_marks(monkeypatch):
    """So that the loader has not heard of a change when the epoch is left."""
    monkeypatch.setattr(marking, "_EARLY_MARKS", ())
    monkeypatch.setattr(marking, "_SHORTEST_INTERVAL", 60)


@pytest.mark.usefixtures("no_early_marks")
def test_a_dispatcher_is_left_alike_whether_or_not_the_workers_had_met_their_end():
    def make():
        return dispatched(W(100_000).map(CountsFromTheSecond())).map(partial(delayed, 0.02)).header(9)

    assert two_runs(make, 3, length=1) == [[2]] * 2


@pytest.mark.usefixtures("no_early_marks")
def test_a_change_that_no_mark_has_reported_gives_the_warning_about_torchdatas_thread():
    pipe = dispatched(W(100_000).map(CountsFromTheSecond())).prefetch(3)
    with loader_of(pipe, MP(2, "fork"), optimize=False) as loader:
        list(islice(loader, 20))
        with pytest.warns(LoaderWarning, match="ahead by an unknown amount"):
            iter(loader)


def test_a_dispatcher_reads_to_its_end_past_a_surplus_of_one_large_batch():
    def run(rank):
        pipe = CountsAtTheEnd(1000).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
        pipe = dispatched(pipe.filter(lambda item: item % 2 == 0 or item > 200)).batch(100).map(max)
        with loader_of(pipe, SEQ(DI(), MP(1, "fork")), uneven_ranks="drop") as loader:
            list(loader)
            return next(iter(loader))

    # Both have counted the epoch, so the first has the odd items now.
    assert on_ranks(run) == [399, 200]


class DrawsAtTheEnd(IterDataPipe):
    def __init__(self, size):
        self.rows, self.generator = list(range(size)), random.Random(1)

    def __iter__(self):
        yield from self.rows
        self.generator.shuffle(self.rows)


CHANGES_AT_THE_END = {"counter": CountsAtTheEnd, "generator": DrawsAtTheEnd}


@pytest.mark.parametrize("name", CHANGES_AT_THE_END)
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_state_between_epochs_gets_what_changes_only_as_the_last_one_is_left(name, epochs):
    def make():
        long = dispatched(CHANGES_AT_THE_END[name](30).map(partial(delayed, 0.01)))
        return loader_of(sharded(8).zip(long), SEQ(DI(), MP(1, "fork")))

    def run(rank):
        with make() as loader:
            first, *_ = (list(loader) for _ in range(epochs))
            state = loader.state_dict(include_datapipe=False)
            expected = list(loader)
        with make() as loader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* carries over from one epoch to the next")
            loader.load_state_dict(state)
            return first, expected, list(loader)

    for first, expected, resumed in on_ranks(run):
        assert first != expected == resumed


@pytest.mark.parametrize("optimize", [True, False])
def test_a_workers_thread_takes_nothing_that_the_dispatcher_deals_for_the_next_pass(optimize):
    workers = dispatched(W(1000)).map(partial(delayed, 0.001)).batch(3).prefetch(50).unbatch()
    pipe = InMainProcess(workers).header(4).cycle(10)
    loader = loader_of(pipe, MP(2, "fork"), optimize=optimize, timeout=20)
    with loader, pytest.warns(LoaderWarning, match="has stopped reading the workers"):
        assert list(loader) == [0, 1, 2, 3] * 10


def test_a_worker_that_had_ended_keeps_its_count_of_epochs_when_another_one_dies(tmp_path):
    def dies_once(item):
        if item == 1099 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            time.sleep(0.5)  # The items before it arrive meanwhile.
            os._exit(1)
        return item

    class Epochs(IterDataPipe):
        count = 0

        def __iter__(self):
            self.count += 1
            yield from range(1000 * self.count, 1000 * self.count + 100)

    pipe = Epochs().sharding_filter().filter(lambda item: item % 2 == 1 or item % 1000 < 74)
    with loader_of(pipe.map(dies_once), MP(2, "fork")) as loader:
        with pytest.raises(WorkerError):
            list(loader)
        assert {item // 1000 for item in loader} == {2}
