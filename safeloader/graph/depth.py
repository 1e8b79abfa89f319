"""Refuse a graph whose nested generators would overflow Python's stack."""

from __future__ import annotations

import sys

from safeloader.errors import ConfigError
from safeloader.graph.model import Graph, Stage

_FRAMES_PER_STAGE = 2  # The stage's generator, and torch's wrapper around it.
_FRAMES_FOR_THE_REST = 150  # The caller, the worker's start-up and the user's functions.


def check_depth(graph: Graph) -> None:
    depths: dict[Stage, int] = {}
    for stage in graph.stages:
        depths[stage] = 1 + max((depths[each] for each in stage.inputs), default=0)
    depth = depths[graph.output]
    needed = depth * _FRAMES_PER_STAGE + _FRAMES_FOR_THE_REST
    if needed > sys.getrecursionlimit():
        raise ConfigError(
            f"The pipeline is too deep to run: {depth} stages in a row need about {needed} stack frames, and "
            f"Python's recursion limit is {sys.getrecursionlimit()}. Merge steps (one map that calls several "
            f"functions, one concat of many pipes), or call sys.setrecursionlimit({needed + 100}) first."
        )
