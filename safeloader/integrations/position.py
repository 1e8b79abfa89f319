"""What frameworks need of a loader: its position without the pipe, and whether it can evaluate."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch.utils.data import DistributedSampler

from safeloader.datasets.handles import parts
from safeloader.datasets.indexed import SamplerIndices
from safeloader.errors import ConfigError
from safeloader.graph.plan import Plan
from safeloader.loader import SafeDataLoader2
from safeloader.services.length import epoch_length
from safeloader.services.topology import as_streams

KEY = "safeloader"


class LoaderState:
    """Stands for a loader wherever a framework calls `state_dict()`, and leaves the pipe out.

    accelerator.register_for_checkpointing(LoaderState(loader))
    """

    def __init__(self, loader: SafeDataLoader2[Any]) -> None:
        if not isinstance(loader, SafeDataLoader2):
            raise ConfigError(f"LoaderState takes a SafeDataLoader2, not a {type(loader).__name__}.")
        self.loader = loader

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict(include_datapipe=False)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    @property
    def epoch(self) -> int:
        """The number of the epoch that a loop over the loader reads first, on a new or a loaded loader."""
        position = self.state_dict()[KEY]
        return max(int(position["epoch"]) + bool(position["finished"]), 0)


def ranks_of(loader: SafeDataLoader2[Any]) -> int:
    """How many ranks share the loader's data now."""
    return loader._coordinator.template(loader).topology().ranks


def resumed_length(done: int, length: int, ranks_then: int, ranks_now: int) -> int:
    """The steps of an epoch that had `length` of them, if other ranks take over after `done`."""
    return done + (length - done) * ranks_then // ranks_now


def plan_of(loader: SafeDataLoader2[Any]) -> Plan:
    template = loader._coordinator.template(loader)
    return Plan(template.pipe, as_streams(template.topology(), loader._options.num_streams))


def why_inexact_evaluation(loader: SafeDataLoader2[Any]) -> str | None:
    """The cause and the fix, if an evaluation on all ranks may not count each sample once."""
    plan, options, ranks = plan_of(loader), loader._options, ranks_of(loader)
    samplers = (
        parts(stage.pipe.handle) for stage in plan.graph.stages if isinstance(stage.pipe, SamplerIndices)
    )
    for _, each in chain.from_iterable(samplers):
        if isinstance(each, DistributedSampler) and each.total_size != len(each.dataset):  # type: ignore[arg-type]
            return (
                "A DistributedSampler repeats or drops samples to make the ranks even, so an evaluation "
                'would not count each once. Leave it out, and give the loader uneven_ranks="keep".'
            )
    if any(finding.rule == "ranks-not-sharded" for finding in loader.report.findings):
        return (
            "Every rank reads all of the data, so an evaluation would count each sample once for each rank. "
            'Give the loader a DistributedReadingService and uneven_ranks="keep".'
        )
    if ranks == 1 or options.uneven_ranks in ("keep", "error") or options.epoch_length is not None:
        return None
    with contextlib.suppress(TypeError):  # Ranks in step leave nothing out if the batches divide evenly.
        readers = range(plan.topology.ranks)  # One under `num_streams`.
        shares = [epoch_length(plan.graph, plan.topology, rank, lockstep=False) for rank in readers]
        if sum(shares) == ranks * len(loader):
            return None
    return (
        f'With uneven_ranks="{options.uneven_ranks}" on {ranks} ranks, an evaluation could leave out the '
        'last samples. Give the loader uneven_ranks="keep", and no num_streams.'
    )
