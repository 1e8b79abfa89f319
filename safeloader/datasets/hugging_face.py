"""What is particular to Hugging Face's streaming datasets. The library is never imported here."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any


def is_streaming(dataset: Any) -> bool:
    cls = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return cls is not None and isinstance(dataset, cls)


def copy_of(stream: Any) -> Any:
    """A stream over the same files. The original keeps its epoch in memory that forked workers share."""
    result = object.__new__(type(stream))
    vars(result).update(vars(stream), _epoch=stream.epoch, _starting_state_dict=None)
    result._ex_iterable = _copy_of_step(stream._ex_iterable)
    return result


def split_among(stream: Any) -> int:
    """The number of ranks that `split_dataset_by_node` has divided it among."""
    return int(getattr(stream._distributed, "world_size", 1))


def is_shuffled(stream: Any) -> bool:
    """Whether it has a shuffle buffer. Its state leaves the buffer out, so a load would lose samples."""
    return any(hasattr(step, "buffer_size") for step in _steps(stream._ex_iterable))


def generators_of(stream: Any) -> list[Any]:
    return [step.generator for step in _steps(stream._ex_iterable) if hasattr(step, "generator")]


def keeps_its_rows(stream: Any) -> bool:
    """False if another epoch would select other rows, as in `shuffle().take(10)`."""
    for step in _steps(stream._ex_iterable):
        kind = type(step).__name__
        if kind.startswith(("Take", "Skip")) and any(hasattr(each, "generator") for each in _steps(step)):
            return False
        if kind.startswith("Filtered") and step.with_indices:
            return False
    return True


def forget_state(stream: Any) -> None:
    """A stream starts from a loaded state in every pass, until it is made to forget it."""
    stream._starting_state_dict = None


def use_state_once(stream: Any) -> None:
    """After a load, have the next pass start from that state, and later ones from the top."""
    cls, state = type(stream), stream._starting_state_dict
    if not state:
        return

    def iterate(self: Any) -> Iterator[Any]:
        self.__class__ = cls
        samples = iter(self)
        first = list(islice(samples, 1))
        forget_state(self)
        yield from first
        yield from samples

    stream.set_epoch(state.get("epoch", stream.epoch))  # It ignores the state of another epoch.
    stream._state_dict = state
    stream.__class__ = type(cls.__name__, (cls,), {"__iter__": iterate})


def _copy_of_step(step: Any) -> Any:
    """Each step keeps its own position."""
    result = copy.copy(step)
    if "ex_iterable" in vars(step):
        result.ex_iterable = _copy_of_step(step.ex_iterable)
    elif "ex_iterables" in vars(step):
        result.ex_iterables = list(map(_copy_of_step, step.ex_iterables))
    return result


def _steps(last: Any) -> Iterator[Any]:
    """A step of a stream, such as a map or a shuffle, and all before it."""
    pending = [last]
    while pending:
        yield (step := pending.pop())
        pending += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
