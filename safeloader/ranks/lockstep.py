"""Give every rank the same number of items, agreeing on a block of them at a time."""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any, NamedTuple, Protocol

from safeloader.engine.hooks import OwnIteration
from safeloader.errors import RankError, warn_user
from safeloader.ranks.dealing import Deal, taken
from safeloader.ranks.group import ITEMS, MARKS, Ranks
from safeloader.ranks.parallel import compared_with_peers
from safeloader.ranks.read_ahead import ReadAhead, pack, unpack
from safeloader.rng import StageGenerators
from safeloader.upstream.api import IterDataPipe
from safeloader.workers.pool import Merge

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
    """Shares each rank's marks with the others, seldom enough to cost under 1% of the time.

    The ranks vote with each block of items, so that all of them share at the same block.
    """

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


_MOST_MOVED = 2048  # Items in one block, on all ranks together.


class RankSource(NamedTuple):
    """What a rank reads: one stream, or several in turn."""

    streams: Sequence[int]
    ahead: ReadAhead
    lengths: Callable[[], list[int | None]] | None = None  # Of several: those that it has read to their ends.

    def counts(self, before: list[int]) -> list[int]:
        """How many items of each stream are waiting. A count is inverted if nothing follows them."""
        own, waiting = [before[each] for each in self.streams], len(self.ahead.items)
        if self.lengths is None:
            return [~waiting if self.ahead.ended else waiting]
        lengths = self.lengths()
        read = zip(taken(sum(own) + waiting, lengths), own, lengths, strict=True)
        return [~(count - used) if count == length else count - used for count, used, length in read]


class Dealer:
    """Deals the global sequence from item `position` on.

    Args:
        sources: This rank's, in the order of their streams, each at its share of `position`.
        hosts: The rank that reads each stream.
        lengths: Of all streams. The dealer fills them in as they run out, alike on every rank.
    """

    def __init__(
        self,
        ranks: Ranks,
        sources: Sequence[RankSource],
        hosts: Sequence[int],
        lengths: list[int | None],
        position: int,
        *,
        balanced: bool,
    ) -> None:
        self.position = position  # After the block that is being delivered.
        self.surplus: list[int] = []  # At the end, what each stream has read beyond the position.
        self._ranks, self._sources, self._hosts, self._lengths = ranks, sources, hosts, lengths
        self._streams = {stream: source.ahead for source in sources for stream in source.streams}
        is_aligned = len(sources) == 1 and all(
            host == (stream - position) % ranks.size for stream, host in enumerate(hosts)
        )
        self._deal = Deal(ranks.size, balanced, is_aligned)
        self._by_host = sorted(range(len(lengths)), key=hosts.__getitem__)

    def items(self, sharing: Sharing, shared: Shared | None) -> Iterator[Any]:
        while True:
            before = taken(self.position, self._lengths)
            self._read(before)
            counts = [count for source in self._sources for count in source.counts(before)]
            answers = self._ranks.exchange(ITEMS, [sharing.vote(shared), *counts])
            waiting = self._note(answers, before)
            read = [used + more for used, more in zip(before, waiting, strict=True)]
            block = self._deal.block(self.position, read, self._lengths, _MOST_MOVED)
            sharing.share(shared, [answer[0] for answer in answers], at_end=block.ends)
            if block.ends:
                self.surplus = waiting
                return
            if not block.steps:  # A stream has run out, so the others must supply more.
                continue
            mine = self._pass_around(block.steps) if block.moves else self._sources[0].ahead.items
            self.position += block.steps * self._ranks.size
            for _ in range(block.steps):
                yield mine.popleft()

    def _read(self, before: list[int]) -> None:
        needed = self._deal.needed(self.position, self._lengths)
        for streams, ahead, _ in self._sources:
            least = sum(needed[each] - before[each] for each in streams)
            ahead.fill(least)
            if ahead.error is not None and len(ahead.items) < least:
                self._ranks.announce(ahead.error)
                raise ahead.take_error()

    def _note(self, answers: list[list[int]], before: list[int]) -> list[int]:
        """Each stream's waiting items."""
        waiting = [0] * len(before)
        counts = (count for _, *counts in answers for count in counts)
        for number, count in zip(self._by_host, counts, strict=True):
            waiting[number] = ~count if count < 0 else count
            if count < 0:
                self._lengths[number] = before[number] + ~count
        return waiting

    def _pass_around(self, steps: int) -> deque[Any]:
        me, size = self._ranks.rank, self._ranks.size
        outgoing: list[list[Any]] = [[] for _ in range(size)]
        senders, all_stay = [], True
        for stream, rank in self._deal.routes(self.position, steps, self._lengths):
            if stream in self._streams:
                outgoing[rank].append(self._streams[stream].items.popleft())
            if rank == me:
                senders.append(self._hosts[stream])
            all_stay &= self._hosts[stream] == rank
        own, outgoing[me] = outgoing[me], []
        if all_stay:
            return deque(own)
        with self._ranks.announcing_errors():
            # One by one, so that items which share a part here do not share it there.
            parcels = [pickle.dumps(list(map(pack, items))) if items else b"" for items in outgoing]
        parcels = self._ranks.pass_around(parcels)
        with self._ranks.announcing_errors():
            arrived = [deque(map(unpack, pickle.loads(each) if each else ())) for each in parcels]
        arrived[me].extend(own)
        return deque(arrived[sender].popleft() for sender in senders)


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

    def deal(self, sources: list[RankSource]) -> Generator[Any, None, Dealer]:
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
        dealer = yield from self.deal([RankSource([self.ranks.rank], source)])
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
