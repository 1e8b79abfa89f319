"""Nodes that read a file as lines, rows, chunks or records. A resume enters the file at its offset."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice, repeat
from operator import methodcaller
from typing import Any, ClassVar

from safeloader.engine.buffered import Expanding
from safeloader.engine.node import describe_origin
from safeloader.engine.nodes.openers import name_of, own_code
from safeloader.storage.identity import check_unchanged
from safeloader.storage.streams import Cursor
from safeloader.upstream import files
from safeloader.upstream.api import iter_pipes


def _texts() -> Any:
    files = [
        ("a", io.BytesIO(b'x,y\r\n\r1,"2\n\xff"\n\n3')),
        ("b", io.StringIO("é,z\n4,5\n")),
        ("c", io.BytesIO()),
    ]
    return iter_pipes.IterableWrapper(files)


class EachItem(Expanding):
    """A stage that runs its own code on one item at a time. A resume repeats that for one item."""

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        return self._own_code(item)  # type: ignore[no-any-return]

    @cached_property
    def _own_code(self) -> Any:
        return own_code(self)


class _FileNode(EachItem):
    sets_origin = True
    worth_a_checkpoint = 100
    unit: ClassVar[str]
    _file = ""
    _cursor: Cursor | None = None

    @property
    def origin(self) -> Any:
        return self._file, self.unit, self.number()

    def number(self) -> int:
        """The number of the last line, chunk or record that was read, counting from 1."""
        return self.given

    def origin_of(self, item: Any) -> str:
        return f"{self._file} after {self.unit} {self.number()}" if self.given else self._file

    def offset(self) -> Any:
        return self._cursor and self._cursor.tell()

    def name(self, item: Any) -> None:
        """Note the file's path. `load_from_bz2` and `load_from_xz` shorten it, so the origin is preferred."""
        self._file, self._cursor = describe_origin(name_of(item)), None
        source = self.inputs[0].origin_source
        if source and isinstance(origin := source.origin, str) and origin.startswith(self._file):
            self._file = origin

    def enter(self, stream: Any, offset: Any) -> Cursor:
        cursor = self._cursor = Cursor(stream)
        if offset is not None and not cursor.seek(offset):
            self.given = 0  # The resume then reads the earlier items again, and drops them.
        return cursor


class Lines(_FileNode):
    """`readlines`."""

    unit = "line"

    @staticmethod
    def examples() -> list[Any]:
        settings: list[Any] = [
            {},
            {"skip_lines": 1, "decode": True},
            {"strip_newline": False, "return_path": False},
        ]
        return [_texts().readlines(**each) for each in settings]

    @cached_property
    def _settings(self) -> files.TextSettings:
        return files.text_settings(self.pipe)

    def number(self) -> int:
        return self._settings.skip_lines + self.given

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        self.name(item)
        path, stream = item
        lines = self._lines(self.enter(stream, offset))
        if self._settings.strip_newline:
            lines = (line.strip("\r\n" if isinstance(line, str) else b"\r\n") for line in lines)
        return self._finished(self._decoded(lines), path, stream)

    def _lines(self, cursor: Cursor) -> Iterator[Any]:
        skipped = 0 if self.given else self._settings.skip_lines
        return islice(cursor.lines(), skipped, None) if skipped else cursor.lines()

    def _decoded(self, lines: Iterator[Any]) -> Iterator[Any]:
        if not self._settings.decode:
            return lines
        decode = methodcaller("decode", self._settings.encoding, self._settings.errors)
        return (decode(line) if isinstance(line, bytes) else line for line in lines)

    def _finished(self, items: Iterator[Any], path: Any, stream: Any) -> Iterator[Any]:
        try:
            yield from zip(repeat(path), items) if self._settings.return_path else items
            check_unchanged(stream)
        finally:
            stream.close()


class Csv(Lines):
    """`parse_csv` and `parse_csv_as_dict`."""

    _rows: Any = None
    _lines_before = 0  # Lines before the one where `_rows` began.

    @staticmethod
    def examples() -> list[Any]:
        settings: list[Any] = [{}, {"skip_lines": 1, "return_path": True}, {"delimiter": ";"}]
        rows = [_texts().parse_csv(as_tuple=True), *(_texts().parse_csv(**each) for each in settings)]
        return [*rows, *(_texts().parse_csv_as_dict(**each) for each in settings)]

    def number(self) -> int:
        return self._lines_before + (self._rows.line_num if self._rows else 0)

    def offset(self) -> Any:
        place = super().offset()
        return place and (place, self.number())

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        self.name(item)
        (path, stream), given, self.given = item, self.given, 0
        self._rows, self._lines_before = None, self._settings.skip_lines
        cursor = self.enter(stream, None)
        rows = self._rows = files.csv_reader(self.pipe, self._decoded(self._lines(cursor)))
        if offset and cursor.tell():
            if isinstance(rows, csv.DictReader):
                rows.fieldnames  # noqa: B018 (reads the header)
            fields = getattr(rows, "fieldnames", None)
            cursor.seek(offset[0])
            self.given, self._lines_before = given, offset[1]
            rows = self._rows = files.csv_reader(self.pipe, self._decoded(self._lines(cursor)))
            if isinstance(rows, csv.DictReader):
                rows.fieldnames = fields
        return self._finished(map(tuple, rows) if self._settings.as_tuple else rows, path, stream)


class Chunks(_FileNode):
    """`read_from_stream`."""

    unit = "chunk"

    @staticmethod
    def examples() -> list[Any]:
        return [_texts().read_from_stream(chunk) for chunk in (None, 4)]

    @property
    def origin(self) -> Any:
        return self._file if self.pipe.chunk is None else super().origin

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        path, stream = item
        if self.pipe.chunk is None:  # Often once for each member of an archive, so it has to be cheap.
            self._file = path if type(path) is str and ":/" not in path else describe_origin(path)
            return _chunks(path, stream, stream.read)  # fsspec's HTTP stream gives nothing for `read(None)`.
        self.name(item)
        cursor = self.enter(stream, offset)
        read = partial((cursor.file if cursor.tell() else stream).read, self.pipe.chunk)
        return _then_check(_chunks(path, stream, read), stream)


def _then_check(items: Iterable[Any], stream: Any) -> Iterator[Any]:
    yield from items
    check_unchanged(stream)


def _chunks(path: Any, stream: Any, read: Any) -> Iterator[Any]:
    while chunk := read():
        yield path, chunk
    stream.close()


class Records(_FileNode):
    """`load_from_tfrecord`, whose own code reads no further than each record."""

    unit = "record"

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        self.name(item)
        files.check_pair(item)
        cursor = self.enter(item[1], offset)
        pair = (item[0], cursor.file) if isinstance(cursor.file, io.IOBase) else item
        return _then_check(super().expand(pair, None), item[1])  # This also keeps the stream open.


class Parquet(_FileNode):
    """`load_parquet_as_df`."""

    unit = "row group"

    def offset(self) -> Any:
        return self.given

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        self.name(item)
        return files.row_groups(self.pipe, item, offset or 0)
