"""How far a rank's streams are in an epoch, as a state saves it and as ranks tell one another."""

from __future__ import annotations

import base64
import functools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from safeloader.execution.reshuffles import Reshuffles
from safeloader.execution.resuming.counters import Counters
from safeloader.execution.resuming.marks import Body, Bookmark, Mark
from safeloader.execution.resuming.progress import CountedSkip
from safeloader.execution.runner import Reseeding
from safeloader.execution.skips import Skip, Skipped
from safeloader.execution.state import plain_data


@dataclass(frozen=True)
class RankProgress:
    """The marks are those of the main process, each worker, and the dispatcher."""

    marks: tuple[Mark | None, ...] = ()
    skips: tuple[CountedSkip, ...] = ()
    lengths: tuple[int | None, ...] = ()  # Of each rank's stream, if it has run out.
    counters: Counters | None = None  # See `Stream.counters`.

    @property
    def remembers(self) -> bool:
        return any(mark and mark.remembers for mark in self.marks)

    def for_history(self, *, with_starts: bool) -> RankProgress:
        """Enough to read the epoch again. `with_starts` keeps what the stages held as it began."""
        starts = tuple(mark and _start_of(mark) for mark in self.marks) if with_starts else ()
        return RankProgress(starts if any(starts) else (), self.skips, self.lengths)

    def to_text(self) -> str:
        """A line for each mark, so that one that has not changed is not encoded again."""
        skips = [(stream, at, (tuple(skip.shown), *skip[1:])) for stream, at, skip in self.skips]
        return " ".join([_encoded((skips, self.lengths, self.counters)), *map(_encoded_mark, self.marks)])

    @classmethod
    def from_text(cls, text: str) -> RankProgress:
        if not text:
            return cls()
        (skips, lengths, counters), *marks = map(_decoded, text.split(" "))
        counted = (CountedSkip(stream, at, Skip(Skipped(*skip[0]), *skip[1:])) for stream, at, skip in skips)
        return cls(tuple(mark and Mark(*mark) for mark in marks), tuple(counted), lengths, counters)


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
    shared_seed: str | None = None  # None for an epoch that an earlier release began.

    def bookmark(self, stream: int) -> Bookmark:
        marks, skips = self.progress.marks, self.progress.skips
        own = tuple(each.skip for each in skips if each.stream == stream)
        return Bookmark(marks[stream] if stream < len(marks) else None, own, self.in_mid_epoch)


def known_lengths(progress: Iterable[str]) -> tuple[int | None, ...]:
    """The lengths of the ranks' streams. The rank that saved a state knows more than the others shared."""
    every = (_decoded(head)[1] for head in {text.partition(" ")[0] for text in progress} if head)
    return tuple(max(every, key=lambda lengths: sum(each is not None for each in lengths), default=()))


def _start_of(mark: Mark) -> Mark | None:
    body = Body(*plain_data.loads(mark.body))
    return (
        Mark(0, plain_data.dumps(tuple(Body(body.start, {}, body.shape, None, {})))) if body.start else None
    )


@functools.lru_cache(maxsize=256)
def _encoded_mark(mark: Mark | None) -> str:
    return _encoded(mark and tuple(mark))


def _encoded(value: object) -> str:
    return base64.b64encode(zlib.compress(plain_data.dumps(value), 1)).decode()


def _decoded(text: str) -> Any:
    return plain_data.loads(zlib.decompress(base64.b64decode(text)))
