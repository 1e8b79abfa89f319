"""A loader's position as frameworks save it: with no arguments, and without the pipe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from safeloader.errors import ConfigError
from safeloader.loader import SafeDataLoader2

KEY = "safeloader"


class LoaderState:
    """Stands for a loader wherever a framework calls `state_dict()`, and leaves the pipe out.

    accelerator.register_for_checkpointing(LoaderState(loader))
    """

    def __init__(self, loader: SafeDataLoader2[Any]) -> None:
        if not isinstance(loader, SafeDataLoader2):
            raise ConfigError(f"LoaderState takes a SafeDataLoader2, not a {type(loader).__name__}.")
        self.loader = loader

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict(include_datapipe=False)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    @property
    def epoch(self) -> int:
        """The number of the epoch that a loop over the loader reads first, on a new or a loaded loader."""
        position = self.state_dict()[KEY]
        return max(int(position["epoch"]) + bool(position["finished"]), 0)


def ranks_of(loader: SafeDataLoader2[Any]) -> int:
    """How many ranks share the loader's data now."""
    return loader._coordinator.template(loader).topology().ranks


def resumed_length(done: int, length: int, ranks_then: int, ranks_now: int) -> int:
    """The steps of an epoch that had `length` of them, if other ranks take over after `done`."""
    return done + (length - done) * ranks_then // ranks_now
