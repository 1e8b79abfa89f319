"""Stages that yield items from memory, and the conversions between map-style and iterable pipes."""

from safeloader.stages.spec import Role, Spec, unknown
from safeloader.upstream.api import iter_pipes, map_pipes

SPECS = (
    Spec(iter_pipes.IterableWrapper, "IterableWrapper", Role.SOURCE, data="iterable", node="wrapped"),
    Spec(map_pipes.SequenceWrapper, "SequenceWrapper", Role.SOURCE, data="sequence"),
    Spec(iter_pipes.HuggingFaceHubReader, "HuggingFaceHubReader", Role.SOURCE, requires="datasets"),
    Spec(iter_pipes.MapToIterConverter, "to_iter_datapipe", Role.PASS, node="lookup"),
    Spec(map_pipes.IterToMapConverter, "to_map_datapipe", Role.INDEX, unknown),
    Spec(iter_pipes.Sampler, "Sampler", Role.EXPAND),
)
