"""What a forked process may change in torch's and torchdata's private state, once it runs by itself."""

from __future__ import annotations

import ctypes
from typing import Any

from torch.distributed import distributed_c10d


def forget_process_groups() -> None:
    """Act as if no group had been made. Destroying the inherited ones would cut the parent's connections."""
    world = distributed_c10d._world
    for group in world.pg_map:  # Freeing one waits for threads that the fork left behind.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    distributed_c10d._update_default_pg(None)
    for name in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"):
        getattr(world, name).clear()
    distributed_c10d._unregister_all_process_groups()  # type: ignore[attr-defined]
    world.group_count = 0


def set_workers(service: Any, count: int) -> None:
    """For a MultiProcessingReadingService that has not started."""
    service.num_workers, service._mp = count, count > 0
