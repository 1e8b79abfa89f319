"""What frameworks and upstream's own classes call on a loader, as opposed to what scripts call."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

from safeloader.coordinator import Coordinator
from safeloader.upstream.api import DataLoader2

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


class _UsageError(AttributeError, TypeError):
    """Both errors that Python raises for what an object lacks, so that code that probes for it goes on."""


class _Absent:
    """An attribute that `hasattr` does not find, and whose error says what to do instead."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise _UsageError(self._message)


def refuse_as_dataset(caller: FrameType) -> None:
    """A sampler asks for the length before a DataLoader indexes, so a loader without one fails there."""
    if caller.f_globals.get("__name__") in ("torch.utils.data.sampler", "torch.utils.data.distributed"):
        raise _UsageError(_NOT_A_DATASET)


class LoaderHooks(DataLoader2[T_co]):  # type: ignore[misc]
    """The base of `SafeDataLoader2`. It passes those calls to the coordinator."""

    _coordinator: Coordinator
    _state_dict: dict[str, Any] | None

    __getitem__ = _Absent(_NOT_A_DATASET)
    dataset: Any = _Absent(_NOT_A_DATALOADER.format("dataset"))
    batch_size: Any = _Absent(_NOT_A_DATALOADER.format("batch_size"))

    def __init__(self, datapipe: None) -> None:
        super().__init__(datapipe)
        if entry_point := sys.modules.get("_safeloader_lightning"):
            entry_point.serve_waiting_trainers()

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
