"""Tell whether an iterable dataset divides itself among the ranks, from the code that reading it runs."""

from __future__ import annotations

import inspect
import os
import sys
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch.distributed as dist

from safeloader.datasets.hugging_face import is_streaming, split_among

_COUNTS = ("world_size", "num_replicas", "num_ranks", "num_nodes", "num_processes")
_LIBRARIES = {"datasets", "numpy", "torch", "torchdata", *sys.stdlib_module_names}
_MOST = 500


def own_ranks(dataset: Any) -> int:
    """The number of ranks that it divides itself among; 1 if it leaves that to others."""
    pending: list[tuple[Any, Any]] = [(dataset, None)]  # Each with the object that it is a method of.
    seen: set[tuple[int, int]] = set()
    while pending and len(seen) < _MOST:
        value, owner = pending.pop(0)
        if (id(value), id(owner)) in seen:
            continue
        seen.add((id(value), id(owner)))
        if is_streaming(value):
            if split_among(value) > 1:
                return split_among(value)
        elif type(value) is not FunctionType:
            pending += _entered(value)
        elif not _is_library(value.__module__):
            names = _names_in(value.__code__)
            if (count := _count_named(names, value, owner)) > 1:
                return count
            pending += _named(names, value, owner)
    return 1


def _count_named(names: set[str], function: FunctionType, owner: Any) -> int:
    if "get_world_size" in names and dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    if "WORLD_SIZE" in names and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    known = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, **_attributes(owner)}
    counts = (known.get(name) for name in names if name.lower().endswith(_COUNTS))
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


def _names_in(code: CodeType) -> set[str]:
    names = {*code.co_names, *code.co_freevars}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str) and constant == "WORLD_SIZE":
            names.add(constant)
    return names


def _attributes(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ and not isinstance(value, type) else {}


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
