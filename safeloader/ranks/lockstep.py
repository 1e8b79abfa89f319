"""Give every rank the same number of items, agreeing on a block of them at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any

from safeloader.errors import RankError, warn_user
from safeloader.execution.hooks import OwnIteration
from safeloader.isolation.generators import drawn_since, global_states
from safeloader.plan.model import build_graph
from safeloader.ranks.group import ITEMS, Ranks
from safeloader.ranks.sharing import Shared, Sharing
from safeloader.upstream.api import DataPipe, IterDataPipe, iter_pipes
from safeloader.workers.merge import Merge

_BLOCK_ITEMS = 1024
_BLOCK_SECONDS = 0.01


class Lockstep(OwnIteration, IterDataPipe[Any]):
    """Takes the place of upstream's `fullsync`."""

    def __init__(self, datapipe: DataPipe, ranks: Ranks, uneven: str) -> None:
        self.datapipe = datapipe
        self.ranks = ranks
        self.skipped = 0  # Items of this epoch that were dropped before they got here.
        self.shared: Shared | None = None
        self._sharing = Sharing(ranks)
        self._uneven = uneven
        self._warned = False

    def is_replicable(self) -> bool:
        return False

    def taken(self, steps: int) -> int:
        """How many items of this rank's own stream the epoch's first `steps` steps used up."""
        return steps

    def items(self) -> Iterator[Any]:
        if self.ranks.size == 1 or self._uneven == "keep":
            return iter(self.datapipe)
        return self._in_step()

    def _in_step(self) -> Iterator[Any]:
        source = _ReadAhead(self.datapipe)
        delivered = self.skipped
        while True:
            source.fill()
            if source.error is not None and not source.items:
                self.ranks.announce(source.error)
                raise source.take_error()
            answers = self.ranks.exchange(ITEMS, [len(source.items), self._sharing.vote(self.shared)])
            counts = [count for count, _ in answers]
            self._sharing.share(self.shared, [vote for _, vote in answers], at_end=not min(counts))
            if not min(counts):
                self._judge(counts, delivered)
                return
            delivered += min(counts)
            for _ in range(min(counts)):
                yield source.items.popleft()

    def _judge(self, left: list[int], delivered: int) -> None:
        longer = _named([rank for rank, count in enumerate(left) if count])
        shorter = _named([rank for rank, count in enumerate(left) if not count])
        if not any(left):
            return
        if not delivered:
            raise RankError(
                f"There is no data for {shorter}, though there is for {longer}, so the epoch would be empty "
                "on every rank. Make more shards, or put the sharder where there are more items."
            )
        problem = f"After {delivered} items {shorter} ran out while {longer} had more"
        if self._uneven == "error":
            raise RankError(
                f'{problem}, and uneven_ranks="error". Even out the shards, or pass "drop" or "keep".'
            )
        if not self._warned:
            self._warned = True
            warn_user(f'{problem}, which were dropped. To evaluate on every item, pass uneven_ranks="keep".')


class _ReadAhead:
    def __init__(self, pipe: DataPipe) -> None:
        self.items: deque[Any] = deque()
        self.error: Exception | None = None
        self._pipe = pipe
        self._source: Iterator[Any] | None = None
        self._ended = False
        self._level = _BLOCK_ITEMS
        # A `fullsync` in the pipeline has a collective for each item, which must keep in step with ours.
        self._one_at_a_time = any(
            isinstance(each.pipe, iter_pipes.FullSync) for each in build_graph(pipe).stages
        )

    def take_error(self) -> Exception:
        error, self.error = self.error, None
        assert error is not None
        return error

    def fill(self) -> None:
        if self._ended:
            return
        # Topping up only to the last level keeps a fast rank from hoarding while a slow one sets the pace.
        was_empty = not self.items
        try:
            self._source = self._source or iter(self._pipe)
            self._read(self._source, _BLOCK_ITEMS if was_empty else self._level)
        except StopIteration:
            self._ended = True
        except Exception as error:
            self._ended, self.error = True, error
        if was_empty:
            self._level = len(self.items)

    def _read(self, source: Iterator[Any], level: int) -> None:
        items = self.items
        merge = self._pipe if isinstance(self._pipe, Merge) else None
        generators = None if merge is not None else global_states()
        if not items:
            items.append(next(source))
        if merge is not None:
            merge.pool.collect()
        # Reading ahead by the clock would make the draws of the stages and of the training loop race.
        elif self._one_at_a_time or (generators and drawn_since(generators)):
            self._one_at_a_time = True
            return
        deadline = monotonic() + _BLOCK_SECONDS
        while len(items) < level and monotonic() < deadline and (merge is None or merge.pool.has_next()):
            items.append(next(source))


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
