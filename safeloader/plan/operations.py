"""Upstream's operations on a graph, bound to our walk in place of `traverse_dps`."""

from __future__ import annotations

from safeloader.plan.model import build_graph
from safeloader.upstream.api import DataPipe
from safeloader.upstream.operations import Nested, Operations


def traverse(pipe: DataPipe) -> Nested:
    """What `traverse_dps` returns, in linear time, pickling nothing and touching no class."""
    graph = build_graph(pipe)
    inputs: list[Nested] = []
    for stage in graph.stages:
        inputs.append({id(each.pipe): (each.pipe, inputs[each.index]) for each in stage.inputs})
    return {id(pipe): (pipe, inputs[-1])}


def mixed_stages(pipe: DataPipe) -> dict[int, int]:
    """The key of each stage in a source of a `mix`, by its `id`."""
    return {id(stage.pipe): stage.key for stage in build_graph(pipe).stages if stage.scope}


OPERATIONS = Operations(traverse, mixed_stages)
