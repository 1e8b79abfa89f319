"""Deal the items of several streams to the ranks.

An epoch is one global sequence: an item from each stream in turn, passing over those that have run out.
Each step gives the next `ranks` items of it to the ranks, in order. A stream here is what one rank reads,
what one rank of a saved run read, or one of `num_streams`. All of this is arithmetic that each rank does.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from safeloader.workers.passes import shares

Lengths = Sequence[int | None]  # Of each stream; None until it has run out.


def taken(items: int, lengths: Lengths) -> list[int]:
    """How many of the first `items` of the global sequence each stream supplied."""
    return shares(items, [math.inf if length is None else length for length in lengths])


def suppliers(start: int, lengths: Lengths) -> Iterator[int]:
    """The stream that supplies each item of the global sequence, from item `start` on."""
    before = taken(start, lengths)
    live = [stream for stream, length in enumerate(lengths) if length is None or length > before[stream]]
    for turn in count(min((before[stream] for stream in live), default=0)):
        live = [stream for stream in live if (length := lengths[stream]) is None or length > turn]
        if not live:
            return
        yield from (stream for stream in live if before[stream] <= turn)


def hosts_of(streams: int, workers: Sequence[int], position: int = 0) -> list[int]:
    """The rank that reads each stream, given each rank's number of workers.

    If the streams divide evenly, that is the rank that their items are dealt to from `position` on. Otherwise
    each worker gets about as many, and the ranks that get one more are spread over the machines.
    """
    ranks = len(workers)
    if not streams % ranks:
        return [(stream - position) % ranks for stream in range(streams)]
    if len(set(workers)) == 1:
        return [stream * ranks // streams for stream in range(streams)]
    # Each stream goes to the rank whose workers then have the fewest each.
    loads = [(1 / max(count, 1), rank, 1) for rank, count in enumerate(workers)]
    heapq.heapify(loads)
    hosts = []
    for _ in range(streams):
        _, rank, count = loads[0]
        heapq.heapreplace(loads, ((count + 1) / max(workers[rank], 1), rank, count + 1))
        hosts.append(rank)
    return hosts


@dataclass(frozen=True)
class Steps:
    """The steps that the ranks can take with what they have read."""

    steps: int
    moves: bool  # Items may pass between ranks. Otherwise each rank delivers its own source.
    ends: bool  # There is no step left in the epoch.
    left_over: int = 0  # At the end, the items of the global sequence that fill no step.


@dataclass(frozen=True)
class Deal:
    """`balanced`: the sequence goes on until all streams have run out, and not only until one has."""

    ranks: int
    balanced: bool
    is_aligned: bool = True  # Each rank has one source, which merges the streams that are dealt to it.

    def needed(self, position: int, lengths: Lengths) -> list[int]:
        """How far each stream must have been read for the step that starts at `position`."""
        if self.balanced:
            return taken(position + self.ranks, lengths)
        return [-(-(position + self.ranks) // len(lengths))] * len(lengths)

    def block(self, position: int, read: Sequence[int], lengths: Lengths, most_moved: int) -> Steps:
        """What follows `position`, once each stream has been read as far as `read` says."""
        streams = len(lengths)
        in_place = 0
        if not streams % self.ranks and self.is_aligned:  # Until one runs out, the streams take their turns.
            turn = min(read)
            in_place = (turn * streams + (read.index(turn) if self.balanced else 0) - position) // self.ranks
        if in_place > 0:
            return Steps(in_place, moves=False, ends=False)
        known, complete = self._known(read, lengths)
        steps, rest = divmod(max(known - position, 0), self.ranks)
        if steps:
            return Steps(min(steps, max(most_moved // self.ranks, 1)), moves=True, ends=False)
        return Steps(0, moves=False, ends=complete, left_over=rest)

    def routes(self, position: int, steps: int, lengths: Lengths) -> Iterator[tuple[int, int]]:
        """For each item of these steps, in order, its stream and the rank that gets it."""
        for index, stream in enumerate(islice(suppliers(position, lengths), steps * self.ranks)):
            yield stream, index % self.ranks

    def _known(self, read: Sequence[int], lengths: Lengths) -> tuple[int, bool]:
        """How much of the sequence has been read, and whether that is all of it."""
        if not self.balanced:
            return min(read) * len(read), min(read) in lengths
        waiting = [(read[stream], stream) for stream, length in enumerate(lengths) if length != read[stream]]
        if not waiting:
            return sum(read), True
        turn, first = min(waiting)
        return sum(min(each, turn + (stream < first)) for stream, each in enumerate(read)), False
