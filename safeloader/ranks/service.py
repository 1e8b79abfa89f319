"""The loader's layer over upstream's DistributedReadingService."""

from __future__ import annotations

from typing import Any

from safeloader.errors import RankError
from safeloader.plan.operations import OPERATIONS
from safeloader.ranks.group import SEED, Ranks, destroy_group
from safeloader.ranks.lockstep import Lockstep
from safeloader.services.layer import Layer
from safeloader.upstream.api import DataPipe, DistributedReadingService, iter_pipes
from safeloader.upstream.services import arguments_of


class Distributed(Layer, DistributedReadingService):  # type: ignore[misc]
    safe_base = DistributedReadingService
    safe_ranks: Ranks | None = None

    def initialize(self, datapipe: DataPipe) -> Any:
        try:
            synced = OPERATIONS.borrow(self.safe_base.initialize)(self, datapipe)
        except RuntimeError as error:
            if self.safe_group is not None:
                raise
            raise RankError(f"The ranks could not all meet for their first epoch: {error}") from error
        assert isinstance(synced, iter_pipes.FullSync)
        self.safe_ranks = Ranks(self.safe_group, min(synced.timeout, arguments_of(self)["timeout"]))
        self.safe_output = Lockstep(synced.datapipe, self.safe_ranks, self.safe_options.uneven_ranks)
        return self.safe_output

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> Any:
        ranks = self.safe_ranks
        shared = {"dist_share_seed": lambda seed, group: ranks.exchange(SEED, seed)[0]} if ranks else {}
        return OPERATIONS.borrow(self.safe_base.initialize_iteration, **shared)(
            self, seed_generator, iter_reset_fn
        )

    def finalize(self) -> None:
        ranks, self.safe_ranks = self.safe_ranks, None
        if ranks:
            self.take_group()  # Leaves the last reference to `ranks`, which knows when it may be freed.
            ranks.close()
        else:
            destroy_group(self.take_group())
