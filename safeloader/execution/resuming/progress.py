"""What the loader keeps of its streams' news in one epoch: their marks, and the samples that they skipped."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

from safeloader.errors import explain, warn_user
from safeloader.execution.resuming.counters import Counters
from safeloader.execution.resuming.file_log import FileLog
from safeloader.execution.resuming.marks import Mark
from safeloader.execution.skips import Skip

_logger = logging.getLogger("safeloader")
_LISTED = 5
MOST_MARKS = 8  # A longer log is worth looking through for marks to forget.
MAIN_STREAM = 0  # Worker `n` has the stream `n + 1`, and the dispatcher the last one.


class MarkLog:
    """One stream's marks, files and counters, from the last that a state may still need."""

    def __init__(self, first: Mark | None = None) -> None:
        self._marks = [first] if first else []
        self.remembers = bool(first and first.remembers)
        self.files = FileLog(first.files if first else ())
        self._counters = [first.counters] if first and first.counters else []

    def __len__(self) -> int:
        return len(self._marks)

    @property
    def last(self) -> Mark | None:
        return self._marks[-1] if self._marks else None

    def add(self, mark: Mark) -> None:
        """It replaces an earlier mark at the same place, as a resume or a restart makes them again."""
        self.remembers |= mark.remembers
        others = (each for each in self._marks if (each.count, each.ended) != (mark.count, mark.ended))
        self._marks = sorted([*others, mark], key=lambda each: (each.count, each.ended))

    def add_counters(self, counters: Counters) -> None:
        if not self._counters or counters[0] > self._counters[-1][0]:
            self._counters.append(counters)

    def before(self, count: float, used: float, ended: bool = False) -> Mark | None:
        """The mark from which to resume after `count` items. It leaves one item for the resume to check.

        It comes with the last files and counters of the stream's first `used` items.
        """
        marks = self._marks
        usable = (each for each in reversed(marks) if (ended if each.ended else each.count < count))
        found = next(usable, marks[0] if marks else None)
        counters = next((each for each in reversed(self._counters) if each[0] <= used), None)
        files = self.files.before(used)
        return found and found._replace(remembers=self.remembers, files=files, counters=counters)

    def forget_before(self, count: float, *, keep_first: bool = False) -> None:
        marks = self._marks
        needed = max(sum(each.count < count and not each.ended for each in marks) - 1, int(keep_first))
        self._marks = marks[: int(keep_first)] + marks[needed:]
        self.files.forget_before(count)
        self._counters = self._counters[max(sum(each[0] <= count for each in self._counters) - 1, 0) :]


class CountedSkip(NamedTuple):
    stream: int
    at: int  # This rank's items before it.
    skip: Skip


class SkipLedger:
    """Counts skips against `max_skipped`, in the order in which their neighbours are delivered."""

    def __init__(self, budget: int, entries: Iterable[CountedSkip] = ()) -> None:
        self.entries = list(entries)
        self.is_overdrawn = False
        self._budget = budget

    def add(self, entry: CountedSkip, error: BaseException) -> None:
        """Raises `error` if the budget is used up."""
        if len(self.entries) >= self._budget:
            self.is_overdrawn = True
            listed = "; ".join(_described(each) for each in self.entries[:_LISTED])
            more = f"; and {len(self.entries) - _LISTED} more" if len(self.entries) > _LISTED else ""
            explain(error, f"max_skipped={self._budget} is used up. Skipped in this epoch: {listed}{more}")
            raise error
        self.entries.append(entry)
        _logger.warning("Skipped %s", _described(entry))
        if len(self.entries) == 1:
            warn_user(
                f"Skipped {_described(entry)}. Up to max_skipped={self._budget} are left out in each epoch, "
                "and loader.skipped lists them."
            )


def _described(entry: CountedSkip) -> str:
    stage, origin, error = entry.skip.shown
    return f"{origin or 'an item'} in {stage}: {error}"
