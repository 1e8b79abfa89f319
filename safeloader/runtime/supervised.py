"""Upstream's services with a layer of ours slipped in between them and any subclass of the user's.

A layer calls upstream's own method, with our graph walk, channel and agreement in place of its own.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Container
from typing import Any

from safeloader.datasets.changes import SharedChanges
from safeloader.errors import ConfigError, warn_user
from safeloader.execution.hooks import call_hook, tell_stages
from safeloader.options import Options
from safeloader.plan.operations import OPERATIONS
from safeloader.ranks.lockstep import Lockstep
from safeloader.ranks.service import Distributed
from safeloader.runtime.in_process import InProcessEnd
from safeloader.services.layer import Layer
from safeloader.services.topology import INIT_HOOKS, RESET_HOOKS, all_services, workers_of
from safeloader.upstream.api import (
    DataPipe,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
    WorkerInfo,
)
from safeloader.upstream.borrowing import Overlay
from safeloader.upstream.services import Pausable, arguments_of
from safeloader.workers.launching import Launcher
from safeloader.workers.pool import Pool
from safeloader.workers.supervisor import Supervisor


class _Local(Pausable, Layer):
    """The part of a service that runs the pipeline in the main process."""

    safe_end: InProcessEnd | None = None

    def initialize(self, datapipe: DataPipe) -> Any:
        arguments = arguments_of(self)
        init, reset = (
            next(name for name in names if name in arguments) for names in (INIT_HOOKS, RESET_HOOKS)
        )

        def shard_and_init(pipe: DataPipe, info: WorkerInfo, hook: Any) -> DataPipe:
            return call_hook(init, hook, OPERATIONS.shard_for_worker(pipe, info, None), info)

        pipe = OPERATIONS.borrow(self.safe_base.initialize, process_init_fn=shard_and_init)(self, datapipe)
        if arguments.get("prefetch_cnt") or arguments[reset]:
            # Below the lockstep, whose exchanges must stay in the training thread.
            source = pipe.datapipe if isinstance(pipe, Lockstep) else pipe
            self.safe_end = InProcessEnd(source, arguments.get("prefetch_cnt", 0), reset, arguments[reset])
            if isinstance(pipe, Lockstep):
                pipe.datapipe = self.safe_end
            else:
                pipe = self.safe_output = self.safe_end
        return pipe

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> Any:
        result = OPERATIONS.borrow(self.safe_base.initialize_iteration)(self, seed_generator, iter_reset_fn)
        if self.safe_end is not None:
            self.safe_end.begin_epoch(seed_generator)
        return result

    def finalize(self) -> None:
        if self.safe_end is not None:
            self.safe_end.stop()

    def safe_control(self, action: str, function: Any, *arguments: object) -> None:
        if action == "limit":
            function(self.safe_output, *arguments)
        else:
            tell_stages(self.safe_output, action)


class InProcess(_Local, InProcessReadingService):  # type: ignore[misc]
    safe_base = InProcessReadingService


class MultiProcessing(_Local, MultiProcessingReadingService):  # type: ignore[misc]
    safe_base = MultiProcessingReadingService
    safe_pool: Pool | None = None
    safe_supervisor: Supervisor | None = None  # Given if other services share its processes.
    safe_streams: Container[int] | None = None  # The workers that this rank runs, if not all.
    safe_changes: SharedChanges | None = None

    def initialize(self, datapipe: DataPipe) -> Any:
        self.mark_finalized(False)
        if not self.num_workers:
            return super().initialize(datapipe)
        pool = self.safe_pool = Pool(self.safe_options, self.safe_supervisor or Supervisor(self.safe_options))
        self.safe_changes = SharedChanges(datapipe)
        launcher = Launcher(pool, arguments_of(self), self.safe_streams)
        try:
            pipe = OPERATIONS.borrow(self.safe_base.initialize, **launcher.replacements())(self, datapipe)
        except AssertionError as error:
            raise ConfigError(
                f"This pipeline cannot be split among workers ({error}). Stages that must stay in the main "
                "process, such as pin_memory and fullsync, have to come after all branches have joined."
            ) from error
        finally:
            if not pool.workers:
                pool.close()
                self.safe_pool = None
        if self.safe_supervisor is None:
            pool.supervisor.launch()
        return pipe

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> Any:
        if self._runs_unsupervised():
            warn_user(
                f"{type(self).__name__} started upstream's workers without going through super().initialize, "
                "so they run unsupervised: a failure in them can hang. Call super().initialize(datapipe)."
            )
        if self.safe_changes:
            iter_reset_fn = self.safe_changes.added_to(iter_reset_fn)
        return super().initialize_iteration(seed_generator, iter_reset_fn)

    def finalize(self) -> None:
        if self._runs_unsupervised():
            self.safe_base.finalize(self)
        elif self.safe_pool:
            self.safe_pool.close()
        super().finalize()
        self.mark_finalized(True)

    def safe_control(self, action: str, function: Any, *arguments: object) -> None:
        if self.safe_pool:
            self.safe_pool.control(action, function, *arguments)
        super().safe_control(action, function, *arguments)

    def _runs_unsupervised(self) -> bool:
        return bool(self.num_workers) and self.safe_pool is None and self.safe_output is not None


class Sequential(Layer, SequentialReadingService):  # type: ignore[misc]
    """Upstream warns about each part that cannot checkpoint, but the loader resumes those itself."""

    safe_base = SequentialReadingService

    def checkpoint(self) -> Any:
        return OPERATIONS.borrow(self.safe_base.checkpoint, warnings=_SILENT)(self)

    def restore(self, datapipe: DataPipe, serialized_state: bytes) -> Any:
        return OPERATIONS.borrow(self.safe_base.restore, warnings=_SILENT)(self, datapipe, serialized_state)


_SILENT = Overlay(warnings, warn=lambda message: None)


def supervise(service: object, options: Options) -> None:
    """Change the loader's own copy of `service`, and the services in it, in place."""
    for part in all_services(service):
        for layer in (InProcess, MultiProcessing, Distributed, Sequential):
            if isinstance(part, layer.safe_base):
                if not isinstance(part, layer):
                    part.__class__ = _layered(part.__class__, layer)
                part.safe_options, part.safe_pid = options, os.getpid()
                part.safe_has_workers = any(map(workers_of, all_services(service)))


@functools.lru_cache(maxsize=128)
def _layered(cls: Any, layer: Any) -> type:
    bases = (layer,) if cls is layer.safe_base else (cls, layer)
    return type(cls.__name__, bases, {"__module__": __name__, "__qualname__": cls.__qualname__})
