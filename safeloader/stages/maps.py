"""Stages that change, drop or expand each item."""

from safeloader.stages.spec import Role, Spec, same
from safeloader.upstream import internals
from safeloader.upstream.api import iter_pipes, map_pipes

SPECS = (
    Spec(iter_pipes.Mapper, "map", Role.TRANSFORM, same, function="fn", node="map"),
    Spec(map_pipes.Mapper, "map", Role.TRANSFORM, same, function="fn"),
    Spec(
        iter_pipes.ThreadPoolMapper,
        "threadpool_map",
        Role.TRANSFORM,
        same,
        function="fn",
        node="threadpool_map",
    ),
    Spec(iter_pipes.Filter, "filter", Role.FILTER, function="filter_fn", node="filter"),
    Spec(iter_pipes.FlatMapper, "flatmap", Role.EXPAND, function="fn", node="flatmap"),
    Spec(iter_pipes.BatchMapper, "map_batches", Role.EXPAND, read_ahead="batch_size"),
    Spec(iter_pipes.BatchAsyncMapper, "async_map_batches", Role.TRANSFORM),
    Spec(internals.AsyncBatchMapper, "async_map_batches", Role.TRANSFORM, same, within_batches=True),
    Spec(iter_pipes.Dropper, "drop", Role.TRANSFORM, same, node="plain"),
    Spec(iter_pipes.Slicer, "slice", Role.TRANSFORM, same, node="plain"),
    Spec(iter_pipes.Flattener, "flatten", Role.TRANSFORM, same, node="plain"),
    Spec(iter_pipes.Enumerator, "enumerate", Role.NUMBER, same, ignores_content=True, node="enumerate"),
    Spec(iter_pipes.IndexAdder, "add_index", Role.NUMBER, same),
)
