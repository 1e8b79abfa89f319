"""Damaged, missing and flaky files, as the user of a loader meets them."""

import bz2
import gzip
import io
import lzma
import os
import random
import re
import tarfile
import warnings
import zipfile

import pytest
import rarfile
import requests
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader import LoaderWarning, SafeDataLoader2, audit

from torchdata.datapipes.iter import IterableWrapper

from tests.storage.archives import Forward, rar_bytes, samples, tar_bytes, write_shards, zip_bytes
from tests.storage.pipelines import epoch, key_of, keys, opened, read, resumed, saved_after, urls
from tests.support import MP

pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning", "ignore:Unable to extract files")

LINES = b"".join(b"%d\n" % number for number in range(5000))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def stop_at(path, size, zeroed):
    """As a stopped download leaves a file, which may have been given its full size first."""
    data = path.read_bytes()
    path.write_bytes(data[:size].ljust(len(data) * zeroed, b"\0"))


def second_damaged(stream):
    return stream + stream[:7] + bytes(40) + stream[47:]


def hiding_entries(archive):
    """The first entry of the central directory gets a very long comment."""
    length = archive.index(b"PK\x01\x02") + 32
    return archive[:length] + b"\xff\xff" + archive[length + 2 :]


def with_skips(pipe, service=None, **options):
    with SafeDataLoader2(pipe, reading_service=service, max_skipped=5, **options) as loader:
        return list(loader), list(loader.skipped)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_tar_that_is_cut_in_a_header_raises_with_its_name(tmp_path, workers):
    cut(write_shards(tmp_path) / "1.tar", 4 * 2048 + 100)
    with pytest.raises(tarfile.ReadError, match=rf"(?s){tmp_path}/1\.tar.*load_from_tar"):
        epoch(keys(opened(tmp_path)), MP(workers, "fork"))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("stream", [io.BytesIO, Forward])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:4200], lambda data: data[:4096] + bytes(512) + data[4608:]]
)
def test_damage_is_found_in_a_tar_that_no_opener_gave(stream, damage, optimize):
    data = damage(tar_bytes(samples(range(9))))
    pipe = IterableWrapper([data]).map(lambda data: ("a.tar", stream(data))).load_from_tar()
    with pytest.raises(tarfile.ReadError, match=r"the archive a\.tar is damaged"):
        epoch(pipe.map(read), optimize=optimize)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [0, 9 * 1024])
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_tar_that_stops_after_a_member_raises(tmp_path, workers, optimize, size, zeroed):
    stop_at(write_shards(tmp_path) / "1.tar", size, zeroed)
    with pytest.raises(tarfile.ReadError, match=r"1\.tar (is damaged|after member 0)"):
        epoch(keys(opened(tmp_path)), MP(workers, "fork"), optimize=optimize)


@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize(("size", "whole"), [(8 * 1024, 3), (9 * 1024, 4), (9 * 1024 + 514, 4)])
def test_a_tar_that_stops_is_skipped_without_half_a_sample(tmp_path, zeroed, size, whole):
    stop_at(write_shards(tmp_path) / "1.tar", size, zeroed)
    items, skipped = with_skips(keys(opened(tmp_path)))
    assert (items, len(skipped)) == ([*range(10 + whole), *range(20, 40)], 1)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("stream", [io.BytesIO, Forward])
@pytest.mark.parametrize("padding", [4, 20_000])
def test_xz_streams_may_be_padded(optimize, stream, padding):
    def source(name, data):
        padded = b"".join(lzma.compress(part) + bytes(padding) for part in (data[:3000], data[3000:]))
        return IterableWrapper([padded]).map(lambda data: (name, StreamWrapper(stream(data))))

    shard = source("a.tar.xz", tar_bytes(samples(range(9))))
    assert epoch(keys(shard), optimize=optimize) == list(range(9))
    lines = source("a.xz", LINES).decompress().readlines(return_path=False)
    assert epoch(lines, optimize=optimize) == LINES.split()


def closing_reader(pair):
    yield from pair[1]
    pair[1].close()


BIG_TAR = tar_bytes(samples(range(300)))
READERS = {
    "tar": (BIG_TAR, keys),
    "buffered tar": (BIG_TAR, lambda files: keys(files.prefetch(2))),
    "lines": (LINES, lambda files: files.readlines()),
    "buffered chunks": (LINES, lambda files: files.prefetch(2).read_from_stream(100)),
    "own code": (LINES, lambda files: files.flatmap(lambda pair: pair[1])),
    "own code that closes": (LINES, lambda files: files.flatmap(closing_reader)),
}


@pytest.mark.parametrize(("data", "stages"), READERS.values(), ids=READERS)
def test_a_file_that_is_overwritten_while_open_raises_and_a_replaced_one_does_not(tmp_path, data, stages):
    (folder := tmp_path / "data").mkdir()
    path, other = folder / "a", data.replace(b"txt2", b"txt3").replace(b"499", b"994")

    def run(change):
        path.write_bytes(data)
        os.utime(path, (1, 1))  # A coarse clock might not move before the change.
        with SafeDataLoader2(stages(opened(folder)), strictness="off") as loader:
            items = iter(loader)
            first = next(items)
            change()
            return [first, *items]

    whole = run(lambda: None)
    (tmp_path / "new").write_bytes(other)
    assert run(lambda: (tmp_path / "new").replace(path)) == run(lambda: path.chmod(0o600)) == whole
    with pytest.raises(OSError, match=f"{path} changed while it was being read"):
        run(lambda: path.write_bytes(other))


@pytest.mark.parametrize(
    ("name", "data", "stages", "error"),
    [
        ("a.gz", gzip.compress(LINES)[:-9], lambda pipe: pipe.decompress().readlines(), EOFError),
        ("a.gz", b"", lambda pipe: pipe.decompress().readlines(), EOFError),
        ("a.bz2", bz2.compress(LINES)[:-9], lambda pipe: pipe.load_from_bz2().readlines(), EOFError),
        ("a.xz", lzma.compress(LINES)[:-9], lambda pipe: pipe.load_from_xz().parse_csv(), EOFError),
        ("a.zip", zip_bytes(samples(range(9)))[:-30], lambda pipe: pipe.load_from_zip(), zipfile.BadZipFile),
        ("a.tar.gz", tar_bytes(samples(range(99)), "w:gz")[:-200], keys, EOFError),
        (
            "a.tar",
            tar_bytes(samples(range(9)))[:4200],
            lambda pipe: keys(pipe.decompress()),
            tarfile.ReadError,
        ),
        ("a.bz2", second_damaged(bz2.compress(LINES)), lambda pipe: pipe.decompress().readlines(), EOFError),
        ("a.xz", second_damaged(lzma.compress(LINES)), lambda pipe: pipe.decompress().readlines(), EOFError),
        (
            "a.zip",
            hiding_entries(zip_bytes(samples(range(9)))),
            lambda pipe: pipe.load_from_zip(),
            zipfile.BadZipFile,
        ),
        (
            "a.bz2",
            bz2.compress(LINES) + b"X" + bz2.compress(LINES)[1:],
            lambda pipe: pipe.decompress().readlines(),
            EOFError,
        ),
        ("a.json", b'{"a": ', lambda pipe: pipe.parse_json_files(), ValueError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_damaged_file_is_silently_short(tmp_path, name, data, stages, error):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(error, match=re.escape(str(tmp_path / name))):
        epoch(stages(opened(tmp_path)))
    with pytest.raises(error):
        epoch(stages(opened(tmp_path)), optimize=False)


@pytest.fixture
def rar_names(tmp_path, monkeypatch):
    monkeypatch.setattr(rarfile, "tool_setup", lambda: None)  # Only compressed members need a program.
    return opened(tmp_path).load_from_rar().map(lambda member: member[0][-8:])


@pytest.mark.parametrize("optimize", [True, False])
def test_a_rar_that_is_cut_anywhere_raises(tmp_path, rar_names, optimize):
    members = samples(range(1))
    whole = rar_bytes(members)
    for size in range(len(whole)):
        (tmp_path / "a.rar").write_bytes(whole[:size])
        with pytest.raises(rarfile.Error, match=r"a\.rar" if optimize or size > 7 else None):
            epoch(rar_names, optimize=optimize)
    (tmp_path / "a.rar").write_bytes(whole)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert epoch(rar_names, optimize=optimize) == ["0000.cls", "0000.txt"]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"2.txt", b"2.TXT")])
def test_a_damaged_rar_loses_only_its_rest(tmp_path, rar_names, damage):
    members = samples(range(3))
    (tmp_path / "a.rar").write_bytes(damage(rar_bytes(members)))
    (tmp_path / "b.rar").write_bytes(rar_bytes(members))
    items, skipped = with_skips(rar_names)
    assert items == [name for name, _ in members[:-1] + members]
    assert ["a.rar" in each.origin for each in skipped] == [True]


def test_rar_members_are_read_and_resumed(tmp_path, rar_names):
    members = samples(range(9))
    (tmp_path / "a.rar").write_bytes(rar_bytes(members))
    pipe = opened(tmp_path).load_from_rar().map(lambda member: member[1].read())
    first, state = saved_after(17, pipe)
    assert first + resumed(state, pipe) == [data for _, data in members]


def not_17(value):
    return 1 / (int(value) - 17)


def test_origins_of_samples_members_and_lines(tmp_path, server):
    server.files = {"a.tar": tar_bytes(samples(range(30))), "a.txt": LINES}
    (tmp_path / "a.csv").write_bytes(b"id\n" + LINES)
    members = urls(server, ["a.tar"]).read_from_http().load_from_tar().map(read)
    cases = {
        f"{server.url('a.tar')}/0017": members.webdataset().map(key_of),
        f"{server.url('a.tar')}/0017.cls": members.map(lambda pair: pair[1][3:] if b"cls" in pair[1] else 0),
        f"{server.url('a.txt')} line 18": urls(server, ["a.txt"])
        .read_from_http()
        .readlines(return_path=False),
        f"{tmp_path}/a.csv line 19": opened(tmp_path).parse_csv_as_dict().map(lambda row: row["id"]),
    }
    for origin, pipe in cases.items():
        with pytest.raises(ZeroDivisionError, match=re.escape(origin) + "\n"):
            epoch(pipe.shuffle(buffer_size=50).map(not_17))


@pytest.mark.parametrize(
    ("size", "whole"),
    [
        (4 * 2048 + 514, 4),
        (4 * 2048 + 400, 4),
        (4 * 2048 + 50, 3),
        (4 * 2048 + 1100, 4),
        (4 * 2048 + 1538, 4),
        (0, 0),
    ],
)
def test_a_damaged_shard_loses_its_rest_and_never_half_a_sample(tmp_path, size, whole):
    cut(write_shards(tmp_path) / "1.tar", size)
    items, (skipped,) = with_skips(keys(opened(tmp_path)))
    assert items == [*range(10 + whole), *range(20, 40)]
    assert (skipped.stage, str(tmp_path / "1.tar") in skipped.origin) == ("load_from_tar", True)


def test_a_missing_shard_costs_its_neighbours_nothing(tmp_path):
    paths = sorted(map(str, write_shards(tmp_path).iterdir()))
    (tmp_path / "1.tar").unlink()
    items, (skipped,) = with_skips(keys(IterableWrapper(paths).sharding_filter().open_files("b")))
    assert (items, skipped.origin) == ([*range(10), *range(20, 40)], paths[1])


BETWEEN = {
    "nothing": lambda pipe: pipe,
    "prefetch": lambda pipe: pipe.prefetch(8),
    "threads": lambda pipe: pipe.threadpool_map(tuple, scheduled_tasks=8),
}


@pytest.mark.parametrize("bad", ["0000.cls", "0004.txt", "0009.txt", "0010.cls", "0039.txt"])
@pytest.mark.parametrize("between", BETWEEN)
def test_a_bad_member_takes_its_whole_sample_along(tmp_path, bad, between):
    def decode(member):
        assert not member[0].endswith(bad)
        return read(member)

    members = opened(write_shards(tmp_path)).load_from_tar().map(decode)
    items, skipped = with_skips(BETWEEN[between](members).webdataset().map(key_of))
    assert (items, len(skipped)) == ([key for key in range(40) if key != int(bad[:4])], 1)


@pytest.mark.parametrize("size", [4 * 2048 + 514, 4 * 2048 + 50])
@pytest.mark.parametrize("resume", ["auto", "replay"])
def test_a_resume_skips_the_same_after_the_shard_was_mended(tmp_path, size, resume):
    cut(write_shards(tmp_path) / "1.tar", size)
    pipe = keys(opened(tmp_path)).shuffle(buffer_size=8)
    whole = epoch(pipe, max_skipped=1)
    first, state = saved_after(15, pipe, max_skipped=1)
    write_shards(tmp_path)
    assert first + resumed(state, pipe, max_skipped=1, resume=resume) == whole


@pytest.mark.parametrize("reader", ["read_from_http", "open_files_by_fsspec"])
def test_flaky_storage_changes_neither_samples_nor_draws(server, reader):
    if "fsspec" in reader:
        pytest.importorskip("aiohttp")
    server.files = {
        f"{shard}.tar": tar_bytes(samples(range(shard * 50, shard * 50 + 50))) for shard in range(2)
    }
    shards = urls(server).read_from_http() if "http" in reader else urls(server).open_files_by_fsspec("rb")
    pipe = keys(shards).map(lambda key: (key, random.random()))
    # fsspec's event loop does not survive a fork, and other tests have started it here.
    service = None if "fsspec" in reader else MP(2, "fork")
    with SafeDataLoader2(pipe, reading_service=service, retries=3) as loader:
        loader.seed(0)
        random.seed(0)
        steady = list(loader)
        server.faults.update({"0.tar": [503, ("cut", 30_000), 429], "1.tar": [("reset", 777), ("cut", 9000)]})
        loader.seed(0)
        random.seed(0)
        assert list(loader) == steady
    assert not any(server.faults.values())


def test_a_cut_gzip_response_is_noticed_through_fsspec(server):
    pytest.importorskip("aiohttp")
    server.files, server.compresses, server.tells_length = {"a": LINES}, True, False
    files = urls(server).open_files_by_fsspec("rb")
    assert epoch(files.read_from_stream()) == [(server.url("a"), LINES)]
    server.faults["a"] = [("cut", 3000)] * 9  # fsspec also sends requests only to learn the size.
    with pytest.raises(ConnectionError, match="was cut"):
        epoch(files.readlines())
    server.faults["a"] = [("cut", 3000)] * 4
    assert epoch(files.readlines(return_path=False), retries=3) == LINES.split()
    assert not server.faults["a"]


def test_the_last_failure_is_an_error_or_a_skip(server):
    server.files = {"0.tar": tar_bytes(samples(range(5))), "1.tar": tar_bytes(samples(range(5, 10)))}
    server.faults["0.tar"] = [503] * 6
    pipe = keys(urls(server).read_from_http())
    with pytest.raises(requests.HTTPError, match=f"{server.url('0.tar')} after 3 attempts"):
        epoch(pipe, retries=2)
    items, (skipped,) = with_skips(pipe, retries=2)
    assert (items, skipped.origin) == (list(range(5, 10)), server.url("0.tar"))
    assert len(server.requests) == 7


def test_the_audit_does_not_pass_a_cut_tar(tmp_path):
    cut(write_shards(tmp_path) / "1.tar", 4 * 2048 + 100)
    report = audit(keys(opened(tmp_path)), epochs=1)
    assert not report.ok
    assert "1.tar" in str(report)
