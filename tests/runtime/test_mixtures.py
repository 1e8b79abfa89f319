"""Copies of a SampleMultiplexer before the sharder must begin every epoch at the same draw."""

import os
import signal
import warnings
from itertools import count, islice

import pytest

from safeloader import Lint, LintWarning, LoaderWarning, SafeDataLoader2, lint

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer

from tests.support import DI, MP, RANK_SERVICES, SEQ, W, dispatched, on_ranks, sharded, worker_pids

SIZE = 10_000  # More than the workers read ahead.
ALL = list(range(SIZE))
PER_SHARD = {"per-shard-operation": "off"}


def mixture():
    halves = W(SIZE // 2), IterableWrapper(range(SIZE // 2, SIZE))
    return SampleMultiplexer(dict.fromkeys(halves, 1), seed=1)


def after_a_break(loader):
    loader.seed(5)
    assert len(list(islice(loader, 3))) == 3
    return loader


def lopsided():
    """Rank 0 of 2 keeps a tenth of its share, so rank 1 is cut off early."""
    return mixture().enumerate().sharding_filter().filter(lambda pair: pair[0] % 2 == 1 or pair[0] % 20 == 0)


def assert_one_order(shares):
    """Numbered samples from several replicas: none twice, as if one replica had numbered them."""
    samples = [sample for share in shares for _, sample in share]
    assert len(samples) == len(set(samples)) > 0


@pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_epochs_after_a_break_are_whole_and_repeat_for_the_same_seed(method):
    runs = []
    for _ in range(2):
        with SafeDataLoader2(mixture().sharding_filter(), reading_service=MP(2, method)) as loader:
            runs.append([list(after_a_break(loader)), list(loader)])
    assert all(sorted(epoch) == ALL for epoch in runs[0])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("make_service", RANK_SERVICES.values(), ids=RANK_SERVICES)
def test_ranks_get_a_whole_epoch_after_a_break(make_service):
    def read(rank):
        with SafeDataLoader2(mixture().sharding_filter(), reading_service=make_service()) as loader:
            return list(after_a_break(loader))

    first, second = on_ranks(read)
    assert sorted(first + second) == ALL


def test_dispatchers_get_a_whole_epoch_after_a_break():
    def read(rank):
        pipe = dispatched(mixture().sharding_filter())
        with SafeDataLoader2(pipe, reading_service=SEQ(DI(), MP(2, "fork"))) as loader:
            return list(after_a_break(loader))

    first, second = on_ranks(read)
    assert sorted(first + second) == ALL


def test_a_stage_that_stops_the_copies_early_does_not_spoil_later_epochs():
    pipe = mixture().enumerate().sharding_filter().header(500)
    with SafeDataLoader2(pipe, reading_service=MP(2), rules=PER_SHARD) as loader:
        for _ in range(3):
            assert_one_order([list(loader)])


@pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
@pytest.mark.parametrize("make_service", [DI, lambda: SEQ(DI(), MP(1, "fork"))], ids=["DI", "DI+MP"])
def test_dropping_a_longer_ranks_items_spoils_neither_later_epochs_nor_a_resume(make_service):
    def read(rank):
        with SafeDataLoader2(lopsided(), reading_service=make_service(), uneven_ranks="drop") as loader:
            loader.seed(5)
            epochs = [list(loader), list(loader)]
            items = iter(loader)
            start, state = list(islice(items, 7)), loader.state_dict(include_datapipe=False)
            rest = list(items)
        with SafeDataLoader2(lopsided(), reading_service=make_service(), uneven_ranks="drop") as loader:
            loader.load_state_dict(state)
            assert list(loader) == rest
        return [*epochs, start + rest]

    for shares in zip(*on_ranks(read), strict=True):
        assert_one_order(shares)


@pytest.mark.parametrize("whole_epochs", [0, 1])
def test_a_resume_after_a_break_is_exact(whole_epochs):
    with SafeDataLoader2(mixture().sharding_filter(), reading_service=MP(2)) as loader:
        after_a_break(loader)
        for _ in range(whole_epochs):
            list(loader)
        items = iter(loader)
        start, state = list(islice(items, 101)), loader.state_dict()
        expected = [list(items), list(loader)]
    assert sorted(start + expected[0]) == ALL
    with SafeDataLoader2.from_state(state, MP(2)) as loader, warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert [list(loader), list(loader)] == expected


@pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
def test_a_resume_is_exact_when_only_one_ranks_worker_had_reached_the_end_at_the_break():
    def read(rank):
        def make():
            pipe = mixture().sharding_filter().header(5 if rank else SIZE)
            return SafeDataLoader2(
                pipe, reading_service=SEQ(DI(), MP(1, "fork")), rules=PER_SHARD, uneven_ranks="drop"
            )

        with make() as loader:
            items = iter(after_a_break(loader))
            next(items)
            state, rest = loader.state_dict(), list(items)
        with make() as loader:
            loader.load_state_dict(state)
            return list(loader) == rest and len(rest)

    assert on_ranks(read) == [4, 4]


def test_the_linter_warns_only_of_an_early_stop_that_the_loader_does_not_mend():
    def is_flagged(pipe):
        return any(each.rule == "unsynced-randomness" for each in lint(pipe, MP(2)).findings)

    pipe = mixture().sharding_filter().header(5)
    assert not is_flagged(pipe)
    assert is_flagged(pipe.cycle(2))
    with pytest.warns(LintWarning, match="unsynced-randomness"):
        DataLoader2(pipe, [Lint(MP(2), rules=PER_SHARD)], MP(2))


def test_a_worker_that_is_replaced_after_a_break_is_in_step():
    with SafeDataLoader2(mixture().sharding_filter(), reading_service=MP(2), max_restarts=1) as loader:
        items = iter(after_a_break(loader))
        start = list(islice(items, 10))
        os.kill(worker_pids(loader)[1], signal.SIGKILL)
        with pytest.warns(LoaderWarning, match="Replacing it"):
            assert sorted(start + list(items)) == ALL


def test_a_mixture_that_a_hook_seeds_keeps_the_hooks_order():
    def reseed(pipe, info, seeds):
        pipe.source_datapipe.random.seed(1)
        return pipe

    service = MP(2, "fork", worker_reset_fn=reseed)
    with SafeDataLoader2(mixture().sharding_filter(), reading_service=service) as loader:
        assert list(after_a_break(loader)) == list(mixture())


def test_a_hooks_seed_holds_also_for_a_copy_that_had_made_no_draw():
    def reseed(pipe, info, seeds):
        pipe.source_datapipe.random.seed(1)
        return W(0) if info.worker_id and next(epochs) == 0 else pipe

    epochs = count()
    service = MP(2, "fork", worker_reset_fn=reseed)
    with SafeDataLoader2(mixture().sharding_filter(), reading_service=service) as loader:
        assert list(after_a_break(loader)) == list(mixture())


def test_a_mixture_of_sharded_sources_is_never_reseeded():
    def mix():
        return SampleMultiplexer({sharded(31): 1, sharded(20).map(str): 1}, seed=1)

    with SafeDataLoader2(mix(), reading_service=MP(2)) as loader:
        epochs = [list(loader) for _ in range(3)]
    for index in range(2):
        alone = mix()
        for source, _ in alone.pipes_and_weights:
            getattr(source, "datapipe", source).apply_sharding(2, index)
        assert all(epoch[index:50:2] == list(alone)[:25] for epoch in epochs)
