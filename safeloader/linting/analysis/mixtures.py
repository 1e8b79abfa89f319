"""Mixtures whose replicas agree only as long as each of them reads every pass to its end."""

from __future__ import annotations

from safeloader.graph.flow import Step
from safeloader.graph.roles import Role
from safeloader.linting.analysis.order import keeps_order
from safeloader.linting.scene import Scene
from safeloader.upstream.api import iter_pipes

MIXTURE_HINT = "shard each source before the SampleMultiplexer, and not after it"


def sharded_mixtures(scene: Scene) -> dict[Step, Step]:
    """Each with its sharder. No service seeds a SampleMultiplexer: its generator runs on between epochs."""
    sharding = scene.sharding
    sharders = scene.flow.nearest_after(
        lambda step: step.role is Role.SHARD and step in sharding.divides, through=keeps_order
    )
    return {
        step: sharder
        for step, sharder in sharders.items()
        if step.is_a(iter_pipes.SampleMultiplexer) and len(step.inputs) > 1
        if sharding.divides[sharder] & sharding.replicated[step]
    }
