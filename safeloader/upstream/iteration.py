"""What torch's wrapper around every `__iter__` does once for each pass, and how to get past the wrapper."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.utils.data.datapipes import _hook_iterator
from torch.utils.data.datapipes.dataframe import dataframe_wrapper

_WRAPPERS = ("wrap_generator", "wrap_iter", "wrap_next")
# Only torch's wrapper keeps these up to date.
WRAPPER_ATTRIBUTES = frozenset({"_number_of_samples_yielded", "_fast_forward_iterator", "_snapshot_state"})
# torch's wrapper names its own stage in an error, unless the message has this already.
THROWN_BY = "This exception is thrown by __iter__ of"

# Resets the stage and invalidates its earlier iterators. Returns the number of the new pass.
begin_pass: Callable[[Any], int] = _hook_iterator._set_datapipe_valid_iterator_id
# Raises torch's error if another pass has begun since the one with this number.
check_pass: Callable[[Any, int], None] = _hook_iterator._check_iterator_valid


def unwrapped(cls: type, name: str) -> Any:
    """The method as its author wrote it. None if it is not wrapped in the way that we know."""
    method = getattr(cls, name, None)
    wrapped = isinstance(method, FunctionType) and method.__code__.co_name in _WRAPPERS
    return getattr(method, "__wrapped__", None) if wrapped else None


def is_column(value: object) -> bool:
    """Whether a filter's result is a dataframe's column, which selects rows."""
    return bool(dataframe_wrapper.is_column(value))


def generator_of(shuffler: Any) -> Any:
    return shuffler._rng


def indices_left(shuffler: Any) -> list[Any]:
    """What a map-style shuffle has yet to look up, from the last to the first."""
    return shuffler._shuffled_indices  # type: ignore[no-any-return]


def function_of(pipe: Any, attribute: str) -> Any:
    """What a map, filter or flatmap calls with a whole item: its function, or a method that picks columns."""
    if pipe.input_col is None:
        return getattr(pipe, attribute)
    return pipe._apply_filter_fn if attribute == "filter_fn" else pipe._apply_fn


def unbatched(pipe: Any, item: Any) -> Any:
    return pipe._dive(item, unbatch_level=pipe.unbatch_level)


def selected_rows(condition: Any, frame: Any) -> tuple[bool, Any]:
    """Whether a column of booleans selects any row of a dataframe, and those rows."""
    chosen = (index for index, keeps in enumerate(dataframe_wrapper.iterate(condition)) if keeps)
    rows = [dataframe_wrapper.get_item(frame, index) for index in chosen]
    return (True, dataframe_wrapper.concat(rows)) if rows else (False, frame)
