"""What each strictness does with a finding, and the checks of `strictness=` and `rules=`."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Literal

from safeloader.errors import Action, Checks, ConfigError
from safeloader.linting.catalogue import RULES, RUN_TIME
from safeloader.linting.findings import SEVERITIES, Finding, Report

Strictness = Literal["strict", "standard", "lenient", "off"]
STRICTNESSES: tuple[Strictness, ...] = ("strict", "standard", "lenient", "off")

_RAISED = {"strict": ("error", "warning"), "standard": ("error",)}
_SHOWN = {"strict": SEVERITIES, "standard": ("error", "warning"), "lenient": ("error", "warning")}


def refuses(strictness: str, report: Report) -> bool:
    return any(finding.severity in _RAISED.get(strictness, ()) for finding in report.findings)


def shown(strictness: str, report: Report) -> tuple[Finding, ...]:
    """The findings that are raised or warned of. The rest are only in the report."""
    return tuple(finding for finding in report.findings if finding.severity in _SHOWN.get(strictness, ()))


def run_time_checks(strictness: str, rules: Mapping[str, str]) -> Checks:
    def action(level: str) -> Action:
        if level in _RAISED.get(strictness, ()):
            return "raise"
        return "warn" if level in _SHOWN.get(strictness, ()) else "ignore"

    levels = {name: rules.get(name, rule.severity) for name, rule in RULES.items() if rule.topic == RUN_TIME}
    if rules.get("missing-sharding") == "off":  # The user wants every stream to read all the data.
        levels["streams-identical"] = rules.get("streams-identical", "off")
    return Checks({name: action(level) for name, level in levels.items()})


def check_strictness(strictness: object) -> None:
    _check_choice("strictness", strictness, STRICTNESSES)


def check_rule_name(name: object) -> None:
    if not isinstance(name, str) or name not in RULES:
        raise ConfigError(
            f"There is no rule {name!r}.{_suggestion(name, RULES)} `safeloader rule` lists them all."
        )


def checked_rules(rules: object) -> dict[str, str]:
    if rules is None:
        return {}
    if not isinstance(rules, Mapping):
        raise ConfigError(
            f'rules must be a dict, not {rules!r}. Write, for example, rules={{"missing-shuffle": "off"}}.'
        )
    for name, level in rules.items():
        check_rule_name(name)
        _check_choice(f"rules[{name!r}]", level, (*SEVERITIES, "off"))
    return dict(rules)


def _check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ConfigError(f"{what} must be one of {listed}, not {value!r}.{_suggestion(value, choices)}")


def _suggestion(value: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(value).lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
