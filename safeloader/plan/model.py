"""A pipeline as data, built in linear time and without recursion."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from safeloader.plan.links import inputs_of
from safeloader.stages import Spec, spec_of
from safeloader.upstream.api import DataPipe


@dataclass(frozen=True, eq=False)
class Stage:
    """One DataPipe in a graph."""

    pipe: DataPipe = field(repr=False)
    inputs: tuple[Stage, ...] = field(repr=False)  # One entry for each reference, in upstream's order.
    index: int  # Its place in `Graph.stages`.
    spec: Spec
    scope: int  # Stands for the name of the source of a `mix` that it is in, or is 0.
    key: int  # Names it in states and seeds. Unlike `index`, it stays the same when a `mix` gains a source.

    @property
    def name(self) -> str:
        return self.spec.name


@dataclass(frozen=True, eq=False)
class Graph:
    """The stages that lead to one output."""

    stages: tuple[Stage, ...]  # Every stage comes after its inputs.
    readers: dict[Stage, list[Stage]] = field(repr=False)  # One entry for each reference.

    @property
    def output(self) -> Stage:
        return self.stages[-1]

    def before(self, *stages: Stage) -> set[Stage]:
        """Every stage that feeds one of `stages`, directly or not."""
        return _reach(stages, lambda stage: stage.inputs)

    def after(self, *stages: Stage) -> set[Stage]:
        """Every stage that one of `stages` feeds, directly or not."""
        return _reach(stages, self.readers.__getitem__)


def build_graph(output: DataPipe, inputs_of: Callable[[DataPipe], Sequence[DataPipe]] = inputs_of) -> Graph:
    done: dict[int, Stage] = {}
    entered: set[int] = set()
    counts: Counter[int] = Counter()  # The stages that are done, by scope.

    def enter(pipe: DataPipe, scope: int) -> tuple[Any, ...]:
        entered.add(id(pipe))
        inputs, spec = inputs_of(pipe), spec_of(pipe)
        named = spec.named_inputs(pipe) if spec.named_inputs else {}
        scopes = {id(each): _scope(scope + counts[scope], name) for name, each in named.items()}
        return pipe, spec, scope, scopes, inputs, iter(inputs)

    path = [enter(output, 0)]
    while path:
        pipe, spec, scope, scopes, inputs, unvisited = path[-1]
        source = next((each for each in unvisited if id(each) not in entered), None)
        if source is not None:
            path.append(enter(source, scopes.get(id(source), scope)))
            continue
        path.pop()
        # An input that is not done yet is a reference back to a reader, which is no edge.
        sources = tuple(done[id(each)] for each in inputs if id(each) in done)
        done[id(pipe)] = Stage(pipe, sources, len(done), spec, scope, scope + counts[scope])
        counts[scope] += 1

    readers: dict[Stage, list[Stage]] = {stage: [] for stage in done.values()}
    for stage in done.values():
        for feeder in stage.inputs:
            readers[feeder].append(stage)
    return Graph(tuple(done.values()), readers)


def _scope(place: int, name: str) -> int:
    """Far from any other scope, so that the keys that count on from it are unique."""
    digest = hashlib.blake2b(ascii((place, name)).encode(), digest_size=6).digest()
    return (1 << 48) + int.from_bytes(digest, "little")


def _reach(starts: Iterable[Stage], neighbours: Callable[[Stage], Iterable[Stage]]) -> set[Stage]:
    found: set[Stage] = set()
    pending = list(starts)
    while pending:
        for stage in neighbours(pending.pop()):
            if stage not in found:
                found.add(stage)
                pending.append(stage)
    return found
