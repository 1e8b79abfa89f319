"""A flow as a text tree, or as a Graphviz graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from safeloader.errors import ConfigError
from safeloader.graph.flow import Flow, Step
from safeloader.graph.placement import Process

_FONT = "Helvetica,Arial,sans-serif"


@dataclass(frozen=True)
class Note:
    """A note beside a step, such as a finding."""

    text: str
    colour: str


Notes = Mapping[int, Sequence[Note]]  # By the index of the step, the gravest first.


def printable(text: str) -> str:
    """Names and paths come from the user's code, and may hold line breaks or a terminal's escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def as_tree(flow: Flow, workers: int, marks: Notes) -> str:
    """Items flow from top to bottom, and the inputs of a join branch off above it."""
    lines = []
    for process, rows in groupby(_rows(flow), key=lambda row: row[0].process):
        lines.append(_heading(process, workers))
        for step, prefix, repeated in rows:
            notes = ["(as above)"] if repeated else [f"<- {mark.text}" for mark in marks.get(step.index, ())]
            lines.append("  ".join(["", prefix + printable(step.label), *notes]))
    return "\n".join(lines)


def as_graphviz(flow: Flow, workers: int, marks: Notes) -> Any:
    try:
        import graphviz
    except ImportError:
        raise ConfigError("DOT and SVG need the graphviz package: python -m pip install graphviz") from None

    def literal(*lines: str) -> Any:
        # Graphviz would read a backslash as an escape, "&lt;" as an entity and "<...>" as HTML.
        escaped = (graphviz.escape(printable(line)).replace("&", "&amp;") for line in lines)
        return graphviz.nohtml("\\n".join(escaped))

    drawing = graphviz.Digraph(
        "pipeline",
        graph_attr={"fontname": _FONT, "fontsize": "12", "ranksep": "0.22", "labeljust": "l"},
        node_attr={"fontname": _FONT, "fontsize": "12", "shape": "box", "style": "rounded,filled"},
        edge_attr={"color": "#607080", "arrowsize": "0.7"},
    )
    drawing.node_attr.update(height="0.3", width="2", margin="0.2,0.06", fillcolor="white", color="#607080")
    for process in Process:
        if steps := [step for step in flow.steps if step.process is process]:
            with drawing.subgraph(name=f"cluster_{process.name.lower()}") as group:
                group.attr(label=_heading(process, workers), style="rounded,filled", color="#eef1f5")
                for step in steps:
                    found = marks.get(step.index, ())
                    style = (
                        {"color": found[0].colour, "fontcolor": found[0].colour, "penwidth": "2"}
                        if found
                        else {}
                    )
                    group.node(str(step.index), literal(step.label, *(mark.text for mark in found)), **style)
    drawing.edges((str(source.index), str(step.index)) for step in flow.steps for source in step.inputs)
    return drawing


def _heading(process: Process, workers: int) -> str:
    return f"{workers} worker processes" if process is Process.WORKER and workers > 1 else process.value


def _rows(flow: Flow) -> Iterator[tuple[Step, str, bool]]:
    """Each step after its inputs, with its prefix, and whether it has been shown already."""
    shown: set[Step] = set()
    pending = [(flow.output, "", "", False)]
    while pending:
        step, prefix, above, inputs_done = pending.pop()
        if inputs_done or step in shown:
            yield step, prefix, not inputs_done
            continue
        shown.add(step)
        pending.append((step, prefix, above, True))
        if len(step.inputs) == 1:
            pending.append((step.inputs[0], above, above, False))
        elif step.inputs:
            pending.extend((each, above + "├─ ", above + "│  ", False) for each in reversed(step.inputs[1:]))
            pending.append((step.inputs[0], above + "┌─ ", above + "   ", False))
