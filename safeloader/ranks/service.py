"""The loader's layer over upstream's DistributedReadingService."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from safeloader.plan.operations import OPERATIONS
from safeloader.ranks.group import SEED, Ranks, destroy_group
from safeloader.ranks.lockstep import Lockstep
from safeloader.ranks.parallel import StageGenerators
from safeloader.ranks.source_order import compare_sources
from safeloader.services.groups import members_of
from safeloader.services.layer import Layer
from safeloader.services.topology import overrides
from safeloader.upstream.api import DataPipe, DistributedReadingService, iter_pipes
from safeloader.upstream.borrowing import Overlay
from safeloader.upstream.services import arguments_of


class Distributed(Layer, DistributedReadingService):  # type: ignore[misc]
    """Upstream shards and seeds as if the data-parallel ranks were the whole job."""

    safe_base = DistributedReadingService
    safe_ranks: Ranks | None = None
    safe_lockstep: Lockstep | None = None

    def initialize(self, datapipe: DataPipe) -> Any:
        ranks = self.safe_ranks = self._safe_connect(datapipe)
        compare_sources(datapipe, ranks)
        # A subclass may use the service's group for collectives of its own.
        extended = any(overrides(self, method) for method in ("initialize", "initialize_iteration"))
        group = Overlay(
            dist,
            get_world_size=lambda: ranks.size,
            get_rank=lambda: ranks.rank,
            new_group=dist.new_group if extended and not ranks.has_outsiders else lambda **_: None,
        )
        synced = OPERATIONS.borrow(self.safe_base.initialize, dist=group)(self, datapipe)
        assert isinstance(synced, iter_pipes.FullSync)
        lockstep = Lockstep(synced.datapipe, ranks, self.safe_options.uneven_ranks)
        self.safe_output = self.safe_lockstep = lockstep
        return lockstep

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> Any:
        ranks, lockstep = self.safe_ranks, self.safe_lockstep

        def share_seed(seed: int, group: object) -> Any:
            assert ranks is not None
            assert lockstep is not None
            seed = ranks.exchange(SEED, seed)[0]
            lockstep.begin_epoch(StageGenerators(f"{seed} {ranks.rank}") if ranks.has_outsiders else None)
            return seed

        shared = {"dist_share_seed": share_seed} if ranks else {}
        return OPERATIONS.borrow(self.safe_base.initialize_iteration, **shared)(
            self, seed_generator, iter_reset_fn
        )

    def finalize(self) -> None:
        ranks, self.safe_ranks, self.safe_lockstep = self.safe_ranks, None, None
        if ranks:
            ranks.close()
        destroy_group(self.take_group())

    def _safe_connect(self, datapipe: DataPipe) -> Ranks:
        options, timeout = self.safe_options, arguments_of(self)["timeout"]
        if isinstance(datapipe, iter_pipes.FullSync):
            timeout = min(timeout, datapipe.timeout)
        # Later waits include the other ranks' training steps, which a limit for workers must not count.
        if options.timeout and not self.safe_has_workers:
            timeout = min(timeout, options.timeout)
        return Ranks(members_of(options.process_group), timeout, options.timeout)
