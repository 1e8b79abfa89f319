"""Nodes that list folders, open files, wrap streams and cache files on disk."""

from __future__ import annotations

import contextlib
import gzip
import os
import tarfile
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader import rng
from safeloader.engine.buffered import Expanding
from safeloader.engine.node import Node, describe_origin
from safeloader.engine.nodes.maps import ChecksFiles, called_on_each
from safeloader.errors import ConfigError, StateError
from safeloader.graph.caches import between_ends, needs_position, start_of, why_refused
from safeloader.graph.spec import Role
from safeloader.storage import listings
from safeloader.storage.compression import read_all_streams
from safeloader.storage.disk_cache import DiskCache, is_bookkeeping
from safeloader.storage.identity import check_unchanged, identify, watch
from safeloader.storage.listings import Listing
from safeloader.storage.remote import is_gzipped_response, open_fsspec, open_http
from safeloader.storage.retries import attempt
from safeloader.storage.streams import unwrapped
from safeloader.upstream import stages
from safeloader.upstream.files import cache_parts, is_on_google_drive


def own_code(node: Node) -> Callable[[Any], Iterator[Any]]:
    """A function that runs the stage's own `__iter__` on one item, using a copy of the stage."""
    cls, source = node.pipe.__class__, node.stage.inputs[0].pipe
    iterate = stages.unwrapped(cls, "__iter__") or cls.__iter__
    attribute = next(name for name, value in vars(node.pipe).items() if value is source)
    copy = object.__new__(cls)
    vars(copy).update(vars(node.pipe))

    def run(item: Any) -> Iterator[Any]:
        vars(copy)[attribute] = iter((item,))
        return iterate(copy)  # type: ignore[no-any-return]

    return run


def name_of(item: Any) -> Any:
    """The path in an item, which is a path or a `(path, stream)` pair."""
    return item[0] if isinstance(item, tuple | list) and item else item


class Lister(Expanding, ChecksFiles):
    """`FileLister`, and the listers of fsspec, iopath and object stores.

    A resume checks that they list the same files. Folders that are given as a list are all checked as the
    epoch begins, and others when they are reached.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own_code = own_code(self)
        self._unused: dict[str, Listing] = {}
        self._hides_bookkeeping = self.executor.has_disk_cache
        # With other sources, an early listing is not reused: another branch may still write the files.
        self._is_only_source = self.executor.sources == 1
        source = self.stage.inputs[0]
        roots = vars(source.pipe).get(source.spec.data or "") if not source.spec.opaque else None
        is_fixed = isinstance(roots, list | tuple) and all(isinstance(root, str) for root in roots)
        self._roots: list[str] | None = list(roots or ()) if is_fixed else None

    def origin_of(self, item: Any) -> str:
        return str(item)

    def evidence(self) -> Any:
        return None if self._roots is None else self._summary

    def check(self, evidence: Any) -> None:
        if isinstance(evidence, dict):
            super().check(evidence)
        elif self._roots is not None:
            _compare(self._roots, evidence, self._summary)

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if self._roots is not None:
            return self._unused.pop(item, None) or self._list(item)
        listing = self._list(item)
        summary = listings.summarise([listing], room=200)
        if saved := self.report(summary, "", repr(summary[:2])):
            _compare([item], saved, summary)
        if self.earlier_one_differs():
            raise _changed(f"a folder that is listed before {item} has other files")
        return listing

    @cached_property
    def _summary(self) -> listings.Summary:
        found = []
        for root in self._roots or ():
            listing = Listing(root, ())
            # The epoch lists this folder again when it gets there, and raises or skips then.
            with contextlib.suppress(Exception), warnings.catch_warnings(record=True):
                listing = self._list(root)
                if self._is_only_source:
                    self._unused[root] = listing
            found.append(listing)
        return listings.summarise(found, room=3000)

    def _list(self, root: Any) -> Listing:
        def paths() -> Iterator[str]:
            found = self._own_code(root)
            return (path for path in found if not is_bookkeeping(path)) if self._hides_bookkeeping else found

        return attempt(lambda: Listing(os.fspath(root), paths()), self.executor.options.retries, str(root))


def _compare(roots: list[str], saved: listings.Summary, now: listings.Summary) -> None:
    if change := listings.difference(roots, saved, now):
        raise _changed(change)


def _changed(change: str) -> StateError:
    return StateError(
        f"The files have changed since this state was saved in mid-epoch: {change}. The rest of the epoch "
        "would repeat some samples and lose others. Restore the files, or load a state from between two "
        "epochs."
    )


class Opener(ChecksFiles):
    """`open_files` and other openers. They notice a file that changes before a resume or while open."""

    sets_origin = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own_code = own_code(self)

    def opened(self, path: Any) -> Iterable[Any]:
        """The `(path, stream)` pair in a tuple, which is empty if the stage itself skips the file."""
        return tuple(self._own_code(path))

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        identifies, counts = self._is_read_in_parts(), not self.executor.skips.are_possible

        def call(path: Any) -> Iterable[Any]:
            self.origin = path
            self.calls += counts
            return self.opened(path)

        for pairs in called_on_each(self, call, self.inputs[0].open()):
            for pair in pairs:
                if identifies:
                    name, stream = str(pair[0]), pair[1]
                    self.check_file(name, identity := identify(name, stream))
                    watch(name, stream, identity)
                yield pair
                check_unchanged(pair[1])  # Our own readers have checked by now, but the user's have not.

    def origin_of(self, item: Any) -> str:
        return str(item)

    def _is_read_in_parts(self) -> bool:
        """Whether a later stage may make several items of one file."""
        graph = self.executor.graph
        return any(
            stage.spec.role in (Role.EXPAND, Role.UNKNOWN) and vars(stage.pipe).get("chunk", 1) is not None
            for stage in graph.after(self.stage)
        )


class HttpOpener(Opener):
    """`read_from_http`, and `read_from_remote` except on Google Drive."""

    def opened(self, path: Any) -> Iterable[Any]:
        pipe, retries = self.pipe, self.executor.options.retries
        if is_on_google_drive(pipe, path):
            return super().opened(path)
        try:
            return ((path, StreamWrapper(open_http(path, pipe.timeout, pipe.query_params, retries))),)
        except Exception as error:
            if not pipe.skip_on_error:
                raise
            warnings.warn(f"{error}, skipping...", stacklevel=1)
            return ()


class FsspecOpener(Opener):
    """`open_files_by_fsspec`. It gives fsspec's own file unless that has to be retried or checked."""

    def opened(self, path: Any) -> Iterable[Any]:
        pipe, retries = self.pipe, self.executor.options.retries
        is_read_only = pipe.mode in ("r", "rt", "rb")
        if not (retries and is_read_only):
            ((_, stream),) = attempt(lambda: Opener.opened(self, path), retries, path)
            if not (is_read_only and is_gzipped_response(stream)):
                return ((path, stream),)
        file = open_fsspec(path, pipe.mode, pipe.kwargs_for_connection, pipe.kwargs_for_open, retries)
        return ((path, StreamWrapper(file)),)


class EachStream(Node):
    """A stage that runs its own code on one stream at a time, such as `parse_json_files`."""

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        run = own_code(self)

        def call(item: Any) -> Any:
            (result,) = run(item)
            self.check_result(item, result)
            return result

        yield from called_on_each(self, call, self.open_input())

    def origin_of(self, item: Any) -> str:
        is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
        return (
            describe_origin(item[0])
            if is_named and not self.inputs[0].origin_source
            else super().origin_of(item)
        )

    def check_result(self, item: Any, result: Any) -> None:
        pass


class Decompress(EachStream):
    """`decompress` and its like. Python's readers would end silently at some kinds of damage."""

    is_required = True

    def check_result(self, item: Any, result: Any) -> None:
        path, file = result[0], unwrapped(result[1])
        if isinstance(file, gzip.GzipFile) and identify(path, item[1], content=False).size == 0:
            raise EOFError(f"The compressed file {path} is empty")
        read_all_streams(file.fileobj if isinstance(file, tarfile.TarFile) else file)


class OnDiskCache(Expanding):
    """Stands for all the stages from `on_disk_cache` to `end_caching`, also under `optimize=False`.

    torchdata gives new files before cached ones, so its order depends on the cache. This node takes one item
    at a time, runs the stages in between on it if its entry is not complete, and gives the entry's files.
    """

    is_required = True
    label = "end_caching"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        parts = cache_parts(self.pipe)
        assert parts is not None
        self._parts, self._inside = parts, between_ends(parts)
        if why := why_refused(parts, self._inside, self.executor.graph):
            raise ConfigError(why)
        self._start = start_of(parts, self._inside)
        self._draws: rng.SavedStates = {}

    def origin_of(self, item: Any) -> str:
        return str(item)

    def read(self) -> Iterator[Any]:
        parts = self._parts
        self._cache = DiskCache(parts.mode, parts.timeout, parts.hashes, parts.hash_type, parts.extra_check)
        return super().read()

    def offset(self) -> Any:
        return self.given

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        return self._cache.files(self._parts.key_of(item), lambda: self._make(item), item)[offset or 0 :]

    @cached_property
    def _inner(self) -> Any:
        return self.executor.inner(self._inside, {self._start: _Item})

    def _make(self, item: Any) -> Iterator[Any]:
        if self.taken > 1 and (stage := needs_position(self._inside, self._start)):
            raise ConfigError(
                f"{stage.name} is between on_disk_cache and end_caching, where it sees only the items that "
                f"are not cached yet, so its result would depend on the cache. Move {stage.name} before "
                "on_disk_cache or after end_caching."
            )
        # Later stages must draw the same numbers whether or not this runs, so it keeps generators of its own.
        is_alone = threading.current_thread() is threading.main_thread()
        outside = rng.saved_states() if is_alone and not self.executor.threads_before(self) else {}
        rng.load_states(self._draws)
        inner = self._inner
        inner.nodes[self._start].origin = item
        try:
            inner.bind()
            yield from inner.open()
        finally:
            inner.release()
            self._draws = rng.changed_states(rng.saved_states(), outside) if outside else {}
            rng.load_states({name: outside[name] for name in self._draws if name in outside})


class _Item(Node):
    """Stands for `on_disk_cache`, and gives the one item whose entry is being made."""

    sets_origin = is_required = True

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        yield self.origin
