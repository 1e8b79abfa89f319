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

WINDOW = 32  # A window has about this many pieces of the largest size, or more of smaller ones.
_MOST_PIECES = 128
_LEAST_WINDOWS = 8  # In a small share, so that a resume still reads only a small part of it.
_SAMPLE_BYTES = 64  # What Python needs to hold a sample, beside its data.

Array = np.ndarray[Any, np.dtype[np.int64]]
Costs = np.ndarray[Any, np.dtype[np.float64]]


@dataclass(frozen=True)
class FileShare:
    """One stream's pass. The first four arrays have an entry for each piece, in the order of reading."""

    blocks: Array
    starts: Array  # The first sample of the block that belongs to the piece.
    stops: Array
    costs: Costs  # How much of a window the piece fills.
    windows: Array  # The first piece of each window, and then the number of pieces.
    positions: Array  # How many samples come before each window, and then their total.


class Layout:
    """The blocks of all files, for one number of streams. The streams of a process share it."""

    def __init__(self, entries: Sequence[Entry], streams: int) -> None:
        self._streams = streams
        self._permuted: tuple[int | None, Array, Array] | None = None
        # Small blocks are joined, which saves requests, and memory in a huge share.
        size = sum(int(entry.blocks[:, 1].sum()) for entry in entries) // streams + 1
        target = min(max(min(size // (WINDOW * _LEAST_WINDOWS), 64 << 10), size >> 14, 1), BLOCK_BYTES)
        starts = range(0, len(entries), 1024)  # So many files at a time need little memory.
        blocks, files = zip(*(_joined(entries[at : at + 1024], at, target) for at in starts), strict=True)
        self._blocks, self._files = np.concatenate(blocks), np.concatenate(files)

    def block(self, number: int) -> tuple[int, Block]:
        """The number of its file, and the block."""
        return int(self._files[number]), Block(*self._blocks[number].tolist())

    def share(self, seed: int | None, stream: int) -> FileShare:
        """Without a seed the samples are in the files' order, and each piece is a window."""
        blocks, starts, stops = self._cut(seed, stream)
        counts, (_, sizes, whole_counts, _) = stops - starts, self._blocks[blocks].T
        weights = (sizes / whole_counts + _SAMPLE_BYTES) * counts / BLOCK_BYTES
        parts = np.clip(np.rint(weights).astype(np.int64), 1, counts)
        owners, firsts = np.repeat(np.arange(len(blocks)), parts), np.cumsum(parts) - parts
        total = len(owners)
        numbers, windows = np.arange(total) - firsts[owners], np.arange(total + 1)
        least = 1 / min(max(total // _LEAST_WINDOWS, WINDOW), _MOST_PIECES)
        costs = np.maximum(weights / parts / WINDOW, least)
        if seed is not None and total:
            lanes = (firsts * WINDOW // total)[owners]
            lengths = np.bincount(lanes)
            places = np.arange(total) - (np.cumsum(lengths) - lengths)[lanes]
            # All lanes end together, however long they are.
            sequence = np.argsort((places + lanes / WINDOW) / lengths[lanes], kind="stable")
            owners, numbers = owners[sequence], numbers[sequence]
            filled = np.append(0, np.cumsum(costs[owners]))
            window_of = np.floor(filled[:-1] * max(round(filled[-1]), 1) / filled[-1])
            windows = np.append(np.flatnonzero(np.diff(window_of, prepend=-1)), total)
        starts, stops = (starts[owners] + counts[owners] * (numbers + end) // parts[owners] for end in (0, 1))
        positions = np.append(0, np.cumsum(stops - starts))[windows]
        return FileShare(blocks[owners], starts, stops, costs[owners], windows, positions)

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


def _joined(entries: Sequence[Entry], first_file: int, target: int) -> tuple[Array, Array]:
    """Blocks of about `target` bytes, and their files. A file without ranges becomes one block."""
    blocks = np.concatenate([entry.blocks for entry in entries])
    files = np.repeat(np.arange(len(entries)), [len(entry.blocks) for entry in entries])
    can_join = np.array([format_of(entry.file).has_byte_ranges for entry in entries])[files]
    has_ranges = np.array([entry.file.has_ranges for entry in entries])[files]
    is_first = ~can_join | (np.diff(files, prepend=-1) != 0)
    firsts = np.flatnonzero(is_first | (has_ranges & (np.diff(blocks[:, 0] // target, prepend=-1) != 0)))
    joined = blocks[firsts]
    joined[:, 1:3] = np.add.reduceat(blocks[:, 1:3], firsts)
    return joined[joined[:, 2] > 0], files[firsts][joined[:, 2] > 0] + first_file


def permutation(size: int, seed: int | None, *more: int) -> Array:
    if seed is None:
        return np.arange(size)
    return np.random.RandomState([*divmod(seed, 1 << 32), *more]).permutation(size)
