"""What upstream saves in a state: the pipe, and the seed generator, which we keep as plain numbers."""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Sequence
from typing import Any

from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

from safeloader.upstream.api import SeedGenerator

from torchdata.dataloader2 import dataloader2
from torchdata.dataloader2.random import seed_generator
from torchdata.dataloader2.random._philox import PhiloxEngine

NUMBERS = 26
# torchdata 0.7.1 advances torch's global generator when it draws a seed; 0.9.0 does not.
DRAWING_ADVANCES = "fork_rng" not in seed_generator._get_torch_random_seed.__code__.co_names
_BEYOND_ANY_WORKER = 1 << 40


def to_numbers(generator: SeedGenerator) -> list[int]:
    numbers: list[int] = []
    for engine in generator._shared_rng, generator._worker_rng:
        unused = engine._generated_seeds
        numbers += [*engine._seed, *engine._spawn_seed, *engine._ctr, int(bool(unused)), *(unused or [0] * 4)]
    return numbers


def from_numbers(numbers: Sequence[int], cls: Any = SeedGenerator) -> Any:
    engines = PhiloxEngine(), PhiloxEngine()
    for engine, own in zip(engines, (numbers[: NUMBERS // 2], numbers[NUMBERS // 2 :]), strict=True):
        engine._seed, engine._spawn_seed, engine._ctr = tuple(own[:2]), tuple(own[2:4]), list(own[4:8])
        engine._generated_seeds = list(own[9:]) if own[8] else None
    return cls(_rngs=engines)


def numbers_for(seed: int) -> list[int]:
    return to_numbers(SeedGenerator(seed))


def pickled(numbers: Sequence[int]) -> bytes:
    return pickle.dumps(from_numbers(numbers))


def unpickled(data: bytes) -> list[int]:
    """The numbers of a pickled generator. No code in `data` is run."""
    numbers = list(map(operator.index, to_numbers(loads_with(data, SeedGenerator, PhiloxEngine))))
    if len(numbers) != NUMBERS:
        raise ValueError(f"a seed generator has {NUMBERS} numbers, not {len(numbers)}")
    return numbers


def for_epoch(numbers: Sequence[int], repeat: int) -> SeedGenerator:
    """The generator for an epoch that comes `repeat` epochs after the last seed."""
    generator = from_numbers(numbers, _Varying)
    generator.repeat = repeat
    generator.shared_start = generator._shared_rng.clone()
    return generator


class _Varying(SeedGenerator):  # type: ignore[misc]
    """Upstream's `spawn` depends on the seed alone, so workers repeat an epoch until the next `seed`."""

    repeat = 0
    shared_start: Any

    def seed(self, seed: int | None = None) -> None:
        self.repeat = 0  # The service varies the epochs itself.
        super().seed(seed)

    def spawn(self, worker_id: int, inplace: bool = False) -> Any:
        if inplace or not self.repeat:
            return super().spawn(worker_id, inplace)
        index = _BEYOND_ANY_WORKER + 2 * self.repeat
        engines = self.shared_start.spawn(index), self._worker_rng.spawn(index + 1)
        return SeedGenerator(_rngs=engines).spawn(worker_id)


PIPE_KEY: str = dataloader2.SERIALIZED_DATAPIPE_KEY_NAME
SERVICE_KEY: str = dataloader2.READING_SERVICE_STATE_KEY_NAME
RANDOMNESS_KEY: str = dataloader2.RANDOMNESS_STATE_KEY_NAME


def loads_with(data: bytes, *classes: type) -> Any:
    """Unpickle data that may name these classes and nothing else, so that it cannot run code."""
    # Subclasses, since a pickle can also set attributes on a class that it names.
    allowed = {(cls.__module__, cls.__name__): type(cls.__name__, (cls,), {}) for cls in classes}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in allowed:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}")
            return allowed[module, name]

    return Unpickler(io.BytesIO(data)).load()


def unwrapped(pipe: Any) -> Any:
    """Upstream pickles a pipe inside a wrapper."""
    return vars(pipe)["_datapipe"] if isinstance(pipe, _DataPipeSerializationWrapper) else pipe
