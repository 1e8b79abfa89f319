"""Refuse a graph whose nested generators would overflow Python's stack."""

from __future__ import annotations

import sys

from safeloader.errors import ConfigError
from safeloader.plan.model import Graph, Stage
from safeloader.stages import Role

# Measured. A stage is its generator, torch's wrapper around it and, before Python 3.13, the call between.
_FRAMES_PER_STAGE = 3 if sys.version_info < (3, 13) else 2
_FRAMES_PER_CONTAINER = {(3, 10): 2, (3, 11): 0, (3, 12): 2}.get(sys.version_info[:2], 1)  # Of a `fork`.
# The caller, the worker's start-up and the user's functions. Python 3.12.1 also has a fixed C stack, which
# ends at about 290 stages when their calls are not specialised.
_FRAMES_FOR_THE_REST = 180 if sys.version_info[:2] == (3, 12) else 100


def check_depth(graph: Graph) -> None:
    deepest: dict[Stage, tuple[int, int]] = {}
    for stage in graph.stages:
        frames, depth = max((deepest[each] for each in stage.inputs), default=(0, 0))
        is_container = stage.spec.role in (Role.FORK, Role.DEMUX)
        deepest[stage] = frames + (_FRAMES_PER_CONTAINER if is_container else _FRAMES_PER_STAGE), depth + 1
    frames, depth = deepest[graph.output]
    needed = frames + _FRAMES_FOR_THE_REST
    if needed > sys.getrecursionlimit():
        raise ConfigError(
            f"The pipeline is too deep to run: {depth} stages in a row need about {needed} stack frames, and "
            f"Python's recursion limit is {sys.getrecursionlimit()}. Merge steps (one map that calls several "
            f"functions, one concat of many pipes), or call sys.setrecursionlimit({needed + 100}) first."
        )
