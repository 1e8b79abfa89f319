"""What a stage holds, found in bounded time however large its payload is."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from safeloader.plan.flow import Step
from safeloader.plan.links import PLAIN_TYPES
from safeloader.plan.parts import closure_of, globals_of, named_parts
from safeloader.upstream.api import DATAPIPE_TYPES

_SAMPLE = 128  # Of a longer collection, this many items stand for all.
_NESTED_SAMPLE = 8  # The same, inside an item that is itself a sample.
_MAX_DEPTH = 8
_MAX_VALUES = 4000


@dataclass(frozen=True)
class Holding:
    attribute: str  # The stage's attribute that leads to it.
    path: str
    value: Any
    weight: float  # How many like it the value stands for.
    depth: int = 0


def holdings_of(step: Step, *, into_functions: bool, skip: Collection[int] = ()) -> Iterator[Holding]:
    """Nearest first. Other stages, and the objects whose `id` is in `skip`, are left out."""
    pending = deque(
        Holding(name, name, value, 1) for member in step.members for name, value in vars(member.pipe).items()
    )
    seen = set(skip)
    budget = _MAX_VALUES
    while pending:
        held = pending.popleft()
        kind = type(held.value)
        if id(held.value) in seen or issubclass(kind, (*DATAPIPE_TYPES, type, ModuleType)):
            continue
        seen.add(id(held.value))
        yield held
        if kind not in PLAIN_TYPES and held.depth < _MAX_DEPTH and budget > 0:
            for suffix, part, weight in _parts(held, into_functions):
                budget -= 1
                pending.append(
                    Holding(held.attribute, held.path + suffix, part, held.weight * weight, held.depth + 1)
                )


def _parts(held: Holding, into_functions: bool) -> Iterator[tuple[str, Any, float]]:
    value, kind = held.value, type(held.value)
    for base in (list, tuple, dict, set, frozenset, deque):
        if issubclass(kind, base):
            yield from _sample(value, base, _SAMPLE if held.weight == 1 else _NESTED_SAMPLE)
    named = _captured(value) if into_functions and kind is FunctionType else named_parts(value)
    yield from ((f".{name}", part, 1) for name, part in named.items())


def _sample(value: Any, base: Any, size: int) -> Iterator[tuple[str, Any, float]]:
    count = base.__len__(value)
    if base in (list, tuple):
        places = range(0, count, -(-count // size) or 1)
        picked = [(place, base.__getitem__(value, place)) for place in places]
    else:
        picked = list(islice(dict.items(value) if base is dict else enumerate(base.__iter__(value)), size))
    repeats = Counter(id(item) for _, item in picked)
    for key, item in picked:
        shown = repr(key) if type(key) in (int, str) else "..."
        # One object that is listed many times takes its memory once.
        yield f"[{shown}]", item, count / len(picked) if repeats[id(item)] == 1 else 1


def _captured(function: Any) -> dict[str, Any]:
    """Its defaults, its closure, and the objects among the globals that it names."""
    objects = {name: each for name, each in globals_of(function).items() if type(each) is not FunctionType}
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    return {**objects, **defaults, **closure_of(function)}
