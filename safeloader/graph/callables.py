"""The user's code that a stage runs, found without running any of it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from safeloader.graph.table import spec_of
from safeloader.upstream.api import DataPipe, IterDataPipe
from safeloader.upstream.stages import is_stage, is_upstream, settings_of

_ENTRY_POINTS = ("__iter__", "__next__", "__getitem__")
_MAX_FUNCTIONS = 64


def callables_of(pipe: DataPipe) -> list[Any]:
    """The functions and callable objects among a stage's attributes, less upstream's own."""
    return [
        value
        for name, value in settings_of(pipe).items()
        if callable(value) and not is_stage(value) and not _is_stock(value)
        if name.endswith("fn") or not issubclass(type(value), type)
    ]


def data_of(pipe: DataPipe) -> Any:
    """What a built-in source was given to yield from, or None."""
    return vars(pipe).get(spec_of(pipe).data or "")


def iterable_of(pipe: DataPipe) -> Any:
    """The same, for a source that iterates over it."""
    return data_of(pipe) if issubclass(type(pipe), IterDataPipe) else None


def name_of_callable(value: Any) -> str:
    value = _innermost(value)
    named = inspect.isroutine(value) or isinstance(value, type)
    return str(value.__name__ if named else type(value).__name__).strip("<>")


def entry_functions(pipe: DataPipe) -> list[FunctionType]:
    """The user's functions that reading this stage calls directly."""
    found = [_method(type(pipe), name) for name in _ENTRY_POINTS]
    found.append(_method(type(iterable_of(pipe)), "__iter__"))
    found.extend(map(function_behind, callables_of(pipe)))
    return [function for function in found if function is not None]


def reachable_functions(pipe: DataPipe) -> list[FunctionType]:
    """The entry functions, and the methods and helpers of their own packages that they name."""
    found = entry_functions(pipe)
    owners = [type(pipe), *(type(_receiver(each)) for each in callables_of(pipe))]
    owners.append(type(iterable_of(pipe)))
    members = {
        name for owner in owners for base in owner.__mro__ if not is_upstream(base) for name in vars(base)
    }
    for function in found:
        for name in sorted(names_in(function)):
            helper = function.__globals__.get(name)
            nearby = type(helper) is FunctionType and _package_of(helper) == _package_of(function)
            methods = [_method(owner, name) for owner in owners] if name in members else []
            for each in (helper if nearby else None, *methods):
                if each is not None and each not in found and len(found) < _MAX_FUNCTIONS:
                    found.append(each)
    return found


def names_in(function: FunctionType) -> set[str]:
    """The global and attribute names that a function's code uses."""
    return {name for code in code_objects(function.__code__) for name in (*code.co_names, *code.co_freevars)}


def code_objects(outer: CodeType) -> Iterator[CodeType]:
    pending = [outer]
    while pending:
        yield (code := pending.pop())
        pending.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))


def location_of(pipe: DataPipe) -> str | None:
    """`file:line` of the code that a stage was given, or is made of."""
    functions = [each for each in entry_functions(pipe) if _package_of(each) != "safeloader"]
    return place_in(functions[0], functions[0].__code__.co_firstlineno) if functions else None


def place_in(function: FunctionType, line: int) -> str:
    path = function.__code__.co_filename
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{line}"


def function_behind(value: Any) -> FunctionType | None:
    value = _innermost(value)
    if type(value) is FunctionType:
        return value
    return _method(type(value), "forward") or _method(type(value), "__call__")


def _package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _innermost(value: Any) -> Any:
    while issubclass(type(value), partial | MethodType):
        value = value.func if issubclass(type(value), partial) else value.__func__
    return value


def _receiver(value: Any) -> Any:
    return value.__self__ if type(value) is MethodType else value


def _method(cls: type, name: str) -> FunctionType | None:
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    if owner is None or is_upstream(owner):
        return None
    # A running loader may have put a descriptor in the place of `__iter__`, and torch wraps every one.
    member = getattr(owner, name) if name == "__iter__" else vars(owner)[name]
    function = inspect.unwrap(member) if type(member) is FunctionType else None
    return function if type(function) is FunctionType else None


def _is_stock(value: Any) -> bool:
    value = _innermost(value)
    module = value.__module__ if type(value) is FunctionType else ""
    return (module or "").startswith(("torch.utils.data.", "torchdata."))
