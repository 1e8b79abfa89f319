"""Stages that change the order at random."""

from functools import partial

from safeloader.stages.spec import Role, Spec, same, unknown
from safeloader.upstream.api import iter_pipes, map_pipes
from safeloader.upstream.stages import is_shuffling

_shuffler = partial(
    Spec,
    role=Role.SHUFFLE,
    self_seeding=True,
    renamed_arguments=lambda pipe: {} if is_shuffling(pipe) else {"enabled": False},
)
_buffered = partial(_shuffler, read_ahead="buffer_size")

SPECS = (
    _buffered(iter_pipes.Shuffler, "shuffle", length=same, ignores_content=True, node="shuffle"),
    _buffered(iter_pipes.ShuffledFlatMapper, "shuffled_flatmap", role=Role.EXPAND, length=unknown),
    _shuffler(
        map_pipes.Shuffler, "shuffle", stated_length=lambda dp: len(dp.indices), node="shuffled_lookup"
    ),
    _shuffler(
        iter_pipes.InBatchShuffler,
        "in_batch_shuffle",
        length=same,
        within_batches=True,
        node="shuffle_within",
    ),
)
