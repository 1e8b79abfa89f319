"""The file stages give torchdata's items, and a resume enters their files at an offset."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import struct
import types

import pytest

from safeloader import SafeDataLoader2, StateError
from safeloader.engine.executor import _try_form
from safeloader.engine.nodes import form_of
from safeloader.graph.model import build_graph

from torchdata.datapipes.iter import FileLister, FSSpecFileLister, IterableWrapper
from torchdata.datapipes.iter.util import dataframemaker

from tests.storage.archives import samples, tar_bytes, write_shards, zip_bytes
from tests.storage.pipelines import epoch, keys, opened, read, resumed, saved_after, urls
from tests.support import MP

pytestmark = pytest.mark.filterwarnings("error::safeloader.LoaderWarning")

TEXT = "".join(["id,text\r\n", *(f'{row},"é\n{row}"\r\n' for row in range(30)), "\nlast,row"]).encode()
TAR = tar_bytes(samples(range(20)))


def tar(pipe):
    return pipe.load_from_tar().map(read)


# The suffix and content of each file, the mode to open it in, and the stages that read it.
FORMATS = {
    "tar": ("tar", TAR, "b", tar),
    "tar.gz": ("tar.gz", gzip.compress(TAR), "b", tar),
    "decompressed tar": ("tar.xz", lzma.compress(TAR), "b", lambda pipe: tar(pipe.decompress())),
    "tar in a tar": ("tar", tar_bytes([("a.tar", TAR)]), "b", lambda pipe: tar(pipe.load_from_tar())),
    "webdataset": ("tar", TAR, "b", lambda pipe: tar(pipe).webdataset()),
    "read in a buffer": ("tar", TAR, "b", lambda pipe: pipe.load_from_tar().shuffle(buffer_size=7).map(read)),
    "members": ("tar", TAR, "b", lambda pipe: pipe.load_from_tar().read_from_stream().webdataset()),
    "zip": (
        "zip",
        zip_bytes([("d/", b""), *samples(range(20))]),
        "b",
        lambda pipe: pipe.load_from_zip().map(read),
    ),
    "lines": ("txt", TEXT, "b", lambda pipe: pipe.readlines(skip_lines=2, decode=True)),
    "text lines": ("txt", TEXT, "t", lambda pipe: pipe.readlines(strip_newline=False, return_path=False)),
    "gzip lines": ("gz", gzip.compress(TEXT), "b", lambda pipe: pipe.decompress().readlines()),
    "bz2 lines": ("bz2", bz2.compress(TEXT), "b", lambda pipe: pipe.load_from_bz2().readlines()),
    "xz rows": ("xz", lzma.compress(TEXT), "b", lambda pipe: pipe.load_from_xz().parse_csv(as_tuple=True)),
    "rows": ("csv", TEXT, "t", lambda pipe: pipe.parse_csv(skip_lines=1, return_path=True)),
    "dict rows": ("csv", TEXT, "b", lambda pipe: pipe.parse_csv_as_dict()),
    "chunks": ("bin", TEXT, "b", lambda pipe: pipe.read_from_stream(9)),
    "json": (
        "json",
        json.dumps(list(range(30))).encode(),
        "t",
        lambda pipe: pipe.parse_json_files().flatmap(lambda pair: pair[1]),
    ),
}


def pipeline(name, folder):
    suffix, data, mode, stages = FORMATS[name]
    for number in range(3):
        (folder / f"{number}.{suffix}").write_bytes(data)
    return stages(opened(folder, mode))


def assert_resumes(pipe, counts=(2, 5, 18, 45), **options):
    whole = epoch(pipe, optimize=False, rules=options.get("rules"))
    assert epoch(pipe, **options) == whole
    for count in (*counts, len(whole) - 1, len(whole)):
        first, state = saved_after(count, pipe, **options)
        assert first + resumed(state, pipe, **options) == whole


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.one_in(3)
def test_local_files(tmp_path, name):
    pipe = pipeline(name, tmp_path)
    assert all(form_of(stage, _try_form) for stage in build_graph(pipe).stages)
    assert_resumes(pipe)


@pytest.mark.parametrize("name", ["webdataset", "tar.gz", "gzip lines", "chunks"])
@pytest.mark.parametrize("ranges", [True, False])
def test_http_files(server, name, ranges):
    suffix, data, _, stages = FORMATS[name]
    server.files, server.ranges = {f"{number}.{suffix}": data for number in range(2)}, ranges
    assert_resumes(stages(urls(server).read_from_http()), counts=[18])


@pytest.mark.parametrize("name", ["webdataset", "zip", "text lines", "dict rows"])
@pytest.mark.parametrize("retries", [0, 2])
def test_fsspec_files(tmp_path, name, retries):
    pipeline(name, tmp_path)
    _, _, mode, stages = FORMATS[name]
    files = FSSpecFileLister(f"file://{tmp_path}").sharding_filter().open_files_by_fsspec(f"r{mode}")
    assert_resumes(stages(files), counts=[18], retries=retries)


def test_tfrecords(tmp_path):
    pytest.importorskip("google.protobuf")
    # An example whose feature "n" is a list of one small integer. The reader ignores both checksums.
    records = (b"\x0a\x0c\x0a\x0a\x0a\x01n\x12\x05\x1a\x03\x0a\x01%c" % number for number in range(60))
    data = b"".join(struct.pack("<Q4x", len(record)) + record + bytes(4) for record in records)
    (tmp_path / "a.tfrecord").write_bytes(data)
    pipe = opened(tmp_path).load_from_tfrecord().map(lambda example: int(example["n"]))
    assert_resumes(pipe, counts=[18])
    (tmp_path / "a.tfrecord").write_bytes(data[:-7])
    with (
        pytest.warns(UserWarning, match="corrupted"),
        pytest.raises(RuntimeError, match=r"a\.tfrecord after record 59"),
    ):
        epoch(pipe)


def test_iopath_files(tmp_path):
    pytest.importorskip("iopath")
    files = IterableWrapper([str(write_shards(tmp_path))]).list_files_by_iopath().sharding_filter()
    assert_resumes(keys(files.open_files_by_iopath("rb")), counts=[18])


def test_parquet_row_groups(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    # torcharrow has no build for a current Python.
    torcharrow = types.SimpleNamespace(from_arrow=lambda table, dtype: table.to_pydict())
    monkeypatch.setattr(dataframemaker, "torcharrow", torcharrow)
    monkeypatch.setattr(dataframemaker, "parquet", parquet)
    parquet.write_table(arrow.table({"id": range(60)}), tmp_path / "a.parquet", row_group_size=2)
    assert_resumes(
        FileLister(str(tmp_path)).load_parquet_as_df(), counts=[5, 18], rules={"missing-dependency": "off"}
    )


@pytest.mark.parametrize("lines", [False, True])
def test_a_resume_asks_only_for_the_rest_of_the_open_shard(server, lines):
    for shard in range(4):
        rows = b"".join(b"%2047d\n" % key for key in range(shard * 100, shard * 100 + 100))
        server.files[str(shard)] = (
            rows if lines else tar_bytes(samples(range(shard * 100, shard * 100 + 100)))
        )
    shards = urls(server).read_from_http()
    pipe = (
        shards.readlines(return_path=False).map(int) if lines else shards.load_from_tar().map(read).batch(2)
    )
    first, state = saved_after(270, pipe)
    server.requests.clear()
    rest = resumed(state, pipe)
    requests = list(server.requests)
    assert first + rest == epoch(pipe)
    assert {name for name, _ in requests} == {"2", "3"}
    assert max(start for name, start in requests if name == "2") >= 56 * 2048


def augmented(key):
    return key, random.random()


def test_shards_with_workers_a_shuffle_and_an_augmentation(tmp_path):
    pipe = FileLister(str(write_shards(tmp_path, 6, 100))).shuffle().sharding_filter().open_files("b")
    pipe = keys(pipe).shuffle(buffer_size=20).map(augmented).batch(4)
    whole = epoch(pipe, MP(2, "fork"), optimize=False)
    first, state = saved_after(135, pipe, MP(2, "fork"))
    assert first + resumed(state, pipe, MP(2, "fork")) == whole


CHANGES = {
    "removed": (lambda folder: (folder / "3.tar").unlink(), r"3\.tar \(gone\)"),
    "added": (lambda folder: shutil.copy(folder / "0.tar", folder / "9.tar"), r"9\.tar \(new\)"),
    "renamed": (lambda folder: (folder / "0.tar").rename(folder / "00.tar"), r"/0\.tar \(gone\).*00\.tar"),
    "rewritten": (
        lambda folder: [
            path.write_bytes(path.read_bytes().replace(b"txt29", b"txt92")) for path in folder.iterdir()
        ],
        r"2\.tar has changed",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("workers", "resume"), [(0, "auto"), (0, "replay"), (2, "auto")])
def test_changed_files_are_refused_in_mid_epoch(tmp_path, change, workers, resume):
    pipe = keys(opened(write_shards(tmp_path)))
    _, state = saved_after(21, pipe, MP(workers, "fork"), resume=resume)
    CHANGES[change][0](tmp_path)
    with pytest.raises(StateError, match=CHANGES[change][1]):
        resumed(state, pipe, MP(workers, "fork"), resume=resume)


def test_a_long_list_is_named_by_its_folder(tmp_path):
    rng = random.Random(0)
    for folder in "ab":
        (tmp_path / folder).mkdir()
        for _ in range(200):
            (last := tmp_path / folder / rng.randbytes(16).hex()).touch()
    pipe = FileLister([str(tmp_path / "a"), str(tmp_path / "b")])
    _, state = saved_after(5, pipe)
    last.unlink()
    with pytest.raises(StateError, match=f"list of {tmp_path / 'b'} had 400 files and now has 399"):
        resumed(state, pipe)


def test_folders_that_come_from_a_stage_are_checked_too(tmp_path):
    pipe = IterableWrapper([write_shards(tmp_path)]).map(str).list_files()
    _, state = saved_after(2, pipe)
    (tmp_path / "0.tar").unlink()
    with pytest.raises(StateError, match=r"0\.tar \(gone\)"):
        resumed(state, pipe)


def test_a_shard_that_was_not_reached_may_change(tmp_path):
    pipe = keys(opened(write_shards(tmp_path)))
    _, state = saved_after(3, pipe, MP(1, "fork"))
    (tmp_path / "3.tar").write_bytes(tar_bytes(samples([99])))
    assert resumed(state, pipe, MP(1, "fork")) == [*range(3, 30), 99]


def test_the_same_files_under_another_root(tmp_path):
    _, state = saved_after(21, keys(opened(write_shards(tmp_path / "here"))))
    assert resumed(state, keys(opened(write_shards(tmp_path / "there")))) == list(range(21, 40))


def test_a_state_from_between_epochs_loads_on_another_list(tmp_path):
    pipe = keys(opened(write_shards(tmp_path)))
    with SafeDataLoader2(pipe) as loader:
        list(loader)
        state = loader.state_dict(include_datapipe=False)
    (tmp_path / "0.tar").unlink()
    assert resumed(state, pipe) == list(range(10, 40))
