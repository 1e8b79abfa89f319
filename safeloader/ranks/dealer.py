"""One rank's part in an epoch: read its streams, agree on a block of steps, and pass items where needed."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from safeloader.ranks.dealing import Deal, taken
from safeloader.ranks.group import ITEMS, Ranks
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.ranks.sharing import Shared, Sharing
from safeloader.ranks.snapshots import pack, unpack

_MOST_MOVED = 2048  # Items in one block, on all ranks together.


class Source(NamedTuple):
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
        sources: Sequence[Source],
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
