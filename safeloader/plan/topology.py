"""The processes and ranks that will run a pipeline."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """What a reading service will do to a pipeline. `services.topology.topology_of` reads it off one."""

    workers: int = 0  # Worker processes on each rank.
    group_size: int = 1  # Data-parallel ranks, whether or not the service shards for them.
    shards_ranks: bool = False  # A DistributedReadingService takes part.
    shards_workers: bool = False  # Sharders get a MULTIPROCESSING share, if only 1 of 1.
    start_method: str | None = None  # None without workers.
    hooks: tuple[str, ...] = ()  # Arguments, such as "worker_init_fn", whose code may change the graph.
    custom_services: tuple[str, ...] = ()  # Classes of the user's whose code may change the graph.
    unit: str = "workers"  # What messages call them: "streams" under `num_streams`.

    @property
    def ranks(self) -> int:
        """The ranks that the data is divided among."""
        return self.group_size if self.shards_ranks else 1

    @property
    def replicas(self) -> int:
        return self.ranks * max(self.workers, 1)
