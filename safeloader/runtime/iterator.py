"""The iterator that the user holds.

Its ordinary path runs no `__next__` written in Python, which would cost a quarter of a light pipeline's
speed. It changes its class to get one when it is limited, paused or invalidated.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from typing_extensions import Self

from safeloader.upstream.api import DATAPIPE_TYPES, DataLoader2Iterator

T_co = TypeVar("T_co", covariant=True)


class SafeIterator(itertools.compress, DataLoader2Iterator[T_co]):  # type: ignore[misc,type-arg]
    def __new__(cls, loader: Any, items: Iterator[T_co], tally: Iterator[bool]) -> Self:
        return super().__new__(cls, items, tally)

    def __init__(self, loader: Any, items: Iterator[T_co], tally: Iterator[bool]) -> None:
        DataLoader2Iterator.__init__(self, loader, loader.valid_iterator_id)

    def limit(self, num_batches: int | None) -> None:
        """Pause after this many more items, and again after as many once resumed. None lifts the limit."""
        self.guard()
        super().limit(num_batches)

    def guard(self) -> None:
        self.__class__ = _Guarded

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        run = self.dataloader._coordinator.own_run
        if run and isinstance(run.output, DATAPIPE_TYPES):
            return getattr(run.own_iterator(), name)
        return super().__getattr__(name)  # That of a service's own iterator.


class _Guarded(SafeIterator[T_co]):
    def __next__(self) -> T_co:
        loader = self.dataloader
        if loader._terminated:
            raise RuntimeError("This iterator has been invalidated: its loader has been shut down.")
        if self.iterator_id != loader.valid_iterator_id:
            raise RuntimeError(
                "This iterator has been invalidated, because the loader has since been iterated again or has "
                "loaded a state. To read one pipe twice at once, give it to two loaders."
            )
        loader._coordinator.note_reading()
        if not loader._is_paused and self._at_limit():
            self._pause()
        if loader._is_paused:
            raise StopIteration
        item: T_co = itertools.compress.__next__(self)
        if self.limit_threshold is not None:
            self.limit_counter += 1
            if self._at_limit():
                self._pause()
        return item

    def _at_limit(self) -> bool:
        return self.limit_threshold is not None and self.limit_counter >= self.limit_threshold
