"""The list of rules. A rule is a module: its docstring is its page, and `check` finds its problems."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from safeloader.linting.findings import Problem, Severity
from safeloader.plan.plan import Plan

RUN_TIME = "Checked while the loader runs"  # These rules have a page and a severity, and no `check`.
# In the order of the manual. Each name is a module in `rules`.
_TOPICS = {
    "Sharding": """missing-sharding double-sharding unsynced-randomness ranks-not-sharded unshared-shuffle
        per-shard-operation per-shard-drop-last too-few-shards serial-before-join""",
    "Shuffling and batching": """shuffle-after-sharding missing-shuffle missing-batch missing-collate
        duplicate-shuffle duplicate-batch duplicate-collate misaligned-zip split-after-shuffle
        shuffle-before-cache unseeded-generator""",
    "Graph": """shared-datapipe unreachable-child forked-stream forked-mutation concurrent-fork
        filter-in-cache unsupported-placement""",
    "State and environment": """partially-consumed one-shot-source stale-cache unpicklable-stage
        missing-dependency large-datapipe empty-source""",
    "Speed and memory": "work-before-sharding slow-resume source-mutation",
    RUN_TIME: "streams-disagree streams-identical resume-differs",
}


@dataclass(frozen=True)
class Rule:
    """One rule, with its default severity and its page of the manual."""

    name: str
    topic: str
    severity: Severity
    check: Callable[[Plan], Iterator[Problem]]
    page: str

    @property
    def summary(self) -> str:
        return self.page.partition("\n")[0]


def _rule(topic: str, name: str) -> Rule:
    module = importlib.import_module(f"safeloader.linting.rules.{name.replace('-', '_')}")
    check = (lambda plan: iter(())) if topic == RUN_TIME else module.check
    return Rule(name, topic, module.SEVERITY, check, inspect.getdoc(module) or "")


RULES = {name: _rule(topic, name) for topic, names in _TOPICS.items() for name in names.split()}
