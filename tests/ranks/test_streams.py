"""`num_streams`: the same items on any cluster. The oracle is one rank with that many workers."""

import os
import random
import time
import warnings
from itertools import chain, islice

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from safeloader import (
    ConfigError,
    LintError,
    LoaderWarning,
    RankError,
    SafeDataLoader2,
    WorkerError,
    from_dataset,
)
from safeloader.ranks.group import Ranks

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer

from tests.pipelines import CountsEpochs, Jitter, ragged_shard
from tests.support import DI, IP, MP, SEQ, InMainProcess, SelfSharding, W, dispatched, on_ranks, sharded, soak

pytestmark = pytest.mark.filterwarnings(
    "ignore::safeloader.LintWarning", "error::safeloader.LoaderWarning", "ignore:Skipped|.*carries over from"
)


def augment(item):
    return item, random.random(), torch.rand(()).item(), np.random.rand()


class ShufflesInPlace(IterDataPipe):
    def __init__(self):
        self.rows = list(range(20_000))

    def __iter__(self):
        self.rows.sort()
        random.shuffle(self.rows)
        yield from self.rows[:90]


PIPELINES = {
    "batches": lambda: W(200).shuffle().sharding_filter().map(augment).batch(3).map(list),
    "ragged": lambda: W(23).shuffle().sharding_filter().flatmap(ragged_shard).map(augment),
    "prefetched": lambda: sharded(90).shuffle(buffer_size=5).map(augment).prefetch(4),
    "carried": lambda: (
        SampleMultiplexer({W(40): 1, W(40).map(str): 1}, seed=1).sharding_filter().map(Jitter())
    ),
    "in place": lambda: ShufflesInPlace().sharding_filter(),
    "dataset": lambda: from_dataset(list(range(90)), shuffle=True).map(augment),
    "by worker": lambda: SelfSharding().map(augment),
}


def service_for(workers):
    local = MP(workers, "fork") if workers else None
    return (SEQ(DI(), local) if local else DI()) if dist.is_initialized() else local


def loader_of(pipe, workers, **options):
    loader = SafeDataLoader2(pipe, reading_service=service_for(workers), **options)
    loader.seed(7)
    return loader


def oracle(pipe, streams, epochs=2, **options):
    with loader_of(pipe, streams, **options) as loader:
        return [list(loader) for _ in range(epochs)]


def on_cluster(workers, function):
    """`function(workers)` on a rank for each of those numbers."""
    if len(workers) == 1:
        return [function(workers[0])]
    return on_ranks(lambda rank: function(workers[rank]), len(workers))


def interleaved(ranks):
    return list(chain.from_iterable(zip(*ranks, strict=True)))


def whole_steps(items, ranks):
    return items[: len(items) - len(items) % ranks]


@pytest.mark.parametrize(
    "workers",
    [[0], [2], [1, 2], soak([1]), soak([4]), soak([6]), soak([0, 0]), soak([2, 0, 1]), soak([1, 0, 0, 4])],
    ids=str,
)
def test_every_cluster_delivers_what_one_rank_with_that_many_workers_does(workers):
    def read(count):
        found = {}
        for name, make in PIPELINES.items():
            with loader_of(make(), count, num_streams=6) as loader:
                found[name] = [list(loader) for _ in range(2)]
        return found

    ranks = on_cluster(workers, read)
    for name, make in PIPELINES.items():
        for epoch, expected in enumerate(oracle(make(), 6)):
            assert interleaved(each[name][epoch] for each in ranks) == whole_steps(expected, len(workers)), (
                name
            )


def test_spawned_workers_deliver_the_same():
    with SafeDataLoader2(PIPELINES["batches"](), None, MP(1, "spawn"), num_streams=3) as loader:
        loader.seed(7)
        assert [list(loader)] == oracle(PIPELINES["batches"](), 3, epochs=1)


@pytest.mark.parametrize("name", [*list(PIPELINES)[:2], *map(soak, list(PIPELINES)[2:6])])
def test_a_checkpoint_moves_between_clusters_any_number_of_times(name):
    def leg(state, steps):
        def read(workers):
            with loader_of(PIPELINES[name](), workers, num_streams=6) as loader:
                if state:
                    loader.load_state_dict(state)
                items = list(islice(loader, steps))
                following = None if steps else list(loader)
                return items, following, loader.state_dict(include_datapipe=False)

        return read

    state, items = None, []
    for workers, steps in ([2], 5), ([1, 0], 3), ([0], 2), ([1, 1, 1, 0], 2), ([2, 1], None):
        ranks = on_cluster(workers, leg(state, steps))
        items += interleaved(each[0] for each in ranks)
        state = ranks[0][2]
    first, second = oracle(PIPELINES[name](), 6)
    assert items == first[:21] + whole_steps(first[21:], 2)
    assert interleaved(each[1] for each in ranks) == whole_steps(second, 2)


@pytest.mark.parametrize(
    "pipe", [CountsEpochs(sharded(30)), PIPELINES["carried"]()], ids=["counter", "generators"]
)
def test_what_stages_carry_moves_with_their_streams(pipe):
    def two_epochs(workers):
        with loader_of(pipe, workers, num_streams=4) as loader:
            list(loader), list(loader)
            return loader.state_dict(include_datapipe=False)

    state = on_cluster([1, 0, 2], two_epochs)[0]
    with loader_of(pipe, 2, num_streams=4) as loader:
        loader.load_state_dict(state)
        assert list(loader) == oracle(pipe, 4, epochs=3)[2]


def pid(item):
    return os.getpid()


def test_every_worker_is_used_up_to_the_number_of_streams():
    def pids(workers):
        with loader_of(sharded(100).map(pid), workers, num_streams=5) as loader:
            return set(loader)

    assert pids(0) == {os.getpid()}
    assert len(pids(3)) == 3
    assert len(set.union(*on_cluster([1, 4], pids))) == 5
    with pytest.warns(LoaderWarning, match="6 workers for num_streams=5") as said:
        assert len(pids(6)) == 5
    assert [each.category for each in said].count(LoaderWarning) == 1


def test_no_item_passes_between_ranks_that_divide_the_streams(monkeypatch):
    pipe = sharded(40).cycle().map(augment)
    with loader_of(pipe, 0, num_streams=4) as loader:
        items = iter(loader)
        list(islice(items, 5))
        state, expected = loader.state_dict(include_datapipe=False), list(islice(items, 400))
    monkeypatch.delattr(Ranks, "pass_around")

    def read(workers):
        with loader_of(pipe, workers, num_streams=4) as loader:
            loader.load_state_dict(state)
            return list(islice(loader, 200))

    assert interleaved(on_cluster([1, 0], read)) == expected


def test_the_length_counts_streams():
    def lengths(workers):
        with loader_of(sharded(103).batch(4), workers, num_streams=7) as loader:
            return len(loader), len(list(loader))

    assert on_cluster([2], lengths) == [(28, 28)]
    assert on_cluster([0, 1, 1], lengths) == [(9, 9)] * 3


def test_hooks_and_the_worker_info_see_the_stream():
    def add_number(pipe, info, seeds):
        return pipe.map(lambda item: (item, info.worker_id, info.num_workers, get_worker_info().id))

    for service in MP(2, "fork", worker_reset_fn=add_number), IP(reset_fn=add_number):
        with SafeDataLoader2(SelfSharding(), None, service, num_streams=4) as loader:
            assert list(loader) == [(item, item % 4, 4, item % 4) for item in range(12)]
    assert get_worker_info() is None


def test_streams_in_the_main_process_leave_the_scripts_generators_alone():
    with loader_of(PIPELINES["batches"](), 0, num_streams=3) as loader:
        before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        list(loader)
        assert (
            random.getstate(),
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
        ) == before


class AsksForRank(IterDataPipe):
    def __iter__(self):
        yield dist.get_rank()


@pytest.mark.parametrize(
    ("pipe", "options", "text"),
    [
        (dispatched(W(9)), {}, "sharding_round_robin_dispatch"),
        (InMainProcess(sharded(9)), {}, "InMainProcess runs in the main process"),
        (AsksForRank().sharding_filter(), {}, "AsksForRank looks up its rank"),
        (sharded(9).prefetch(2), {"optimize": False}, "prefetch"),
        (sharded(9), {"uneven_ranks": "keep"}, "keep"),
        (sharded(9), {"num_streams": 0}, "whole number"),
        (sharded(9), {"num_streams": 10**9}, "limit"),
    ],
)
def test_what_cannot_be_cut_into_streams_is_refused(pipe, options, text):
    with pytest.raises(ConfigError, match=text):
        SafeDataLoader2(pipe, **{"num_streams": 2, **options})


def test_the_lint_and_the_checks_count_streams():
    with pytest.raises(LintError, match="8 times"):
        SafeDataLoader2(W(100), num_streams=8)

    def read(workers):
        paths = IterableWrapper([f"/data/{index}" for index in range(20 + dist.get_rank())])
        with (
            loader_of(paths.sharding_filter(), workers, num_streams=4) as loader,
            pytest.raises(LintError) as caught,
        ):
            iter(loader)
        return str(caught.value)

    assert all("20 entries on stream 0 and 21 on stream 1" in each for each in on_cluster([0, 2], read))


def fails_on_some(item):
    return item // (item % 25 != 7)


def test_skips_move_with_their_streams_and_share_one_budget():
    pipe = sharded(100).map(fails_on_some)
    (expected,) = oracle(pipe, 4, epochs=1, max_skipped=4)
    with loader_of(pipe, 2, num_streams=4, max_skipped=4) as loader:
        start = list(islice(loader, 40))
        state = loader.state_dict(include_datapipe=False)

    def rest(workers, budget=4):
        with loader_of(pipe, workers, num_streams=4, max_skipped=budget) as loader:
            loader.load_state_dict(state)
            return list(loader), len(loader.skipped)

    ranks = on_cluster([0, 1], rest)
    assert start + interleaved(items for items, _ in ranks) == expected
    assert sum(count for _, count in ranks) == 4
    with pytest.raises(ZeroDivisionError, match="max_skipped=3 is used up"):
        rest(0, 3)


def test_a_dead_worker_is_one_restart_for_all_its_streams():
    pipe = W(60_000).shuffle().sharding_filter().map(lambda item: (item, random.random()))
    before = set(psutil.Process().children())

    def kill_a_worker():
        max(set(psutil.Process().children()) - before, key=lambda each: each.pid).kill()

    (expected,) = oracle(pipe, 6, epochs=1)
    with loader_of(pipe, 2, num_streams=6, max_restarts=1) as loader:
        items = iter(loader)
        got = list(islice(items, 100))
        kill_a_worker()
        with pytest.warns(LoaderWarning, match="restart 1 of 1"):
            got += islice(items, 30_000)
        kill_a_worker()
        with pytest.raises(WorkerError, match="used up"):
            list(items)
    assert got == expected[: len(got)]


def test_the_first_item_does_not_wait_for_the_other_streams(tmp_path):
    def wait_for_the_script(item):
        while item and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return item

    with loader_of(sharded(128).map(wait_for_the_script), 1, num_streams=64, timeout=30) as loader:
        items = iter(loader)
        assert next(items) == 0
        (tmp_path / "go").touch()
        assert list(items) == list(range(1, 128))


def test_large_items_of_many_streams_arrive_whole(leaves_nothing):
    pipe = sharded(96).map(lambda item: torch.full((1 << 20,), item, dtype=torch.uint8))
    for workers in 0, 1:
        with loader_of(pipe, workers, num_streams=16) as loader:
            assert [(item.min().item(), item.max().item()) for item in loader] == [(n, n) for n in range(96)]


class AddsInPlace(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.rows[index] += 1
        return index


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_writing_to_an_array_that_streams_share_is_warned_of(zeros):
    pipe = from_dataset(AddsInPlace(zeros((400, 500))))
    loader = SafeDataLoader2(pipe, None, MP(1, "fork"), num_streams=3)
    with loader, pytest.warns(LoaderWarning, match=r"changes .*\.rows, which all the streams in one process"):
        list(loader)
    with SafeDataLoader2(pipe, None, MP(2, "fork"), num_streams=2) as loader:
        assert len(list(loader)) == 400


def test_another_number_of_streams_takes_effect_in_the_next_epoch():
    pipe = PIPELINES["batches"]()
    with loader_of(pipe, 1, num_streams=3) as loader:
        start = list(islice(loader, 10))
        state = loader.state_dict(include_datapipe=False)
    for options in {"num_streams": 2}, {}:
        with loader_of(pipe, 2, **options) as loader:
            loader.load_state_dict(state)
            with pytest.warns(LoaderWarning, match="num_streams=3.*next epoch"):
                assert [start + list(loader)] == oracle(pipe, 3, epochs=1)
            assert list(loader) == oracle(pipe, 2)[1]


def test_a_resume_on_another_cluster_starts_exactly_num_workers():
    pipe = PIPELINES["batches"]()

    def save(workers):
        with loader_of(pipe, workers) as loader:
            items = iter(loader)
            list(islice(items, 3))
            return loader.state_dict(include_datapipe=False), list(items)

    ranks = on_cluster([2, 2, 2], save)
    for workers in 0, 1, 7:
        before = set(psutil.Process().children())
        with loader_of(pipe, workers) as loader:
            loader.load_state_dict(ranks[0][0])
            with pytest.warns(LoaderWarning, match="3 ranks with 2 workers"):
                assert whole_steps(list(loader), 3) == interleaved(rest for _, rest in ranks)
            assert len(set(psutil.Process().children()) - before) == workers


ENDLESS = W(500).sharding_filter().cycle().filter(lambda item: True)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_pipeline_goes_on_in_the_next_epoch(workers):
    with loader_of(ENDLESS, workers, epoch_length=100) as loader:
        first = list(loader)
        loader.seed(1)
        second = list(islice(loader, 30))
        between = loader.state_dict(include_datapipe=False)
        third = list(loader)
        after = loader.state_dict(include_datapipe=False)
        assert first + second + third == list(range(230))
        assert [after["safeloader"][key] for key in ("epoch", "delivered", "finished")] == [2, 100, True]
        loader.seed(1)
        assert list(loader) == first
    for state, start, end in (between, 130, 200), (after, 230, 330):
        with loader_of(ENDLESS, workers, epoch_length=100) as loader:
            loader.load_state_dict(state)
            assert list(loader) == list(range(start, end))
            loader.seed(9)
            assert list(loader) == list(range(end, end + 100))


@pytest.mark.parametrize("streams", [None, 4])
def test_an_endless_pipeline_goes_on_across_clusters(streams):
    def epochs(state):
        def read(workers):
            with (
                warnings.catch_warnings(record=True) as said,
                loader_of(ENDLESS, workers, epoch_length=25, num_streams=streams) as loader,
            ):
                warnings.simplefilter("always")
                if state:
                    loader.load_state_dict(state)
                items = [*loader, *loader]
                return items, loader.state_dict(include_datapipe=False), [str(each.message) for each in said]

        return read

    state, items = None, []
    for workers in [1, 1], [1], [0, 1, 0]:
        ranks = on_cluster(workers, epochs(state))
        items += interleaved(each[0] for each in ranks)
        assert any("may be never" in text for text in ranks[0][2]) == bool(state and not streams)
        state = ranks[0][1]
    assert items == list(range(300))


def test_an_endless_pipeline_goes_on_after_an_error_and_has_a_budget_for_each_epoch(tmp_path):
    def fails_once(item):
        if item == 150 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            os._exit(1)
        return item

    with loader_of(ENDLESS.map(fails_once), 1, epoch_length=100) as loader:
        got = []
        with pytest.raises(WorkerError):
            got.extend(chain(loader, loader))
        got += loader
        assert got == list(range(len(got)))
    with loader_of(ENDLESS.map(fails_on_some), 1, epoch_length=48, max_skipped=2) as loader:
        for _ in range(3):
            with pytest.warns(LoaderWarning, match="Skipped"):
                list(loader)
            assert len(loader.skipped) == 2


@pytest.mark.parametrize(("length", "is_cut"), [(100, True), (500, False)])
def test_a_cut_pipeline_that_begins_alike_is_warned_of_once(length, is_cut):
    with (
        loader_of(sharded(500), 0, epoch_length=length) as loader,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        assert [list(loader) for _ in range(3)] == [list(range(length))] * 3
    assert ["same samples as the last" in str(each.message) for each in said] == [True] * is_cut


@pytest.mark.parametrize(("name", "values"), [("epoch_length", (10, 11)), ("uneven_ranks", ("drop", "keep"))])
def test_ranks_that_would_end_at_different_steps_are_refused(name, values):
    def start(rank):
        loader = SafeDataLoader2(W(100).sharding_filter(), reading_service=DI(), **{name: values[rank]})
        with loader, pytest.raises(RankError, match=f"rank 1 has .*{name}=.?{values[1]}"):
            iter(loader)

    on_ranks(start)
