"""The loader's layer over upstream's DistributedReadingService."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from safeloader.graph.model import OPERATIONS
from safeloader.options import Options
from safeloader.ranks.datasets import compare_datasets
from safeloader.ranks.group import SEED, Ranks, destroy_group
from safeloader.ranks.lockstep import Lockstep
from safeloader.rng import StageGenerators
from safeloader.services.topology import Layer, members_of, overrides
from safeloader.upstream.api import DataPipe, DistributedReadingService, iter_pipes
from safeloader.upstream.operations import Overlay
from safeloader.upstream.services import arguments_of


class Distributed(Layer, DistributedReadingService):  # type: ignore[misc]
    """Upstream shards and seeds as if the data-parallel ranks were the whole job."""

    safe_base = DistributedReadingService
    safe_ranks: Ranks | None = None
    safe_lockstep: Lockstep | None = None

    def initialize(self, datapipe: DataPipe) -> Any:
        ranks = self.safe_ranks = connect_ranks(
            self, self.safe_options, datapipe, has_workers=self.safe_has_workers
        )
        compare_datasets(datapipe, ranks)
        # A subclass may use the service's group for collectives of its own.
        extended = any(overrides(self, method) for method in ("initialize", "initialize_iteration"))
        return self._safe_shard(
            datapipe, ranks.rank, ranks.size, with_group=extended and not ranks.has_outsiders
        )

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

    def _safe_shard(self, datapipe: DataPipe, rank: int, size: int, *, with_group: bool) -> Lockstep:
        group = Overlay(
            dist,
            is_initialized=lambda: True,
            get_world_size=lambda: size,
            get_rank=lambda: rank,
            new_group=dist.new_group if with_group else lambda **_: None,
        )
        synced = OPERATIONS.borrow(self.safe_base.initialize, dist=group)(self, datapipe)
        assert isinstance(synced, iter_pipes.FullSync)
        assert self.safe_ranks is not None
        lockstep = Lockstep(synced.datapipe, self.safe_ranks, self.safe_options.uneven_ranks)
        self.safe_output = self.safe_lockstep = lockstep
        return lockstep


class AsSavedRank(Distributed):
    """Shards and seeds as one rank of a saved run did, and talks to no other."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.safe_place = rank, size

    def initialize(self, datapipe: DataPipe) -> Any:
        self.safe_ranks = Ranks(None)
        return self._safe_shard(datapipe, *self.safe_place, with_group=False)


def connect_ranks(service: object, options: Options, datapipe: DataPipe, *, has_workers: bool) -> Ranks:
    """Wait for the ranks of a DistributedReadingService, and connect to them."""
    timeout = arguments_of(service)["timeout"]
    if isinstance(datapipe, iter_pipes.FullSync):
        timeout = min(timeout, datapipe.timeout)
    # Later waits include the other ranks' training steps, which a limit for workers must not count.
    own = None if options.timeout is ... else options.timeout
    if own and not has_workers:
        timeout = min(timeout, own)
    return Ranks(members_of(options.process_group), timeout, own)
