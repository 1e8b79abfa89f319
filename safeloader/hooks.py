"""What Lightning and upstream's own classes call on a loader, as opposed to what scripts call."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from safeloader.driver import Driver
from safeloader.upstream.api import DataLoader2

T_co = TypeVar("T_co", covariant=True)


class LoaderHooks(DataLoader2[T_co]):  # type: ignore[misc]
    """The base of `SafeDataLoader2`. It passes those calls to the driver."""

    _driver: Driver

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, through which Lightning says which epoch it is about to run."""
        return SimpleNamespace(set_epoch=partial(self._driver.set_epoch, self))

    @property
    def batch_sampler(self) -> None:
        """Lightning reads this from any evaluation loader that has a `sampler`."""
        return None

    def _restore_checkpoint_beginning_of_epoch(self) -> None:
        self._driver.position.rewind()
        self._state_dict: dict[str, Any] | None = None

    def _pause(self) -> None:
        self._driver.guard_iterator()
        if self._driver.is_resharding:  # The loader's own service is not running.
            self._is_paused = True
        else:
            super()._pause()

    def _resume(self) -> None:
        if self._driver.is_resharding:
            self._is_paused = False
        else:
            super()._resume()

    def _limit(self, num_batches: int | None) -> None:
        if not self._driver.is_resharding:
            super()._limit(num_batches)
