"""Give every rank the same number of items, agreeing on a block of them at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any

from safeloader.errors import RankError, warn_user
from safeloader.execution.hooks import OwnIteration
from safeloader.ranks.dealer import Dealer, Source
from safeloader.ranks.dealing import taken
from safeloader.ranks.group import Ranks
from safeloader.ranks.parallel import StageGenerators, compared_with_peers
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.ranks.sharing import Shared, Sharing
from safeloader.upstream.api import IterDataPipe
from safeloader.workers.merge import Merge

_COUNTING_SECONDS = 0.2
_COUNTING = "was counting its surplus"


class Lockstep(OwnIteration, IterDataPipe[Any]):
    """Takes the place of upstream's `fullsync`. Without a pipe, it deals the sources that it is given."""

    def __init__(self, datapipe: Any, ranks: Ranks, uneven: str) -> None:
        self.datapipe = datapipe
        self.ranks = ranks
        self.hosts = list(range(ranks.size))  # The rank that reads each stream.
        # These four are set for each epoch.
        self.lengths: list[int | None] = [None] * (1 if uneven == "keep" else ranks.size)
        self.balanced = uneven == "balance"
        self.start = 0  # The items of the global sequence that have been delivered before.
        self.shared: Shared | None = None
        self._generators: StageGenerators | None = None
        self._sharing = Sharing(ranks)
        self._uneven = uneven
        self._warned = False

    def is_replicable(self) -> bool:
        return False

    def begin_epoch(self, generators: StageGenerators | None) -> None:
        self._generators = generators

    @property
    def generators(self) -> StageGenerators | None:
        """For the stages that run in this process, unless they use the script's."""
        return None if isinstance(self.datapipe, Merge) else self._generators

    def items(self) -> Iterator[Any]:
        if len(self.lengths) > 1:
            items = self._in_step()
        else:
            items = iter(self.datapipe) if self.generators is None else self._alone()
        return compared_with_peers(items, self.ranks)

    def deal(self, sources: list[Source]) -> Generator[Any, None, Dealer]:
        dealer = Dealer(self.ranks, sources, self.hosts, self.lengths, self.start, balanced=self.balanced)
        yield from dealer.items(self._sharing, self.shared)
        read = {
            used + more
            for used, more in zip(taken(dealer.position, self.lengths), dealer.surplus, strict=True)
        }
        if self.datapipe is None and len(read) > 1 and self._uneven == "error":
            raise RankError(
                'One of the saved ranks ran out while others had more, and uneven_ranks="error". Even out '
                'the shards, or pass "balance" or "drop".'
            )
        return dealer

    def _reading(self) -> AbstractContextManager[object]:
        return self.generators.in_use() if self.generators else contextlib.nullcontext()

    def _alone(self) -> Iterator[Any]:
        source = ReadAhead(self.datapipe, self._reading)
        while not source.ended:
            source.fill(1)
            while source.items:
                yield source.items.popleft()
            if source.error is not None:
                raise source.take_error()

    def _in_step(self) -> Iterator[Any]:
        source = ReadAhead(self.datapipe, self._reading)
        dealer = yield from self.deal([Source([self.ranks.rank], source)])
        if any(dealer.surplus):
            self._judge(dealer.surplus, dealer.position // self.ranks.size, source)

    def _judge(self, surplus: list[int], steps: int, source: ReadAhead) -> None:
        longer = self.ranks.named(rank for rank, count in enumerate(surplus) if count)
        shorter = self.ranks.named(rank for rank, count in enumerate(surplus) if not count)
        if not steps:
            raise RankError(
                f"There is no data for {shorter}, though there is for {longer}, so the epoch would be empty "
                "on every rank. Make more shards, or put the sharder where there are more items."
            )
        problem = f"After {steps} items {shorter} ran out while {longer} had more"
        if self._uneven == "error":
            raise RankError(
                f'{problem}, and uneven_ranks="error". Even out the shards, or pass "balance", "drop" or '
                '"keep".'
            )
        if not self.balanced and not self._warned:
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
