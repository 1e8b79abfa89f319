"""The stage that stands for the workers in the main process's graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from safeloader.execution.hooks import OwnIteration
from safeloader.upstream.api import IterDataPipe
from safeloader.workers.pool import Pool


class Merge(OwnIteration, IterDataPipe[Any]):
    """Answers the calls that upstream's multiprocessing service makes on its own merging stage."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def items(self) -> Iterator[Any]:
        unwrapper = self.pool.unwrapper
        return map(unwrapper, self.pool.items()) if unwrapper else self.pool.items()

    def last_origin(self) -> Any:
        return self.pool.unwrapper and self.pool.unwrapper.origins

    def prefetch(self, buffer_size: int) -> Merge:
        return self  # The workers' windows do the prefetching, with no thread here.

    def reset_epoch(self, seed_generator: Any, iter_reset_fn: Any) -> None:
        self.pool.begin_epoch(seed_generator, iter_reset_fn)
