"""A profile as data, and as text, JSON, a notebook's table and a picture."""

from __future__ import annotations

import html
import json
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from safeloader.graph.drawing import Note, as_graphviz, printable
from safeloader.graph.plan import Plan

_HEADINGS = ("stage", "process", "share", "seconds", "cpu", "waiting", "items in", "items out", "code")
_LEFT_ALIGNED = (0, 1, 8)
_HOTTEST = (240, 110, 60)


@dataclass(frozen=True)
class StageTime:
    """One row of a profile: a stage, or a part of the channel. All figures are summed over the workers."""

    name: str  # Such as "map(decode)".
    process: str  # "worker", "dispatcher" or "main"
    location: str | None  # The file and line of the user's function or class.
    items_in: int
    items: int  # Those that it yielded.
    cpu: float
    waiting: float  # Seconds asleep, as on I/O or a lock.
    share: float  # Of all rows' seconds, from 0 to 1.
    step: int | None = field(repr=False, default=None)  # Its place in the plan, if it has one.

    @property
    def seconds(self) -> float:
        """Its own time, without its inputs'."""
        return self.cpu + self.waiting


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a pipeline's time went. Print it, or show it in a notebook."""

    stages: tuple[StageTime, ...]  # In the order in which items flow.
    bottleneck: StageTime
    advice: tuple[str, ...]  # What to try.
    notes: tuple[str, ...]  # What limits the measurement.
    items: int  # Those that the loader delivered.
    seconds: float
    plan: Plan = field(compare=False)

    def __str__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self.stages)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if index in _LEFT_ALIGNED else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        findings = [
            textwrap.fill(
                printable(f"{title}: {text}"),
                110,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            for title, text in self._findings()
        ]
        return "\n".join([self._summary(), "", *lines, "", *findings])

    __repr__ = __str__

    def to_json(self) -> str:
        def row(stage: StageTime) -> dict[str, Any]:
            return {name: value for name, value in asdict(stage).items() if name != "step"} | {
                "seconds": stage.seconds
            }

        contents = {
            "items": self.items,
            "seconds": self.seconds,
            "workers": self.plan.topology.workers,
            "stages": list(map(row, self.stages)),
            "bottleneck": row(self.bottleneck),
            "advice": self.advice,
            "notes": self.notes,
        }
        return json.dumps(contents, indent=2)

    def to_graphviz(self) -> Any:
        """The pipeline as a `graphviz.Digraph`, with each stage shaded by its share of the time."""
        planned = {stage.step: stage for stage in self.stages if stage.step is not None}
        marks = {
            step: [Note(f"{stage.share:.0%}, {stage.seconds:.2f} s", "#303840")]
            for step, stage in planned.items()
        }
        drawing = as_graphviz(self.plan.flow, self.plan.topology.workers, marks)
        for step, stage in planned.items():
            width = "2.5" if stage is self.bottleneck else "1"
            drawing.node(str(step), fillcolor=_shade(stage.share), penwidth=width)
        rest = sum(stage.share for stage in self.stages if stage.step is None)
        if rest:
            drawing.attr(label=f"The channel, and stages that hooks added: {rest:.0%}")
        return drawing

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str, style: str = "") -> str:
            sides = ("left" if index in _LEFT_ALIGNED else "right" for index in range(len(cells)))
            parts = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f'<tr style="{style}">{"".join(parts)}</tr>'

        rows = (
            row(_cells(stage), "td", f"color: black; background: {_shade(stage.share)}")
            for stage in self.stages
        )
        findings = (
            f"<p><b>{title}:</b> {html.escape(printable(text))}</p>" for title, text in self._findings()
        )
        table = f"<table>{row(_HEADINGS, 'th')}{''.join(rows)}</table>"
        return f"<div><p>{self._summary()}</p>{table}{''.join(findings)}</div>"

    def _summary(self) -> str:
        workers = self.plan.topology.workers
        readers = "1 worker" if workers == 1 else f"{workers or 'no'} workers"
        return f"{self.items:,} items in {self.seconds:.2f} s, with {readers}."

    def _findings(self) -> list[tuple[str, str]]:
        slowest = self.bottleneck
        where = f" at {slowest.location}" if slowest.location else ""
        return [
            ("bottleneck", f"{slowest.name}{where}, with {slowest.share:.0%} of the time."),
            *(("try", each) for each in self.advice),
            *(("note", each) for each in self.notes),
        ]


def _cells(stage: StageTime) -> tuple[str, ...]:
    return (
        printable(stage.name),
        stage.process,
        f"{stage.share:.0%}",
        *(f"{each:.3f}" for each in (stage.seconds, stage.cpu, stage.waiting)),
        *(f"{each:,}" for each in (stage.items_in, stage.items)),
        printable(stage.location or ""),
    )


def _shade(share: float) -> str:
    return "#" + "".join(f"{round(255 + (each - 255) * share):02x}" for each in _HOTTEST)
