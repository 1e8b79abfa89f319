"""Stages that change, drop or expand each item."""

from functools import partial

from safeloader.stages.spec import Role, Spec, same
from safeloader.upstream import internals
from safeloader.upstream.api import iter_pipes, map_pipes

_map = partial(Spec, role=Role.TRANSFORM, length=same)

SPECS = (
    _map(iter_pipes.Mapper, "map", function="fn", node="map"),
    _map(map_pipes.Mapper, "map", function="fn"),
    _map(iter_pipes.ThreadPoolMapper, "threadpool_map", function="fn", node="threadpool_map"),
    Spec(iter_pipes.Filter, "filter", Role.FILTER, function="filter_fn", node="filter"),
    Spec(iter_pipes.FlatMapper, "flatmap", Role.EXPAND, function="fn", node="flatmap"),
    Spec(iter_pipes.BatchMapper, "map_batches", Role.EXPAND, read_ahead="batch_size"),
    Spec(iter_pipes.BatchAsyncMapper, "async_map_batches", Role.TRANSFORM),
    _map(internals.AsyncBatchMapper, "async_map_batches", within_batches=True),
    _map(iter_pipes.Dropper, "drop", node="plain"),
    _map(iter_pipes.Slicer, "slice", node="plain"),
    _map(iter_pipes.Flattener, "flatten", node="plain"),
    Spec(iter_pipes.Enumerator, "enumerate", Role.NUMBER, same, ignores_content=True, node="enumerate"),
    Spec(iter_pipes.IndexAdder, "add_index", Role.NUMBER, same),
)
