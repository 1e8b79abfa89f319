"""The linter as an adapter, for our loader and for upstream's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from safeloader.errors import ConfigError, LintError, LintWarning, warn_user
from safeloader.linting.catalogue import RULES
from safeloader.linting.engine import report_of, run_rules
from safeloader.linting.findings import Finding, Report, Severity
from safeloader.linting.strictness import (
    Strictness,
    check_strictness,
    checked_rules,
    refuses,
    run_time_checks,
    shown,
)
from safeloader.plan.plan import Loader, Plan
from safeloader.services.checks import check_service
from safeloader.services.groups import checked_group
from safeloader.services.topology import topology_of
from safeloader.upstream.api import DATAPIPE_TYPES, Adapter, DataPipe

_NEEDS_ORIGINAL = RULES["partially-consumed"]


class Lint(Adapter):  # type: ignore[misc]
    """Refuses a pipeline that is wrong for `reading_service`. Put it last among the adapters.

    Args:
        reading_service: The service that the loader is given.
        strictness: "strict", "standard", "lenient" or "off".
        rules: A severity, or "off", for each rule that should not have its own.
        process_group: The data-parallel ranks, if they are not the whole job.
    """

    def __init__(
        self,
        reading_service: Any = None,
        *,
        strictness: Strictness = "standard",
        rules: Mapping[str, str] | None = None,
        process_group: Any = None,
    ) -> None:
        check_service(reading_service)
        check_strictness(strictness)
        self.reading_service = reading_service
        self.strictness = strictness
        self.rules = checked_rules(rules)
        self.checks = run_time_checks(strictness, self.rules)
        self.process_group = checked_group(process_group)
        self.report = Report()
        self.share: tuple[object, ...] = ()
        self._of_original: list[Finding] | None = None
        self._warned: set[tuple[str, int | None, str]] = set()

    def inspect_original(self, datapipe: DataPipe, share: Iterable[object] = ()) -> None:
        """Check whether `datapipe` has been read. SafeDataLoader2's copy of it will not show that."""
        self.share = tuple(share)
        rules = [] if self.strictness == "off" else [_NEEDS_ORIGINAL]
        self._of_original = run_rules(Plan(datapipe), rules, self.rules)

    def __call__(self, datapipe: DataPipe) -> DataPipe:
        if not isinstance(datapipe, DATAPIPE_TYPES):
            raise ConfigError(f"Lint needs a DataPipe, not a {type(datapipe).__name__}.")
        if self.strictness == "off":
            return datapipe
        loader = Loader.UPSTREAM if self._of_original is None else Loader.SAFE
        plan = Plan(datapipe, topology_of(self.reading_service, group=self.process_group), loader, self.share)
        self.report = self.examine(plan, self.rules)
        findings = shown(self.strictness, self.report)
        if refuses(self.strictness, self.report):
            raise LintError(f"This pipeline was refused.\n\n{Report(findings)}", self.report)
        for finding in findings:
            if (key := (finding.rule, finding.step, finding.severity)) not in self._warned:
                warn_user(str(finding), LintWarning)
                self._warned.add(key)
        return datapipe

    def examine(self, plan: Plan, rules: Mapping[str, str]) -> Report:
        """Run every rule, and add the findings of `inspect_original`. Nothing is raised."""
        if self._of_original is None:
            return report_of(run_rules(plan, RULES.values(), rules))
        others = [rule for rule in RULES.values() if rule is not _NEEDS_ORIGINAL]
        level = rules.get(_NEEDS_ORIGINAL.name)
        noted = [
            replace(each, severity=cast(Severity, level or each.severity))
            for each in self._of_original
            if level != "off"
        ]
        return report_of([*noted, *run_rules(plan, others, rules)])
