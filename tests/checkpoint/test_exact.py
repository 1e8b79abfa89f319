"""Pipelines that remember something, and that a resume or a restart has to get exactly right."""

import os
import random
import signal
import time
import warnings
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from safeloader import LoaderWarning, SafeDataLoader2, WorkerError

from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe, SampleMultiplexer

from tests.checkpoint.generated import (
    Counter,
    CountsAtTheEnd,
    DeclaredCounter,
    OwnShuffle,
    Seeded,
    ShufflesByEpoch,
)
from tests.support import (
    DI,
    IP,
    MP,
    SEQ,
    InMainProcess,
    W,
    dispatched,
    on_ranks,
    sharded,
    wait_until,
    worker_pids,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning"),
    pytest.mark.filterwarnings("error:.*repeat or:safeloader.LoaderWarning"),
]
SEEN = set()


def loader_of(pipe, service, seed=1, **options):
    loader = SafeDataLoader2(pipe, reading_service=service, strictness="off", **options)
    if seed is not None:
        loader.seed(seed)
    return loader


def rank_zeros(state):
    states = [state]
    if dist.is_initialized():
        dist.broadcast_object_list(states)
    return states[0]


def assert_resumes(make, first_epoch=None, position=50):
    """Reads `first_epoch` items of epoch 0, and resumes from `position` in epoch 1."""
    with make() as loader:
        list(islice(loader, first_epoch))
        items = iter(loader)
        head, state = list(islice(items, position)), rank_zeros(loader.state_dict(include_datapipe=False))
        expected = [list(items), list(loader)]
    with make() as loader:
        loader.load_state_dict(state)
        assert [list(loader), list(loader)] == expected
    return head + expected[0]


def mixture_of_shards():
    return SampleMultiplexer(
        {sharded(3000): 2, IterableWrapper(range(3000, 4000)).sharding_filter(): 1}, seed=1
    )


def delayed(seconds, item):
    time.sleep(seconds)
    return item


BEFORE_PREFETCH = {
    "break": lambda pipe: pipe.prefetch(30),
    "header": lambda pipe: pipe.prefetch(30).header(12),
    "passes": lambda pipe: pipe.prefetch(30).header(5).cycle(9),
    "two threads": lambda pipe: pipe.prefetch(30).map(DeclaredCounter()).prefetch(30),
    "not yet opened": lambda pipe: sharded(100).concat(pipe.prefetch(30)),
}


@pytest.mark.parametrize(("counter", "workers"), [(Counter, 0), (DeclaredCounter, 0), (DeclaredCounter, 2)])
@pytest.mark.parametrize("name", BEFORE_PREFETCH)
@pytest.mark.one_in(4)
def test_what_a_stage_before_prefetch_carries_does_not_depend_on_the_threads_speed(name, counter, workers):
    def second_epoch(seconds):
        pipe = BEFORE_PREFETCH[name](sharded(200).map(partial(delayed, seconds)).map(counter()))
        with loader_of(pipe, MP(workers, "fork")) as loader:
            for _ in islice(loader, 20):
                time.sleep(0.001 - seconds)
            return list(islice(loader, 110))

    assert second_epoch(0) == second_epoch(0.001)


def test_a_counter_that_torchdatas_thread_runs_ahead_is_warned_about():
    with loader_of(sharded(200).map(Counter()).prefetch(30), None, optimize=False) as loader:
        next(iter(loader))
        with pytest.warns(LoaderWarning, match="ahead by an unknown amount"):
            iter(loader)


@pytest.mark.parametrize(
    "stages", [lambda pipe: pipe.batch(2).prefetch(9), lambda pipe: pipe.header(3).cycle(2)]
)
def test_workers_that_the_main_process_reads_ahead_by_an_unknown_amount_are_warned_about(stages):
    loader = loader_of(stages(InMainProcess(sharded(2000).map(Counter()))), MP(2, "fork"))
    with loader, pytest.warns(LoaderWarning, match="ahead by an unknown amount"):
        assert [len(list(islice(loader, 5))) for _ in range(2)] == [5, 5]


def test_a_pass_that_only_the_locksteps_read_ahead_began_leaves_no_trace():
    def second_epoch(seconds):
        pipe = InMainProcess(ShufflesByEpoch(24).sharding_filter().map(partial(delayed, seconds))).cycle(9)
        with loader_of(pipe, SEQ(DI(), MP(1, "fork"))) as loader:
            for _ in islice(loader, 11):
                time.sleep(0.02 - seconds)
            return list(islice(loader, 12))

    orders = on_ranks(lambda rank: [second_epoch(0), second_epoch(0.02)])
    expected = random.Random(2).sample(range(24), 24)
    assert orders == [[expected[rank::2]] * 2 for rank in range(2)]


def test_what_the_main_process_carries_before_prefetch_does_not_depend_on_the_workers_speed():
    def second_epoch(seconds):
        pipe = InMainProcess(sharded(200).map(partial(delayed, seconds))).map(DeclaredCounter()).prefetch(9)
        with loader_of(pipe, MP(1, "fork")) as loader:
            list(islice(loader, 3))
            return next(iter(loader))

    assert second_epoch(0) == second_epoch(0.05)


def test_an_epoch_ends_while_a_dropped_thread_is_in_a_slow_item():
    pipe = W(9).map(lambda item: time.sleep(0.6 * (item == 4)) or item).prefetch(4).header(2)
    with loader_of(pipe, None) as loader:
        assert [time.sleep(0.02) or item for item in loader] == [0, 1]


LEFT_EARLY = {"mixture": mixture_of_shards, "own shuffle": lambda: OwnShuffle(sharded(4000), rewinds=False)}


@pytest.mark.parametrize("name", LEFT_EARLY)
def test_a_resume_after_a_break_does_not_depend_on_how_far_workers_had_read(name):
    items = assert_resumes(
        lambda: loader_of(LEFT_EARLY[name](), MP(2, "fork")), first_epoch=100, position=1000
    )
    assert sorted(items) == list(range(4000))


@pytest.mark.parametrize("name", LEFT_EARLY)
def test_a_restart_after_a_break_does_not_either(name):
    def second_epoch(kills):
        with loader_of(LEFT_EARLY[name](), MP(2, "fork"), max_restarts=1) as loader:
            list(islice(loader, 100))
            time.sleep(0.2 * kills)
            items = iter(loader)
            head = list(islice(items, 1000))
            if kills:
                os.kill(worker_pids(loader)[1], signal.SIGKILL)
            return [*head, *items]

    assert second_epoch(kills=True) == second_epoch(kills=False)


@pytest.mark.soak
def test_a_mixture_whose_surplus_is_dropped_does_not_depend_on_the_speed_of_reading():
    def run(rank):
        def make(pause=0.0):
            sources = {W(300 + 900 * rank).sharding_filter(): 1, W(200).map(str).sharding_filter(): 1}
            pipe = SampleMultiplexer(sources, seed=3).map(lambda item: time.sleep(pause) or item)
            return loader_of(pipe, SEQ(DI(), MP(2, "fork")))

        with make() as fast, make(0.001) as slow:
            assert [list(fast) for _ in range(3)] == [list(slow) for _ in range(3)]
        assert_resumes(make)

    on_ranks(run)


def test_new_workers_go_on_counting_epochs_after_an_error_that_the_script_caught():
    def run(rank):
        with loader_of(
            ShufflesByEpoch(6000).sharding_filter(), SEQ(DI(), MP(2, "fork")), uneven_ranks="keep"
        ) as loader:
            list(loader)
            items = iter(loader)
            next(items)
            if rank == 0:
                os.kill(worker_pids(loader)[0], signal.SIGKILL)
                with pytest.raises(WorkerError):
                    [time.sleep(0.001) for _ in items]
            return list(loader)

    first, second = on_ranks(run)
    assert sorted(first + second) == list(range(6000))


@pytest.mark.parametrize("make_pipe", [lambda: Seeded(sharded(200)), lambda: sharded(200).map(Counter())])
def test_state_is_seen_whatever_its_name_or_place(make_pipe):
    assert_resumes(lambda: loader_of(make_pipe(), MP(2, "fork")))


def test_a_stage_whose_set_seed_is_never_called_resumes():
    class Shuffles(IterDataPipe):
        def __init__(self):
            self.generator = random.Random(0)

        def set_seed(self, seed):
            self.generator.seed(seed)
            return self

        def __iter__(self):
            yield from self.generator.sample(range(200), 200)

    assert_resumes(lambda: loader_of(Shuffles(), None, seed=None))


@pytest.mark.parametrize(
    "source",
    [lambda: SampleMultiplexer({W(5000): 1, W(5000).map(str): 1}, seed=2), lambda: W(70).shuffle().cycle()],
)
def test_dispatch_with_workers_that_stop_early_does_not_depend_on_timing(source):
    def make(pause=0.0):
        return loader_of(
            dispatched(source()).map(lambda item: time.sleep(pause) or item).header(60), MP(2, "fork")
        )

    with make() as fast, make(0.002) as slow:
        assert [list(fast) for _ in range(3)] == [list(slow) for _ in range(3)]
    assert_resumes(make)


def epochs_after_a_kill(make, killed_at, limit=None):
    """The rest of an epoch in which a worker is killed, and the epoch after it."""
    with make(max_restarts=1) as loader:
        items = iter(loader)
        head = list(islice(items, killed_at or 0))
        if killed_at:
            os.kill(worker_pids(loader)[0], signal.SIGKILL)
            time.sleep(0.3)  # The next item then finds it dead.
        return [head + list(islice(items, limit and limit - len(head))), list(loader)]


def test_a_dispatcher_that_remembers_is_read_to_its_end_for_workers_that_had_ended():
    def make(**options):
        pipe = dispatched(SampleMultiplexer({W(300): 1, W(300).map(str): 1}, seed=2))
        return loader_of(pipe.batch(10).map(list), MP(2, "fork"), **options)

    with make() as loader:
        first, state, second = list(loader), loader.state_dict(include_datapipe=False), list(loader)
    with make() as loader:
        loader.load_state_dict(state)
        assert list(loader) == second
    assert epochs_after_a_kill(make, len(first)) == [first, second]


def test_a_break_after_a_restart_goes_back_among_the_items_that_the_dead_worker_had_sent():
    def make(**options):
        return loader_of(mixture_of_shards(), MP(1, "fork"), **options)

    assert epochs_after_a_kill(make, 5, limit=10) == epochs_after_a_kill(make, None, limit=10)


def test_a_change_just_after_a_break_is_made_again_by_a_resume():
    def make():
        return loader_of(CountsAtTheEnd(40).sharding_filter(), MP(2, "fork"))

    assert assert_resumes(make, first_epoch=40, position=5) == list(range(1, 41))


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_count_at_the_end_does_not_depend_on_whether_reading_ahead_had_reached_it(in_thread):
    def second_epoch(seconds):
        def slow_at_the_end(item):
            time.sleep(seconds * (item == 100))
            return item

        pipe = CountsAtTheEnd(101).map(slow_at_the_end).sharding_filter()
        with loader_of(pipe.prefetch(9) if in_thread else pipe, MP(1, "fork")) as loader:
            list(islice(loader, 100))
            return list(loader)

    assert second_epoch(0) == second_epoch(0.3)


def test_a_first_change_just_after_a_break_gives_a_warning(tmp_path):
    class Late:
        def __init__(self):
            self.seen = set()

        def __call__(self, item):
            if item >= 10:
                self.seen.add(item)
                (tmp_path / str(item)).touch()
            return item

    with loader_of(sharded(20).map(Late()), MP(1, "fork")) as loader:
        list(islice(loader, 10))
        wait_until((tmp_path / "11").exists)
        with pytest.warns(LoaderWarning, match="seen carries over .* state_dict"):
            iter(loader)


def test_a_number_that_first_changes_late_in_the_epoch_is_taken_back_too(tmp_path):
    class Late:
        count = 0

        def __call__(self, item):
            if item >= 8300:
                self.count += 1
                (tmp_path / str(item // 1000)).touch()
            return self.count

    with loader_of(sharded(10_000).map(Late()), MP(1, "fork", worker_prefetch_cnt=100)) as loader:
        list(islice(loader, 8400))
        wait_until((tmp_path / "9").exists)
        assert next(iter(loader)) == 100


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_that_is_read_again_starts_from_what_the_one_before_left_in_declared_states(workers):
    class LateSum:
        def __init__(self):
            self.total = 0

        def __call__(self, pair):
            self.total += pair[1] if pair[0] > 100 else 0
            return self.total, pair[1]

    def make():
        pipe = sharded(300).map(DeclaredCounter()).enumerate().map(LateSum())
        return loader_of(pipe, MP(workers, "fork"))

    with make() as loader:
        for limit in 10, None, 10, None:  # Only the whole epochs change the sum, which declares nothing.
            list(islice(loader, limit))
        items = iter(loader)
        next(items)
        state, expected = loader.state_dict(include_datapipe=False), list(items)
    with make() as loader:
        loader.load_state_dict(state)
        assert list(loader) == expected


def test_what_the_dispatcher_carries_does_not_depend_on_how_far_a_workers_thread_had_read():
    def second_epoch(before, after):
        pipe = dispatched(W(300).map(DeclaredCounter())).map(partial(delayed, before)).prefetch(30)
        with loader_of(pipe.map(partial(delayed, after)).header(5), MP(1, "fork")) as loader:
            list(loader)
            return list(loader)

    assert second_epoch(0, 0.02) == second_epoch(0.02, 0)


def test_workers_that_leave_dispatched_items_just_before_their_end_can_read_them_again():
    pipe = sharded(10).zip(dispatched(W(12))).cycle(2)
    with loader_of(pipe, MP(2, "fork")) as loader:
        assert list(loader) == [(item, item) for item in range(10)] * 2


def test_workers_that_leave_dispatched_items_early_go_on_with_the_next_and_say_so():
    loader = loader_of(dispatched(W(1000)).header(5).cycle(3), MP(2, "fork"))
    with loader, pytest.warns(LoaderWarning, match="gets the next items"):
        items = list(loader)
    assert items == [*range(10), *range(12, 22), *range(24, 34)]  # `header` reads one item too many.


def test_ranks_with_files_of_their_own_all_load_rank_zeros_state(tmp_path):
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        for name in range(80):
            (folder / f"{rank}-{name}").touch()

    def run(rank):
        pipe = FileLister(str(tmp_path / str(rank))).shuffle().sharding_filter()
        return assert_resumes(lambda: loader_of(pipe, MP(2, "fork")))

    assert [len(set(items)) for items in on_ranks(run)] == [80, 80]


def in_a_closure():
    seen = set()
    return lambda item: item % 700 not in seen and not seen.add(item % 700)


def in_a_global(item):
    return item % 700 not in SEEN and not SEEN.add(item % 700)


class InAnAttribute:
    def __init__(self):
        self.seen = set()

    def __call__(self, item):
        return item % 700 not in self.seen and not self.seen.add(item % 700)


@pytest.mark.parametrize("service", [lambda: None, lambda: MP(2, "fork")], ids=["none", "MP2"])
@pytest.mark.parametrize("make_filter", [in_a_closure, lambda: in_a_global, InAnAttribute])
def test_a_filter_that_drops_duplicates_resumes_exactly(make_filter, service):
    def make():
        SEEN.clear()
        return loader_of(W(3000).shuffle().sharding_filter().filter(make_filter()), service())

    with make() as loader:
        items = iter(loader)
        list(islice(items, 600))
        state, rest = loader.state_dict(include_datapipe=False), list(items)
    with make() as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest


def test_a_generator_that_each_pass_rewinds_costs_no_earlier_epochs():
    class Rewinds(IterDataPipe):
        def __init__(self):
            self.generator = random.Random()

        def __iter__(self):
            self.generator.seed(3)
            yield from self.generator.sample(range(200), 200)

    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert_resumes(lambda: loader_of(Rewinds().sharding_filter(), MP(2, "fork")))


def test_a_cache_that_a_stage_fills_by_itself_resumes():
    class Caches(IterDataPipe):
        def __init__(self, source):
            self.source, self.items = source, None

        def __iter__(self):
            if self.items is None:
                self.items = list(self.source)
            yield from self.items

    assert_resumes(lambda: loader_of(Caches(W(200).shuffle().sharding_filter()), MP(2, "fork")))


@pytest.mark.parametrize("service", [IP, lambda: MP(2, "fork")], ids=["IP", "MP2"])
def test_a_prefetch_in_one_branch_does_not_make_shufflers_swap_seeds(service):
    def make():
        other = IterableWrapper(range(4000, 8000)).shuffle().map(int)
        return loader_of(W(4000).shuffle().prefetch(1000).concat(other).sharding_filter(), service())

    assert sorted(assert_resumes(make, position=3000)) == list(range(8000))
    with make() as loader:
        first = list(loader)
        loader.seed(1)
        assert list(loader) == first


@pytest.mark.filterwarnings("ignore:.*torch.distributed:UserWarning")
@pytest.mark.parametrize("extra_keys", [0, 1, 3])
@pytest.mark.parametrize("seeding", ["torch", "loader"])
@pytest.mark.one_in(3)
def test_a_distributed_checkpoint_is_exact_with_a_seed_for_each_rank(seeding, extra_keys, tmp_path):
    def run(rank):
        def make():
            torch.manual_seed(100 + rank)
            return loader_of(
                W(120).shuffle().sharding_filter(), DI(), 7 + rank if seeding == "loader" else None
            )

        def everything(loader):
            return {**{f"a{key}": "x" * 99 for key in range(extra_keys)}, "data": loader.state_dict(False)}

        with make() as loader:
            list(loader)
            items = iter(loader)
            list(islice(items, 20))
            dcp.save(everything(loader), checkpoint_id=tmp_path)
            expected = [list(items), list(loader), list(loader)]
        with make() as loader:
            dcp.load(state := everything(loader), checkpoint_id=tmp_path)
            loader.load_state_dict(state["data"])
            if seeding == "loader":
                loader.seed(7 + rank)
            return [list(loader) for _ in range(3)] == expected

    assert on_ranks(run) == [True, True]


def test_an_endless_shuffle_before_the_sharder_gives_every_replica_the_same_passes():
    def run(rank):
        with SafeDataLoader2(
            W(40).shuffle().cycle().sharding_filter(), None, SEQ(DI(), MP(2, "fork"))
        ) as loader:
            assert {finding.rule for finding in loader.report.findings} == {
                "missing-batch",
                "missing-collate",
            }
            return list(islice(loader, 60))

    first, second = on_ranks(run)
    passes = [first[start : start + 20] + second[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(each) == list(range(40)) for each in passes)
    assert len(set(map(tuple, passes))) == 3
