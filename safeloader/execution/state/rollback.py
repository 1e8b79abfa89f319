"""Put what stages remember back as it was at an earlier item, in the process that runs them.

Workers read ahead by a varying amount. When an epoch is left early, each one is brought to an item that
depends only on how many were delivered, so that the next epoch does not depend on timing.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
from collections import ChainMap, deque
from collections.abc import Collection, Iterator
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import torch

from safeloader.execution.state.snapshots import CONTAINERS, Fact, GeneratorState, is_record
from safeloader.isolation.arrays import is_array
from safeloader.plan.parts import PLAIN_TYPES, attributes_of, closure_of, named_parts

_MISSING = object()
_LARGE_ITEMS = 4096
_NESTED_OBJECTS = 4096  # Saved under one value.
_OBJECT_ITEMS = 64  # Saving a nested object takes as long as copying this many items of a list.
_DEPTH, _FIELDS = 4, 16  # Of the part of a value from which its size is estimated.
_SAMPLED = 64


def is_large(value: Any) -> bool:
    return _length_of(value) > _LARGE_ITEMS


def size_of(value: Any, depth: int = _DEPTH) -> int:
    """About what it costs to save it with what it holds, in items of a list."""
    parts = _parts_of(value) if depth else ()
    sample = list(islice(parts, _FIELDS))
    sizes = [
        _OBJECT_ITEMS + (0 if is_large(part) else size_of(part, depth - 1))
        for part in (sample if len(parts) <= _FIELDS else sample[:1])
        if type(part) not in PLAIN_TYPES
    ]
    return _length_of(value) + sum(sizes) * (1 if len(parts) <= _FIELDS else min(len(parts), _NESTED_OBJECTS))


class _Attributes(dict[str, Any]):
    """The contents of an object of the user's."""


class Nested(NamedTuple):
    """What a value held, as it was. A sample in a buffer may be changed in place, there or downstream."""

    copies: list[tuple[Any, Any]]  # Each object, and its contents.
    large: list[tuple[Any, Any]]  # Those that were not copied, each with a `_sample_of` it.
    is_whole: bool

    def put_back(self) -> bool:
        """False if something that was not saved may have changed."""
        changed = [(part, contents) for part, contents in self.copies if _differs(part, contents)]
        for part, contents in changed:
            _fill(part, contents)
        return (self.is_whole or not changed) and all(_sample_of(part) == old for part, old in self.large)


class SavedValue(NamedTuple):
    """One value as it was, and where it belongs."""

    fact: Fact
    value: Any
    contents: Any
    nested: Nested | None = None

    def put_back(self) -> bool:
        """False if it may not be as it was."""
        value, contents = self.value, self.contents
        if isinstance(value, Iterator) and contents is not None:
            value, contents = copy.copy(contents), None
        if contents is not None:
            _fill(value, contents)
        with contextlib.suppress(AttributeError, TypeError):  # It cannot be assigned, so it has not been.
            _assign(self.fact.holder, self.fact.name, value)
        return self.nested is None or self.nested.put_back()


def current_value(fact: Fact) -> Any:
    """The value that is now where `fact` was found."""
    holder, name = fact.holder, fact.name
    if holder is None:
        return fact.value
    if type(holder) is FunctionType:
        return ChainMap(closure_of(holder), vars(holder), holder.__globals__).get(name, _MISSING)
    own = vars(holder) if isinstance(holder, type) else attributes_of(holder)
    return own[name] if name in own else named_parts(holder).get(name, _MISSING)


def save_value(fact: Fact, ignored: Collection[int] | None = None) -> SavedValue:
    """With `ignored`, what the value holds is saved too, except for the objects with those ids."""
    value = current_value(fact)
    if type(value) in PLAIN_TYPES:
        return SavedValue(fact, value, None)
    nested = _save_nested(value, ignored) if ignored is not None and isinstance(value, CONTAINERS) else None
    return SavedValue(fact, value, _contents_of(value), nested)


def remove(fact: Fact) -> None:
    SavedValue(fact, _MISSING, None).put_back()


def reseed(generator: Any, seed: str) -> None:
    number = random.Random(seed).getrandbits(32)
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.seed(number)


def is_generator_fact(fact: Fact) -> bool:
    return isinstance(fact.summary, GeneratorState)


def _length_of(value: Any) -> int:
    if isinstance(value, CONTAINERS):
        return len(value)
    return int(value.nbytes // 8) if _is_writable_array(value) else 0


def _is_writable_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
        return is_dense and 0 not in value.stride()
    return is_array(value) and bool(value.flags.writeable)


def _parts_of(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple | deque):
        return value
    return named_parts(value).values() if is_record(value) else ()


def _save_nested(value: Any, ignored: Collection[int]) -> Nested:
    copies: list[tuple[Any, Any]] = []
    large: list[tuple[Any, Any]] = []
    seen, pending = {id(value)}, deque([value])
    while pending:
        parts = _parts_of(pending.popleft())
        for part in () if PLAIN_TYPES.issuperset(map(type, parts)) else list(parts):
            if type(part) in PLAIN_TYPES or id(part) in seen or id(part) in ignored:
                continue
            if len(seen) > _NESTED_OBJECTS:
                return Nested(copies, large, False)
            seen.add(id(part))
            if is_large(part):
                large.append((part, _sample_of(part)))
                continue
            pending.append(part)
            if not isinstance(part, Iterator) and (contents := _contents_of(part)) is not None:
                copies.append((part, contents))
            elif is_record(part):
                copies.append((part, _Attributes(named_parts(part))))
    return Nested(copies, large, True)


def _sample_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else value._version
    if is_array(value):
        return value.flat[:: value.size // _SAMPLED + 1].tobytes()
    return len(value), list(map(id, islice(_parts_of(value), _SAMPLED)))


def _differs(value: Any, contents: Any) -> bool:
    if type(contents) is _Attributes:
        value = named_parts(value)
    if isinstance(value, torch.Tensor):
        return not torch.equal(value, contents)
    if is_array(value):
        return bool(value.tobytes() != contents.tobytes())
    if isinstance(value, list | deque | dict):
        return _ids_of(value) != _ids_of(contents)
    return not isinstance(value, CONTAINERS) or bool(value != contents)


def _ids_of(container: Any) -> list[int]:
    return [*map(id, container), *map(id, dict.values(container) if isinstance(container, dict) else ())]


def _contents_of(value: Any) -> Any:
    if type(value) in (list, dict):
        return value.copy()
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else pickle.dumps(value.getstate())
    if isinstance(value, torch.Generator) or type(value).__name__ == "RandomState":
        return value.get_state()
    if type(value).__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        return value.bit_generator.state
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if _is_writable_array(value) else None
    is_iterator = isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")
    if isinstance(value, list | dict | set | deque | bytearray) or _is_writable_array(value):
        return copy.copy(value)
    if is_iterator:
        with contextlib.suppress(TypeError):  # A generator cannot be copied.
            return copy.copy(value)
    return None


def _fill(value: Any, contents: Any) -> None:
    if type(contents) is _Attributes:
        for name in named_parts(value) | contents:
            _assign(value, name, contents.get(name, _MISSING))
    elif isinstance(value, random.Random):
        value.setstate(pickle.loads(contents))
    elif hasattr(value, "set_state"):
        value.set_state(contents)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = contents
    elif isinstance(value, torch.Tensor):
        value.detach().copy_(contents)
    elif is_array(value):
        value[...] = contents
    else:
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(contents)


def _assign(holder: Any, name: str, value: Any) -> None:
    if holder is None:
        return
    if type(holder) is not FunctionType:
        setter: Any = type if isinstance(holder, type) else object
        setter.__delattr__(holder, name) if value is _MISSING else setter.__setattr__(holder, name, value)
    elif value is _MISSING:
        return
    elif name in holder.__code__.co_freevars:
        (holder.__closure__ or ())[holder.__code__.co_freevars.index(name)].cell_contents = value
    else:
        (vars(holder) if name in vars(holder) else holder.__globals__)[name] = value
