"""An `on_disk_cache` as it is run: one stage, with a graph of its own for the stages between its two ends."""

from __future__ import annotations

from typing import Any

from safeloader.graph.model import Graph, Stage, build_graph, inputs_of
from safeloader.graph.spec import Role
from safeloader.upstream.api import DataPipe, IterDataPipe
from safeloader.upstream.files import CacheParts, cache_parts

_BY_POSITION = (Role.LIMIT, Role.NUMBER, Role.SPLIT, Role.CACHE)
_JOINS = (Role.ZIP, Role.CONCAT, Role.INTERLEAVE)


def graph_to_run(output: DataPipe) -> Graph:
    """The graph in which each `end_caching` reads the input of its `on_disk_cache`."""

    def inputs(pipe: DataPipe) -> Any:
        parts = cache_parts(pipe)
        return [parts.source] if parts else inputs_of(pipe)

    return build_graph(output, inputs)


def between_ends(parts: CacheParts) -> Graph:
    """The stages that make an entry. The first is `on_disk_cache`, which has no input here."""
    return build_graph(parts.last, lambda pipe: [] if parts.is_start(pipe) else inputs_of(pipe))


def start_of(parts: CacheParts, inside: Graph) -> Stage:
    return next(stage for stage in inside.stages if parts.is_start(stage.pipe))


def why_refused(parts: CacheParts, inside: Graph, outside: Graph) -> str | None:
    """For a graph that has been sharded."""
    for stage in inside.stages:
        if stage.spec.role is Role.SHARD and vars(stage.pipe).get("num_of_instances") != 1:
            name = stage.name
            return (
                f"{name} is between on_disk_cache and end_caching, where it would divide only the items that "
                f"are not cached yet. Move {name} before on_disk_cache or after end_caching."
            )
    if any(parts.is_start(stage.pipe) for stage in outside.stages):
        return (
            "A stage between on_disk_cache and end_caching is also read from outside them, and would give "
            "only the items that are not cached yet. Branch off before on_disk_cache or after end_caching."
        )
    return None


def needs_position(inside: Graph, start: Stage) -> Stage | None:
    """A stage whose result for one item depends on how many items came before."""
    fed = inside.after(start)
    for stage in inside.stages:
        has_other_source = any(
            each is not start and each not in fed and isinstance(each.pipe, IterDataPipe)
            for each in stage.inputs
        )
        if stage in fed and (
            stage.spec.role in _BY_POSITION or (stage.spec.role in _JOINS and has_other_source)
        ):
            return stage
    return None
