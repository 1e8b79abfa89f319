"""Which stages a resume has to read again, because their position cannot be saved."""

from __future__ import annotations

from collections.abc import Callable

from safeloader.plan.model import Graph, Stage
from safeloader.upstream.api import IterDataPipe

_References = dict[Stage, frozenset[tuple[Stage, int]]]


def reasons_to_replay(graph: Graph, has_position: Callable[[Stage], bool]) -> dict[Stage, str]:
    """Each such stage with its reason. Reading it again also reads everything before it."""
    reasons: dict[Stage, str] = {}
    unmet: dict[Stage, _References] = {}  # Stages before it that other readers share, and who has read them.
    for stage in graph.stages:
        references: _References = {}
        for place, source in enumerate(stage.inputs):
            own = {source: frozenset({(stage, place)})} if _is_shared(source, graph) else {}
            for origin, seen in (unmet[source] | own).items():
                references[origin] = references.get(origin, frozenset()) | seen
        unmet[stage] = {key: seen for key, seen in references.items() if len(seen) < len(graph.readers[key])}
        if references:
            reasons[stage] = f"{next(iter(references)).name} is read along several paths"
        elif isinstance(stage.pipe, IterDataPipe) and not has_position(stage):
            reasons[stage] = f"{stage.name} has no state_dict() and load_state_dict()"
        elif stage.inputs and not isinstance(stage.inputs[0].pipe, IterDataPipe):
            below = [each for each in graph.before(stage) if isinstance(each.pipe, IterDataPipe)]
            if below:
                reasons[stage] = f"all of {max(below, key=lambda each: each.index).name} is read into a table"
    return reasons


def _is_shared(stage: Stage, graph: Graph) -> bool:
    return len(graph.readers[stage]) > 1 and isinstance(stage.pipe, IterDataPipe)
