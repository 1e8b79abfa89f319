"""The process-wide random generators, which a copy must go on using rather than freeze."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_HOMES = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def global_generators() -> dict[int, tuple[str, str]]:
    """Where each one lives, by its id. NumPy's counts only once it is imported."""
    return {id(generator_at(*home)): home for home in _HOMES if home[0] in sys.modules}


def generator_at(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state of its own."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def global_states() -> tuple[Any, torch.Tensor, Any]:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()


def drawn_since(before: tuple[Any, torch.Tensor, Any]) -> bool:
    now = global_states()
    if now[0] != before[0] or not torch.equal(now[1], before[1]):
        return True
    if now[2] is None or before[2] is None:
        return now[2] is not before[2]
    return bool(now[2][2:] != before[2][2:] or (now[2][1] != before[2][1]).any())


@contextmanager
def generators_untouched() -> Iterator[None]:
    python, tensor, numpy = global_states()
    try:
        yield
    finally:
        random.setstate(python)
        torch.set_rng_state(tensor)
        if numpy:
            sys.modules["numpy.random"].set_state(numpy)
