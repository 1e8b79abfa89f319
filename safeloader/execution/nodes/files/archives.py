"""Nodes that give the members of archives."""

from __future__ import annotations

import tarfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.execution.buffered import Expanding
from safeloader.execution.node import describe_origin
from safeloader.execution.nodes.files.common import name_of, own_code
from safeloader.execution.skips import Gap
from safeloader.storage.archives.damage import open_zip, survey_rar
from safeloader.storage.archives.members import path_maker
from safeloader.storage.archives.tar import TarReader
from safeloader.storage.archives.tar_end import make_strict
from safeloader.storage.window import unwrapped
from safeloader.upstream.files import check_pair

_UNREAD = " after member "


def is_member(origin: str) -> bool:
    """Whether the origin of an archive's failure is the member that could not be read."""
    return _UNREAD not in origin


class Archive(Expanding):
    """Any archive, by the stage's own code. A resume reads the archive's members again."""

    sets_origin = True
    worth_a_checkpoint = 16

    def origin_of(self, item: Any) -> str:
        return f"{describe_origin(name_of(item))}{_UNREAD}{self.given}"

    def input_skipped(self, gap: Gap) -> bool:
        """A whole archive is missing, which leaves no sample incomplete."""
        return True

    def pass_over(self, item: Any) -> None:
        _release(item[1])

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        for member in self._own_code(item):
            self.origin = member[0]
            yield member

    @cached_property
    def _own_code(self) -> Any:
        return own_code(self)


class Tar(Archive):
    """`load_from_tar`. Under `optimize=False` tarfile reads the archive, and only the checks are ours."""

    is_required = True
    _reader: TarReader | None = None

    def origin_of(self, item: Any) -> str:
        failed_at = self._reader and self._reader.failed_at
        return describe_origin(failed_at) if failed_at else super().origin_of(item)

    def offset(self) -> Any:
        return self._reader.offset if self._reader else None

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        self._reader = None
        check_pair(item)
        (path, stream), mode = item, self.pipe.mode
        file = unwrapped(stream)
        is_unusual = isinstance(file, tarfile.TarFile) and not _is_plain(file)
        if is_unusual or not (self.executor.optimizes and isinstance(stream, StreamWrapper)):
            return self._by_tarfile(path, stream, file)
        try:
            if isinstance(file, tarfile.TarFile):  # From `decompress`, which has read the first header.
                file, mode = file.fileobj, "r:"
                file.seek(0)
            self._reader = TarReader(path, stream, mode, offset or 0, file, self.executor.warn, self)
        except Exception:
            _release(stream)
            raise
        return _then_release(self._reader, stream)

    def _by_tarfile(self, path: str, stream: Any, file: Any) -> Iterator[Any]:
        """The stage's own code, on an archive that does not take damage for its end."""
        opened = stream
        try:
            if not isinstance(file, tarfile.TarFile):
                seekable = hasattr(stream, "seekable") and stream.seekable()
                mode = self.pipe.mode if seekable else self.pipe.mode.replace(":", "|")
                file = tarfile.open(fileobj=stream, mode=mode)  # noqa: SIM115 (its members outlive this)
                opened = StreamWrapper(file, stream if isinstance(stream, StreamWrapper) else None, path)
            make_strict(file, path, self.executor.warn)
            yield from super().expand((path, opened), None)
        finally:
            _release(stream)


class Zip(Archive):
    """`load_from_zip`."""

    is_required = True

    def offset(self) -> Any:
        return self.given

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        check_pair(item)
        if not self.executor.optimizes:
            open_zip(item[1])
            return super().expand(item, offset)
        return _then_release(self._members(item[0], item[1], offset or 0), item[1])

    def _members(self, path: str, stream: Any, start: int) -> Iterator[Any]:
        archive, path_of = open_zip(stream), path_maker(path)
        for info in [each for each in archive.infolist() if not each.is_dir()][start:]:
            self.origin = name = path_of(info.filename)
            yield name, StreamWrapper(archive.open(info), stream, name=name)


class Rar(Archive):
    """`load_from_rar`, whose library takes a damaged header for the end."""

    is_required = True

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        check_pair(item)
        path, stream = item
        try:
            whole, error = survey_rar(stream, path, self.executor.warn)
            yield from islice(super().expand(item, offset), whole if error else None)
            if error:
                raise error
        finally:
            _release(stream)


def _is_plain(archive: tarfile.TarFile) -> bool:
    """Whether it is open as `decompress` opens it."""
    first = vars(archive).get("firstmember")
    is_default = (archive.ignore_zeros, archive.encoding, archive.errors) == (
        False,
        tarfile.ENCODING,
        "surrogateescape",
    )
    starts_at_zero = first is not None and (first.offset == 0 or bool(archive.pax_headers))
    return (
        type(archive) is tarfile.TarFile
        and is_default
        and starts_at_zero
        and hasattr(archive.fileobj, "seekable")
    )


def _then_release(members: Iterable[Any], stream: Any) -> Iterator[Any]:
    try:
        yield from members
    finally:
        _release(stream)


def _release(stream: Any) -> None:
    """Close it once no member needs it."""
    if isinstance(stream, StreamWrapper):
        stream.autoclose()
