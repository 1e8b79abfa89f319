"""Findings and reports, and their text, JSON and HTML."""

from __future__ import annotations

import html
import json
from dataclasses import dataclass, field
from typing import Literal

from safeloader.graph.drawing import printable
from safeloader.graph.flow import Step

Severity = Literal["error", "warning", "advice"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "advice")

COLOURS: dict[Severity, str] = {"error": "#c62828", "warning": "#b26a00", "advice": "#1565c0"}
_ANSI: dict[Severity, str] = {"error": "1;31", "warning": "1;33", "advice": "1;34"}


@dataclass(frozen=True)
class Problem:
    """What a rule answers. The engine adds the severity and the context, which makes it a `Finding`."""

    step: Step
    message: str
    hint: str
    unless: str | None = None  # What might make the pipeline right after all. It turns an error to a warning.
    location: str | None = None  # If more exact than the start of the step's code.


@dataclass(frozen=True)
class Finding:
    """One cause of trouble: where it is, what will happen, and what to type."""

    rule: str
    severity: Severity
    stage: str  # The culprit, as the user wrote it: "map(decode)".
    message: str
    hint: str
    location: str | None = None  # "train.py:12", where the culprit has code of the user's.
    context: tuple[str, str] = field(default=("", ""), repr=False)  # The stages before and after it.
    step: int | None = field(default=None, repr=False)  # Its place in the flow, for drawings.

    @property
    def pipeline(self) -> str:
        return self.stage.join(self.context)

    def render(self, *, colour: bool = False) -> str:
        def paint(text: str) -> str:
            return f"\x1b[{_ANSI[self.severity]}m{text}\x1b[0m" if colour else text

        lines = [f"{paint(f'{self.severity}[{self.rule}]')}: {printable(self.message)}"]
        if self.stage:
            indent = " " * len(printable(self.context[0]))
            lines += [printable(self.pipeline), indent + paint("^" * len(printable(self.stage)))]
        if self.location:
            lines.append(f"at {printable(self.location)}")
        lines += [f"fix: {printable(self.hint)}", f'intended? rules={{"{self.rule}": "off"}}']
        return "\n  ".join(lines)

    def __str__(self) -> str:
        return self.render()


@dataclass(frozen=True, repr=False)
class Report:
    """The findings of one lint, the gravest first. `note` says why nothing was checked, if so."""

    findings: tuple[Finding, ...] = ()
    note: str | None = None

    @property
    def summary(self) -> str:
        counts = {level: sum(each.severity == level for each in self.findings) for level in SEVERITIES}
        parts = [
            f"{count} {level}{'s' if count > 1 and level != 'advice' else ''}"
            for level, count in counts.items()
            if count
        ]
        return self.note or ", ".join(parts) or "no findings"

    def render(self, *, colour: bool = False) -> str:
        return "\n\n".join([*(finding.render(colour=colour) for finding in self.findings), self.summary])

    def to_json(self) -> str:
        names = ("rule", "severity", "stage", "message", "hint", "location", "pipeline")
        findings = [{name: getattr(finding, name) for name in names} for finding in self.findings]
        return json.dumps({"findings": findings, "summary": self.summary}, indent=2)

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return f"<div>{''.join(map(_as_html, self.findings))}<p>{html.escape(self.summary)}</p></div>"


def _as_html(finding: Finding) -> str:
    before, after, stage, message, hint, location = (
        html.escape(printable(text))
        for text in (*finding.context, finding.stage, finding.message, finding.hint, finding.location or "")
    )
    colour = COLOURS[finding.severity]
    return (
        f'<div style="border-left: 4px solid {colour}; padding-left: 0.8em; margin: 0.8em 0">'
        f'<b style="color: {colour}">{finding.severity}[{html.escape(finding.rule)}]</b>: {message}'
        f"<pre>{before}<mark>{stage}</mark>{after}</pre>"
        f"{f'at <code>{location}</code><br/>' if location else ''}<b>fix:</b> {hint}</div>"
    )
