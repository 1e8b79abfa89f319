"""Find the random generators that a pipeline uses, and see whether workers draw alike from them."""

from __future__ import annotations

import json
import pickle
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from safeloader.auditing.running.digests import digest_of
from safeloader.execution.hooks import OwnIteration, call_hook
from safeloader.isolation.generators import generator_at, global_generators, is_generator
from safeloader.plan.callables import callables_of
from safeloader.plan.flow import Step, has_role
from safeloader.plan.plan import Plan
from safeloader.stages import Role
from safeloader.upstream.api import DataPipe, IterDataPipe, WorkerInfo

_LOOK_AFTER = frozenset({1, 2, 4, 8, 16, 32, 64})  # Items of the first epoch.


def generators_of(steps: Iterable[Step]) -> dict[str, Any]:
    """The generators that these steps and their functions hold, by the path to each."""
    found: dict[str, Any] = {}
    for step in steps:
        is_seeded_by_service = step.spec.self_seeding and not step.opaque
        if not is_seeded_by_service and (step.opaque or callables_of(step.pipe) or step.spec.mixes_at_random):
            skip = {*global_generators(), *map(id, found.values())}
            for held in step.parts(into_functions=True, skip=skip):
                if is_generator(held.value):
                    name = f"{step.label}.{held.path}"
                    found[f"{name} (step {step.index})" if name in found else name] = held.value
    return found


def advance(generator: Any, draws: int) -> None:
    for _ in range(draws):
        if isinstance(generator, torch.Generator):
            torch.rand(1, generator=generator, device=generator.device)
        else:
            generator.random()


@dataclass(frozen=True)
class Observer:
    """A worker_reset_fn that runs the user's, and then has the worker write down its generators' states."""

    users_hook: Any
    folder: Path
    rank: int

    def __call__(self, pipe: DataPipe, info: WorkerInfo, seeds: Any) -> DataPipe:
        pipe = call_hook("worker_reset_fn", self.users_hook, pipe, info, seeds)
        return _Observed(pipe, self.folder / f"draws-{self.rank}-{info.worker_id}")


def drawn_alike(folder: Path) -> tuple[str, ...]:
    """The generators that two workers had in one state, and that both went on to draw from."""
    workers_at: dict[tuple[str, int], set[Path]] = defaultdict(set)
    for path in folder.glob("draws-*"):
        looks = [json.loads(line) for line in path.read_text().splitlines()]
        for look in looks:
            for name, state in look.items():
                if state != looks[-1][name]:
                    workers_at[name, state].add(path)
    return tuple(sorted({name for (name, _), workers in workers_at.items() if len(workers) > 1}))


class _Observed(OwnIteration, IterDataPipe[Any]):
    def __init__(self, datapipe: Any, path: Path) -> None:
        self.datapipe = datapipe
        self._path = path

    def items(self) -> Iterator[Any]:
        if self._path.exists():
            yield from self.datapipe
            return
        flow = Plan(self.datapipe).flow
        sharded_later = flow.nearest_after(has_role(Role.SHARD))  # There, equal draws are right.
        generators = generators_of(step for step in flow.steps if step not in sharded_later)
        for home in global_generators().values():
            generators[f"the global generator of {home[0].partition('.')[0]}"] = generator_at(*home)
        self._write(generators)
        for count, item in enumerate(self.datapipe, 1):
            if count in _LOOK_AFTER:
                self._write(generators)
            yield item

    def _write(self, generators: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({name: state_of(each) for name, each in generators.items()}) + "\n")


def state_of(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return digest_of(generator.get_state())
    if isinstance(generator, random.Random):
        return digest_of(pickle.dumps(generator.getstate()[1]))
    return digest_of(
        generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state
    )
