"""Divide an iterable dataset among replicas, whether it does some of that itself or none."""

from __future__ import annotations

import os
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from safeloader.datasets.order import derived_seed
from safeloader.errors import ConfigError, warn_user
from safeloader.execution.state import draws
from safeloader.upstream.worker_info import answering

END = object()
# Keeps another thread's dataset from asking in this one's name. A fork must not inherit it locked.
_first_sample: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)


@dataclass(frozen=True)
class Share:
    """Part `index` of `count`."""

    count: int
    index: int


class WorkerInfo:
    """What `get_worker_info()` returns to the dataset. It notes which fields the dataset reads."""

    def __init__(self, share: Share, seed: int, dataset: Any) -> None:
        self.dataset = dataset
        self.asked: set[str] = set()
        self.generators: _SharedGenerators | None = None
        self._fields = {"id": share.index, "num_workers": share.count, "seed": seed + share.index}

    def __getattr__(self, name: str) -> int:
        if name not in vars(self).get("_fields", ()):
            raise AttributeError(name)
        self.asked.add(name)
        if name == "num_workers" and self.generators:
            self.generators.release()
        return self._fields[name]


class Division:
    """One replica's samples in one pass.

    A dataset that reads `get_worker_info().num_workers` on the way to its first sample divides itself. Of
    any other, every replica reads all and keeps every n-th sample, so all must see the same order.
    """

    def __init__(self, dataset: Any, told: Share, kept: Share, seed: int) -> None:
        """The dataset is `told` one share. Of what it then yields, this replica has `kept` the other."""
        self.count = 0  # The samples that the dataset has yielded.
        self.divides: bool | None = None
        self.draws: bool | None = None  # From the global generators.
        self._dataset, self._told, self._kept, self._seed = dataset, told, kept, seed
        self._info = WorkerInfo(told, seed, dataset)
        self._samples: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        sample = self._first() if self.divides is None else self._next()
        share = self._kept if self.divides else self._told
        while sample is not END:
            self.count += 1
            if (self.count - 1) % share.count == share.index:
                yield sample
            sample = self._next()

    def _first(self) -> Any:
        with _first_sample[os.getpid()]:
            if self._told.count == 1:
                self.divides, self.draws = True, False
                return self._pull()
            sample, self.draws = self._pull_alike()
        self.divides = "num_workers" in self._info.asked
        if self._info.asked and not self.divides:
            warn_user(
                f"{type(self._dataset).__name__} reads get_worker_info().{min(self._info.asked)} but not "
                ".num_workers, so from_dataset divides its samples by their position. If their order "
                "depends on the worker, samples repeat and are lost: divide them by num_workers yourself."
            )
        return sample

    def _next(self) -> Any:
        if self.divides:
            return self._pull()
        # Watching the generators is slow, so a dataset that has not drawn yet is watched ever less often.
        if self.draws or not self.count & (self.count - 1):
            sample, drew = self._pull_alike()
            if drew and not self.draws:
                self.draws = True
                self._warn_of_late_draws()
        else:
            sample = self._pull()
        if "num_workers" in self._info.asked:
            raise ConfigError(
                f"{type(self._dataset).__name__} read get_worker_info().num_workers only after its first "
                "sample, when from_dataset had begun to divide it. Read it at the top of __iter__."
            )
        return sample

    def _pull(self) -> Any:
        with answering(self._info):
            if self._samples is None:
                self._samples = iter(self._dataset)
            return next(self._samples, END)

    def _pull_alike(self) -> tuple[Any, bool]:
        generators = self._info.generators = _SharedGenerators(derived_seed(self._seed, self.count))
        try:
            sample = self._pull()
        finally:
            self._info.generators = None
            drew = generators.restore()
        return sample, drew

    def _warn_of_late_draws(self) -> None:
        if self.count > 2:  # Until then every sample was watched.
            warn_user(
                f"{type(self._dataset).__name__} began to draw from a global random generator after its "
                "first samples, and each worker's generator differs. If the draws decide the order, samples "
                "repeat and are lost: use a generator of its own, seeded in set_epoch."
            )


class _SharedGenerators:
    """Gives the global generators the same seed on every replica, for the time of one sample."""

    def __init__(self, seed: int) -> None:
        self._own = draws.current()
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if "numpy" in self._own:
            sys.modules["numpy.random"].seed(seed % 2**32)
        self._seeded = draws.current()

    def restore(self) -> bool:
        """Puts the replica's own generators back. True if the shared ones were used."""
        used = self._own and draws.changed(draws.current(), self._seeded)
        draws.restore(self._own)
        return bool(used)

    def release(self) -> None:
        """The dataset divides itself, so its draws are the replica's own, unless it has just set a seed."""
        used = draws.changed(draws.current(), self._seeded)
        draws.restore({name: state for name, state in self._own.items() if name not in used})
        self._own = {}
