"""A pipeline as data: its edges, found in linear time without recursion, and upstream's operations."""

from __future__ import annotations

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from safeloader.errors import ConfigError
from safeloader.graph.parts import MAX_DEPTH, PLAIN_TYPES, SLICE, contents_of, nested_types
from safeloader.graph.spec import Role, Spec
from safeloader.graph.table import spec_of
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe
from safeloader.upstream.operations import Nested, Operations
from safeloader.upstream.stages import is_shard_table, is_stage, settings_of

_HOLD_NO_STAGES = PLAIN_TYPES | {FunctionType}
_searched: ContextVar[dict[tuple[int, int], object] | None] = ContextVar("searched", default=None)


def inputs_of(pipe: DataPipe) -> list[DataPipe]:
    """One entry for each reference, so `s.zip(s)` lists `s` twice.

    Like upstream's services, this looks in attributes and in collections, but not inside a callable.
    """
    found: list[DataPipe] = []
    for name, value in settings_of(pipe).items():
        if type(value) in _HOLD_NO_STAGES or value is pipe or is_shard_table(pipe, name):
            continue
        if is_stage(value):
            found.append(value)
        elif issubclass(type(value), Collection) and not (type(value) in (list, dict) and not value):
            found.extend(stage for stage in pipes_in(value) if stage is not pipe)
    return found


def pipes_in(value: object) -> list[DataPipe]:
    """The stages in `value`, or `value` itself if it is one."""
    searched = _searched.get()
    size = len(value) if type(value) in (list, tuple, dict) else 0  # type: ignore[arg-type]
    if searched and (id(value), size) in searched:
        return []
    if any(issubclass(kind, DATAPIPE_TYPES) for kind in nested_types([value])):
        return list(_in_order(value, MAX_DEPTH, set()))
    if searched is not None and size > SLICE:
        searched[id(value), size] = value
    return []


@contextmanager
def searching_once() -> Iterator[None]:
    """Look through each large payload only once in an operation that walks the graph several times."""
    token = _searched.set(dict(_searched.get() or {}))
    try:
        yield
    finally:
        _searched.reset(token)


def _in_order(value: Any, depth: int, seen: set[int]) -> Iterator[DataPipe]:
    if is_stage(value):
        yield value
    elif depth and type(value) not in PLAIN_TYPES and id(value) not in seen:
        seen.add(id(value))
        for part in contents_of(value):
            yield from _in_order(part, depth - 1, seen)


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

    @property
    def shown_name(self) -> str:
        """For messages. A stage that we made for the user's dataset goes by that dataset's name."""
        return str(vars(self.pipe).get("shown_as", self.name))

    @property
    def cycles_for_ever(self) -> bool:
        return self.spec.role is Role.CYCLE and vars(self.pipe).get("count", 0) is None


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


# Measured. A stage is its generator, torch's wrapper around it and, before Python 3.13, the call between.
_FRAMES_PER_STAGE = 3 if sys.version_info < (3, 13) else 2
_FRAMES_PER_CONTAINER = {(3, 10): 2, (3, 11): 0, (3, 12): 2}.get(sys.version_info[:2], 1)  # Of a `fork`.
# The caller, the worker's start-up and the user's functions. Python 3.12.1 also has a fixed C stack, which
# ends at about 290 stages when their calls are not specialised.
_FRAMES_FOR_THE_REST = 180 if sys.version_info[:2] == (3, 12) else 100


def check_depth(graph: Graph) -> None:
    deepest: dict[Stage, tuple[int, int]] = {}
    for stage in graph.stages:
        frames, depth = max((deepest[each] for each in stage.inputs), default=(0, 0))
        is_container = stage.spec.role in (Role.FORK, Role.DEMUX)
        deepest[stage] = frames + (_FRAMES_PER_CONTAINER if is_container else _FRAMES_PER_STAGE), depth + 1
    frames, depth = deepest[graph.output]
    needed = frames + _FRAMES_FOR_THE_REST
    if needed > sys.getrecursionlimit():
        raise ConfigError(
            f"The pipeline is too deep to run: {depth} stages in a row need about {needed} stack frames, and "
            f"Python's recursion limit is {sys.getrecursionlimit()}. Merge steps (one map that calls several "
            f"functions, one concat of many pipes), or call sys.setrecursionlimit({needed + 100}) first."
        )


def traverse(pipe: DataPipe) -> Nested:
    """What `traverse_dps` returns, in linear time, pickling nothing and touching no class."""
    graph = build_graph(pipe)
    inputs: list[Nested] = []
    for stage in graph.stages:
        inputs.append({id(each.pipe): (each.pipe, inputs[each.index]) for each in stage.inputs})
    return {id(pipe): (pipe, inputs[-1])}


def mixed_stages(pipe: DataPipe) -> dict[int, int]:
    """The key of each stage in a source of a `mix`, by its `id`."""
    return {id(stage.pipe): stage.key for stage in build_graph(pipe).stages if stage.scope}


OPERATIONS = Operations(traverse, mixed_stages)
