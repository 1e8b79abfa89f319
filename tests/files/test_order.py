"""Every sample once, in equal shares, well mixed, and again after a resume."""

import itertools
import os
import random
import signal
import statistics
import tracemalloc
import zlib

import pytest
import torch
from torch.utils.data import DataLoader

from safeloader import LintError, SafeDataLoader2, Shuffle, StateError, audit, from_files, lint

from tests.files.shards import (
    MAIN_SUFFIXES,
    SUFFIXES,
    epoch_of,
    loader_of,
    number,
    numbers,
    share_of,
    write,
    write_all,
)
from tests.support import DI, MP, SEQ, on_ranks, soak, worker_pids

SIZES = [130, 1, 0, 57, 212]
ALL = list(range(400))


@pytest.fixture
def small_blocks(monkeypatch):
    """So that small files have many pieces and windows, as large ones do."""
    for name in "formats.BLOCK_BYTES", "formats._BATCH_BYTES", "order.BLOCK_BYTES":
        monkeypatch.setattr(f"safeloader.sources.files.{name}", 300)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_without_shuffle_the_order_is_the_files(data, suffix):
    pipe = from_files(write_all(data, suffix, SIZES))
    assert (len(pipe), numbers(pipe), epoch_of(pipe)) == (400, ALL, ALL)


@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
def test_one_file_feeds_64_streams(data, suffix):
    pipe = from_files(write_all(data, suffix, [650]), shuffle=True)
    shares = [numbers(share_of(pipe, 64, stream)) for stream in range(64)]
    assert list(map(len, shares)) == [11] * 10 + [10] * 54
    assert sorted(itertools.chain(*shares)) == list(range(650))


@pytest.mark.parametrize("seed", range(12))
def test_random_files_are_divided_exactly(data, seed, small_blocks):
    rng, total = random.Random(seed), 0
    for shard in range(rng.randint(1, 8)):
        size, path = rng.choice([0, 1, 3, 40, 150]), data / f"{shard}.{rng.choice(SUFFIXES)}"
        write(path, range(total, total := total + size), rng.choice([2, 900]), rng.choice([1, 7, 1000]))
    pipe, streams = from_files(data / "*", shuffle=seed % 3 > 0), rng.choice([1, 2, 7, 33])
    shares = [numbers(share_of(pipe, streams, stream, seed)) for stream in range(streams)]
    assert list(map(len, shares)) == [len(range(stream, total, streams)) for stream in range(streams)]
    assert sorted(itertools.chain(*shares)) == list(range(total))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("workers", "seed"), [(0, None), (0, 1), (3, None)])
def test_each_epoch_has_a_new_order_and_the_stated_length(data, workers, seed, optimize):
    pipe = from_files(write_all(data, "jsonl", SIZES), shuffle=True).map(number).batch(7)
    with loader_of(pipe, workers, seed, optimize=optimize) as loader:
        first, second = list(loader), list(loader)
        assert len(loader) == len(first) == 58
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == ALL


def test_the_order_is_frozen_since_saved_positions_depend_on_it(data, small_blocks):
    for shard, suffix in enumerate(["tar", "jsonl", "jsonl.gz"]):
        write(data / f"{shard}.{suffix}", range(shard * 300, shard * 300 + 300))
    order = numbers(share_of(from_files(data / "*", shuffle=True), 2, 1, seed=2**63 + 5))
    assert zlib.crc32(repr(order).encode()) == 2160645596


def test_other_loaders_and_start_methods_deliver_every_sample(data):
    pipe = from_files(write_all(data, "tar", SIZES), shuffle=True)
    assert sorted(numbers(DataLoader(pipe, batch_size=None, num_workers=2, shuffle=True))) == ALL
    with SafeDataLoader2(pipe, reading_service=MP(2, "forkserver")) as loader:
        loader.seed(0)
        assert numbers(loader) == epoch_of(pipe, 2)
    assert epoch_of(pipe, datapipe_adapter_fn=Shuffle(False)) == ALL


def test_ranks_get_equal_shares(data):
    pattern = write_all(data, "parquet", SIZES)

    def run(rank):
        torch.manual_seed(rank)
        pipe = from_files(pattern, shuffle=True)
        with SafeDataLoader2(pipe, reading_service=SEQ(DI(), MP(2, "fork"))) as loader:
            return len(loader), numbers(loader)

    lengths, shares = zip(*on_ranks(run), strict=True)
    assert lengths == tuple(map(len, shares)) == (200, 200)
    assert sorted(itertools.chain(*shares)) == ALL


@pytest.mark.parametrize("workers", [0, 2])
def test_each_pass_of_a_cycle_is_a_new_permutation(data, workers):
    order = epoch_of(from_files(write_all(data, "jsonl", SIZES), shuffle=True).cycle(3), workers)
    passes = [order[start : start + 400] for start in (0, 400, 800)]
    assert [sorted(each) for each in passes] == [ALL] * 3
    assert len({frozenset(each[:40:2]) for each in passes}) == 3


@pytest.mark.parametrize(("suffix", "streams"), [("tar", 8), ("jsonl", 16), ("parquet", 8), ("jsonl.gz", 2)])
def test_a_batch_spans_many_of_64_sorted_shards(data, suffix, streams):
    pipe = from_files(write_all(data, suffix, [100] * 64), shuffle=True)
    batches = [batch for batch in share_of(pipe, streams, 1).map(number).batch(64) if len(batch) == 64]
    assert min(len({each // 100 for each in batch}) for batch in batches) >= 16


def test_large_compressed_shards_are_mixed_too(data, small_blocks):
    pipe = from_files(write_all(data, "jsonl.gz", [100] * 64), shuffle=True)
    spans = [len({each // 100 for each in batch}) for batch in share_of(pipe, 1, 0).map(number).batch(64)]
    assert statistics.mean(spans) >= 24


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_memory_is_bounded_by_the_window(data, suffix, monkeypatch):
    for name in "formats.BLOCK_BYTES", "formats._BATCH_BYTES", "order.BLOCK_BYTES":
        monkeypatch.setattr(f"safeloader.sources.files.{name}", 20_000)
    pattern = write_all(data, suffix, [2000], padding=10_000)
    from_files(write_all(data, "ndjson", [1]))  # For the imports.
    tracemalloc.start()
    try:
        assert sum(1 for _ in from_files(pattern, shuffle=True)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000  # Of 20 MB.
    finally:
        tracemalloc.stop()


def saved_at(pipe, workers, count, **options):
    """A state from the second epoch, the rest of that epoch, and the next one."""
    with loader_of(pipe, workers, **options) as loader:
        list(loader)
        samples = iter(loader)
        assert len(list(itertools.islice(samples, count))) == count
        return loader.state_dict(include_datapipe=False), numbers(samples), numbers(loader)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
@pytest.mark.parametrize(("workers", "count"), [(0, 1), (0, 400), (0, 700), (2, 399), (2, 777)])
def test_a_resume_is_exact(data, suffix, workers, count, small_blocks):
    pipe = from_files(write_all(data, suffix, SIZES), shuffle=True).cycle(2)
    state, rest, following = saved_at(pipe, workers, count)
    with loader_of(pipe, workers, seed=None) as loader:
        loader.load_state_dict(state)
        assert (numbers(loader), numbers(loader)) == (rest, following)


@pytest.mark.parametrize("options", [{"optimize": False}, {"seed": None}, {"resume": "replay", "seed": None}])
def test_a_resume_is_exact_without_a_seed_or_a_seek(data, options):
    pipe = from_files(write_all(data, "jsonl", SIZES), shuffle=True).cycle(2)
    state, rest, _ = saved_at(pipe, 0, 300, **options)
    torch.manual_seed(torch.initial_seed() + 1)
    with loader_of(pipe, **options | {"seed": None}) as loader:
        loader.load_state_dict(state)
        assert numbers(loader) == rest


@pytest.mark.parametrize("workers", [0, soak(1), 3])
def test_a_resume_on_other_workers_and_under_another_root(data, workers):
    state, rest, _ = saved_at(from_files(write_all(data, "tar", SIZES), shuffle=True), 2, 123)
    pipe = from_files(data.rename(data.with_name("moved")) / "*.tar", shuffle=True)
    with SafeDataLoader2(pipe, reading_service=MP(workers, "fork")) as loader:
        loader.load_state_dict(state)
        assert numbers(loader) == rest


@pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
def test_a_worker_that_is_killed_is_replaced_at_its_position(data):
    pipe = from_files(write_all(data, "jsonl.gz", [2000] * 4), shuffle=True).cycle(3)
    with loader_of(pipe, 2, max_restarts=1) as loader:
        samples = iter(loader)
        first = numbers(itertools.islice(samples, 1000))
        os.kill(worker_pids(loader)[1], signal.SIGKILL)
        assert first + numbers(samples) == epoch_of(pipe, 2)


def test_a_state_can_bring_its_pipe(data):
    with loader_of(from_files(write_all(data, "jsonl", SIZES), shuffle=True)) as loader:
        samples = iter(loader)
        next(samples)
        state, rest = loader.state_dict(), numbers(samples)
    with SafeDataLoader2.from_state(state, None) as loader:
        assert numbers(loader) == rest


@pytest.mark.parametrize("arguments", [{"shuffle": False}, {"shuffle": True, "columns": ["id"]}])
def test_other_arguments_are_another_pipeline(data, arguments):
    pattern = write_all(data, "jsonl", SIZES)
    state, *_ = saved_at(from_files(pattern, shuffle=True), 0, 5)
    with loader_of(from_files(pattern, **arguments)) as loader, pytest.raises(StateError, match="from_files"):
        loader.load_state_dict(state)


def test_the_lint_speaks_of_from_files(data):
    pattern = write_all(data, "jsonl", SIZES)

    def found(pipe):
        report = lint(pipe.batch(4).collate(), MP(2))
        assert "FileReader" not in str(report)
        return {finding.rule: finding.hint for finding in report.findings}

    assert (
        found(from_files(pattern, shuffle=True)) == found(from_files(pattern, shuffle=True).shuffle()) == {}
    )
    assert found(from_files(pattern)) == {"missing-shuffle": "for training, pass shuffle=True to from_files"}
    assert found(from_files(pattern).shuffle()) == {
        "shuffle-after-sharding": "pass shuffle=True to from_files"
    }
    with pytest.raises(LintError, match="have passed from_files already"):
        loader_of(from_files(pattern).sharding_filter(), 2)


def test_the_audit_finds_nothing(data):
    report = audit(
        from_files(write_all(data, "tar", SIZES), shuffle=True).map(number).batch(8), MP(2, "fork")
    )
    assert report.ok, str(report)
