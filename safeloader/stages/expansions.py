"""The calls that upstream expands into a row of stages, so that we can show them as the user wrote them."""

from typing import Any, NamedTuple

from safeloader.stages.spec import Role
from safeloader.upstream import internals
from safeloader.upstream.api import iter_pipes


class Expansion(NamedTuple):
    """One row of stages, and the call that makes it."""

    name: str
    role: Role
    classes: tuple[type, ...]
    principal: int = -1  # The stage that holds the call's arguments.
    function: Any = None  # A function of upstream's own that one of the stages must have.


_WRAP, _BATCH, _MAP = iter_pipes.IterableWrapper, iter_pipes.Batcher, iter_pipes.Mapper
_MIX = (_BATCH, iter_pipes.InBatchShuffler, iter_pipes.UnBatcher)
_SORT = (_BATCH, _MAP, iter_pipes.UnBatcher)
_ASYNC = (_BATCH, internals.AsyncBatchMapper)
_FLAT_ASYNC = (*_ASYNC, iter_pipes.FlatMapper)

# The first that fits counts.
EXPANSIONS = (
    Expansion("FileLister", Role.SOURCE, (_WRAP, iter_pipes.FileLister)),
    Expansion("list_files", Role.EXPAND, (iter_pipes.FileLister,)),
    Expansion("FSSpecFileLister", Role.SOURCE, (_WRAP, iter_pipes.FSSpecFileLister)),
    Expansion("IoPathFileLister", Role.SOURCE, (_WRAP, iter_pipes.IoPathFileLister)),
    Expansion("max_token_bucketize", Role.BATCH, (_MAP, iter_pipes.Filter, iter_pipes.MaxTokenBucketizer)),
    Expansion("round_robin_demux", Role.DEMUX, (iter_pipes.Enumerator, internals.RoundRobinContainer)),
    Expansion("round_robin_demux", Role.BRANCH, (internals.Child, _MAP), 0, internals.INDEX_DROPPER),
    Expansion("dataframe", Role.BATCH, (_BATCH, _MAP), 0, internals.DATAFRAME_MAKER),
    Expansion(
        "async_map_batches", Role.TRANSFORM, (*_FLAT_ASYNC, iter_pipes.LengthSetter), 1, internals.NO_OP
    ),
    Expansion("async_map_batches", Role.TRANSFORM, _FLAT_ASYNC, 1, internals.NO_OP),
    Expansion("async_map_batches", Role.BATCH, _ASYNC, 1),
    # With use_in_batch_shuffle=False it may begin with a plain shuffle, which stays a step of its own.
    Expansion("bucketbatch", Role.BATCH, (*_MIX, *_SORT, _BATCH, *_MIX), 6),
    Expansion("bucketbatch", Role.BATCH, (*_SORT, _BATCH, *_MIX), 3),
    Expansion("bucketbatch", Role.BATCH, (*_SORT, _BATCH, iter_pipes.Shuffler), 3),
    Expansion("bucketbatch", Role.BATCH, (*_MIX, _BATCH), 3),
)
