"""Nodes that give the members of archives, and `webdataset`, which groups them into samples."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.engine.buffered import Buffered, Expanding
from safeloader.engine.node import CannotSeek, Gap, describe_origin
from safeloader.engine.nodes.openers import name_of, own_code
from safeloader.storage.compression import open_zip, survey_rar
from safeloader.storage.identity import check_unchanged
from safeloader.storage.streams import View, unwrapped
from safeloader.storage.tar import TarReader, make_strict, open_window, path_maker
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.files import check_pair, split_suffix

_UNREAD = " after member "
_MOST_SUFFIXES = 64


class Archive(Expanding):
    """Reads an archive with the stage's own code. A resume reads its members again from the start."""

    sets_origin = True
    worth_a_checkpoint = 16

    def origin_of(self, item: Any) -> str:
        return f"{describe_origin(name_of(item))}{_UNREAD}{self.given}"

    def input_skipped(self, gap: Gap) -> bool:
        """A skipped archive leaves no sample incomplete, so later stages need not know."""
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
            self._reader = TarReader(path, stream, mode, offset or 0, file, self)
        except Exception:
            _release(stream)
            raise
        return _then_release(self._reader, stream)

    def _by_tarfile(self, path: str, stream: Any, file: Any) -> Iterator[Any]:
        """The stage's own code, on an archive that does not take damage for its end."""
        opened = stream
        try:
            if not isinstance(file, tarfile.TarFile):
                view: Any = View(open_window(stream, self.pipe.mode))
                file = tarfile.TarFile(fileobj=view)
                opened = StreamWrapper(file, stream if isinstance(stream, StreamWrapper) else None, path)
            make_strict(file, path)
            yield from super().expand((path, opened), None)
            check_unchanged(stream)
        finally:
            _release(stream)


class ZipArchive(Archive):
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
            whole, error = survey_rar(stream, path)
            yield from islice(super().expand(item, offset), whole if error else None)
            if error:
                raise error
            check_unchanged(stream)
        finally:
            _release(stream)


def _is_plain(archive: tarfile.TarFile) -> bool:
    """Whether it has tarfile's default settings, as from `decompress`, so that `TarReader` gives the same."""
    first = vars(archive).get("firstmember")
    settings = archive.ignore_zeros, archive.encoding, archive.errors
    return (
        type(archive) is tarfile.TarFile
        and settings == (False, tarfile.ENCODING, "surrogateescape")
        and first is not None
        and (first.offset == 0 or bool(archive.pax_headers))
        and hasattr(archive.fileobj, "seekable")
    )


def _then_release(members: Iterable[Any], stream: Any) -> Iterator[Any]:
    try:
        yield from members
        check_unchanged(stream)
    finally:
        _release(stream)


def _release(stream: Any) -> None:
    """Close it once no member needs it."""
    if isinstance(stream, StreamWrapper):
        stream.autoclose()


class WebDataset(Buffered):
    """`webdataset`. It knows that a sample is whole only when it holds the first member of the next.

    A sample that `max_skipped` has left without one of its members is dropped.
    """

    __slots__ = ("_gathering", "_is_broken", "_lost")

    sets_origin = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gathering: Any = None  # The origin, or else the path, of the current sample's first member.
        self._is_broken = False  # The current sample has lost a member.
        self._lost: str | None = None  # The key of the last member that was skipped.
        self._has_ended = False

    @staticmethod
    def examples() -> list[Any]:
        names = [
            "a.b/c.x.y",
            "a.b/c.z",
            "a.b/d",
            "a\\e.x",
            "a/e.y",
            "f\n.x",
            ".x",
            "g.x\n",
            "g.x",
            "/.x",
            ".y",
        ]
        members = [[(name, index) for index, name in enumerate(names)], [(1, 2)], []]
        return [iter_pipes.IterableWrapper(each).webdataset() for each in members]

    def origin_of(self, item: Any) -> str:
        source = self.inputs[0].origin_source
        return describe_origin(source.origin) if source and source.origin else repr(name_of(item))

    def oldest(self) -> int:
        return self.taken - (not self._has_ended)

    def progress(self) -> Any:
        return self.taken, self._has_ended, self._is_broken

    def input_skipped(self, gap: Gap) -> bool:
        own = self._gathering and _key_of(self._gathering)
        has_origins = self.inputs[0].origin_source is not None
        if isinstance(gap.node, Archive):
            is_inside = own and own.startswith(describe_origin(os.path.normpath(name_of(gap.item))) + "/")
            # The sample is whole only if the damage is in a member of another one. The recorded origin
            # decides, so that a resume drops the same sample even if the archive has been repaired.
            failed = gap.recorded_origin
            may_go_on = _UNREAD in failed or _same_name(_key_of(failed), own)
            self._is_broken |= bool(may_go_on and (is_inside or not has_origins))
        else:
            self._lost = _key_of(gap.origin if has_origins else name_of(gap.item))
            self._is_broken |= self._lost == own
        return True

    def items(self) -> Generator[Any, Any, None]:
        resumption, source = self.start(), self.inputs[0].origin_source
        self._has_ended, self._is_broken, self._gathering, self._lost = False, False, None, None
        if resumption is None:
            self.checkpoint()
        members = self.inputs[0].open()
        sample: dict[str, Any] = {}
        current = ""
        if resumption:
            taken, has_ended, is_broken = resumption.progress
            for self.taken, member in enumerate(islice(members, taken - self.taken), self.taken + 1):  # noqa: B007
                pass
            if self.taken < taken:
                raise CannotSeek(f"{self.label} has fewer members to read than it had")
            if not has_ended:
                current, suffix = split_suffix(member[0])
                sample = {"__key__": current, suffix: member[1]}
                self._gathering = (source and source.origin) or member[0]
            self._has_ended, self._is_broken = has_ended, is_broken
            yield None
            if has_ended:
                return
        origin = _origin_of(current, self._gathering) if source and sample else current
        suffixes: set[str] = set()  # Those seen so far, so that most paths need not be split.
        is_plain = False  # The current key was split at an ordinary dot.
        for taken, member in enumerate(members, self.taken + 1):
            try:
                path, data = member
                assert isinstance(path, str), path
            except Exception as error:
                self.blame(error, member)
                raise
            if not (is_plain and (suffix := path.removeprefix(current)) != path and suffix in suffixes):
                if "\\" in path or "\n" in path:
                    prefix, suffix = split_suffix(path)
                    dot = ""
                else:
                    _, dot, extension = path.rpartition("/")[2].partition(".")
                    suffix = dot + extension
                    prefix = path.removesuffix(suffix)
                if not suffix:
                    continue
                if prefix == current:
                    if dot and len(suffixes) < _MOST_SUFFIXES:
                        suffixes.add(suffix)
                else:
                    is_whole = not self._is_broken
                    first = self._gathering = (source and source.origin) or path
                    self.origin = origin
                    origin = prefix if first is path else _origin_of(prefix, first)
                    self._is_broken = self._lost is not None and self._lost == _key_of(first)
                    if current and is_whole:
                        self.taken = taken
                        yield sample
                    sample, current, is_plain = {"__key__": prefix}, prefix, dot != ""
            sample[suffix] = data
            self.taken = taken
        if sample and not self._is_broken:
            self._has_ended, self.origin = True, origin
            yield sample


def _origin_of(key: str, member: Any) -> Any:
    """A sample's origin is its key, plus its first member's origin if a function renamed the member."""
    is_same = type(member) is str and (
        member.startswith(key) or describe_origin(member).startswith(describe_origin(key))
    )
    return key if is_same else (describe_origin(member), "key", key)


def _key_of(origin: Any) -> str:
    return split_suffix(describe_origin(origin))[0]


def _same_name(key: str, other: str | None) -> bool:
    """The files may be under another root than when the origin was recorded."""
    return other is not None and os.path.basename(key) == os.path.basename(other)
