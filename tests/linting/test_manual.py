import re

import pytest

from safeloader import lint
from safeloader.linting import catalogue
from safeloader.linting.catalogue import RULES, RUN_TIME

from tests.linting.stages import alarms
from tests.support import ROOT


def findings_of_example(code):
    names = {}
    exec(catalogue.PRELUDE + code, names)
    return lint(names["pipe"], names["service"], world_size=names["world_size"]).findings, names["pipe"]


def test_the_page_of_rules_is_current():
    stale = "Run: safeloader rule --markdown > docs/rules.md"
    assert (ROOT / "docs" / "rules.md").read_text() == catalogue.markdown() + "\n", stale


def test_every_rule_file_is_listed():
    files = {path.stem.replace("_", "-") for path in (ROOT / "safeloader/linting/rules").glob("[a-z]*.py")}
    assert files == set(RULES)


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.topic != RUN_TIME])
def test_the_example_is_caught_and_its_fix_is_clean_and_runs(name):
    wrong, fixed = catalogue.examples(RULES[name])
    assert name in {each.rule for each in findings_of_example(wrong)[0]}
    findings, pipe = findings_of_example(fixed)
    assert name not in {each.rule for each in findings}
    assert alarms(findings) == []
    assert list(pipe)


def test_the_snippets_of_the_linting_page_run():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "linting.md").read_text(), re.DOTALL)
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet, {})
