"""Summarise what a stage and its functions hold, so that a change shows. None of their code is run.

One bounded walk in a fixed order goes through attributes, closures and the globals that a function names. So
the path of a value, such as ".fn.generator", is the same in every process, and a mark can use it as a key.
"""

from __future__ import annotations

import dis
import functools
import inspect
import io
import itertools
import operator
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from datetime import date
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, Sampler

from safeloader import rng
from safeloader.errors import ignoring_failure, raise_if_from_handler
from safeloader.graph.callables import code_objects
from safeloader.graph.parts import PLAIN_TYPES, Part, closure_of, globals_of, named_parts, search, variables
from safeloader.isolation.arrays import is_array, tensor_bytes
from safeloader.upstream.stages import is_stage, is_stage_iterator

CONTAINERS = (list, tuple, deque, dict, set, bytearray)
_HOLDERS = (functools.partial, MethodType, BuiltinMethodType, SimpleNamespace)  # Of the user's objects.
_VALUES = (Number, Enum, PurePath, date, range, frozenset)  # They change by being replaced.
_NEVER_ENTERED = {"safeloader", "torch", "torchdata", "numpy", *sys.stdlib_module_names}
_MOST_PARTS = 2000  # Under each stage.
# What is read of one collection or array, and of all of them under a stage. After that a sample has to do.
_ITEMS, _ALL_ITEMS, _SAMPLE = 1 << 16, 1 << 18, 256
_ROWS = 16
_BYTES_PER_ITEM = 16
_NOTHING = object()


class Fact(NamedTuple):
    """One value that was found."""

    summary: Any  # Equal as long as the value has not changed.
    value: Any
    holder: Any = None  # The object, cell or dict of globals that has it under `name`. None in a collection.
    name: str = ""
    is_shared: bool = False  # It was reached through a global or a closure, which no copy duplicates.

    @property
    def is_generator(self) -> bool:
        return type(self.summary) is GeneratorState

    @property
    def is_variable(self) -> bool:
        """Whether it is a plain value in a function's closure or globals."""
        return type(self.holder) in (CellType, dict) and type(self.value) in PLAIN_TYPES

    def assign(self, value: Any) -> None:
        """Put `value` in its place."""
        if type(self.holder) is CellType:
            self.holder.cell_contents = value
        elif type(self.holder) is dict:
            self.holder[self.name] = value
        else:
            setter: Any = type if isinstance(self.holder, type) else object
            setter.__setattr__(self.holder, self.name, value)


Snapshot = dict[str, Fact]


class GeneratorState(NamedTuple):
    data: bytes


class Unreadable(NamedTuple):
    """An iterator that does not show how far it is. If it is still there, it is taken to have moved."""

    address: int


def snapshot_of(
    owner: object, roots: dict[str, Any], ignored: Collection[int], *, constants: bool
) -> Snapshot:
    """The facts under `roots`, which are attributes of `owner`, by their paths. The nearest come first.

    Without `constants`, a plain variable counts only if the function that names it assigns it.
    """
    return _Walk(owner, roots, ignored, constants).facts()


def differences(before: Snapshot, after: Snapshot, *, was_read: bool = True) -> list[str]:
    """The paths that have changed. `was_read`: the pipeline has run, and may have moved an iterator."""
    found = []
    for path, fact in after.items():
        old = before.get(path)
        if type(fact.summary) is Unreadable:
            if old is not None and was_read == (old.summary == fact.summary):
                found.append(path)
        elif old is None or old.summary != fact.summary:
            found.append(path)
    return found + [path for path in before if path not in after]


def is_data(value: Any) -> bool:
    return isinstance(value, (*CONTAINERS, frozenset, torch.Tensor)) or is_array(value)


_Step = tuple[str, Any, Any, bool]  # Its part of the path, the value, its holder, and whether it is shared.


class _Walk:
    """Enters the code of the packages that the stage was given, and of any other that is no library."""

    def __init__(
        self, owner: object, roots: dict[str, Any], ignored: Collection[int], constants: bool
    ) -> None:
        self._owner, self._roots, self._ignored, self._constants = owner, roots, ignored, constants
        self._given = {_package_of(each) for each in (owner, *roots.values())} | {"__main__"}
        self._facts: Snapshot = {}
        self._places: dict[str, tuple[Any, str, bool]] = {"": (None, "", False)}
        self._items_left = _ALL_ITEMS

    def facts(self) -> Snapshot:
        for path, value, _ in search([Part("", self._owner)], self._inside, _MOST_PARTS):
            try:
                if path and (summary := self._summary_of(value)) is not _NOTHING:
                    self._facts[path] = Fact(summary, value, *self._places[path])
            except Exception as error:  # What cannot be looked at must not fail the epoch.
                raise_if_from_handler(error)
        return self._facts

    def _inside(self, part: Part, depth: int) -> list[Part]:
        found, is_shared = [], self._places[part.path][2]
        try:
            for step, value, holder, shares in itertools.islice(self._steps(part.value), _MOST_PARTS):
                place = holder, step.rpartition(".")[2], is_shared or shares
                if type(value) in PLAIN_TYPES:
                    if holder is not None:
                        self._facts[part.path + step] = Fact(
                            value if value == value else "nan", value, *place
                        )
                elif id(value) not in self._ignored and not is_stage(value):
                    self._places.setdefault(part.path + step, place)
                    found.append(Part(step, value))
        except Exception as error:
            raise_if_from_handler(error)
        return found

    def _steps(self, value: Any) -> Iterator[_Step]:
        kind = type(value)
        if issubclass(kind, (list, tuple, deque, dict)):  # The order of a set differs between processes.
            items = _items_of(value, _SAMPLE)
            if len(value) > _SAMPLE and is_data(items[0]):  # Rows, of which a few stand for all.
                items = items[:: len(items) // _ROWS]
            if not PLAIN_TYPES.issuperset(map(type, items)):
                yield from ((f"[{index}]", item, None, False) for index, item in enumerate(items))
        if kind is FunctionType:
            yield from self._captured_by(value)
        elif issubclass(kind, type):
            if self._enters(value):
                yield from _members_of(value)
        elif not (rng.is_generator(value) or issubclass(kind, ModuleType) or _is_stdlib(kind)):
            is_module = issubclass(kind, torch.nn.Module)
            for name, part in (self._roots if value is self._owner else named_parts(value)).items():
                if not (is_module and ("hook" in name or name in ("training", "_parameters"))):
                    yield f".{name}", part, value, False
            if kind is MethodType:
                yield "()", value.__func__, None, True
            if self._enters(kind):
                yield "()", kind, None, True

    def _captured_by(self, function: FunctionType) -> Iterator[_Step]:
        code, is_entered = function.__code__, self._enters(function)
        assigned = variables(code, "STORE_GLOBAL", "STORE_DEREF") if is_entered or code.co_freevars else ()
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        named = globals_of(function) if is_entered else {}
        for name, value in (named | closure_of(function)).items():
            if isinstance(value, ModuleType):
                yield from self._named_in(value, f".{name}", code)
            elif type(value) not in PLAIN_TYPES or name in assigned or self._constants:
                yield f".{name}", value, cells.get(name, function.__globals__), True
        if is_entered:
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            yield from ((f"[default {index}]", each, None, True) for index, each in enumerate(defaults))
            yield from ((f".{name}", each, function, True) for name, each in vars(function).items())

    def _named_in(self, module: ModuleType, path: str, code: CodeType) -> Iterator[_Step]:
        """Only the members that the code names, since a module leads to everything that it imports."""
        members = vars(module) if self._enters(module) else {}
        for name in variables(code, "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") if members else ():
            if not isinstance(value := members.get(name, module), ModuleType):
                yield f"{path}.{name}", value, module, True
            elif _module_of(value) == f"{_module_of(module)}.{name}":
                yield from self._named_in(value, f"{path}.{name}", code)

    def _enters(self, code: Any) -> bool:
        package = _module_of(code).partition(".")[0]
        return package not in _NEVER_ENTERED and (package in self._given or not _is_library(package))

    def _summary_of(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (FunctionType, type, ModuleType, *_HOLDERS[:3])):  # Only their parts can change.
            return _NOTHING
        if rng.is_generator(value):
            return GeneratorState(rng.state_of(value))
        if issubclass(kind, CONTAINERS):
            items = _items_of(value, self._allow(len(value)))
            if not PLAIN_TYPES.issuperset(kinds := set(map(type, items))):
                items = list(map(id if kinds.isdisjoint((*PLAIN_TYPES, tuple)) else _identity_of, items))
            return len(value), hash(tuple(items))
        if issubclass(kind, torch.Tensor):
            return self._tensor_summary(value)
        if is_array(value) and value.flags.writeable and not value.dtype.hasobject:
            count = self._allow(value.nbytes // _BYTES_PER_ITEM) * _BYTES_PER_ITEM // value.itemsize
            return [zlib.crc32(part.tobytes()) for part in (value.flat[:count], value.flat[-_SAMPLE:])]
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            return _iterator_summary(value)
        if issubclass(kind, _VALUES) or _is_numpy(kind, "numpy", "generic"):
            return [hash(value) if value == value else "nan"]
        if _is_numpy(kind, "numpy.random", "BitGenerator", "SeedSequence"):
            return [repr(value.state)]
        if kind.__module__ == "array":
            return [zlib.crc32(value[: self._allow(len(value))]), len(value)]
        return kind

    def _tensor_summary(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad or not (tensor.is_cpu and tensor.layout is torch.strided):
            return _NOTHING
        if not tensor.is_contiguous() or tensor.is_shared():  # Other processes write to shared memory.
            return _NOTHING
        count = self._allow(tensor.nbytes // _BYTES_PER_ITEM) * _BYTES_PER_ITEM // tensor.element_size()
        version = 0 if tensor.numel() <= count or tensor.is_inference() else tensor._version
        # Asking the tensor itself for its address would end its sharing of memory with the template.
        return [zlib.crc32(tensor_bytes(tensor.view(-1)[:count].clone())), version]

    def _allow(self, items: int) -> int:
        """How many items may be read of something that has so many."""
        most = _ITEMS if self._items_left > 0 else _SAMPLE
        self._items_left -= min(items, most)
        return most


def _items_of(container: Any, most: int) -> list[Any]:
    items = dict.values(container) if isinstance(container, dict) else container
    if len(container) <= most:
        return list(items)
    if isinstance(container, list | tuple):
        return [*container[:: len(container) // _SAMPLE], *container[:_SAMPLE], *container[-_SAMPLE:]]
    return list(itertools.islice(items, _SAMPLE))


def _identity_of(item: object) -> Any:
    """Objects that change places in a collection show by their ids. Tuples are made afresh all the time."""
    is_plain = type(item) in PLAIN_TYPES or (type(item) is tuple and PLAIN_TYPES.issuperset(map(type, item)))
    return item if is_plain else id(item)


def _iterator_summary(iterator: Any) -> Any:
    kind = type(iterator)
    if kind is itertools.count:
        return [repr(iterator)]
    if kind is GeneratorType:
        if iterator.gi_frame is None or is_stage_iterator(iterator):
            return _NOTHING
        is_ours = iterator.gi_frame.f_globals.get("__name__", "").startswith("safeloader.")
        return _NOTHING if is_ours else Unreadable(id(iterator))
    if kind.__module__ not in ("builtins", "itertools"):
        return kind
    return [operator.length_hint(iterator)] if hasattr(kind, "__length_hint__") else Unreadable(id(iterator))


def _members_of(cls: type) -> Iterator[_Step]:
    """A class's methods, data and bases."""
    for name, member in vars(cls).copy().items():
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        is_own = name != "type" and not name.startswith(("__", "_abc_", "_datapipe_type"))
        if type(member) is FunctionType:
            yield f".{name}", vars(member).get("__wrapped__", member), None, True
        elif is_own and not (isinstance(member, ModuleType | type) or hasattr(type(member), "__get__")):
            yield f".{name}", member, cls, True
    for base in cls.__bases__:
        yield f"({base.__name__})", base, None, True


def _package_of(value: Any) -> str:
    while isinstance(value, functools.partial | MethodType):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    return _module_of(value).partition(".")[0]


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    return str(value.__module__ if issubclass(type(value), (type, FunctionType)) else type(value).__module__)


def _is_numpy(kind: type, module: str, *names: str) -> bool:
    return any(issubclass(kind, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_stdlib(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names and not issubclass(kind, _HOLDERS)


@functools.cache
def _is_library(package: str) -> bool:
    """A released package fills caches and registries of its own as it runs, and they decide no sample."""
    with ignoring_failure():
        return hasattr(sys.modules.get(package), "__version__")
    return True


class Assigned(NamedTuple):
    """The attributes that an iterable's `reset` and `__iter__` assign."""

    first: frozenset[str] = frozenset()  # Before anything can have read them, so no earlier value matters.
    later: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=512)
def assigned_by_each_pass(cls: type) -> Assigned:
    if not issubclass(cls, IterableDataset | Sampler):
        return Assigned()
    first: set[str] = set()
    used: set[str] = set()
    later: set[str] = set()
    for name in ("reset", "__iter__") if hasattr(cls, "register_function") else ("__iter__",):
        if (
            inspect.isfunction(method := inspect.unwrap(getattr(cls, name, len)))
            and method.__code__.co_argcount
        ):
            first |= _overwritten(cls, method.__code__, used)
            used |= _names_in(cls, method.__code__)
            later.update(variables(method.__code__, "STORE_ATTR"))
    return Assigned(frozenset(first), frozenset(later - first))


def _overwritten(cls: type, code: CodeType, used: set[str]) -> set[str]:
    """What a method assigns or clears before its first branch. It adds what the method reads to `used`."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("COPY", "DUP_TOP")]
    found = set()
    for step, following, third in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs or "YIELD" in step.opname:
            break
        loaded = step.argval[-1] if type(step.argval) is tuple and "FAST" in step.opname else step.argval
        if step.opname == "LOAD_CONST":  # Such as the name in `getattr(self, "epoch", 0)`.
            used |= _names_in(cls, loaded) if type(loaded) is CodeType else {str(loaded)}
        elif loaded == code.co_varnames[0] and ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"):
            name = following.argval
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                if following.opname == "LOAD_CONST" and type(name) is str:
                    continue
                break  # Other code is given the object, and may read anything.
            if name not in used and (following.opname == "STORE_ATTR" or third.argval == "clear"):
                found.add(name)
            used |= _names_in(cls, name)
    return found


def _names_in(cls: type, start: CodeType | str) -> set[str]:
    """The names that some code or an attribute leads to, through the methods and properties of the class."""
    found: set[str] = set()
    pending = [start]
    while pending:
        if isinstance(each := pending.pop(), CodeType):
            for part in code_objects(each):
                pending += [*part.co_names, *(text for text in part.co_consts if type(text) is str)]
        elif each not in found:
            found.add(each)
            member = inspect.getattr_static(cls, each, None)
            member = member.fget if isinstance(member, property) else member
            pending += [inspect.unwrap(member).__code__] if inspect.isfunction(member) else []
    return found
