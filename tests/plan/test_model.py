import collections
import types

import pytest
from torch.utils.data.graph import traverse_dps

from safeloader.graph.model import build_graph, traverse

from torchdata.datapipes.iter import IterableWrapper

from tests.isolation.test_copying import Holder
from tests.support import W
from tests.test_differential import SHAPES


def in_order(nested):
    return [(key, in_order(inputs)) for key, (_, inputs) in nested.items()]


@pytest.mark.parametrize(
    "make_pipe",
    [
        *SHAPES.values(),
        lambda: W(3).zip_with_iter(W(3), abs),
        lambda: W(4).random_split({"a": 1, "b": 1}, seed=0)[0],
        lambda: IterableWrapper([W(1), W(2)]).flatmap(),
        lambda: Holder(named={"b": W(1), "a": (0, [W(2)])}, queue=collections.deque([W(3)])),
        lambda: Holder(wrapped=[types.SimpleNamespace(pipe=W(1))], hidden=types.SimpleNamespace(pipe=W(2))),
    ],
)
def test_the_walk_finds_upstreams_edges_in_upstreams_order(make_pipe):
    pipe = make_pipe()
    assert in_order(traverse(pipe)) == in_order(traverse_dps(pipe))


def test_a_densely_linked_payload_is_searched_once():
    nodes = [types.SimpleNamespace() for _ in range(2000)]
    for index, node in enumerate(nodes):
        node.neighbours = [nodes[(index * 31 + step * 17) % 2000] for step in range(60)]
    assert len(build_graph(Holder(nodes=nodes)).stages) == 1


def test_references_back_to_a_reader_and_cyclic_data_end_the_walk():
    loop = []
    loop.append(loop)
    source = Holder(loop=loop)
    source.reader = source.map(abs)
    assert [(stage.name, len(stage.inputs)) for stage in build_graph(source.reader).stages] == [
        ("Holder", 0),
        ("map", 1),
    ]
