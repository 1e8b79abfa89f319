"""SafeDataLoader2: what scripts call on it, and what frameworks and upstream's own classes do."""

from __future__ import annotations

import atexit
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

from typing_extensions import Self

from safeloader.coordinator import Coordinator
from safeloader.engine.skips import Skipped
from safeloader.errors import ConfigError
from safeloader.graph.model import searching_once
from safeloader.isolation.copying import isolate
from safeloader.linting import Lint, Report
from safeloader.linting.strictness import Strictness
from safeloader.options import BALANCE, Options, Resume, Timeout, UnevenRanks
from safeloader.rng import generators_untouched
from safeloader.runtime.iterator import SafeIterator, Stats
from safeloader.services import arguments
from safeloader.services.topology import checked_group, topology_of
from safeloader.template import Template
from safeloader.upstream.api import DataLoader2, IterDataPipe, MapDataPipe, ReadingServiceInterface

T_co = TypeVar("T_co", covariant=True)

_NOT_A_DATASET = (
    "A SafeDataLoader2 is not a dataset, so it cannot be indexed or given to a DataLoader. Loop over it in "
    "the DataLoader's place. With Transformers, use `from safeloader.integrations.transformers import "
    "Trainer`, which takes a loader as its dataset."
)
_NOT_A_DATALOADER = (
    "A SafeDataLoader2 has no `{}`, because it is not a torch DataLoader: its pipe makes the batches, and "
    "len(loader) counts them. With Accelerate, leave out prepare_data_loader and skip_first_batches, and "
    "resume with safeloader.integrations.LoaderState. With Transformers, use "
    "safeloader.integrations.transformers.Trainer."
)
_loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _UsageError(AttributeError, TypeError):
    """Both errors that Python raises for what an object lacks, so that code that probes for it goes on."""


class _OptionIsOff(ConfigError, AttributeError):
    """Also an AttributeError, so that `inspect.getmembers` and debuggers go on."""


class _Absent:
    """An attribute that `hasattr` does not find, and whose error says what to do instead."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise _UsageError(self._message)


@atexit.register
def _shut_down_all() -> None:
    """A loader's `__del__` would come too late, when the modules that it needs may have been emptied."""
    with contextlib.ExitStack() as stack:  # One that raises does not keep the others alive.
        for loader in list(_loaders.values()):
            stack.callback(loader.shutdown)


class SafeDataLoader2(DataLoader2[T_co]):  # type: ignore[misc]
    """A `DataLoader2` that delivers every sample once, never hangs, and resumes from mid-epoch.

    Args:
        datapipe: The pipeline. The loader runs a deep copy of it. None if a state will bring one.
        datapipe_adapter_fn: An adapter, or several, applied once to that copy.
        reading_service: One of upstream's services or your own. None reads in this process.
        strictness: Which of the lint's findings raise, and which warn.
        rules: A severity, or "off", for rules by name.
        share: Objects that the copy refers to and does not duplicate.
        timeout: Seconds that one `next()` may wait for worker processes. By default a worker may be
            silent for 30 minutes. None waits for ever.
        max_restarts: Times per epoch that dead workers are replaced.
        uneven_ranks: What happens when ranks have unequal numbers of items.
        optimize: False runs every stage exactly as torch wrote it.
        resume: Whether a resume may skip calls of your functions: "auto", "seek" or "replay".
        process_group: The data-parallel ranks, as a ProcessGroup or a one-dimensional DeviceMesh.
        max_skipped: Bad samples or shards that may be left out, per epoch and rank.
        retries: Further attempts after an I/O error.
        epoch_length: Items per epoch and rank, where the pipeline has no length.
        num_streams: A fixed number of copies of the pipeline, for the same batches on any ranks and workers.
        track_origins: Have `origins` say where the samples of each item came from.
    """

    _terminated = True  # Until construction has succeeded, there is nothing to shut down.
    __getitem__ = _Absent(_NOT_A_DATASET)
    dataset: Any = _Absent(_NOT_A_DATALOADER.format("dataset"))
    batch_size: Any = _Absent(_NOT_A_DATALOADER.format("batch_size"))

    @searching_once()
    def __init__(
        self,
        datapipe: IterDataPipe[T_co] | MapDataPipe[T_co] | None,
        datapipe_adapter_fn: Callable[[Any], Any] | Iterable[Callable[[Any], Any]] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        strictness: Strictness = "standard",
        rules: Mapping[str, str] | None = None,
        share: Iterable[object] = (),
        timeout: Timeout = ...,
        max_restarts: int = 0,
        uneven_ranks: UnevenRanks = BALANCE,
        optimize: bool = True,
        resume: Resume = "auto",
        process_group: Any = None,
        max_skipped: int = 0,
        retries: int = 0,
        epoch_length: int | None = None,
        num_streams: int | None = None,
        track_origins: bool = False,
    ) -> None:
        arguments.check_datapipe(datapipe)
        adapters = arguments.adapters_from(datapipe_adapter_fn)
        arguments.check_service(reading_service)
        arguments.check_unused(reading_service)
        group = checked_group(process_group)
        self._options = Options(
            timeout,
            max_restarts,
            uneven_ranks,
            optimize,
            resume,
            group,
            max_skipped,
            retries,
            epoch_length,
            num_streams,
            track_origins,
        )
        arguments.check_options(self._options, topology_of(reading_service, group=group))
        self._share = arguments.shared_from(share)

        service = isolate(reading_service, self._share).value
        self._lint = Lint(service, strictness=strictness, rules=rules, process_group=group)
        self._options = replace(self._options, checks=self._lint.checks)
        self._adapt = partial(arguments.apply_adapters, adapters) if adapters else None
        template = None
        if datapipe is not None:
            template = Template(datapipe, self._adapt, self._lint, self._share, self._options)

        self._coordinator = Coordinator()
        super().__init__(None)  # Given the pipe, upstream would pickle it twice.
        if entry_point := sys.modules.get("_safeloader_lightning"):
            entry_point.serve_waiting_trainers()
        _loaders[id(self)] = self
        self.datapipe_adapter_fns = adapters or None
        self.reading_service: Any = service
        self._state_dict: dict[str, Any] | None = None
        if template:
            self._coordinator.adopt(self, template)

    @property
    def report(self) -> Report:
        """The findings of the last lint."""
        return self._lint.report

    @property
    def skipped(self) -> list[Skipped]:
        """The samples and shards that `max_skipped` has left out of this epoch, on this rank."""
        return self._coordinator.skipped()

    @property
    def origins(self) -> list[str]:
        """Where each sample of the last delivered item came from, such as a file and a line."""
        if not self._options.track_origins:
            raise _OptionIsOff("This loader does not know origins. Make it with track_origins=True.")
        return self._coordinator.unwrapper.origins

    @property
    def stats(self) -> Stats:
        """The items, seconds and waiting of the current or last epoch, and what a `mix` has taken."""
        return self._coordinator.stats()

    def seed(self, seed: int) -> None:
        """Seed the next epoch and those after it. After a load, the saved seed keeps the position."""
        self._coordinator.seed(self, arguments.check_seed(seed))

    @searching_once()
    def __iter__(self) -> SafeIterator[T_co]:
        if self._terminated:
            raise RuntimeError("Cannot iterate over a loader that has been shut down. Make a new one.")
        return self._coordinator.iterate(self)

    def __len__(self) -> int:
        """Exactly how many items this rank gets in a whole epoch; a TypeError if that is not certain."""
        if self.datapipe is None:
            raise TypeError("The loader has no length until it has a pipe.")
        # A sampler asks for the length before a DataLoader indexes, so a loader without one would fail here.
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller in ("torch.utils.data.sampler", "torch.utils.data.distributed"):
            raise _UsageError(_NOT_A_DATASET)
        return self._coordinator.template(self).length()

    def __bool__(self) -> bool:
        return True

    def shutdown(self) -> None:
        """Stop the workers and release everything. Safe to call again."""
        if not self._terminated:
            self._terminated = True
            self._coordinator.shutdown(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A copied or unpickled loader has not run `__init__`, so it is not among `_loaders`.
        try:
            self.shutdown()
        except Exception:
            if not is_finalizing():  # Then our own modules may be gone, and the workers have been stopped.
                raise

    def state_dict(self, include_datapipe: bool = True) -> dict[str, Any]:
        """The position and the seeds. Without the pickled pipe it is small, and cheap at every step."""
        return self._coordinator.state_dict(self, include_datapipe)

    @searching_once()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position. A StateError leaves the loader as it was."""
        self._coordinator.load(self, state_dict)

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        reading_service: ReadingServiceInterface | None = None,
        *,
        strictness: Strictness = "standard",
        rules: Mapping[str, str] | None = None,
        share: Iterable[object] = (),
        timeout: Timeout = ...,
        max_restarts: int = 0,
        uneven_ranks: UnevenRanks = BALANCE,
        optimize: bool = True,
        resume: Resume = "auto",
        process_group: Any = None,
        max_skipped: int = 0,
        retries: int = 0,
        epoch_length: int | None = None,
        num_streams: int | None = None,
        track_origins: bool = False,
    ) -> Self:
        """A loader over the state's pipe, at its position. This unpickles: use only states that you trust."""
        given = locals()
        # A subclass written for upstream may not take the options that it was not given.
        defaults = SafeDataLoader2.from_state.__kwdefaults__ or {}
        changed: dict[str, Any] = {name: given[name] for name in defaults if given[name] != defaults[name]}
        with generators_untouched():
            loader = cls(None, reading_service=reading_service, **changed)
            loader.load_state_dict(state)
        return loader

    # What Lightning and upstream's own classes call.

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, through which Lightning says which epoch it is about to run."""
        return SimpleNamespace(set_epoch=partial(self._coordinator.set_epoch, self))

    @property
    def batch_sampler(self) -> None:
        """Lightning reads this from any evaluation loader that has a `sampler`."""
        return None

    def _restore_checkpoint_beginning_of_epoch(self) -> None:
        self._coordinator.rewind(self)

    def _pause(self) -> None:
        self._coordinator.guard_iterator()
        if self._coordinator.stands_in:  # The loader's own service is not running.
            self._is_paused = True
        else:
            super()._pause()

    def _resume(self) -> None:
        if self._coordinator.stands_in:
            self._is_paused = False
        else:
            super()._resume()

    def _limit(self, num_batches: int | None) -> None:
        if not self._coordinator.stands_in:
            super()._limit(num_batches)
