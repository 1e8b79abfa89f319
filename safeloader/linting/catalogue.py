"""The list of rules, and their manual.

A rule is a module in `rules`: its docstring is its page, and its `check` finds the problems.
"""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from safeloader.graph.plan import Plan
from safeloader.linting.findings import Problem, Severity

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
PRELUDE = """\
import copy, os, random, threading

import numpy
from safeloader import DistributedReadingService, MultiProcessingReadingService, SequentialReadingService
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

numbers = IterableWrapper(range(24))
letters = IterableWrapper("abcdefghijklmnopqrstuvwx")
service = MultiProcessingReadingService(num_workers=2)
world_size = 1
"""
_INTRODUCTION = f"""\
# Rules

<!-- Generated from the rules' docstrings: safeloader rule --markdown > docs/rules.md -->

An error is certain. Where code that the linter cannot see into might make the pipeline right, the same rule
gives a warning. [Linting](linting.md) says what each severity does, and how to change it for one rule.

Each example is checked with `lint(pipe, service, world_size=world_size)`, beside a folder `data` of text
files, after these lines:

```python
{PRELUDE}```
"""
_CODE = re.compile(r"(?<=:\n\n)(?:    .*\n|\n(?=    ))+")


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


def listing() -> str:
    width = max(map(len, RULES))
    sections = (
        "\n".join([topic, *(f"  {rule.name:{width}}  {rule.severity:7}  {rule.summary}" for rule in rules)])
        for topic, rules in groupby(RULES.values(), key=lambda rule: rule.topic)
    )
    return "\n\n".join(sections)


def page(rule: Rule) -> str:
    return f"{rule.name} ({rule.severity})\n\n{rule.page}"


def examples(rule: Rule) -> list[str]:
    """The code of the bad example, and of its fix."""
    return [textwrap.dedent(code) for code in _CODE.findall(rule.page + "\n")]


def markdown() -> str:
    rows = (f"| [`{name}`](#{name}) | {rule.severity} | {rule.summary} |" for name, rule in RULES.items())
    parts = [_INTRODUCTION, "\n".join(["| Rule | Severity | Finds |", "|---|---|---|", *rows, ""])]
    for topic, rules in groupby(RULES.values(), key=lambda rule: rule.topic):
        parts.append(f"## {topic}\n")
        for rule in rules:
            body = _CODE.sub(lambda code: f"```python\n{textwrap.dedent(code[0])}```\n", rule.page + "\n")
            parts.append(f"### {rule.name}\n\n**{rule.severity.capitalize()}.** {body}")
    return "\n".join(parts).rstrip()
