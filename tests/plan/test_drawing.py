import shutil
from xml.etree import ElementTree

import pytest

from safeloader.graph.drawing import Note, as_graphviz, as_tree
from safeloader.graph.placement import Topology
from safeloader.graph.plan import Plan

from tests.linting.stages import forked, same
from tests.support import InMainProcess, W, dispatched


def flow_of(pipe):
    return Plan(pipe, Topology(workers=2)).flow


def test_the_tree_groups_by_process_and_shows_a_shared_stage_once():
    pipe = InMainProcess(forked(dispatched(W(8)), lambda a, b: a.map(same).zip(b)))
    assert as_tree(flow_of(pipe), 2, {0: [Note("error[x]", "red")]}).splitlines() == [
        "dispatching process",
        "     IterableWrapper  <- error[x]",
        "     sharding_round_robin_dispatch",
        "2 worker processes",
        "     fork",
        "     fork[0]",
        "  ┌─ map(same)",
        "  │  fork  (as above)",
        "  ├─ fork[1]",
        "  zip",
        "main process",
        "  InMainProcess",
    ]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot program")
@pytest.mark.parametrize(
    "name", ['a"]; b -> c [label="', "x<b>bold</b>y", "back\\slash\\N\\", "&amp; &#65;", 'q\\"q']
)
def test_a_name_stays_text_in_the_svg(name):
    def function(item):
        return item

    function.__name__ = name
    svg = ElementTree.fromstring(as_graphviz(flow_of(W(8).map(function)), 2, {}).pipe("svg"))
    texts = [each.text for each in svg.iter("{http://www.w3.org/2000/svg}text")]
    assert texts == ["2 worker processes", "IterableWrapper", f"map({name})"]
