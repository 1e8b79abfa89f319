"""The index is made once, is found again, and follows the files."""

import itertools
import os
import pickle
import shutil

import numpy as np
import pytest

from safeloader import LoaderWarning, SafeDataLoader2, SafeLoaderError, StateError, from_files
from safeloader.cli import main
from safeloader.sources.files.index import NAME

from tests.files.shards import MAIN_SUFFIXES, epoch_of, loader_of, numbers, write, write_all
from tests.support import DI, MP, in_processes, on_ranks, soak


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.name != NAME)


def test_it_is_made_once_in_parallel_and_holds_blocks(data, server, cache):
    write_all(data, "jsonl", [20_000] * 4, padding=0)
    server.latency = 0.005
    assert len(from_files(f"{server.url}/*.jsonl")) == 80_000
    assert size_of(data) <= server.take_bytes() < size_of(data) + 2000
    assert server.most_active > 1
    assert len(from_files(f"{server.url}/00{{1..3}}.jsonl")) == 60_000
    assert server.take_bytes() == 0
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 8000


def test_parquet_needs_only_its_footers(data, server):
    write_all(data, "parquet", [100], padding=4000, group=50)
    assert len(from_files(f"{server.url}/000.parquet")) == 100
    footer = int.from_bytes((data / "000.parquet").read_bytes()[-8:-4], "little") + 8
    assert min(start for _, start, length in server.sent if length) == size_of(data) - footer


@pytest.mark.parametrize("has_group", [True, False])
def test_it_is_made_once_for_the_whole_job(data, server, tmp_path, has_group):
    write_all(data, "tar", [20] * 40)
    server.latency = 0.01

    def count(rank):  # Ranks may be on other hosts, with caches of their own.
        return len(from_files(f"{server.url}/{{000..039}}.tar", cache_dir=tmp_path / str(rank * has_group)))

    assert (on_ranks(count) if has_group else in_processes(*[lambda: count(0)] * 2)) == [800, 800]
    assert server.take_bytes() == size_of(data)


def test_ranks_with_other_files_raise_before_the_first_batch(data):
    write_all(data, "jsonl", [10] * 3)

    def run(rank):
        pipe = from_files([data / "000.jsonl", data / f"00{1 + rank}.jsonl"])
        with SafeDataLoader2(pipe, reading_service=DI()) as loader, pytest.raises(SafeLoaderError) as caught:
            next(iter(loader))
        return str(caught.value)

    for message in on_ranks(run):
        assert "from_files" in message
        assert "002.jsonl" in message


def test_one_rank_may_index_alone(data):
    pattern = write_all(data, "tar", [5, 5])
    assert on_ranks(lambda rank: rank or len(from_files(pattern))) == [10, 1]


@pytest.mark.soak
def test_slow_indexing_shows_a_bar_and_is_no_timeout(data, server, capfd):
    write_all(data, "jsonl", [5])
    with loader_of(from_files(f"{server.url}/000.jsonl"), 1, timeout=2) as loader:
        assert len(numbers(loader)) == 5
        write_all(data, "jsonl", [7])
        server.faults["000.jsonl"] = [503] * 5  # The waits between these take over 3 s.
        assert len(numbers(loader)) == 7
    assert "Indexing" in capfd.readouterr().err


@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
def test_the_command_writes_an_index_that_serves_copies_too(data, server, tmp_path, capsys, suffix):
    pattern = write_all(data, suffix, [150, 50], padding=2000, group=100)
    for name in f"000.{suffix}", f"001.{suffix}":
        assert main(["index", str(data / name), "--cache-dir", str(tmp_path / "another")]) == 0
    assert capsys.readouterr().out.splitlines()[1] == f"{data / NAME}: 50 samples in 1 file"
    remote = from_files(f"{server.url}/*.{suffix}", shuffle=True)
    assert sum(length for name, _, length in server.sent if name.endswith(suffix)) <= 2 * 4096
    assert epoch_of(remote) == epoch_of(from_files(pattern, shuffle=True))
    assert len(from_files(data / "*")) == 200


def test_an_index_beside_the_data_is_not_trusted_for_a_changed_file(data, tmp_path):
    (data / "a.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    assert main(["index", str(data / "a.jsonl"), "--cache-dir", str(tmp_path / "another")]) == 0
    (data / "a.jsonl").write_text('{"id":          3}\n\n')
    shutil.copytree(data, tmp_path / "copy")
    assert numbers(from_files(data / "a.jsonl")) == numbers(from_files(tmp_path / "copy" / "a.jsonl")) == [3]


def test_the_command_reports_what_is_wrong(data, server, capsys):
    (data / "a.jsonl").write_text("[]")
    assert main(["index", str(data / "*")]) == 1
    assert main(["index", str(data / "*.tar")]) == main(["index", f"{server.url}/a.jsonl"]) == 2
    lines = capsys.readouterr().err.splitlines()
    for line, text in zip(lines, ["JSON array", "No file matches", "Cannot write beside"], strict=True):
        assert text in line


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("how", ["pickle", "pickled array", "cut"])
def test_a_damaged_index_runs_no_code_and_is_made_again(data, cache, how):
    pattern, trap = write_all(data, "jsonl", [9]), MakesFolder(str(data / "ran"))
    assert main(["index", pattern]) == 0
    for path in data / NAME, *cache.rglob("*.npz"):
        if how == "pickled array":
            np.savez(path, header=np.array([trap]), blocks=np.array([trap]))
        else:
            path.write_bytes(pickle.dumps(trap) if how == "pickle" else path.read_bytes()[:200])
    with pytest.warns(LoaderWarning, match="is ignored"):
        assert numbers(from_files(pattern)) == list(range(9))
    assert not (data / "ran").exists()


def test_a_cache_that_cannot_be_written_is_only_slower(data):
    pattern = write_all(data, "jsonl", [9])
    with pytest.warns(LoaderWarning, match="cannot be kept"):
        assert len(from_files(pattern, cache_dir=data / "000.jsonl" / "cache")) == 9


@pytest.mark.parametrize("method", [None, "fork", soak("spawn")])
def test_a_changed_file_is_indexed_again_between_epochs(data, method):
    pipe = from_files(write_all(data, "tar", [10, 10]), shuffle=True)
    with SafeDataLoader2(pipe, reading_service=method and MP(2, method)) as loader:
        for size in 10, 35, 35, 2:
            write(data / "001.tar", range(10, 10 + size))
            assert sorted(numbers(loader)) == list(range(10 + size))
            assert len(loader) == 10 + size


def test_a_file_that_changes_in_mid_epoch_is_an_error(data):
    with loader_of(from_files(write_all(data, "jsonl", [100]))) as loader:
        samples = iter(loader)
        next(samples)
        (data / "000.jsonl").write_text((data / "000.jsonl").read_text().replace("7", "8"))
        with pytest.raises(OSError, match=r"000\.jsonl has changed"):
            list(samples)


def state_after(pattern, count, workers=0):
    with loader_of(from_files(pattern, shuffle=True), workers) as loader:
        assert list(itertools.islice(loader, count))
        return loader.state_dict(include_datapipe=False)


def resumed(pattern, state, workers=0):
    with loader_of(from_files(pattern, shuffle=True), workers, seed=None) as loader:
        loader.load_state_dict(state)
        return numbers(loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"002": range(50, 60)}, r"002\.jsonl is not as it was"),  # The size is the same.
        ({"001": range(3), "003": range(3)}, "Several files"),
        ({"new": range(3)}, r"new\.jsonl was not there"),
        ({"new": range(3), "newer": range(3)}, r"There are 6 files like \S+000\.jsonl, and there were 4"),
    ],
)
def test_a_changed_file_is_a_state_error_in_mid_epoch(data, workers, changes, message):
    pattern = write_all(data, "jsonl", [10] * 4)
    state = state_after(pattern, 3, workers)
    for name, content in changes.items():
        write(data / f"{name}.jsonl", content)
    with pytest.raises(StateError, match=message):
        resumed(pattern, state, workers)


@pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_touched_file_or_a_change_between_epochs_is_no_error(data, workers):
    pattern = write_all(data, "jsonl", [10] * 4)
    within, between = state_after(pattern, 3, workers), state_after(pattern, None, workers)
    (data / "001.jsonl").touch()
    assert len(resumed(pattern, within, workers)) == 37
    write(data / "003.jsonl", range(30, 55))
    assert sorted(resumed(pattern, between, workers)) == list(range(55))
