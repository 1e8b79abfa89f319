"""The process-wide random generators, which a copy must go on using rather than freeze."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

GlobalStates = dict[str, Any]  # By the generator's name.

ON_CPU = ("random", "numpy", "torch")
_HOMES = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def global_generators() -> dict[int, tuple[str, str]]:
    """Where each one lives, by its id. NumPy's counts once it is imported, CUDA's once it is initialised."""
    found = {id(generator_at(*home)): home for home in _HOMES if home[0] in sys.modules}
    return found | {id(each): ("cuda", str(index)) for index, each in enumerate(_cuda_generators())}


def generator_at(module: str, name: str) -> Any:
    if module == "cuda":
        torch.cuda.init()  # A stage holds this generator, so it uses CUDA.
        return torch.cuda.default_generators[int(name)]
    return getattr(importlib.import_module(module), name)


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state of its own."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def global_states(names: Iterable[str] = (*ON_CPU, "cuda")) -> GlobalStates:
    """NumPy's is left out until it is imported. CUDA has one for each device, once it is initialised."""
    states: GlobalStates = {}
    for name in names:
        if name == "random":
            states[name] = random.getstate()
        elif name == "torch":
            states[name] = torch.default_generator.get_state()
        elif name == "cuda":
            states[name] = [each.get_state() for each in _cuda_generators()]
        elif numpy := sys.modules.get("numpy.random"):
            states[name] = numpy.get_state(legacy=False)
    return states


def moved_since(before: GlobalStates) -> set[str]:
    """The names of those in `before` whose state has changed."""
    return {name for name, now in global_states(before).items() if _has_moved(name, now, before[name])}


def drawn_since(before: GlobalStates) -> bool:
    """`before` holds all the generators. If NumPy's has been imported since, it may have been drawn from."""
    return bool(moved_since(before)) or ("numpy" not in before and "numpy.random" in sys.modules)


def restore_global_states(states: GlobalStates) -> None:
    for name, state in states.items():
        if name == "random":
            random.setstate(state)
        elif name == "torch":
            torch.default_generator.set_state(state)
        elif name == "numpy":
            sys.modules["numpy.random"].set_state(state)
        else:
            for index, generator in enumerate(_cuda_generators()):
                if state:
                    generator.set_state(state[index])
                else:  # CUDA has been initialised since, at the start of its seed's sequence.
                    generator.set_offset(0)


@contextmanager
def generators_untouched() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        restore_global_states(states)


def _has_moved(name: str, now: Any, before: Any) -> bool:
    if name != "cuda":
        return not _same(now, before)
    if before:
        return not all(map(torch.equal, now, before))
    return any(each.get_offset() for each in _cuda_generators())


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    equal = torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _cuda_generators() -> tuple[torch.Generator, ...]:
    """Empty unless the program has initialised CUDA, which would keep forked workers from using it."""
    return tuple(torch.cuda.default_generators) if torch.cuda.is_initialized() else ()
