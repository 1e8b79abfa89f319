"""Which samples a stream delivers, and in which order. That follows from the seed and the index alone.

1. The blocks are permuted, and the result is cut into one equal share of samples for each stream.
2. A large block, such as a compressed file, is cut into pieces that have to be read in turn. So that one such
   block does not fill a window by itself, the share is cut into lanes, whose pieces are interleaved.
3. A window is a run of those pieces. Its samples are permuted.

A saved position depends on every number here. `RandomState` is used because NumPy never changes its draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safeloader.sources.files.formats import BLOCK_BYTES, Block, format_of
from safeloader.sources.files.index import Entry

WINDOW = 32  # Pieces.
_LEAST_WINDOWS = 8  # Blocks are joined only while a share still has this many windows.
_SAMPLE_BYTES = 64  # What Python needs to hold a sample, beside its data.

Array = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True)
class Share:
    """One stream's pass. The first three arrays have an entry for each piece, in the order of reading."""

    blocks: Array
    starts: Array  # The first sample of the block that belongs to the piece.
    stops: Array
    windows: Array  # The first piece of each window, and then the number of pieces.
    positions: Array  # How many samples come before each window, and then their total.


class Layout:
    """The blocks of all files, for one number of streams. The streams of a process share it."""

    def __init__(self, entries: Sequence[Entry], streams: int) -> None:
        self._streams = streams
        self._permuted: tuple[int | None, Array, Array] | None = None
        blocks = np.concatenate([entry.blocks for entry in entries])
        files = np.repeat(np.arange(len(entries)), [len(entry.blocks) for entry in entries])
        # Neighbouring blocks are joined, to save requests. A file without ranges becomes one block.
        target = min(int(blocks[:, 1].sum()) // (streams * WINDOW * _LEAST_WINDOWS) + 1, BLOCK_BYTES)
        joins = np.array([format_of(entry.file).has_byte_ranges for entry in entries])[files]
        has_ranges = np.array([entry.file.has_ranges for entry in entries])[files]
        is_first = ~joins | (np.diff(files, prepend=-1) != 0)
        is_first |= has_ranges & (np.diff(blocks[:, 0] // target, prepend=-1) != 0)
        firsts = np.flatnonzero(is_first)
        joined = blocks[firsts]
        joined[:, 1:3] = np.add.reduceat(blocks[:, 1:3], firsts)
        self._blocks, self._files = joined[joined[:, 2] > 0], files[firsts][joined[:, 2] > 0]

    def block(self, number: int) -> tuple[int, Block]:
        """The number of its file, and the block."""
        return int(self._files[number]), Block(*self._blocks[number].tolist())

    def share(self, seed: int | None, stream: int) -> Share:
        """Without a seed the samples are in the files' order, and each piece is a window."""
        blocks, starts, stops = self._cut(seed, stream)
        counts, (_, sizes, whole_counts, _) = stops - starts, self._blocks[blocks].T
        weights = (sizes / whole_counts + _SAMPLE_BYTES) * counts / BLOCK_BYTES
        parts = np.clip(np.rint(weights).astype(np.int64), 1, counts)
        owners, firsts = np.repeat(np.arange(len(blocks)), parts), np.cumsum(parts) - parts
        total = len(owners)
        numbers, windows = np.arange(total) - firsts[owners], np.arange(total + 1)
        if seed is not None and total:
            lanes = (firsts * WINDOW // total)[owners]
            lengths = np.bincount(lanes)
            places = np.arange(total) - (np.cumsum(lengths) - lengths)[lanes]
            # All lanes end together, however long they are.
            sequence = np.argsort((places + lanes / WINDOW) / lengths[lanes], kind="stable")
            owners, numbers = owners[sequence], numbers[sequence]
            # A piece with one huge sample counts as several, which bounds a window's bytes.
            costs = np.maximum(np.rint(weights / parts).astype(np.int64), 1)[owners]
            count = max(round(int(costs.sum()) / WINDOW), 1)
            window_of = (np.cumsum(costs) - costs) * count // costs.sum()
            windows = np.append(np.flatnonzero(np.diff(window_of, prepend=-1)), total)
        starts, stops = (starts[owners] + counts[owners] * (numbers + end) // parts[owners] for end in (0, 1))
        return Share(blocks[owners], starts, stops, windows, np.append(0, np.cumsum(stops - starts))[windows])

    def _cut(self, seed: int | None, stream: int) -> tuple[Array, Array, Array]:
        """The blocks of a stream, and the range of samples that it has in each."""
        permuted, counts = self._permuted, self._blocks[:, 2]
        if permuted is None or permuted[0] != seed:
            order = permutation(len(counts), seed)
            permuted = self._permuted = seed, order, np.append(0, np.cumsum(counts[order]))
        _, order, bounds = permuted
        each, extra = divmod(int(bounds[-1]), self._streams)
        low, high = (number * each + min(number, extra) for number in (stream, stream + 1))
        first = np.searchsorted(bounds, low, "right") - 1
        last = np.searchsorted(bounds, high) if high > low else first
        before, after = bounds[first:last], bounds[first + 1 : last + 1]
        return order[first:last], np.maximum(before, low) - before, np.minimum(after, high) - before


def permutation(size: int, seed: int | None, *more: int) -> Array:
    if seed is None:
        return np.arange(size)
    return np.random.RandomState([*divmod(seed, 1 << 32), *more]).permutation(size)
