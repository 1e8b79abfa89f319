import gzip
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.storage.tar import TarReader

from tests.storage.archives import Forward, samples, tar_bytes

PATH = "data/../shard.tar"


def on_disk(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return open(file.name, "rb")


STREAMS = [io.BytesIO, Forward, on_disk]


def reader(data, stream=io.BytesIO, **arguments):
    return TarReader(PATH, StreamWrapper(stream(data)), **arguments)


def contents(members):
    return [(path, stream.read()) for path, stream in members]


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return [
            (os.path.normpath(os.path.join(PATH, info.name)), archive.extractfile(info).read())
            for info in archive
            if info.isfile()
        ]


@st.composite
def archives(draw):
    format = draw(st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
    parts = st.one_of(
        st.sampled_from(["", ".", "..", "a.b", "x" * 70, "\udcff"]), st.text("aé .\\=\n", max_size=9)
    )
    members = []
    for _ in range(draw(st.integers(0, 6))):
        info = tarfile.TarInfo("/".join(draw(st.lists(parts, min_size=1, max_size=4))))
        info.type = draw(st.sampled_from([b"0", b"0", b"0", b"0", b"\0", b"1", b"2", b"5", b"7", b"Z"]))
        info.mtime, info.uid = draw(st.sampled_from([(0, 0), (1.5, 0), (0, 8**8)]))
        info.linkname = draw(st.sampled_from(["", "", "l" * 120]))
        size = draw(st.sampled_from([0, 1, 511, 512, 513, 65_536, 70_000, 140_000]))
        size *= info.type in b"07Z" or (info.type == b"\0" and not info.name.endswith("/"))
        info.pax_headers = draw(st.sampled_from([{}, {}, {"size": str(size)}, {"OTHER.key": "a\n=b"}]))
        try:
            info.tobuf(format)
        except ValueError:
            continue
        members.append((info, draw(st.randoms(use_true_random=True)).randbytes(size)))
    shared = draw(st.sampled_from([None, None, {"comment": "c"}, {"path": "same"}])) if members else None
    return tar_bytes(members, draw(st.sampled_from(["w", "w", "w:gz"])), format, pax_headers=shared)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(archives(), st.sampled_from(STREAMS))
def test_the_members_are_those_of_tarfile_from_any_offset(data, stream):
    expected = by_tarfile(data)
    whole, found, offsets = reader(data, stream), [], []
    for path, member in whole:
        found.append((path, member.read()))
        offsets.append(whole.offset)
    assert found == expected
    for done, offset in enumerate(offsets, 1):
        assert contents(reader(data, stream, offset=offset)) == expected[done:]


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_each_compression_is_found_or_named(stream, compression):
    data = tar_bytes(samples(range(3)), f"w:{compression}")
    for mode in ("r", "r:*", "r|*", f"r:{compression}", f"r|{compression}"):
        assert contents(reader(data, stream, mode=mode)) == by_tarfile(data)
    with pytest.raises(tarfile.ReadError):
        list(reader(data, stream, mode="r:" if compression else "r:gz"))


@pytest.mark.parametrize("format", ["gnu", "posix", "v7"])
def test_archives_by_gnu_tar_with_a_sparse_file(tmp_path, format):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    for name, size in ("large", 300_000), ("small", 20_000):
        with open(tmp_path / name, "wb") as file:
            file.seek(size)
            file.write(b"end")
    sparse = [] if format == "v7" else ["--sparse"]
    data = subprocess.check_output(["tar", "-c", f"--format={format}", *sparse, "-C", tmp_path, "."])
    for stream in STREAMS:
        assert contents(reader(data, stream)) == by_tarfile(data)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_no_cut_is_silent(stream, format):
    data = tar_bytes([("é", b"a" * 600), ("b", b""), ("c", b"c" * 70_000), ("d", b"d")], format=format)
    whole = reader(data)
    ends = [whole.offset for _ in whole]
    for cut in sorted({*range(0, 4200, 128), *(end + step for end in ends for step in (-1, 0, 1)), 40_000}):
        with pytest.raises(tarfile.ReadError, match=r"shard\.tar is damaged"):
            list(reader(data[:cut], stream))


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("size", [10, 3000, 70_000])
def test_a_zeroed_tail_is_damage_and_no_zeroed_member_is_given(stream, size):
    data = tar_bytes([(f"{number}", b"x" * size) for number in range(2 + 150_000 // (size + 1000))])
    for start in range(0, len(data) // 2 + 1, len(data) // 46):
        given = []
        with pytest.raises(tarfile.ReadError, match=r"shard\.tar is damaged"):
            given.extend(member.read() for _, member in reader(data[:start].ljust(len(data), b"\0"), stream))
        assert set(given) <= {b"x" * size}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("blocks", [1, 7, 20, 64, 126, 4096])
def test_padding_to_a_record_is_not_damage(stream, blocks):
    data = tar_bytes([("a", b"a"), ("b", bytes(512))])[: 2048 + 1024]
    padded = data + bytes(-len(data) % (blocks * 512))
    assert contents(reader(padded, stream)) == by_tarfile(data)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_a_signature_after_the_archive_is_ignored_and_another_archive_is_named(stream, mode):
    data = tar_bytes(samples(range(3)), mode)
    assert contents(reader(data + b"signed by someone" * 3, stream)) == by_tarfile(data)
    with pytest.raises(tarfile.ReadError, match=r"concatenated, as by `cat a\.tar b\.tar`"):
        list(reader(data + data, stream))


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("damage", [b"x", b"\xff" * 512, bytes(512), bytes(4096)], ids=len)
def test_a_damaged_header_is_not_the_end(stream, damage):
    data = bytearray(tar_bytes(samples(range(9))))
    data[4096 : 4096 + len(damage)] = damage
    members = iter(reader(bytes(data), stream))
    assert contents(next(members) for _ in range(4)) == by_tarfile(bytes(data))
    with pytest.raises(tarfile.ReadError, match="at byte 4096"):
        next(members)


@pytest.mark.parametrize("stream", STREAMS)
def test_the_checksum_of_a_compressed_archive_is_verified(stream):
    data = gzip.compress(tar_bytes(samples(range(3))), compresslevel=0)
    with pytest.raises(gzip.BadGzipFile, match="CRC"):
        list(reader(data.replace(b"txt1", b"txt7"), stream))


def test_an_empty_archive_is_whole():
    assert list(reader(tar_bytes([]))) == []


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_member_is_a_stream_that_outlives_the_reading(size):
    data = b"ab\ncd" + bytes(size)
    archive = StreamWrapper(on_disk(tar_bytes([("a", data), ("b", b"")])))
    (path, member), _ = TarReader("x.tar", archive)
    archive.autoclose()
    assert isinstance(member, StreamWrapper)
    assert (path, member.name, member.parent_stream) == ("x.tar/a", "x.tar/a", archive)
    assert (member.peek(1)[:1], member.readline(), member.tell()) == (b"a", b"ab\n", 3)
    assert (member.seekable(), member.writable(), member.seek(0)) == (True, False, 0)
    assert b"".join(member) == data
    member.close()
    assert member.closed
    assert archive.closed
    with pytest.raises(ValueError, match="closed"):
        member.read()


@pytest.mark.parametrize("stream", STREAMS)
def test_a_huge_member_is_not_read_into_memory(stream):
    members = reader(tar_bytes([("huge", bytes(10 << 20)), ("b", b"b")]), stream)
    tracemalloc.start()
    try:
        assert [member.read(1) for _, member in members] == [b"\0", b"b"]
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_members_that_are_all_zeros_are_data(stream, format, mode):
    sizes = [1, 512, 5000, 130_560, 65_536, 1536] * 9
    data = tar_bytes([(f"é{number}", bytes(size)) for number, size in enumerate(sizes)], mode, format)
    assert contents(reader(data, stream)) == by_tarfile(data)
