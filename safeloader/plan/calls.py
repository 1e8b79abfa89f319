"""Find the calls that the user wrote, where upstream expands one call into several stages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safeloader.plan.model import Graph, Stage
from safeloader.stages import Role
from safeloader.upstream import internals, stages
from safeloader.upstream.api import iter_pipes

DEFAULT_SHUFFLE_BUFFER = 10000  # A shuffle with this buffer is taken to be the user's own.
_BATCH, _MAP, _SHUFFLE = iter_pipes.Batcher, iter_pipes.Mapper, iter_pipes.Shuffler
_MIX = (_BATCH, iter_pipes.InBatchShuffler, iter_pipes.UnBatcher)
_SORT = (_BATCH, _MAP, iter_pipes.UnBatcher)
# Each shape of bucketbatch, longest first, and where in it the real batches are made. Its one other shape,
# shuffle > batch, cannot be told from those two calls.
_BUCKET_SHAPES = (
    ((*_MIX, *_SORT, _BATCH, *_MIX), 6),
    ((*_SORT, _BATCH, *_MIX), 3),
    ((_SHUFFLE, *_SORT, _BATCH, _SHUFFLE), 4),
    ((*_SORT, _BATCH, _SHUFFLE), 3),
    ((*_MIX, _BATCH), 3),
)
_LISTERS = (iter_pipes.FileLister, iter_pipes.FSSpecFileLister, iter_pipes.IoPathFileLister)


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    role: Role
    principal: Stage  # The stage that holds the call's arguments.
    members: tuple[Stage, ...]  # The first takes the call's inputs, and the last gives its output.


def calls_in(graph: Graph) -> list[Call]:
    """Every stage is in one call, and every call comes after those that it reads."""
    taken: set[Stage] = set()
    calls = []
    for stage in reversed(graph.stages):
        if stage not in taken:
            single = Call(_own_name(stage), stage.spec.role, stage, (stage,))
            call = next(_expansions_ending_at(stage, graph), single)
            taken.update(call.members)
            calls.append(call)
    return calls[::-1]


def _own_name(stage: Stage) -> str:
    return "list_files" if type(stage.pipe) is iter_pipes.FileLister else stage.name


def _expansions_ending_at(last: Stage, graph: Graph) -> Iterator[Call]:
    def run(*classes: type) -> tuple[Stage, ...]:
        return _run_of(last, classes, graph)

    kind = type(last.pipe)
    if kind in _LISTERS and (found := run(iter_pipes.IterableWrapper, kind)):
        yield Call(kind.__name__.removesuffix("IterDataPipe"), Role.SOURCE, last, found)
    if found := run(_MAP, iter_pipes.Filter, iter_pipes.MaxTokenBucketizer):
        yield Call(last.name, Role.BATCH, last, found)
    if found := run(iter_pipes.Enumerator, internals.RoundRobinContainer):
        yield Call(last.name, Role.DEMUX, last, found)
    if (found := run(internals.Child, _MAP)) and _function_of(last) is internals.INDEX_DROPPER:
        yield Call(found[0].name, Role.BRANCH, found[0], found)
    if (found := run(_BATCH, _MAP)) and _function_of(last) is internals.DATAFRAME_MAKER:
        yield Call("dataframe", Role.BATCH, found[0], found)
    for tail in ((iter_pipes.FlatMapper, iter_pipes.LengthSetter), (iter_pipes.FlatMapper,), ()):
        found = run(_BATCH, internals.AsyncBatchMapper, *tail)
        if found and (not tail or stages.flattens_only(found[2].pipe)):
            yield Call(found[1].name, Role.TRANSFORM if tail else Role.BATCH, found[1], found)
    for shape, place in _BUCKET_SHAPES:
        if (found := run(*shape)) and _sizes_fit_buckets(found, place):
            yield Call("bucketbatch", Role.BATCH, found[place], found)
    if kind is iter_pipes.OnDiskCacheHolder and last.inputs:
        below = _line_from(last.inputs[0], 3)
        if len(below) == 3 and stages.is_disk_cache_demux(below[2].pipe):
            yield Call(last.name, Role.PASS, last, (*below[::-1], last))
    if kind is iter_pipes.Concater:
        yield from _end_of_caching(last)


def _run_of(last: Stage, classes: tuple[type, ...], graph: Graph) -> tuple[Stage, ...]:
    """The stages up to `last`, if they are of just these classes and nothing else reads the inner ones."""
    if type(last.pipe) is not classes[-1]:
        return ()
    line = _line_from(last, len(classes))[::-1]
    fits = tuple(type(stage.pipe) for stage in line) == classes
    return tuple(line) if fits and all(len(graph.readers[stage]) == 1 for stage in line[:-1]) else ()


def _line_from(stage: Stage, count: int) -> list[Stage]:
    line = [stage]
    while len(line) < count and line[-1].inputs:
        line.append(line[-1].inputs[0])
    return line


def _function_of(stage: Stage) -> Any:
    function = vars(stage.pipe).get("fn")
    return function.func if type(function).__name__ == "partial" else function  # type: ignore[union-attr]


def _sizes_fit_buckets(members: tuple[Stage, ...], place: int) -> bool:
    settings = [vars(stage.pipe) for stage in members]
    sizes = [each.get("batch_size") or each.get("buffer_size") for each in settings]
    pools = [size for size in sizes[:place] if size]
    if type(members[-1].pipe) is _SHUFFLE and sizes[-1] != pools[-1]:
        return False
    if type(members[0].pipe) is _SHUFFLE:
        pool, bucket = pools
        if pool == DEFAULT_SHUFFLE_BUFFER or pool <= bucket or pool % bucket:
            return False
    keeps_all = not any(each.get("drop_last") for each in settings[:place])
    return keeps_all and all(pool % settings[place]["batch_size"] == 0 for pool in pools)


def _end_of_caching(last: Stage) -> Iterator[Call]:
    """end_caching gives `saved.concat(cached).concat(extracted)`."""
    inner = last.inputs[0]
    if len(last.inputs) != 2 or len(inner.inputs) != 2:
        return
    fulfiller, cached = inner.inputs
    if type(fulfiller.pipe) is not internals.CacheFulfiller:
        return
    saving = _line_from(fulfiller, 2)
    for added in _line_from(saving[-1], 4)[1:]:
        reads = any(_function_of(added) is reader for reader in internals.CACHE_READERS)
        renames = type(added.pipe) is _MAP and vars(added.pipe)["input_col"] == 0
        if not (reads or renames or type(added.pipe) is iter_pipes.HashChecker):
            break
        saving.append(added)
        if reads:
            break
    members = (*saving[::-1], *_line_from(cached, 3), *_line_from(last.inputs[1], 5), inner, last)
    yield Call("end_caching", Role.TRANSFORM, fulfiller, members)
