"""Record what goes on inside a running pipeline, in whichever process: its samples and its generators."""

from __future__ import annotations

import json
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safeloader.auditing.samples import MAIN_PROCESS, Delivery, Digester
from safeloader.engine.digests import full_digest
from safeloader.engine.hooks import call_hook
from safeloader.engine.taps import SamplesItself
from safeloader.graph.callables import callables_of
from safeloader.graph.flow import Step, has_role
from safeloader.graph.model import pipes_in
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role, Spec, same
from safeloader.graph.table import register
from safeloader.rng import generator_at, global_generators, is_generator
from safeloader.upstream.api import DataPipe, IterDataPipe, WorkerInfo

_LOOK_AFTER = frozenset({1, 2, 4, 8, 16, 32, 64})  # Items of the first epoch.


class AuditTap(SamplesItself, IterDataPipe[Any]):
    """Hands on the items of a stage, and lets a log see them."""

    def __init__(self, datapipe: Any, log: _SampleLog | _GeneratorLog) -> None:
        self.datapipe, self.log = datapipe, log
        self.stream: int | None = None  # Under our loader, its number among the streams of all ranks.

    def use_executor(self, executor: Any, stage: Any) -> None:
        self.stream = executor.peers and executor.peers.number

    def __iter__(self) -> Iterator[Any]:
        yield from self.log.watch(self)

    def __len__(self) -> int:
        return len(self.datapipe)


# The loader must not take a tap for the user's code, which would change how it shares the generators.
register(Spec(AuditTap, "tap", Role.PASS, same))


class TapFiles:
    """The samples that the steps give on one rank, in a file for each epoch and process."""

    def __init__(self, folder: Path, *, by_stream: bool) -> None:
        self._current, self._by_stream = folder / "current", by_stream

    def insert(self, step: Step, digester: Digester, full_size: int) -> AuditTap:
        """Make the step's readers read a tap on it."""
        pipe = step.members[-1].pipe
        tap = AuditTap(pipe, _SampleLog(self._current, step.index, digester, full_size))
        for settings in (vars(stage.pipe) for reader in step.readers for stage in reader.members):
            holders = [
                name for name, value in settings.items() if any(pipe is each for each in pipes_in(value))
            ]
            settings.update({name: _replaced(settings[name], pipe, tap) for name in holders})
        return tap

    def begin_epoch(self, epoch: int) -> None:
        self._current.with_name(str(epoch)).mkdir(parents=True)
        self._current.with_name("next").symlink_to(str(epoch))
        self._current.with_name("next").replace(self._current)

    def add_to(self, delivery: Delivery, undivided: Collection[int], rank: int, ranks: int) -> None:
        """Every copy of an `undivided` step gives all the samples, so each is counted for one share only."""
        copies: dict[int, dict[int, int]] = defaultdict(dict)
        for worker, step, *_ in self._entries():
            copies[step].setdefault(worker, len(copies[step]))
        counts: Counter[tuple[int, int]] = Counter()
        for worker, step, digests, labels, is_dropped in self._entries():
            counts[step, worker] += 1
            shares, own = ranks * len(copies[step]), rank + ranks * copies[step].get(worker, 0)
            if step not in undivided or counts[step, worker] % max(shares, 1) == own:
                delivery.stages.setdefault(step, Delivery()).add(digests, {}, worker)
            delivery.labels.update(labels)
            delivery.dropped += len(digests) if is_dropped else 0

    def _entries(self) -> Iterator[tuple[Any, ...]]:
        pids = sorted(int(path.name) for path in self._current.iterdir())
        workers = [pid for pid in pids if pid != os.getpid()]  # They were started in this order.
        for pid in pids:
            worker = workers.index(pid) if pid in workers else MAIN_PROCESS
            # After a limit, a worker may be in mid-write.
            with (self._current / str(pid)).open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    stream, *entry = pickle.load(file)
                    yield stream if self._by_stream else worker, *entry


def _replaced(value: Any, old: Any, new: Any) -> Any:
    if type(value) is dict:
        return dict(_replaced(list(value.items()), old, new))
    if type(value) in (list, tuple, set):
        return type(value)(_replaced(each, old, new) for each in value)
    return new if value is old else value


@dataclass(frozen=True)
class _SampleLog:
    current: Path  # A link to the folder of the current epoch.
    step: int
    digester: Digester
    full_size: int  # Shorter batches are recorded and then dropped, as the stage's `drop_last` would.

    def watch(self, tap: AuditTap) -> Iterator[Any]:
        # A worker that is still reading the last epoch must keep writing to that epoch's file.
        path, digester = self.current.resolve() / str(os.getpid()), replace(self.digester)
        for item in tap.datapipe:
            is_dropped = bool(self.full_size) and len(item) < self.full_size
            with path.open("ab", 0) as file:  # Many streams with many taps cannot all keep a file open.
                file.write(pickle.dumps((tap.stream or 0, self.step, *digester(item), is_dropped)))
            if not is_dropped:
                yield item


@dataclass(frozen=True)
class Observer:
    """A worker_reset_fn that runs the user's, and then has the worker write down its generators' states."""

    users_hook: Any
    folder: Path
    rank: int

    def __call__(self, pipe: DataPipe, info: WorkerInfo, seeds: Any) -> DataPipe:
        pipe = call_hook("worker_reset_fn", self.users_hook, pipe, info, seeds)
        return AuditTap(pipe, _GeneratorLog(self.folder / f"draws-{self.rank}-{info.worker_id}"))


@dataclass(frozen=True)
class _GeneratorLog:
    path: Path

    def watch(self, tap: AuditTap) -> Iterator[Any]:
        if self.path.exists():  # One epoch is enough.
            yield from tap.datapipe
            return
        flow = Plan(tap.datapipe).flow
        sharded_later = flow.nearest_after(has_role(Role.SHARD))  # There, equal draws are right.
        generators = generators_of(step for step in flow.steps if step not in sharded_later)
        for home in global_generators().values():
            generators[f"the global generator of {home[0].partition('.')[0]}"] = generator_at(*home)
        self._write(generators)
        for count, item in enumerate(tap.datapipe, 1):
            if count in _LOOK_AFTER:
                self._write(generators)
            yield item

    def _write(self, generators: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            print(json.dumps({name: full_digest(each) for name, each in generators.items()}), file=file)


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
