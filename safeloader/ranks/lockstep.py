"""Give every rank the same number of items, agreeing on a block of them at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from safeloader.errors import RankError, warn_user
from safeloader.execution.hooks import OwnIteration
from safeloader.ranks import dealing
from safeloader.ranks.dealer import Dealer
from safeloader.ranks.group import Ranks
from safeloader.ranks.parallel import StageGenerators, compared_with_peers
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.ranks.sharing import Shared, Sharing
from safeloader.upstream.api import DataPipe, IterDataPipe
from safeloader.workers.merge import Merge

_COUNTING_SECONDS = 0.2
_COUNTING = "was counting its surplus"


class Lockstep(OwnIteration, IterDataPipe[Any]):
    """Takes the place of upstream's `fullsync`."""

    def __init__(self, datapipe: DataPipe, ranks: Ranks, uneven: str) -> None:
        self.datapipe = datapipe
        self.ranks = ranks
        self.shared: Shared | None = None
        self._sharing = Sharing(ranks)
        self.uneven = uneven
        self._warned = False
        self.begin_epoch(None)

    def is_replicable(self) -> bool:
        return False

    def begin_epoch(self, generators: StageGenerators | None) -> None:
        self.skipped = 0  # Steps of this epoch that were delivered before a resume.
        self.lengths: list[int | None] = [None] * self.ranks.size  # Of the ranks that have run out.
        self._generators = generators

    def taken(self, steps: int) -> int:
        """How many items of this rank's own stream the epoch's first `steps` steps used up."""
        if self.uneven != "balance":
            return steps
        return dealing.taken(steps * self.ranks.size, self.lengths)[self.ranks.rank]

    def reading(self) -> AbstractContextManager[object]:
        """To be entered by whatever runs the stages in this process."""
        if self._generators is None or isinstance(self.datapipe, Merge):
            return contextlib.nullcontext()
        return self._generators.in_use()

    def items(self) -> Iterator[Any]:
        if self.ranks.size > 1 and self.uneven != "keep":
            return compared_with_peers(self._in_step(), self.ranks)
        if self._generators is None or isinstance(self.datapipe, Merge):
            return compared_with_peers(iter(self.datapipe), self.ranks)
        return compared_with_peers(self._alone(), self.ranks)

    @property
    def reads_ahead(self) -> bool:
        """Whether this process may have read further than the user has."""
        if self.ranks.size > 1 and self.uneven != "keep":
            return True
        return self._generators is not None and not isinstance(self.datapipe, Merge)

    def _alone(self) -> Iterator[Any]:
        source = ReadAhead(self.datapipe, self.reading)
        while not source.ended:
            source.fill(1)
            while source.items:
                yield source.items.popleft()
            if source.error is not None:
                raise source.take_error()

    def _in_step(self) -> Iterator[Any]:
        ranks, source = self.ranks, ReadAhead(self.datapipe, self.reading)
        dealer = Dealer(
            ranks,
            {ranks.rank: source},
            self.lengths,
            self.skipped * ranks.size,
            balanced=self.uneven == "balance",
        )
        yield from dealer.items(self._sharing, self.shared)
        if any(dealer.surplus):
            self._judge(dealer.surplus, dealer.position // ranks.size, source)

    def _judge(self, surplus: list[int], steps: int, source: ReadAhead) -> None:
        longer = self.ranks.named(rank for rank, count in enumerate(surplus) if count)
        shorter = self.ranks.named(rank for rank, count in enumerate(surplus) if not count)
        if not steps:
            raise RankError(
                f"There is no data for {shorter}, though there is for {longer}, so the epoch would be empty "
                "on every rank. Make more shards, or put the sharder where there are more items."
            )
        problem = f"After {steps} items {shorter} ran out while {longer} had more"
        if self.uneven == "error":
            raise RankError(
                f'{problem}, and uneven_ranks="error". Even out the shards, or pass "balance", "drop" or '
                '"keep".'
            )
        if self.uneven == "drop" and not self._warned:
            self._warned = True
            warn_user(
                f"{problem}, which were dropped: {self._amount(steps, source)}. To train on them, pass "
                'uneven_ranks="balance". To evaluate on every item, pass uneven_ranks="keep".'
            )

    def _amount(self, steps: int, source: ReadAhead) -> str:
        rest = source.count_rest(_COUNTING_SECONDS)
        answers = self.ranks.exchange(_COUNTING, [rest, source.ended])
        dropped = sum(count for count, _ in answers)
        total = dropped + steps * self.ranks.size
        if all(ended for _, ended in answers):
            return f"{dropped:,} of the epoch's {total:,} items ({dropped / total:.1%})"
        return f"at least {dropped:,} of the epoch's items ({dropped / total:.1%}), and maybe many more"
