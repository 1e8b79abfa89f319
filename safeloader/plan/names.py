"""What a user calls a stage."""

from __future__ import annotations

from functools import lru_cache

from safeloader.upstream import stages
from safeloader.upstream.api import DataPipe, iter_pipes

_SPECIAL = {
    iter_pipes.FileLister: "FileLister",
    iter_pipes.SampleMultiplexer: "SampleMultiplexer",
    stages.ForkContainer: "fork",
    stages.DemuxContainer: "demux",
    stages.RoundRobinContainer: "round_robin_demux",
    stages.UnzipContainer: "unzip",
    stages.MapUnzipChild: "unzip",
    stages.SplitContainer: "random_split",
    stages.SplitChild: "random_split",
    stages.AsyncBatchMapper: "async_map_batches",
}


def name_of(pipe: DataPipe) -> str:
    """The method that made the stage (`map`), or else its class (`IterableWrapper`)."""
    cls = type(pipe)
    if cls is stages.Child:
        return name_of(vars(pipe)["main_datapipe"])
    name = _SPECIAL.get(cls) or _functional_names(stages.registered_count()).get(cls)
    if name is None and stages.is_upstream(cls):
        return cls.__name__.removesuffix("IterDataPipe").removesuffix("MapDataPipe").lstrip("_")
    return name or cls.__name__


@lru_cache(maxsize=1)
def _functional_names(registered: int) -> dict[type, str]:
    """Keyed by how many names exist, because users register more at any time."""
    return stages.functional_names()
