"""A pipeline as data, built in linear time and without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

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
    entered = {id(output)}
    first_inputs = inputs_of(output)
    path = [(output, first_inputs, iter(first_inputs))]
    while path:
        pipe, inputs, unvisited = path[-1]
        source = next((each for each in unvisited if id(each) not in entered), None)
        if source is not None:
            entered.add(id(source))
            its_inputs = inputs_of(source)
            path.append((source, its_inputs, iter(its_inputs)))
            continue
        path.pop()
        # An input that is not done yet is a reference back to a reader, which is no edge.
        sources = tuple(done[id(each)] for each in inputs if id(each) in done)
        done[id(pipe)] = Stage(pipe, sources, len(done), spec_of(pipe))

    readers: dict[Stage, list[Stage]] = {stage: [] for stage in done.values()}
    for stage in done.values():
        for feeder in stage.inputs:
            readers[feeder].append(stage)
    return Graph(tuple(done.values()), readers)


def _reach(starts: Iterable[Stage], neighbours: Callable[[Stage], Iterable[Stage]]) -> set[Stage]:
    found: set[Stage] = set()
    pending = list(starts)
    while pending:
        for stage in neighbours(pending.pop()):
            if stage not in found:
                found.add(stage)
                pending.append(stage)
    return found
