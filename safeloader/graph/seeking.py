"""Which stages a resume has to read again, because their position cannot be saved."""

from __future__ import annotations

from collections.abc import Callable

from safeloader.graph.model import Graph, Stage
from safeloader.upstream.api import IterDataPipe


def reasons_to_replay(graph: Graph, has_position: Callable[[Stage], bool]) -> dict[Stage, str]:
    """Each such stage with its reason. Reading it again also reads everything before it."""
    return {stage: reason for stage, (_, reason) in causes_of_replay(graph, has_position).items()}


def causes_of_replay(graph: Graph, has_position: Callable[[Stage], bool]) -> dict[Stage, tuple[Stage, str]]:
    """The same, with the stage that is to blame beside each reason."""
    causes: dict[Stage, tuple[Stage, str]] = {}
    joins = _joins(graph)
    shared: dict[
        Stage, Stage
    ] = {}  # A stage before it with several readers, whose paths have not joined yet.
    tables: dict[Stage, Stage] = {}  # For a map-style pipe, the one that has read an iterable pipe for it.
    for stage in graph.stages:
        origins = [shared[each] for each in stage.inputs if each in shared]
        origins += [each for each in stage.inputs if len(graph.readers[each]) > 1 and _is_iterable(each)]
        origin = max(origins, key=lambda each: joins[each].index, default=None)
        table = next((tables[each] for each in stage.inputs if each in tables), None)
        if not _is_iterable(stage) and (table or any(map(_is_iterable, stage.inputs))):
            tables[stage] = table or stage
        if origin:
            causes[stage] = origin, f"{origin.name} is read along several paths"
            if joins[origin] is not stage:
                shared[stage] = origin
        elif _is_iterable(stage) and not has_position(stage):
            causes[stage] = stage, f"{stage.name} has no state_dict() and load_state_dict()"
        elif stage.inputs and not _is_iterable(stage.inputs[0]) and table:
            causes[stage] = table, f"all of {table.inputs[0].name} is read into a table"
    return causes


def _joins(graph: Graph) -> dict[Stage, Stage]:
    """For each stage but the output, the first stage that all its paths to the output go through."""
    joins: dict[Stage, Stage] = {}
    for stage in reversed(graph.stages[:-1]):
        join, *others = graph.readers[stage]
        for other in others:
            while join is not other:
                join, other = (joins[join], other) if join.index < other.index else (join, joins[other])
        joins[stage] = join
    return joins


def _is_iterable(stage: Stage) -> bool:
    return isinstance(stage.pipe, IterDataPipe)
