"""The process-wide random generators, which a copy must go on using rather than freeze."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_HOMES = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


class GlobalStates(NamedTuple):
    """The states of the global generators at one moment."""

    python: Any
    torch: torch.Tensor
    numpy: Any  # None until NumPy's is imported.
    cuda: tuple[torch.Tensor, ...]  # One for each device; none until CUDA is initialised.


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


def global_states() -> GlobalStates:
    numpy = sys.modules.get("numpy.random")
    cuda = tuple(each.get_state() for each in _cuda_generators())
    return GlobalStates(random.getstate(), torch.get_rng_state(), numpy and numpy.get_state(), cuda)


def drawn_since(before: GlobalStates) -> bool:
    now = global_states()
    if now.python != before.python or not torch.equal(now.torch, before.torch):
        return True
    if not all(map(torch.equal, now.cuda, before.cuda)):
        return True
    if not before.cuda and any(each.get_offset() for each in _cuda_generators()):
        return True
    if now.numpy is None or before.numpy is None:
        return now.numpy is not before.numpy
    return bool(now.numpy[2:] != before.numpy[2:] or (now.numpy[1] != before.numpy[1]).any())


def restore_global_states(states: GlobalStates) -> None:
    random.setstate(states.python)
    torch.set_rng_state(states.torch)
    if states.numpy:
        sys.modules["numpy.random"].set_state(states.numpy)
    for index, generator in enumerate(_cuda_generators()):
        if states.cuda:
            generator.set_state(states.cuda[index])
        else:
            generator.set_offset(0)  # CUDA has been initialised since, at the start of its seed's sequence.


@contextmanager
def generators_untouched() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        restore_global_states(states)


def _cuda_generators() -> tuple[torch.Generator, ...]:
    """Empty unless the program has initialised CUDA, which would keep forked workers from using it."""
    return tuple(torch.cuda.default_generators) if torch.cuda.is_initialized() else ()
