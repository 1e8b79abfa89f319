"""Tell whether an iterable dataset divides itself among the ranks, from the code that reading it runs."""

from __future__ import annotations

import inspect
import os
import sys
from collections import ChainMap
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch.distributed as dist

from safeloader.datasets.hugging_face import is_streaming, split_among
from safeloader.plan.callables import code_objects, names_in
from safeloader.plan.parts import closure_of

_COUNTS = ("world_size", "num_replicas", "num_ranks", "num_nodes", "num_processes")
_RANKS = {"get_rank", "process_index", "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"}
_LIBRARIES = {"datasets", "numpy", "torch", "torchdata", *sys.stdlib_module_names}
_MOST = 500


def own_ranks(dataset: Any) -> int:
    """The number of ranks that it divides itself among; 1 if it leaves that to others."""
    counts = (
        split_among(value) if is_streaming(value) else _count_named(value, owner)
        for value, owner in _code_of(dataset)
    )
    return next((count for count in counts if count > 1), 1)


def asks_for_rank(dataset: Any) -> bool:
    return any(
        split_among(value) > 1 if is_streaming(value) else not _RANKS.isdisjoint(_names_in(value))
        for value, _ in _code_of(dataset)
    )


def settings_read(dataset: Any) -> dict[str, Any]:
    """The attributes, globals and closure variables that reading it names."""
    return {
        name: value
        for function, owner in _code_of(dataset)
        if not is_streaming(function)
        for name, value in _values_named(function, owner).items()
    }


def _code_of(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """The user's functions that reading runs, each with its object; and any Hugging Face streams inside."""
    pending: list[tuple[Any, Any]] = [(dataset, None)]
    seen: set[tuple[int, int]] = set()
    while pending and len(seen) < _MOST:
        value, owner = pending.pop(0)
        if (id(value), id(owner)) in seen:
            continue
        seen.add((id(value), id(owner)))
        if is_streaming(value):
            yield value, owner
        elif type(value) is not FunctionType:
            pending += _entered(value)
        elif not _is_library(value.__module__):
            yield value, owner
            pending += _named(_names_in(value), value, owner)


def _values_named(function: FunctionType, owner: Any) -> dict[str, Any]:
    known = ChainMap(_attributes(owner), closure_of(function), function.__globals__)
    return {name: known[name] for name in sorted(_names_in(function)) if name in known}


def _count_named(function: FunctionType, owner: Any) -> int:
    names = _names_in(function)
    if "get_world_size" in names and dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    if "WORLD_SIZE" in names and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    counts = (each for name, each in _values_named(function, owner).items() if name.lower().endswith(_COUNTS))
    return max((count for count in counts if type(count) is int), default=1)


def _named(names: set[str], function: FunctionType, owner: Any) -> list[tuple[Any, Any]]:
    """The helpers, methods and attributes that a function names."""
    found: list[tuple[Any, Any]] = []
    for name in sorted(names):
        value = function.__globals__.get(name)
        if type(value) is FunctionType:
            found.append((value, owner))
        elif isinstance(value, ModuleType) and not _is_library(value.__name__):
            found += [(each, owner) for each in map(vars(value).get, names) if type(each) is FunctionType]
        if name in _attributes(owner):
            found.append((_attributes(owner)[name], None))
        found += _methods(owner, name)
    return found


def _entered(value: Any) -> list[tuple[Any, Any]]:
    """What runs when `value` is read or called."""
    if type(value) in (list, tuple):
        return [(each, None) for each in value[:16] if callable(each) or _attributes(each)]
    if type(value) is MethodType:
        return [(value.__func__, value.__self__)]
    if type(value) is partial:
        return [(value.func, None)]
    return [each for name in ("__iter__", "__next__", "__call__") for each in _methods(value, name)]


def _methods(owner: Any, name: str) -> list[tuple[Any, Any]]:
    members = (vars(base).get(name) for base in type(owner).__mro__)
    functions = (getattr(each, "fget", getattr(each, "__func__", each)) for each in members)
    return [(inspect.unwrap(each), owner) for each in functions if type(each) is FunctionType]


def _names_in(function: FunctionType) -> set[str]:
    """With the environment variables that it may read."""
    constants = (each for code in code_objects(function.__code__) for each in code.co_consts)
    return names_in(function) | {each for each in constants if isinstance(each, str) and each.isupper()}


def _attributes(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ and not isinstance(value, type) else {}


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
