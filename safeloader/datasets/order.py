"""The order of a dataset's samples, and each stream's place among the streams.

Every pipe of `from_dataset` begins `Order > sharding_filter > a reader`. The services seed the first stage
alike on all streams and give the second its share, as in any pipeline. The reader takes the seed and the
share from them and goes straight to its own samples, so it spends no time on those of other streams.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from safeloader.datasets.handles import Handle, separate_file_offsets
from safeloader.engine.node import EpochAware
from safeloader.rng import derived_seed
from safeloader.upstream.api import SHARDING_PRIORITIES, IterDataPipe

_ROUNDS = 6
_LISTED = 4096  # Up to this size, the permutation is a shuffled list.
_WORD = 0xFFFFFFFF


class Order(EpochAware, IterDataPipe[int]):
    """The positions of an epoch's samples. It receives the seed that all streams share."""

    _scope = 0  # The runner sets it. It differs between the sources of a `mix`.

    def __init__(self, size: int | None, shuffles: bool) -> None:
        self.size = size
        self.shuffles = shuffles
        self.seeds: dict[str, int] = {}  # Not numbers, which a load would put back as they were saved.

    def set_epoch(self, epoch: int) -> None:
        # With no service and no seed(), nothing calls set_seed.
        self.seeds.update(epoch=epoch, torch=torch.initial_seed() + self._scope)

    def set_seed(self, seed: int) -> None:
        self.seeds["shared"] = seed

    def set_shuffle(self, shuffle: bool = True) -> None:
        self.shuffles = shuffle

    def state_dict(self) -> dict[str, Any]:
        """The reader keeps the position. This saves only torch's seed, since a new process has another."""
        return {} if "shared" in self.seeds else {"seeds": dict(self.seeds)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (saved := state.get("seeds")) and saved["epoch"] == self.seeds["epoch"]:
            self.seeds["torch"] = saved["torch"]

    def __iter__(self) -> Iterator[int]:
        yield from itertools.count() if self.size is None else range(self.size)

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("An iterable dataset has no positions to count.")
        return self.size


@dataclass(frozen=True)
class Place:
    """Which rank and which of its workers this stream is."""

    ranks: int
    rank: int
    workers: int
    worker: int

    @property
    def streams(self) -> int:
        return self.ranks * self.workers

    @property
    def stream(self) -> int:
        """Its turn in the epoch's global sequence, in which neighbours are on different ranks."""
        return self.worker * self.ranks + self.rank


@dataclass
class Pass:
    """One reading of the dataset. Under `cycle` an epoch has several."""

    epoch: int | None  # For the dataset's `set_epoch`, to which each pass is an epoch.
    number: int
    seed: int
    position: int = 0


@dataclass
class Progress:
    """How far a reader is in one epoch."""

    epoch: int | None = None  # None outside a SafeDataLoader2.
    passes: int = 0
    current: Pass | None = None
    loaded: Pass | None = None

    def new_pass(self, order: Order) -> Pass:
        given = order.seeds.get("shared")
        basis = (
            (given,) if given is not None else (order.seeds.get("torch", torch.initial_seed()), self.epoch)
        )
        number, self.passes = self.passes, self.passes + 1
        return Pass(None if self.epoch is None else self.epoch + number, number, derived_seed(*basis, number))


class Reader(EpochAware, IterDataPipe[Any]):
    """Reads this stream's share, in a new order on each pass."""

    # The runner sets these two before each epoch.
    _is_old = False  # The epoch comes from a format 2 state, and keeps the order that it began with.
    _in_worker = False

    def __init__(self, share: Any, handle: Handle) -> None:
        self.share = share
        self.handle = handle
        self._progress = Progress()

    def set_epoch(self, epoch: int) -> None:
        if self._progress.epoch is None:
            if self._in_worker:
                separate_file_offsets(self.handle.dataset)
            self.handle.catch_up(epoch)
        self._progress = Progress(epoch)
        self.handle.apply_changes()
        self.handle.set_dataset_epoch(epoch, is_old=self._is_old)

    @property
    def order(self) -> Order:
        return self.share.source_datapipe  # type: ignore[no-any-return]

    @property
    def place(self) -> Place:
        groups = self.share.groups
        if SHARDING_PRIORITIES.DEFAULT in groups:  # torch's DataLoader gives one share for both.
            return Place(1, 0, *groups[SHARDING_PRIORITIES.DEFAULT])
        return Place(
            *groups.get(SHARDING_PRIORITIES.DISTRIBUTED, (1, 0)),
            *groups.get(SHARDING_PRIORITIES.MULTIPROCESSING, (1, 0)),
        )

    def new_pass(self) -> Pass:
        return self._progress.new_pass(self.order)

    def announce(self, current: Pass, *, again: bool = False) -> None:
        """Give the dataset the pass's epoch, unless `set_epoch` has."""
        if current.epoch is not None and (current.number or again):
            self.handle.set_dataset_epoch(current.epoch, is_old=self._is_old)


class Seekable(Reader):
    """A reader that saves its pass, and continues it after a load."""

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        current = progress.loaded or progress.current
        return {"epoch": progress.epoch, "passes": progress.passes, "pass": current and dict(vars(current))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        progress = self._progress = Progress(self._progress.epoch)
        if state["epoch"] == progress.epoch:  # Each epoch starts afresh, wherever the last one was left.
            progress.passes, progress.loaded = state["passes"], state["pass"] and Pass(**state["pass"])

    def open_pass(self) -> tuple[Pass, bool]:
        """The pass to read, and whether it is a loaded one."""
        progress = self._progress
        loaded, progress.loaded = progress.loaded, None
        progress.current = loaded or self.new_pass()
        return progress.current, loaded is not None

    def close_pass(self, current: Pass) -> None:
        if self._progress.current is current:
            self._progress.current = None


class Permutation:
    """A random order of `range(size)` that takes no memory, and can be entered at any position.

    It is a Feistel network on the rows and columns of a nearly square grid. The few cells past `size` are
    sent through it again until they land inside.
    """

    def __init__(self, size: int, seed: int) -> None:
        generator = random.Random(seed)
        self._size = size
        self._listed = generator.sample(range(size), size) if size <= _LISTED else None
        self._keys = [generator.getrandbits(32) for _ in range(_ROUNDS)]
        self._columns = math.isqrt(size) + 1
        self._rows = -(-size // self._columns)

    def at(self, positions: Sequence[int]) -> list[int]:
        if self._listed is not None:
            return [self._listed[position] for position in positions]
        cells = self._scramble(torch.tensor(positions, dtype=torch.int64, device="cpu"))
        while (outside := cells >= self._size).any():
            cells[outside] = self._scramble(cells[outside])
        return cells.tolist()

    def _scramble(self, cells: torch.Tensor) -> torch.Tensor:
        row, column = cells // self._columns, cells % self._columns
        for first, second in zip(self._keys[::2], self._keys[1::2], strict=True):
            row = (row + _hashed(column ^ first)) % self._rows
            column = (column + _hashed(row ^ second)) % self._columns
        return row * self._columns + column


def _hashed(words: torch.Tensor) -> torch.Tensor:
    for _ in range(2):
        words = ((words ^ (words >> 16)) * 0x45D9F3B) & _WORD
    return words ^ (words >> 16)
