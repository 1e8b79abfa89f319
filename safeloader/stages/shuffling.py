"""Stages that change the order at random."""

from functools import partial

from safeloader.stages.spec import Role, Spec, same, unknown
from safeloader.upstream.api import iter_pipes, map_pipes
from safeloader.upstream.stages import is_shuffling

_shuffler = partial(
    Spec, self_seeding=True, renamed_arguments=lambda pipe: {} if is_shuffling(pipe) else {"enabled": False}
)

SPECS = (
    _shuffler(
        iter_pipes.Shuffler,
        "shuffle",
        Role.SHUFFLE,
        same,
        read_ahead="buffer_size",
        ignores_content=True,
        node="shuffle",
    ),
    _shuffler(
        map_pipes.Shuffler,
        "shuffle",
        Role.SHUFFLE,
        stated_length=lambda pipe: len(pipe.indices),
        node="shuffled_lookup",
    ),
    _shuffler(
        iter_pipes.InBatchShuffler,
        "in_batch_shuffle",
        Role.SHUFFLE,
        same,
        within_batches=True,
        node="shuffle_within",
    ),
    _shuffler(
        iter_pipes.ShuffledFlatMapper, "shuffled_flatmap", Role.EXPAND, unknown, read_ahead="buffer_size"
    ),
)
