"""What upstream's stages keep in private attributes, and how to run one without torch's wrapper."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType, GeneratorType
from typing import Any

from torch.distributed import distributed_c10d
from torch.utils.data.datapipes import _hook_iterator
from torch.utils.data.datapipes.dataframe import dataframe_wrapper

from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, iter_pipes
from safeloader.upstream.internals import NO_OP

from torchdata.datapipes.iter.util import cacheholder

# What torch writes on any stage that is read.
READING_MARKS = frozenset(
    {
        "_valid_iterator_id",
        "_number_of_samples_yielded",
        "_snapshot_state",
        "_fast_forward_iterator",
        "_profile_name",
    }
)

# Where upstream's own stages keep items and iterators in transit.
_IN_TRANSIT = frozenset(
    {
        "_buffer",
        "_datapipe_iterator",
        "_map",
        "_shuffled_indices",
        "buffer",
        "buffer_elements",
        "cache",
        "child_buffers",
        "prefetch_data",
    }
)
_NO_SETTINGS = READING_MARKS | _IN_TRANSIT


def is_upstream(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("torch", "torchdata")


def is_stage(value: object) -> bool:
    """As `isinstance` would say, without the slow hooks of torch's metaclasses."""
    bases = type(value).__mro__
    return DATAPIPE_TYPES[0] in bases or DATAPIPE_TYPES[1] in bases


def settings_of(pipe: DataPipe) -> dict[str, Any]:
    """A stage's attributes, less those that only reading it has put there."""
    skipped = _NO_SETTINGS if is_upstream(type(pipe)) else READING_MARKS
    settings = vars(pipe).copy()
    for name in skipped.intersection(settings):
        del settings[name]
    return settings


def is_shard_table(pipe: DataPipe, name: str) -> bool:
    """Whether this attribute is where a sharder keeps its numbers."""
    return name == "groups" and type(pipe) is iter_pipes.ShardingFilter


def state_of(pipe: Any) -> Any:
    """`pipe.__getstate__()`, safe from the class-wide filter of a `traverse_dps` in another thread."""
    own: object = type(pipe).__getstate__
    if any(own is base.__getstate__ for base in DATAPIPE_TYPES):
        return {name: value for name, value in vars(pipe).copy().items() if name not in READING_MARKS}
    while True:
        if not _being_traversed():
            state = pipe.__getstate__()
            if not _being_traversed():
                return state
        time.sleep(0.0001)


def _being_traversed() -> bool:
    return any(base.getstate_hook is not None for base in DATAPIPE_TYPES)


def forget_traversal() -> None:
    """Drop the hooks of a `traverse_dps` that another thread was running when this process forked."""
    for base in DATAPIPE_TYPES:
        base.set_getstate_hook(None)
        base.set_reduce_ex_hook(None)


def was_read(pipe: DataPipe) -> bool:
    return vars(pipe).get("_valid_iterator_id") is not None


def erase_reading_marks(pipe: DataPipe) -> None:
    for name in READING_MARKS:
        vars(pipe).pop(name, None)


def shuffle_buffer_of(pipe: DataPipe) -> list[Any] | None:
    """The items of an abandoned pass, which upstream's shufflers keep in their pickled state."""
    return (
        vars(pipe).get("_buffer")
        if isinstance(pipe, iter_pipes.Shuffler | iter_pipes.ShuffledFlatMapper)
        else None
    )


def is_stage_iterator(value: object) -> bool:
    """Whether `value` is what `iter()` of some stage returned."""
    if isinstance(value, GeneratorType):
        return value.gi_code.co_name == "wrap_generator"
    return type(value).__qualname__.endswith("hook_iterator.<locals>.IteratorDecorator")


def is_shuffling(pipe: DataPipe) -> bool:
    return bool(vars(pipe).get("_enabled", True))


def seed_of(pipe: DataPipe) -> Any:
    """The seed of a random split, or the one that a shuffler holds for its next pass."""
    return vars(pipe).get("_seed")


def flattens_only(pipe: DataPipe) -> bool:
    """Whether this is a `flatmap()` that was given no function."""
    return isinstance(pipe, iter_pipes.FlatMapper) and vars(pipe).get("fn") is NO_OP


def is_disk_cache_demux(pipe: DataPipe) -> bool:
    classifier = getattr(vars(pipe).get("classifier_fn"), "func", None)
    return classifier is cacheholder.OnDiskCacheHolderIterDataPipe._cache_check_fn


def name_of_class(cls: type) -> str:
    """The method that a stage class is registered as, such as `map`, or else the name of the class."""
    name = _functional_names(sum(len(base.functions) for base in DATAPIPE_TYPES)).get(cls)
    if name is None and is_upstream(cls):
        return cls.__name__.removesuffix("IterDataPipe").removesuffix("MapDataPipe").lstrip("_")
    return name or cls.__name__


@lru_cache(maxsize=1)
def _functional_names(registered: int) -> dict[type, str]:
    """Cached by how many names exist, because users register more at any time."""
    return {
        function.args[0]: name
        for base in DATAPIPE_TYPES
        for name, function in list(base.functions.items())
        if isinstance(function, partial) and function.args and isinstance(function.args[0], type)
    }


def forget_process_groups() -> None:
    """Act as if no group had been made. Destroying the inherited ones would cut the parent's connections."""
    world = distributed_c10d._world
    for group in world.pg_map:  # Freeing one waits for threads that the fork left behind.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    distributed_c10d._update_default_pg(None)
    for name in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"):
        getattr(world, name).clear()
    distributed_c10d._unregister_all_process_groups()  # type: ignore[attr-defined]
    world.group_count = 0


def set_workers(service: Any, count: int) -> None:
    """For a MultiProcessingReadingService that has not started."""
    service.num_workers, service._mp = count, count > 0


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
