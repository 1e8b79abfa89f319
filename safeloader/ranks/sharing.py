"""Share each rank's marks with the others, seldom enough to cost under 1% of the time."""

from __future__ import annotations

from time import monotonic
from typing import Any, Protocol

from safeloader.ranks.group import MARKS, Ranks

_SHORTEST_INTERVAL = 0.2
_INTERVAL_IN_COSTS = 200
_NOT_YET, _DUE, _URGENT, _NOTHING = range(4)


class Shared(Protocol):
    """What one rank knows and every rank's state needs."""

    def urgent(self) -> bool:
        """Whether the others must hear of it before the next items are delivered."""

    def outgoing(self) -> Any:
        """As JSON."""

    def incoming(self, contents: list[Any]) -> None:
        """Take each rank's `outgoing()`, this one's included."""


class Sharing:
    """The ranks vote with each block of items, so that all of them share at the same block."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._due = 0.0

    def vote(self, shared: Shared | None) -> int:
        if shared is None:
            return _NOTHING
        if shared.urgent():
            return _URGENT
        return _DUE if monotonic() >= self._due else _NOT_YET

    def share(self, shared: Shared | None, votes: list[int], *, at_end: bool) -> None:
        """Waiting until it is due on all ranks lets the one on which it cost most set the pace."""
        if shared is None or _NOTHING in votes or not (at_end or _URGENT in votes or _NOT_YET not in votes):
            return
        start = monotonic()
        shared.incoming(self._ranks.exchange(MARKS, shared.outgoing()))
        now = monotonic()
        self._due = now + max(_SHORTEST_INTERVAL, _INTERVAL_IN_COSTS * (now - start))
