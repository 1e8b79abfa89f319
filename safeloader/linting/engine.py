"""Run the rules over a plan, and turn what they answer into findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from safeloader.linting.catalogue import Rule
from safeloader.linting.findings import SEVERITIES, Finding, Problem, Report, Severity
from safeloader.plan.callables import location_of
from safeloader.plan.flow import Step
from safeloader.plan.plan import Plan
from safeloader.stages import Role

_CONTEXT_STEPS = 8  # Shown on each side of the culprit.
_SHOWN_BY_CHILD = (Role.FORK, Role.DEMUX, Role.SPLIT)


def run_rules(plan: Plan, rules: Iterable[Rule], overrides: Mapping[str, str]) -> list[Finding]:
    findings: list[Finding] = []
    for rule in rules:
        level = overrides.get(rule.name)
        if level == "off":
            continue
        try:
            for problem in rule.check(plan):
                findings.append(_finding(rule, problem, cast("Severity | None", level)))
        except Exception as error:
            findings.append(_crash(rule, error))
            if "flow" not in vars(plan):  # Without a graph, every other rule would say the same.
                break
    return findings


def report_of(findings: Iterable[Finding]) -> Report:
    return Report(tuple(sorted(dict.fromkeys(findings), key=lambda each: SEVERITIES.index(each.severity))))


def _finding(rule: Rule, problem: Problem, level: Severity | None) -> Finding:
    doubtful = problem.unless is not None and rule.severity == "error"
    step = problem.step
    before = [f"{label} > " for label in _labels(step, "inputs")]
    after = [f" > {label}" for label in _labels(step, "readers")]
    return Finding(
        rule=rule.name,
        severity=level or ("warning" if doubtful else rule.severity),
        stage=step.label,
        message=f"{problem.message}, unless {problem.unless}" if problem.unless else problem.message,
        hint=problem.hint,
        location=problem.location or location_of(step.pipe),
        context=("".join(reversed(before)), "".join(after)),
        step=step.index,
    )


def _labels(start: Step, direction: str) -> Iterator[str]:
    """Along one path from `start`. A fork and its child are one call, so only one of them is shown."""
    step = start
    for _ in range(_CONTEXT_STEPS):
        if not (neighbours := getattr(step, direction)):
            return
        previous, step = step, neighbours[0]
        if step.role not in _SHOWN_BY_CHILD and not (previous is start and _is_child(step, of=start)):
            yield step.label
    if getattr(step, direction):
        yield "..."


def _is_child(step: Step, of: Step) -> bool:
    return step.role is Role.BRANCH and of in step.inputs


def _crash(rule: Rule, error: Exception) -> Finding:
    return Finding(
        rule=rule.name,
        severity="warning",
        stage="",
        message="this rule could not finish, so it may have missed something: "
        f"{type(error).__name__}: {error}",
        hint="let a stage's __len__ raise only TypeError, and its __getattr__ only AttributeError",
    )
