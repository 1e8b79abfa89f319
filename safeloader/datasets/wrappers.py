"""Warn of a dataset with `set_epoch` in a plain wrapper, where the script's calls cannot reach it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from safeloader.datasets.handles import with_epochs
from safeloader.errors import warn_user
from safeloader.stages import spec_of
from safeloader.upstream.api import DATAPIPE_TYPES


def warn_of_repeated_order(pipes: Iterable[Any], reached: Collection[object]) -> None:
    """Call it when a second epoch begins. `reached` are the objects that the loader reads uncopied."""
    for pipe in pipes:
        if attribute := spec_of(pipe).data:
            dataset = vars(pipe).get(attribute)
            unreached = not isinstance(dataset, DATAPIPE_TYPES) and all(
                each is not dataset for each in reached
            )
            if unreached and next(with_epochs(dataset), None) is not None:
                name = type(dataset).__name__
                warn_user(
                    f"{name} has a set_epoch, but your calls do not reach the copy that the loader reads, "
                    "so it gives the same order in every epoch. Replace the wrapper and its sharding_filter "
                    "with safeloader.from_dataset(dataset), which calls set_epoch before each epoch."
                )
