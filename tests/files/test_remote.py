"""Over HTTP and from S3: what is fetched, faults, and the disk cache."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import fsspec
import pytest

from safeloader import StateError, from_files
from safeloader.cli import main
from safeloader.sources.files.access import RangeCache

from tests.files.shards import (
    MAIN_SUFFIXES,
    SUFFIXES,
    epoch_of,
    loader_of,
    numbers,
    share_of,
    write,
    write_all,
)
from tests.files.test_index import size_of
from tests.support import FORK, in_processes, wait_until


def served(data, server, suffix, sizes, padding=200, **options):
    """The pipe, once the requests for its index have been forgotten."""
    write_all(data, suffix, sizes, padding=padding)
    pipe = from_files(f"{server.url}/{{000..{len(sizes) - 1:03}}}.{suffix}", shuffle=True, **options)
    server.take_bytes()
    return pipe


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_byte_is_fetched_about_once_in_the_local_order(data, server, cache, suffix):
    pipe = served(data, server, suffix, [100] * 6)
    server.latency, server.most_active = 0.02, 0
    assert epoch_of(pipe, 2) == epoch_of(from_files(data / "*", shuffle=True), 2)
    assert 0.9 < server.take_bytes() / size_of(data) < 1.2
    assert server.most_active > 2
    assert not (cache / "data").exists()


def test_nothing_is_fetched_before_the_first_sample_and_the_next_blocks_after_it(data, server):
    samples = iter(served(data, server, "jsonl", [100] * 16))
    assert not server.sent
    next(samples)
    wait_until(lambda: len(server.sent) >= 60)
    assert server.take_bytes() < size_of(data) / 3


def test_any_file_system_of_fsspec_works_and_no_thread_is_left(data):
    write_all(data, "jsonl", [300] * 2)
    folder = f"memory://{data.parent.name}"
    fsspec.filesystem("memory").put(f"{data}/", folder, recursive=True)
    pipe, threads = from_files(f"{folder}/*.jsonl", shuffle=True), threading.active_count()
    assert epoch_of(pipe) == epoch_of(from_files(data / "*", shuffle=True))
    with loader_of(pipe) as loader:
        next(iter(loader))
        assert threading.active_count() > threads
    wait_until(lambda: threading.active_count() <= threads)


def test_parquet_reads_no_other_columns(data, server):
    write_all(data, "parquet", [2000], padding=200, group=250)
    pipe = from_files(f"{server.url}/000.parquet", shuffle=True, columns=["id"])
    assert sorted(epoch_of(pipe)) == list(range(2000))
    assert server.take_bytes() < size_of(data) / 10


def test_a_compressed_file_is_read_by_as_few_streams_as_possible(data, server):
    pipe = served(data, server, "jsonl.gz", [50] * 8)
    for stream in range(4):
        list(share_of(pipe, 4, stream))
    assert len(server.sent) == 8


@pytest.mark.parametrize("lacks", ["ranges", "heads", "etags", "ranges lengths heads etags"])
@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
def test_a_plain_server_works(data, server, suffix, lacks):
    vars(server).update(dict.fromkeys(lacks.split(), False))
    assert sorted(epoch_of(served(data, server, suffix, [50, 0, 50]))) == list(range(100))
    assert suffix == "parquet" or server.take_bytes() < 1.1 * size_of(data)


def test_a_signed_url_keeps_its_query_out_of_messages_and_the_cache(data, server, cache):
    (data / "a.jsonl").write_text('{"id": 0}\nbad')
    with pytest.raises(ValueError, match=r"a\.jsonl line 2") as caught:
        epoch_of(from_files(f"{server.url}/a.jsonl?signature=secret/*"))
    assert "secret" not in str(caught.value)
    assert not any(b"secret" in path.read_bytes() for path in cache.rglob("*.npz"))


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(0, 0), (2, 2), (2, 1)])
@pytest.mark.parametrize("count", [500, 2500])
@pytest.mark.filterwarnings("ignore:The state was saved on")
def test_a_resume_fetches_only_its_windows(data, server, saved_on, resumed_on, count):
    pipe = served(data, server, "jsonl", [100] * 32)
    with loader_of(from_files(data / "*", shuffle=True), saved_on) as loader:
        samples = iter(loader)
        list(itertools.islice(samples, count))
        state, rest = loader.state_dict(include_datapipe=False), numbers(samples)
    with loader_of(pipe, resumed_on, seed=None) as loader:
        loader.load_state_dict(state)
        assert numbers(loader) == rest
    # A window is an eighth of a share, and a mark follows within 32 items of its start.
    assert server.take_bytes() / size_of(data) < len(rest) / 3200 + 1 / 8 + 0.05


@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
@pytest.mark.parametrize("fault", [503, "cut"])
def test_retries(data, server, suffix, fault):
    server.faults[f"000.{suffix}"] = [fault]  # While it is indexed.
    pipe = served(data, server, suffix, [20, 20])
    server.faults[f"001.{suffix}"] = [fault, fault]
    assert sorted(epoch_of(pipe, retries=2)) == list(range(40))
    server.faults[f"001.{suffix}"] = [fault]
    with pytest.raises(Exception, match=f"001.{suffix}"):
        epoch_of(pipe)


@pytest.mark.parametrize("count", [1, 150, 300])
def test_a_file_that_fails_is_one_skip_and_stays_skipped_in_a_resume(data, server, count):
    pipe = served(data, server, "tar", [100] * 4)
    with loader_of(pipe, max_skipped=1) as loader:
        samples = iter(loader)
        server.faults["002.tar"] = [404] * 100
        first = numbers(itertools.islice(samples, count))
        state, rest = loader.state_dict(include_datapipe=False), numbers(samples)
        assert [skip.origin for skip in loader.skipped] == [f"{server.url}/002.tar"]
    assert sorted(first + rest) == [*range(200), *range(300, 400)]
    server.faults.clear()
    with loader_of(pipe, seed=None, max_skipped=1) as loader:
        loader.load_state_dict(state)
        resumed = numbers(loader)
        assert resumed == rest if loader.skipped else sorted(first + resumed) == list(range(400))


def test_two_versions_of_a_file_are_never_joined(data, server):
    with loader_of(served(data, server, "jsonl", [100] * 8)) as loader:
        samples = iter(loader)
        next(samples)
        (data / "003.jsonl").write_text((data / "003.jsonl").read_text().replace("7", "8"))
        with pytest.raises(OSError, match=r"003\.jsonl has changed"):
            list(samples)


@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
def test_the_cache_serves_other_processes_and_epochs(data, server, suffix):
    pipe = served(data, server, suffix, [50] * 4, cache_bytes=10**8)
    for seed in range(2):
        assert sorted(epoch_of(pipe, 2, seed=seed)) == list(range(200))
        assert bool(server.take_bytes()) == (seed == 0)
    write(data / f"000.{suffix}", range(200, 250), padding=200)
    assert sorted(epoch_of(pipe, 2)) == list(range(50, 250))


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.name != "size")


def test_the_cache_keeps_to_its_limit(data, server, cache):
    pipe = served(data, server, "tar", [50] * 4, cache_bytes=50_000)
    assert sorted(epoch_of(pipe, 2)) == list(range(200))
    assert 40_000 < cached_bytes(cache / "data") <= 50_000


def test_the_cache_evicts_what_was_used_longest_ago(data):
    cache = RangeCache(str(data), 350)
    for key in "abc":
        cache.put(key, key.encode() * 100)
    assert cache.get("a", 100) == b"a" * 100
    cache.put("d", b"d" * 100)
    cache.put("too large", bytes(351))
    assert [key for key in "abcd" if cache.get(key, 100)] == ["a", "c", "d"]


def test_the_cache_survives_writers_that_are_killed(data):
    size = 1 << 18
    cache = RangeCache(str(data), 5 * size)

    def fill(started):
        for count in itertools.count():
            cache.put(str(count % 9), bytes([count % 9]) * size)
            started.value = 1

    for turn in range(8):
        started = FORK.RawValue("b")
        writers = [FORK.Process(target=fill, args=(started,), daemon=True) for _ in range(2)]
        for writer in writers:
            writer.start()
        wait_until(lambda started=started: started.value)
        time.sleep(turn / 1000)
        for writer in writers:
            os.kill(writer.pid, signal.SIGKILL)
            writer.join()
        assert cached_bytes(data) <= 5 * size
        assert all(cache.get(str(key), size) in (None, bytes([key]) * size) for key in range(9))
    cache.put("last", bytes(size))
    assert cache.get("last", size) == bytes(size)


@pytest.fixture
def s3(monkeypatch):
    """The settings for a moto server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    settings = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)

    def is_up():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as moto:
        try:
            wait_until(is_up, 60)
            yield
        finally:
            moto.kill()


@pytest.mark.soak
def test_a_job_on_s3(data, s3, tmp_path):
    def job():
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("data")
        for shard in range(35):  # Enough for one listing to replace a request for each.
            path = data / f"{shard:02}.{MAIN_SUFFIXES[shard % 4]}"
            write(path, range(3 * shard, 3 * shard + 3))
            bucket.put_file(str(path), f"data/set/{path.name}")
        assert main(["index", "s3://data/set/*", "--cache-dir", str(tmp_path / "another")]) == 0
        assert bucket.exists("data/set/_safeloader_index.npz")
        assert numbers(from_files("s3://data/set/{00..04..4}.tar")) == [0, 1, 2, 12, 13, 14]

        with loader_of(from_files("s3://data/set/*", shuffle=True), 2) as loader:
            samples = iter(loader)
            first = numbers(itertools.islice(samples, 40))
            state, rest = loader.state_dict(include_datapipe=False), numbers(samples)
            assert first + rest == epoch_of(from_files(data / "*", shuffle=True), 2)
            loader.load_state_dict(state)
            assert numbers(loader) == rest
            bucket.pipe_file("data/set/01.jsonl", b'{"id": 999}')
            assert sorted(numbers(loader)) == [0, 1, 2, *range(6, 105), 999]
            loader.load_state_dict(state)
            with pytest.raises(StateError, match=r"s3://data/set/01\.jsonl is not as it was"):
                list(loader)

    in_processes(job, seconds=100)
