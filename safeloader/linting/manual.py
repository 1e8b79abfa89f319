"""The rules' docstrings as pages, for the terminal and for docs/rules.md."""

from __future__ import annotations

import re
import textwrap
from itertools import groupby

from safeloader.linting.catalogue import RULES, Rule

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
