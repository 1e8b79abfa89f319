"""The three formats: how a file is cut into blocks, and how a block becomes samples."""

from __future__ import annotations

import codecs
import functools
import gzip
import io
import itertools
import json
import os
import re
import struct
import sys
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from safeloader.errors import ConfigError
from safeloader.sources.files.access import ByteSource, File, changed, is_remote, public, split
from safeloader.storage.tar import TarReader

BLOCK_BYTES = 2 << 20
LARGEST_SAMPLE = 512 << 20
_LEAST_BLOCKS = 32  # In a small file, so that a few files can still be mixed well.
_BATCH_BYTES = 256 << 10  # What is taken at a time from a file that is read from its start.
_KEYS_CHECKED = 100_000
_SUFFIX = re.compile(r"\.(?:(tar|jsonl|ndjson|json)(?:\.(gz|zst|zstd))?|tgz|parquet)$", re.IGNORECASE)

_TAR_HEADER = struct.Struct("100s24x12s20xc188xB")  # The name, size, type, and first byte of the prefix.

Columns = tuple[str, ...] | None
Member = tuple[str, bytes, int]  # Of a tar: its name, its content, and the offset at which it ends.


class Block(NamedTuple):
    """A run of samples that is read in one piece."""

    start: int  # A byte, or the number of a row group.
    size: int  # In bytes, not compressed.
    samples: int
    first: int  # The number of its first line or row.


class Samples(NamedTuple):
    """Samples as they are held until their turn: lines, members or an Arrow batch."""

    rows: Any
    labels: Sequence[Any]  # The line, row or key of each.

    def part(self, start: int, stop: int) -> Samples:
        return Samples(self.rows[start:stop], self.labels[start:stop])


class Unusable(ValueError):
    """A fault after which not even the earlier samples of the file can be trusted."""


class Format:
    """Reads one file."""

    label: ClassVar[str]  # What `Samples.labels` are called.

    def __init__(self, file: File, compression: str | None) -> None:
        self.file, self.compression, self.name = file, compression, public(file.url)

    @property
    def has_byte_ranges(self) -> bool:
        """Whether a block is a range of the file's bytes, so that neighbours can be read together."""
        return not self.compression

    def blocks(self, source: ByteSource) -> Iterator[Block]:
        """Those before any damage, which is then raised."""
        raise NotImplementedError

    def batches(self, source: ByteSource, block: Block, columns: Columns) -> Iterator[Samples]:
        if self.compression or not self.file.has_ranges:
            return self._batches(self._from_start(source), block)
        batches = list(self._batches_in(source.fetch(block.start, block.start + block.size), block))
        if sum(len(batch.labels) for batch in batches) != block.samples:
            raise changed(self.file.url)
        return iter(batches)

    def samples(self, batch: Samples, order: memoryview, columns: Columns) -> Iterator[Any]:
        """Those at the given places. A bad sample is given as its error, so that the others can follow."""
        raise NotImplementedError

    def _batches(self, stream: Any, block: Block) -> Iterator[Samples]:
        raise NotImplementedError

    def _batches_in(self, data: bytes, block: Block) -> Iterator[Samples]:
        raise NotImplementedError

    @property
    def _block_bytes(self) -> int:
        return BLOCK_BYTES if self.compression else min(self.file.size // _LEAST_BLOCKS + 1, BLOCK_BYTES)

    def _from_start(self, source: ByteSource) -> Any:
        stream = io.BufferedReader(source, BLOCK_BYTES if is_remote(self.file.url) else _BATCH_BYTES)
        if self.compression == "gz":
            return gzip.GzipFile(fileobj=stream)
        if self.compression:
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
            # Large dumps are often made with `zstd --long=31`.
            return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
        return stream

    def _picked(self, sample: dict[str, Any], label: Any, columns: tuple[str, ...]) -> Any:
        try:
            return {name: sample[name] for name in columns}
        except KeyError as missing:
            return self._bad(
                label, f"has no field {missing}, which columns names. It has {list(sample)[:20]}"
            )

    def _bad(self, label: Any, what: str) -> ValueError:
        return ValueError(f"{self.name} {self.label} {label} {what}")


def format_of(file: File) -> Format:
    match = _SUFFIX.search(split(file.url)[1])
    if match is None:
        raise ConfigError(
            f"from_files cannot tell the format of {public(file.url)}. It reads .tar and .jsonl files, also "
            "with .gz or .zst, and .parquet files. For a folder, give a pattern such as 'folder/*.tar'."
        )
    kind, compression = (match[1] or match[0][1:]).lower(), match[2] and match[2].lower()
    if kind == "tgz":
        kind, compression = "tar", "gz"
    return {"tar": TarFormat, "parquet": ParquetFormat}.get(kind, JsonLinesFormat)(file, compression)


def _too_large(what: str) -> ValueError:
    return ValueError(f"{what} is larger than {LARGEST_SAMPLE >> 20} MiB, which is the limit for one sample")


class JsonLinesFormat(Format):
    """One JSON object on each line. Only a line feed ends a line."""

    label = "line"

    def blocks(self, source: ByteSource) -> Iterator[Block]:
        stream, start, line = self._from_start(source), 0, 1
        beginning = stream.peek(1)[:1024].removeprefix(codecs.BOM_UTF8)
        if re.match(rb"\s*\[\s*([{\]]|$)", beginning):
            raise Unusable("it is a JSON array. Write one object on each line: jq -c '.[]' does that")
        if beginning.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b")):
            raise Unusable("it is UTF-16 or compressed. Save it as UTF-8, or give it the right suffix")
        for data in _whole_lines(stream, self._block_bytes):
            yield Block(start, len(data), len(_lines(data, line).labels), line)
            start, line = start + len(data), line + data.count(b"\n")

    def _batches(self, stream: Any, block: Block) -> Iterator[Samples]:
        line = 1
        for data in _whole_lines(stream, _BATCH_BYTES):
            yield _lines(data, line)
            line += data.count(b"\n")

    def _batches_in(self, data: bytes, block: Block) -> Iterator[Samples]:
        yield _lines(data, block.first)

    def samples(self, batch: Samples, order: memoryview, columns: Columns) -> Iterator[Any]:
        (lines, numbers), parse = batch, json.JSONDecoder().raw_decode

        def parsed(index: int) -> Any:
            try:  # The usual line needs none of the checks that take half the time of `json.loads`.
                sample, end = parse(text := lines[index].decode())
                is_plain = type(sample) is dict and (end == len(text) or text[end:] == "\r")
            except (ValueError, RecursionError):
                is_plain = False
            if not is_plain and type(sample := self._parsed(lines[index], numbers[index])) is not dict:
                return sample
            return self._picked(sample, numbers[index], columns) if columns else sample

        return map(parsed, order)

    def _parsed(self, line: bytes, number: int) -> Any:
        try:
            sample = json.loads(line.decode())
        except json.JSONDecodeError as error:
            return self._bad(number, f"is not one whole JSON value ({error.msg}: column {error.pos + 1})")
        except (ValueError, RecursionError) as error:
            return self._bad(number, f"is not JSON in UTF-8 ({error})")
        return sample if type(sample) is dict else self._bad(number, f"is not a JSON object: {line[:40]!r}")


def _whole_lines(stream: Any, size: int) -> Iterator[bytes]:
    """The stream in pieces of about `size` bytes, each of which ends where a line does."""
    pending: list[bytes] = []
    length = 0
    while data := stream.read1(size):
        if length + max(data.find(b"\n"), 0) > LARGEST_SAMPLE:
            raise _too_large("a line")
        if end := data.rfind(b"\n") + 1:
            yield b"".join([*pending, data[:end]])
            pending, length = [], 0
        pending.append(data[end:])
        length += len(data) - end
    if length:
        yield b"".join(pending)


def _lines(data: bytes, first: int) -> Samples:
    """Those that are not blank, with their numbers."""
    lines = data.removesuffix(b"\n").split(b"\n")
    if not data.isascii() and codecs.BOM_UTF8 in data:  # Files that were joined have one each.
        lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
    if all(lines) and not any(map(bytes.isspace, lines)):
        return Samples(lines, range(first, first + len(lines)))
    numbers = [number for number, line in enumerate(lines, first) if line.strip()]
    return Samples([lines[number - first] for number in numbers], numbers)


class TarFormat(Format):
    """webdataset's layout: neighbouring members with the same name up to the first dot are one sample."""

    label = "key"

    def blocks(self, source: ByteSource) -> Iterator[Block]:
        start = end = count = 0
        earlier: dict[str, str] = {}  # An extension of each key.
        try:
            for sample, end in _grouped(self._members(self._from_start(source).read1)):
                key, extension = sample["__key__"], next(reversed(sample))
                if earlier.get(key, extension) not in sample:
                    raise Unusable(f"the members of {key} are not together. Make it with tar --sort=name")
                if len(earlier) < _KEYS_CHECKED:
                    earlier[key] = extension
                count += 1
                if end - start >= self._block_bytes:
                    yield Block(start, end - start, count, 0)
                    start, count = end, 0
        except Exception:
            yield Block(start, end - start, count, 0)
            raise
        yield Block(start, end - start, count, 0)

    def _batches(self, stream: Any, block: Block) -> Iterator[Samples]:
        # Only so many, because damage may follow them.
        samples = itertools.islice(_grouped(self._members(stream.read1)), block.samples)
        for _, run in itertools.groupby(samples, key=lambda pair: pair[1] // _BATCH_BYTES):
            rows = [sample for sample, _ in run]
            yield Samples(rows, [sample["__key__"] for sample in rows])

    def _batches_in(self, data: bytes, block: Block) -> Iterator[Samples]:
        rows = [sample for sample, _ in _grouped(self._members_in(data))]
        yield Samples(rows, [sample["__key__"] for sample in rows])

    def _members(self, read: Callable[[int], bytes]) -> Iterator[Member]:
        """The reader is given no way to seek, so it reads each byte once."""
        archive = split(self.file.url)[1]
        reader, prefix = TarReader(archive, None, "r:", file=SimpleNamespace(read=read)), archive + os.sep
        end = 0
        try:
            for path, member in reader:
                start, end = end, abs(reader.offset)
                if end - start > LARGEST_SAMPLE:
                    raise _too_large(path)
                yield path.removeprefix(prefix), member.read(), end
        except (tarfile.ReadError, EOFError):
            if reader.failed_at:  # If it belongs to a new sample, the last one is whole.
                yield reader.failed_at.removeprefix(prefix), b"", end
            raise

    def _members_in(self, data: bytes) -> Iterator[Member]:
        """Indexing has checked these headers, so plain ones are only taken apart, in a third of the time."""
        start, unpack, encoding = 0, _TAR_HEADER.unpack_from, sys.getfilesystemencoding()
        while start < len(data):
            field, digits, kind, has_prefix = unpack(data, start)
            name = field.partition(b"\0")[0].decode(encoding, "surrogateescape").removeprefix("./")
            digits = digits.rstrip(b"\0 ")
            if kind != b"0" or has_prefix or not digits.isdigit() or "./" in name or "//" in name:
                rest = iter((data[start:], bytes(1024)))  # With an end marker.
                yield from self._members(lambda size: next(rest, b""))  # noqa: B023
                return
            end = (start := start + 512) + int(digits, 8)
            yield name, data[start:end], end
            start = end + 511 & -512

    def samples(self, batch: Samples, order: memoryview, columns: Columns) -> Iterator[Any]:
        rows, keys = batch

        def taken(index: int) -> Any:
            sample, rows[index] = rows[index], None  # A later stage may put a decoded image into it.
            return self._picked(sample, keys[index], columns) if columns else sample

        return map(taken, order)


def _grouped(members: Iterator[Member]) -> Iterator[tuple[dict[str, Any], int]]:
    """Each sample, and the offset at which it ends."""
    sample: dict[str, Any] = {}
    current, last_end = None, 0
    for name, content, end in members:
        key, _, extension = name.partition(".")
        if "/" in extension:  # The dot was in a folder's name.
            extension = name.rpartition("/")[2].partition(".")[2]
            key = name[: -len(extension) - 1]
        if not extension:
            continue
        if key != current:
            if not key or key[-1] == "/":  # A hidden member, such as the `._` ones of macOS.
                continue
            if sample:
                yield sample, last_end
            current, sample = key, {"__key__": key}
        if (extension := extension.lower()) in sample:
            raise Unusable(f"it has two members named {key}.{extension}")
        sample[extension], last_end = content, end
    if sample:
        yield sample, last_end


class ParquetFormat(Format):
    """A block is a row group. A large one is decoded a few pages at a time."""

    label = "row"

    @property
    def has_byte_ranges(self) -> bool:
        return False

    def blocks(self, source: ByteSource) -> Iterator[Block]:
        metadata, first = _read_footer(source), 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if group.total_byte_size > LARGEST_SAMPLE * group.num_rows > 0:
                raise _too_large(f"a row of row group {number}")
            yield Block(number, group.total_byte_size, group.num_rows, first)
            first += group.num_rows

    def batches(self, source: ByteSource, block: Block, columns: Columns) -> Iterator[Samples]:
        import pyarrow.parquet

        lock, footer = _footer_of(self.file, os.getpid())
        with lock:
            footer[:] = footer or [_read_footer(source)]
        ranges = _byte_ranges(footer[0].row_group(block.start), columns)
        is_small = sum(stop - start for start, stop in ranges) <= 2 * BLOCK_BYTES
        file = pyarrow.parquet.ParquetFile(
            source, metadata=footer[0], buffer_size=0 if is_small else 1 << 20, pre_buffer=False
        )
        names = file.schema_arrow.names
        if missing := [name for name in columns or () if name not in names]:
            raise ValueError(f"{self.name} has no column {missing[0]!r}, which columns names. It has {names}")
        for start, stop in ranges if is_small and is_remote(self.file.url) else ():
            source.preload(start, stop)
        rows, first = min(block.samples * BLOCK_BYTES // (block.size + 1) + 1, 1 << 14), block.first
        for batch in file.iter_batches(rows, [block.start], columns, use_threads=False):
            yield Samples(
                batch.select(columns) if columns else batch, range(first, first := first + len(batch))
            )

    def samples(self, batch: Samples, order: memoryview, columns: Columns) -> Iterator[Any]:
        import pyarrow

        # `pyarrow.array` would import pandas in each worker.
        places = pyarrow.Array.from_buffers(pyarrow.int64(), len(order), [None, pyarrow.py_buffer(order)])
        # Python's objects are several times larger than Arrow's, so only a few rows are converted at a time.
        step = min(len(batch.rows) * _BATCH_BYTES // (batch.rows.nbytes + 1) + 1, 1024)
        parts = (places[start : start + step] for start in range(0, len(order), step))
        return itertools.chain.from_iterable(self._converted(batch, part) for part in parts)

    def _converted(self, batch: Samples, places: Any) -> Iterable[Any]:
        rows = batch.rows.take(places)
        try:
            values = [column.to_pylist() for column in rows.columns]
        except (ValueError, OverflowError) as error:  # Such as text that is not UTF-8.
            if len(rows) == 1:
                return [self._bad(batch.labels[places[0].as_py()], f"has a bad value ({error})")]
            return [
                row for each in range(len(rows)) for row in self._converted(batch, places[each : each + 1])
            ]
        return map(dict, map(zip, itertools.repeat(rows.schema.names), zip(*values, strict=True)))


@functools.lru_cache(maxsize=128)
def _footer_of(file: File, process: int) -> tuple[threading.Lock, list[Any]]:
    """A place for the parsed footer, which each row group of the file needs."""
    return threading.Lock(), []


def _read_footer(source: ByteSource) -> Any:
    """pyarrow would fetch 64 KB, however short the footer is."""
    import pyarrow.parquet

    size = source.file.size
    end = source.fetch(max(size - 8, 0), size)
    length = int.from_bytes(end[:4], "little") + 8
    if end[4:] != b"PAR1" or length > size:
        raise Unusable("it has no parquet footer, so it is cut short, encrypted or of another format")
    source.seek(size - length)
    return pyarrow.parquet.read_metadata(pyarrow.BufferReader(source.read(length)))


def _byte_ranges(group: Any, columns: Columns) -> list[tuple[int, int]]:
    """Where the chosen columns of a row group are. Neighbours are joined."""
    ranges: list[tuple[int, int]] = []
    for chunk in map(group.column, range(group.num_columns)):
        if not columns or any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            stop = start + chunk.total_compressed_size
            ranges.append((ranges.pop()[0] if ranges and 0 <= start - ranges[-1][1] < 256 else start, stop))
    return ranges
