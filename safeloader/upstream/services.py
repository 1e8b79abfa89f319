"""What upstream's reading services keep in private attributes."""

from __future__ import annotations

from typing import Any

from safeloader.upstream.api import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
)

# Each service's constructor arguments, and the attributes that hold them.
_ARGUMENTS: dict[type, dict[str, str]] = {
    InProcessReadingService: {"prefetch_cnt": "_prefetch_cnt", "init_fn": "_init_fn", "reset_fn": "_reset_fn"},
    DistributedReadingService: {"timeout": "_timeout"},
    MultiProcessingReadingService: {
        name: name
        for name in (
            "num_workers",
            "multiprocessing_context",
            "worker_prefetch_cnt",
            "main_prefetch_cnt",
            "worker_init_fn",
            "worker_reset_fn",
        )
    },
}


def arguments_of(service: object) -> dict[str, Any]:
    """What one of upstream's services was constructed with; nothing for any other."""
    for cls, arguments in _ARGUMENTS.items():
        if isinstance(service, cls):
            return {name: getattr(service, attribute) for name, attribute in arguments.items()}
    return {}


def has_started(service: object) -> bool:
    if not isinstance(service, tuple(_ARGUMENTS)):
        return False
    attributes = vars(service)
    return bool(attributes.get("_finalized")) or any(
        attributes.get(name) is not None for name in ("_end_datapipe", "_datapipe")
    )
