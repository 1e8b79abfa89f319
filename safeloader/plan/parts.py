"""What an object holds under a name, read without running any of its code."""

from __future__ import annotations

import contextlib
import dis
import functools
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from safeloader.plan.callables import code_objects
from safeloader.plan.links import attributes_of


def named_parts(value: Any) -> dict[str, Any]:
    """A method's object, a partial's pieces, or else the attributes and slots."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        return {"__self__": value.__self__}
    if issubclass(kind, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    parts = dict(attributes_of(value))
    for names in map(vars, kind.__mro__):
        for name, slot in list(names.items()) if names.get("__slots__") else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    parts[name] = slot.__get__(value)
    return parts


def closure_of(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, in its comprehensions and inner functions too."""
    module = function.__globals__
    return {name: module[name] for name in _global_names(function.__code__) if name in module}


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    instructions = (each for part in code_objects(code) for each in dis.get_instructions(part))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"))
