"""What upstream's reading services keep in private attributes."""

from __future__ import annotations

from typing import Any

from safeloader.upstream.api import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
)

# Each service's constructor arguments, and the attributes that hold them.
_ARGUMENTS: dict[type, dict[str, str]] = {
    InProcessReadingService: {
        "prefetch_cnt": "_prefetch_cnt",
        "init_fn": "_init_fn",
        "reset_fn": "_reset_fn",
    },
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
    # Not `_finalized`: a SequentialReadingService that is merely dropped sets that on its unused parts.
    return isinstance(service, tuple(_ARGUMENTS)) and any(
        vars(service).get(name) is not None for name in ("_end_datapipe", "_datapipe")
    )


class ServiceAttributes(ReadingServiceInterface):  # type: ignore[misc]
    """The private attributes and methods of upstream's services, for the layers that extend them."""

    _end_datapipe: Any
    _datapipe: Any
    _pg: Any

    @property
    def safe_output(self) -> Any:
        return self._datapipe if isinstance(self, DistributedReadingService) else self._end_datapipe

    @safe_output.setter
    def safe_output(self, pipe: Any) -> None:
        setattr(self, "_datapipe" if isinstance(self, DistributedReadingService) else "_end_datapipe", pipe)

    def take_group(self) -> Any:
        group, self._pg = self._pg, None
        return group

    def mark_finalized(self, finalized: bool) -> None:
        self.__dict__.update(
            _finalized=finalized, _worker_processes=[], _worker_datapipes=[], _dispatch_process=None
        )


class Pausable(ServiceAttributes):
    """Upstream's three private calls, as one. The loader passes no function, but a custom service may."""

    def safe_control(self, action: str, function: Any, *arguments: object) -> None:
        raise NotImplementedError

    def _pause(self, pause_fn: Any = None) -> None:
        self.safe_control("pause", pause_fn)

    def _resume(self, resume_fn: Any = None) -> None:
        self.safe_control("resume", resume_fn)

    def _limit(self, num_batches: int | None, limit_fn: Any = None) -> None:
        if limit_fn is not None:
            self.safe_control("limit", limit_fn, num_batches)


def take_group_of(fullsync: Any) -> Any:
    """The process group that a `fullsync` stage made for itself and never destroys."""
    group, fullsync._process_group = fullsync._process_group, None
    return group
