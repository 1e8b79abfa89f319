"""How far a rank's streams are in an epoch, as a state saves it and as ranks tell one another."""

from __future__ import annotations

import base64
import functools
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from safeloader.engine import declared
from safeloader.engine.marks import MAIN_STREAM, Body, Bookmark, Counters, Mark
from safeloader.engine.reshuffles import Reshuffles
from safeloader.engine.runner import Reseeding
from safeloader.engine.skips import CountedSkip, Skip, Skipped

SKIP_COLUMNS = ("stream", "at", "label", "origin", "error", "stage", "call", "given", "generators", "before")


@dataclass(frozen=True)
class RankProgress:
    """The marks are those of the main process, each worker, and the dispatcher."""

    marks: tuple[Mark | None, ...] = ()
    skips: tuple[CountedSkip, ...] = ()
    counters: Counters | None = None  # See `Stream.counters`.

    @property
    def remembers(self) -> bool:
        return any(mark and mark.remembers for mark in self.marks)

    def bookmark(self, stream: int) -> Bookmark:
        mark = self.marks[stream] if stream < len(self.marks) else None
        if mark and stream == MAIN_STREAM and self.counters:
            mark = mark._replace(counters=self.counters)
        return Bookmark(mark, tuple(each.skip for each in self.skips if each.stream == stream))

    def for_history(self, *, with_starts: bool) -> RankProgress:
        """Enough to read the epoch again. `with_starts` keeps what the stages held as it began."""
        starts = tuple(mark and _start_of(mark) for mark in self.marks) if with_starts else ()
        return RankProgress(starts if any(starts) else (), self.skips)

    def to_text(self) -> str:
        """A line for each mark, so that one that has not changed is not encoded again."""
        head = {"skips": _columns(self.skips), "counters": self.counters}
        return " ".join([encoded(head), *map(_encoded_mark, self.marks)])

    @classmethod
    def from_text(cls, text: str) -> RankProgress:
        if not text:
            return cls()
        head, *marks = map(decoded, text.split(" "))
        rows = zip(*(head["skips"].get(name, ()) for name in SKIP_COLUMNS), strict=True)
        skips = tuple(CountedSkip(row[0], row[1], Skip(Skipped(*row[2:5]), *row[5:])) for row in rows)
        return cls(tuple(mark and Mark(**mark) for mark in marks), skips, head["counters"])


@dataclass(frozen=True)
class EpochStart:
    """Everything that a run needs to begin an epoch, or to enter a saved one."""

    seeds: Any
    seeds_stages: bool
    label: int
    reseeding: Reseeding | None
    new_reshuffles: Callable[[], Reshuffles]
    progress: RankProgress
    in_mid_epoch: bool

    def bookmark(self, stream: int) -> Bookmark:
        return self.progress.bookmark(stream)._replace(in_mid_epoch=self.in_mid_epoch)


def has_marks(text: str) -> bool:
    """Whether a `RankProgress` as text has more than its head."""
    return " " in text


def encoded(value: object) -> str:
    return base64.b64encode(zlib.compress(declared.dumps(value), 1)).decode()


def decoded(text: str) -> Any:
    try:
        return declared.loads(zlib.decompress(base64.b64decode(text)))
    except pickle.UnpicklingError as error:
        raise ValueError(error) from error


def _columns(skips: Sequence[CountedSkip]) -> dict[str, list[Any]]:
    """A row for each skip would make so many objects that Python's collector goes through the whole heap."""
    shown, own = (
        (f"skip.shown.{name}" for name in Skipped._fields),
        (f"skip.{name}" for name in Skip._fields[1:]),
    )
    columns = zip(SKIP_COLUMNS, ["stream", "at", *shown, *own], strict=True)
    return {name: list(map(attrgetter(path), skips)) for name, path in columns} if skips else {}


def _start_of(mark: Mark) -> Mark | None:
    start = Body.from_bytes(mark.body).start
    return Mark(0, Body(start, {}, None, {}).to_bytes()) if start else None


@functools.lru_cache(maxsize=256)
def _encoded_mark(mark: Mark | None) -> str:
    return encoded(mark and mark._asdict())
