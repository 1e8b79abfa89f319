"""Upstream's services with a layer of ours slipped in between them and any subclass of the user's.

A layer calls upstream's own method, with our graph walk, channel and agreement in place of its own.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

from safeloader.datasets.changes import SharedChanges
from safeloader.engine.hooks import OwnIteration, call_hook, tell_stages
from safeloader.errors import ConfigError, warn_user
from safeloader.graph.model import OPERATIONS
from safeloader.options import Options
from safeloader.ranks.lockstep import Lockstep
from safeloader.ranks.service import Distributed
from safeloader.services.topology import INIT_HOOKS, RESET_HOOKS, Layer, all_services, workers_of
from safeloader.upstream.api import (
    DataPipe,
    InProcessReadingService,
    IterDataPipe,
    MultiProcessingReadingService,
    SequentialReadingService,
    WorkerInfo,
)
from safeloader.upstream.loading import with_callers_settings
from safeloader.upstream.operations import Overlay
from safeloader.upstream.services import Pausable, arguments_of
from safeloader.workers.pool import Launcher, Pool
from safeloader.workers.supervisor import Supervisor

_ITEM, _END, _ERROR = range(3)
_STOP_SECONDS = 3


class InProcessEnd(OwnIteration, IterDataPipe[Any]):
    """The last stage without workers. It applies the prefetching and reset hook that upstream ignores."""

    def __init__(self, datapipe: DataPipe, prefetch: int, hook_name: str, reset_fn: Any) -> None:
        self.datapipe = datapipe
        self.prefetch = prefetch
        self._hook_name = hook_name
        self._reset_fn = reset_fn
        self.epoch_pipe: Callable[[], Any] = lambda: datapipe
        self._reader: _Prefetcher | None = None

    def begin_epoch(self, seeds: Any) -> None:
        pipe = call_hook(self._hook_name, self._reset_fn, self.datapipe, WorkerInfo(1, 0), seeds)
        self.epoch_pipe = lambda: pipe  # Not an attribute, where it would count as a second input.

    def items(self) -> Iterator[Any]:
        self.stop(None)
        items: Iterator[Any] = iter(self.epoch_pipe())
        if not self.prefetch:
            return items
        self._reader = _Prefetcher(items, self.prefetch)
        return self._reader.items()

    def fill(self) -> None:
        """End the reading as far ahead as the thread would have got in time."""
        if self._reader:
            self._reader.fill()

    def stop(self, seconds: float | None = _STOP_SECONDS) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.stop(seconds)


class _Prefetcher:
    """Unlike upstream's `prefetch`, it sleeps when idle, and delivers an item that is an exception."""

    def __init__(self, source: Iterator[Any], count: int) -> None:
        self._queue: queue.Queue[tuple[int, Any]] = queue.Queue(count)
        self._given = 0
        self._last: float = math.inf  # The thread ends once it has read this many items.
        self._read_source = partial(self._read, source)
        self._thread: threading.Thread | None = None

    def items(self) -> Iterator[Any]:
        self._start()
        while True:
            kind, value = self._queue.get()
            if kind == _END:
                return
            if kind == _ERROR:
                raise value
            self._given += 1
            yield value

    def fill(self) -> None:
        if self._thread is None:
            self._start()
        self.stop(None, last=self._given + self._queue.maxsize + 1)

    def stop(self, seconds: float | None, last: int = 0) -> None:
        self._last = last
        with contextlib.suppress(queue.Empty):
            self._queue.get_nowait()  # Makes room for the one `put` that may be waiting.
        if self._thread and self._thread.is_alive():
            self._thread.join(seconds)

    def _start(self) -> None:
        read = with_callers_settings(self._read_source)
        self._thread = threading.Thread(target=read, name="safeloader-prefetch", daemon=True)
        self._thread.start()

    def _read(self, source: Iterator[Any]) -> None:
        end: tuple[int, Any] = (_END, None)
        try:
            for count, item in enumerate(source, 1):
                if count >= self._last:
                    return
                self._queue.put((_ITEM, item))
                if count >= self._last:
                    return
        except BaseException as error:
            end = (_ERROR, error)
        if self._last == math.inf:
            self._queue.put(end)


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
