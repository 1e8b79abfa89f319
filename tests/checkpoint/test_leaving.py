"""What an epoch that is left early hands to the next: the same in every run, at a bounded cost."""

import dataclasses
import os
import random
import time
import warnings
import weakref
from functools import partial
from itertools import count, islice

import pytest
import torch
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import LoaderWarning, WorkerError
from safeloader.execution.resuming import marking

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from tests.checkpoint.generated import Counter, CountsAtTheEnd
from tests.checkpoint.test_exact import assert_resumes, delayed, loader_of, pytestmark  # noqa: F401
from tests.support import DI, IP, MP, SEQ, InMainProcess, W, dispatched, on_ranks, sharded, wait_until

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


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_dispatched_source_that_goes_on_does_not_repeat_what_was_delivered_in_batches(in_thread):
    def make():
        pipe = dispatched(GoesOn()).batch(100).map(list)
        return pipe.prefetch(3) if in_thread else pipe

    near, far = two_runs(make, 20, workers=2, length=1)
    assert near == far
    assert 2000 <= near[0][0] < 2700


def test_behind_torchdatas_thread_that_gives_a_warning():
    with loader_of(dispatched(GoesOn()).prefetch(3), MP(2, "fork"), optimize=False) as loader:
        list(islice(loader, 20))
        with pytest.warns(LoaderWarning, match="before sharding_round_robin_dispatch carry something"):
            iter(loader)


def test_a_dispatcher_is_left_alike_whether_or_not_the_workers_had_begun_to_read_it_again():
    def run(seconds):
        def slow_after_the_break(item):
            time.sleep(seconds * (1053 <= item < 1056))
            return item

        pipe = dispatched(GoesOn().header(1062)).cycle().map(slow_after_the_break)
        return second_epoch(pipe, MP(3, "fork"), 1053, 0.3 * (not seconds), length=1)

    assert run(0) == run(0.5) == [1063]  # header reads one item more than it gives.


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

    assert two_runs(make, 3, length=1) == [[3]] * 2


@pytest.mark.usefixtures("no_early_marks")
def test_a_change_that_no_mark_has_reported_gives_the_warning_about_torchdatas_thread():
    pipe = dispatched(W(100_000).map(CountsFromTheSecond())).prefetch(3)
    with loader_of(pipe, MP(2, "fork"), optimize=False) as loader:
        list(islice(loader, 20))
        with pytest.warns(LoaderWarning, match="before sharding_round_robin_dispatch carry something"):
            iter(loader)


def test_a_dispatcher_reads_to_its_end_past_a_surplus_of_one_large_batch():
    def run(rank):
        pipe = CountsAtTheEnd(1000).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
        pipe = dispatched(pipe.filter(lambda item: item % 2 == 0 or item > 200)).batch(100).map(max)
        with loader_of(pipe, SEQ(DI(), MP(1, "fork"))) as loader:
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


class Resizes(IterDataPipe):
    def __init__(self, source, sizes):
        self.source, self.sizes, self.held, self.count = source, sizes, [], 0

    def __iter__(self):
        for _ in self.source:
            self.count += 1
            if self.count in self.sizes:
                self.held = [0] * self.sizes[self.count]
            yield self.count


@pytest.mark.parametrize(("sizes", "first"), [({1: 9, 6000: 40_000}, 4161), ({1: 40_000, 6000: 9}, 4353)])
def test_where_a_state_is_left_does_not_depend_on_its_size_further_ahead(sizes, first):
    assert two_runs(lambda: Resizes(sharded(100_000), sizes), 4100, length=1) == [[first]] * 2


@dataclasses.dataclass(slots=True)
class Record:
    age: int = 0


def grow_older(sample):
    if isinstance(sample, Record):
        sample.age += 1
        return sample.age
    ages = sample["ages"] if isinstance(sample, dict) else sample
    ages[0] += 1
    return int(ages[0])


class Ages(IterDataPipe):
    """Its buffer outlives the epoch, and the samples in it change in place."""

    def __init__(self, source, new):
        self.source, self.new, self.buffer = source, new, []

    def __iter__(self):
        for _ in self.source:
            self.buffer.append(self.new())
            ages = list(map(grow_older, self.buffer))
            if len(self.buffer) > 5:
                self.buffer.pop(0)
            yield ages


@pytest.mark.parametrize("new", [lambda: {"ages": [0]}, Record, lambda: torch.zeros(2)])
@pytest.mark.one_in(3)
def test_samples_that_change_in_place_in_a_buffer_are_put_back(new):
    near, far = two_runs(lambda: Ages(sharded(5000), new), 100)
    assert near == far == [[6, 5, 4, 3, 2, 1]] * 50
    assert_resumes(lambda: loader_of(Ages(sharded(500), new), MP(2, "fork")), first_epoch=100)


def test_those_that_are_too_large_to_copy_give_a_warning(tmp_path):
    numbers = count()

    def note(item):
        (tmp_path / str(next(numbers) // 100)).touch()
        return item

    pipe = Ages(IterableWrapper(range(5000)).sharding_filter(), lambda: torch.zeros(10_000)).map(note)
    with loader_of(pipe, MP(1, "fork", worker_prefetch_cnt=100)) as loader:
        list(islice(loader, 100))
        wait_until((tmp_path / "2").exists)
        with pytest.warns(LoaderWarning, match="buffer carries over .* could not be put back"):
            iter(loader)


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


@pytest.mark.soak
@pytest.mark.parametrize("size", range(700, 708))
def test_what_the_main_process_reads_on_after_a_break_does_not_count_as_delivered(size):
    pipe = InMainProcess(sharded(20_000).map(Counter())).map(Counter()).batch(size).prefetch(9)
    with loader_of(pipe, MP(2, "fork")) as loader, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [len(list(islice(loader, 2))) for _ in range(2)] == [2, 2]
    assert not any("could not be put back" in str(each.message) for each in said)
