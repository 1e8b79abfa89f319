"""The node that stands for all the stages from `on_disk_cache` to `end_caching`.

torchdata gives new files before cached ones, so its order depends on the cache. This node takes one item at a
time, runs the stages in between on that item alone if its entry is not complete, and gives the entry's files.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from typing import Any

from safeloader.errors import ConfigError
from safeloader.execution.buffered import Expanding
from safeloader.execution.node import Node
from safeloader.execution.state import draws
from safeloader.plan.caches import between_ends, needs_position, start_of, why_refused
from safeloader.storage.disk_cache import DiskCache
from safeloader.upstream.caches import cache_parts


class OnDiskCache(Expanding):
    """It also runs under `optimize=False`, where torchdata's own stages could repeat and lose samples."""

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
        self._draws: draws.States = {}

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
        outside = draws.current() if is_alone and not self.executor.threads_before(self) else {}
        draws.restore(self._draws)
        inner = self._inner
        inner.nodes[self._start].origin = item
        try:
            inner.bind()
            yield from inner.open()
        finally:
            inner.release()
            self._draws = draws.changed(draws.current(), outside) if outside else {}
            draws.restore({name: outside[name] for name in self._draws if name in outside})


class _Item(Node):
    """Stands for `on_disk_cache`, and gives the one item whose entry is being made."""

    sets_origin = is_required = True

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        yield self.origin
