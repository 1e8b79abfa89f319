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
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

from safeloader.execution.state.snapshots import CONTAINERS, Fact, GeneratorState
from safeloader.isolation.arrays import is_array
from safeloader.plan.parts import PLAIN_TYPES, attributes_of, closure_of, named_parts

_MISSING = object()
_LARGE_ITEMS = 4096


def stopping_point(count: int, is_large: bool) -> int:
    """The first item from `count` on at which states are saved. It is at most 7% further.

    A small state is also saved at every 64th item, so that a source that goes on from where it was loses few.
    """
    step = 1 << max(count.bit_length() - 5, 0)
    step = step if is_large else min(step, 64)
    return -(-count // step) * step


def is_large(value: Any) -> bool:
    if isinstance(value, torch.Tensor) or is_array(value):
        return bool(value.nbytes > 8 * _LARGE_ITEMS)
    return isinstance(value, CONTAINERS) and len(value) > _LARGE_ITEMS


class SavedValue(NamedTuple):
    """One value as it was, and where it belongs."""

    fact: Fact
    value: Any
    contents: Any

    def put_back(self) -> None:
        value, contents = self.value, self.contents
        if isinstance(value, Iterator) and contents is not None:
            value, contents = copy.copy(contents), None
        if contents is not None:
            _fill(value, contents)
        with contextlib.suppress(AttributeError, TypeError):  # It cannot be assigned, so it has not been.
            _assign(self.fact.holder, self.fact.name, value)


def save_value(fact: Fact) -> SavedValue:
    """The value that is now where `fact` was found."""
    holder, name = fact.holder, fact.name
    if holder is None:
        value = fact.value
    elif type(holder) is FunctionType:
        value = ChainMap(closure_of(holder), vars(holder), holder.__globals__).get(name, _MISSING)
    else:
        own = vars(holder) if isinstance(holder, type) else attributes_of(holder)
        value = own[name] if name in own else named_parts(holder).get(name, _MISSING)
    return SavedValue(fact, value, None if type(value) in PLAIN_TYPES else _contents_of(value))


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


def _contents_of(value: Any) -> Any:
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else pickle.dumps(value.getstate())
    if isinstance(value, torch.Generator) or type(value).__name__ == "RandomState":
        return value.get_state()
    if type(value).__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        return value.bit_generator.state
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    is_iterator = isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")
    if isinstance(value, list | dict | set | deque | bytearray) or is_array(value):
        return copy.copy(value)
    if is_iterator:
        with contextlib.suppress(TypeError):  # A generator cannot be copied.
            return copy.copy(value)
    return None


def _fill(value: Any, contents: Any) -> None:
    if isinstance(value, random.Random):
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
