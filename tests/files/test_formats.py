"""Files as people have them, files that are broken, and wrong arguments."""

import copy
import functools
import gzip
import json
import math
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from safeloader import ConfigError, from_files
from safeloader.sources.files.formats import LARGEST_SAMPLE

from tests.files.shards import (
    MAIN_SUFFIXES,
    SUFFIXES,
    compressed,
    epoch_of,
    loader_of,
    numbers,
    tar_of,
    write,
    write_all,
)
from tests.support import W

ROWS = [{"id": n, "text": f"caf\xe9 \u2028\u2029\x85 {n}", "big": 2**70} for n in range(40)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
BOM = b"\xef\xbb\xbf"
ORDINARY = {
    "no last newline": b"\n".join(LINES),
    "byte-order mark and CRLF": BOM + b"".join(line + b"\r\n" for line in LINES),
    "blank lines": BOM + b"\n\n" + b"\n \t\r\n\n".join(LINES) + b"\n\n ",
    "joined files": b"".join(BOM + line + b"\n" for line in LINES),
    "indented": b"".join(b"  " + line + b"\t\n" for line in LINES),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL.GZ", "a.json.zst"])
@pytest.mark.parametrize("content", ORDINARY)
def test_ordinary_json_lines(data, name, content):
    (data / name).write_bytes(compressed(ORDINARY[content], name.lower()))
    pipe = from_files(data / name)
    assert (len(pipe), list(pipe)) == (40, ROWS)


def test_whatever_pythons_json_writes_is_read(data):
    (data / "a.jsonl").write_text(json.dumps({"loss": math.inf, "text": "\ud83d"}) + "\n{}")
    assert list(from_files(data / "a.jsonl")) == [{"loss": math.inf, "text": "\ud83d"}, {}]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_compressed_files_that_were_joined(data, name):
    (data / name).write_bytes(b"".join(compressed(line + b"\n", name) for line in LINES))
    assert list(from_files(data / name)) == ROWS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_shards(data, suffix):
    pattern = write_all(data, suffix, [0, 3, 0])
    (data / f"zero-bytes.{suffix}").touch()
    assert sorted(epoch_of(from_files(pattern, shuffle=True))) == [0, 1, 2]
    assert list(from_files(data / f"zero-bytes.{suffix}", shuffle=True)) == []


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("name", ["a.TAR", "a.tgz"])
def test_a_tars_members_are_grouped_by_name(data, name, form):
    long, large = "v1.2/" + "\xe9" * 120, random.Random(0).randbytes(9 << 20)
    members = [
        ("README", b"no sample"),
        ("./a.jpg", b"1"),
        ("./._a.cls", b"resource fork"),
        ("./a.seg.PNG", b""),
        (f"{long}.mp4", large),
        ("v1.2/.DS_Store", b""),
        (f"{long}.bin", bytes(1024)),
    ]
    (data / name).write_bytes(compressed(tar_of(members, format=form), name))
    assert list(from_files(data / name)) == [
        {"__key__": "a", "jpg": b"1", "seg.png": b""},
        {"__key__": long, "mp4": large, "bin": bytes(1024)},
    ]


def test_parquet_columns_in_different_orders(data):
    rows = [{"id": n, "meta": {"tags": ["a"] * n}, "text": None if n % 2 else "x"} for n in range(6)]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table[:3], data / "a.parquet")
    pq.write_table(table[3:].select([2, 0, 1]), data / "b.Parquet", compression="zstd")
    assert list(from_files(data / "*")) == rows
    picked = list(from_files(data / "*", columns=["text", "meta"]))
    assert [list(row.items()) for row in picked] == [[("text", r["text"]), ("meta", r["meta"])] for r in rows]


@pytest.mark.parametrize("suffix", MAIN_SUFFIXES)
def test_columns_picks_fields_and_refuses_unknown_ones(data, suffix):
    pattern = write_all(data, suffix, [5])
    assert [list(sample) for sample in from_files(pattern, columns=["id"])] == [["id"]] * 5
    with pytest.raises(ValueError, match=rf"000\.{suffix}.* has no (field|column) 'txt'.*'text'"):
        epoch_of(from_files(pattern, columns=["id", "txt"]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1', "not one whole JSON value"),
        (b"{} {}", "Extra data"),
        (b"[1]", "not a JSON object"),
        (b'"\xe9"', "UTF-8"),
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(data, name, line, cause):
    (data / name).write_bytes(compressed(b"\n".join([*LINES[:30], b"", line, *LINES[30:]]), name))
    pipe = from_files(data / name, shuffle=True)
    for read in list, epoch_of, functools.partial(epoch_of, optimize=False):
        with pytest.raises(ValueError, match=f"{name} line 32 .*{cause}"):
            read(copy.deepcopy(pipe))
    with loader_of(pipe, max_skipped=1) as loader:
        assert sorted(numbers(loader)) == list(range(40))
        assert [(skip.stage, skip.origin) for skip in loader.skipped] == [
            ("from_files", f"{data / name} line 32")
        ]


@pytest.mark.parametrize(
    ("suffix", "origin"), [("tar", "key 000033"), ("jsonl", "line 4"), ("parquet", "row 3")]
)
def test_a_later_stages_error_names_the_sample(data, suffix, origin):
    pipe = from_files(write_all(data, suffix, [30, 30]), shuffle=True).map(
        lambda row: 1 / (int(row["id"]) - 33)
    )
    with loader_of(pipe) as loader, pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert f"001.{suffix} {origin}" in str(caught.value)


def test_a_bad_parquet_value_is_one_skip(data):
    texts = pa.array([b"a", b"b", b"\xff", b"d"]).view(pa.string())
    pq.write_table(pa.table({"id": range(4), "text": texts}), data / "a.parquet")
    with loader_of(from_files(data / "a.parquet", shuffle=True), max_skipped=1) as loader:
        assert sorted(numbers(loader)) == [0, 1, 3]
        assert loader.skipped[0].origin == f"{data / 'a.parquet'} row 2"


def huge_member():
    info = tarfile.TarInfo("video.mp4")
    info.size = LARGEST_SAMPLE + 1
    return info.tobuf()


TAR = tar_of([(f"{100 + n}.{key}", b"%d" % (100 + n)) for n in range(10) for key in ("id", "x")])
GZIP = gzip.compress(b"".join(b'{"id": %d}\n' % n for n in range(100, 110)))
BROKEN = {  # The content, the cause, and how many samples are whole.
    "array.jsonl": (json.dumps(ROWS).encode(), "JSON array", 0),
    "indented-array.json.gz": (gzip.compress(BOM + json.dumps(ROWS, indent=2).encode()), "JSON array", 0),
    "wide.jsonl": (b"\n".join(LINES).decode().encode("utf-16"), "UTF-16", 0),
    "plain.jsonl.gz": (LINES[0], "Not a gzipped file", 0),
    "cut.jsonl.gz": (GZIP[:-8], "ended before", 10),
    "checksum.jsonl.gz": (GZIP[:-8] + bytes(8), "CRC", 0),
    "cut.jsonl.zst": (compressed(LINES[0], ".zst")[:-3], "ended before", 0),
    "cut-in-a-sample.tar": (TAR[: 1024 * 7], "cut|damaged", 3),
    "cut-in-a-member.tar": (TAR[: 1024 * 6 + 513], "damaged", 3),
    "zeros.tar": (TAR[: 1024 * 7].ljust(512 * 999, b"\0"), "damaged", 3),
    "unsorted.tar": (tar_of([(name, b"1") for name in ("a.id", "b.id", "a.x", "b.x")]), "--sort=name", 0),
    "twice.tar": (tar_of([("a.id", b"1"), ("a.id", b"2")]), "two members named a.id", 0),
    "huge.tar": (huge_member(), "video.mp4 is larger than 512 MiB", 0),
    "cut.parquet": (b"PAR1" + bytes(100), "no parquet footer", 0),
    "missing.tar": (None, "No such file", 0),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_an_error_at_once_or_one_skip(data, name):
    content, cause, whole = BROKEN[name]
    write(data / "good.jsonl", range(20))
    if content:
        (data / name).write_bytes(content)
    pipe = from_files([data / "good.jsonl", data / name])
    with loader_of(pipe) as loader, pytest.raises((ValueError, OSError), match=f"{name}: .*({cause})"):
        next(iter(loader))
    with loader_of(pipe, 2 * (name == "zeros.tar"), max_skipped=1) as loader:
        assert sorted(numbers(loader)) == [*range(20), *range(100, 100 + whole)]
        assert [skip.origin for skip in loader.skipped] == [str(data / name)]


def test_a_line_past_the_limit_is_refused_without_reading_on(data, monkeypatch):
    monkeypatch.setattr("safeloader.sources.files.formats.LARGEST_SAMPLE", 1 << 20)
    with (data / "a.jsonl").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match=r"a\.jsonl: a line is larger than 1 MiB"):
        list(from_files(data / "a.jsonl"))


def test_patterns(data, monkeypatch):
    write_all(data, "jsonl", [1] * 12)
    (data / "deep" / "folder.jsonl").mkdir(parents=True)
    write(data / "deep" / "[a]{b}.jsonl", [12])
    for name in "._000.jsonl", "_SUCCESS":
        (data / name).write_bytes(b"\0")
    monkeypatch.chdir(data)
    monkeypatch.setenv("HOME", str(data))
    for files, expected in [
        ("*", range(12)),
        ("**/*.jsonl", range(13)),
        ("{008..011}.jsonl", range(8, 12)),
        (["~/005.jsonl", f"file://{data}/00[0-1].jsonl", "deep/[a]{b}.jsonl"], [5, 0, 1, 12]),
        (set(data.glob("00?.jsonl")), range(10)),
    ]:
        assert numbers(from_files(files)) == list(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": "*.tar"}, r"No file matches \*\.tar"),
        ({"files": ["000.jsonl", "{a,b}/*.jsonl"]}, "No file matches a/"),
        ({"files": []}, "empty list"),
        ({"files": [1]}, "paths, URLs or patterns"),
        ({"files": W(3).cycle()}, "paths, URLs or patterns"),
        ({"files": "."}, "For a folder, give a pattern"),
        ({"files": "a.csv"}, "cannot tell the format"),
        ({"files": "a{1..3.tar"}, "braces"),
        ({"files": "{0..99999999999999}.tar"}, "the limit"),
        ({"files": "nowhere://a.tar"}, "fsspec cannot open"),
        ({"files": ["*.jsonl", "./000.jsonl"]}, "named 2 times"),
        ({"shuffle": 1000}, "True or False"),
        ({"columns": "text"}, "list of names"),
        ({"columns": []}, "list of names"),
        ({"cache_bytes": -1}, "whole number"),
        ({"cache_dir": "s3://cache"}, "local folder"),
    ],
)
def test_wrong_arguments(data, monkeypatch, arguments, message):
    write_all(data, "jsonl", [1])
    monkeypatch.chdir(data)
    with pytest.raises(ConfigError, match=message):
        from_files(**{"files": "000.jsonl", **arguments})


def test_names_of_which_none_exists(data):
    with pytest.raises(FileNotFoundError, match=r"train-\d\.tar"):
        from_files(data / "train-{0..3}.tar")
