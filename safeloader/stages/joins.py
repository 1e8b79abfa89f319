"""Stages with several inputs or several children."""

from functools import partial

from safeloader.stages.spec import Role, Spec, same
from safeloader.upstream import internals
from safeloader.upstream.api import iter_pipes, map_pipes

_join = partial(Spec, ignores_content=True)

SPECS = (
    _join(iter_pipes.Concater, "concat", Role.CONCAT, lambda _, n: sum(n), node="concat"),
    _join(map_pipes.Concater, "concat", Role.CONCAT, lambda _, n: sum(n)),
    _join(iter_pipes.Zipper, "zip", Role.ZIP, lambda _, n: min(n), ends_with_shortest=True, node="zip"),
    Spec(map_pipes.Zipper, "zip", Role.ZIP, lambda _, n: min(n)),
    _join(iter_pipes.ZipperLongest, "zip_longest", Role.ZIP, lambda _, n: max(n)),
    _join(
        iter_pipes.Multiplexer,
        "mux",
        Role.INTERLEAVE,
        lambda _, n: min(n) * len(n),
        ends_with_shortest=True,
        node="mux",
    ),
    _join(iter_pipes.MultiplexerLongest, "mux_longest", Role.INTERLEAVE, lambda _, n: sum(n)),
    _join(
        iter_pipes.SampleMultiplexer,
        "SampleMultiplexer",
        Role.INTERLEAVE,
        lambda _, n: sum(n),
        mixes_at_random=True,
        renamed_arguments=lambda pipe: {"weights": [weight for _, weight in pipe.pipes_and_weights]},
        node="mixture",
    ),
    Spec(iter_pipes.IterKeyZipper, "zip_with_iter", Role.LOOKUP, same),
    Spec(iter_pipes.MapKeyZipper, "zip_with_map", Role.LOOKUP, same),
    # Each of these calls makes one private container, and a child of it for each output.
    Spec(iter_pipes.Forker, "fork", Role.FORK),
    Spec(iter_pipes.UnZipper, "unzip", Role.FORK),
    Spec(iter_pipes.Demultiplexer, "demux", Role.DEMUX),
    Spec(iter_pipes.RoundRobinDemultiplexer, "round_robin_demux", Role.DEMUX),
    Spec(iter_pipes.RandomSplitter, "random_split", Role.SPLIT),
    Spec(map_pipes.UnZipper, "unzip", Role.TRANSFORM),
    Spec(internals.ForkContainer, "fork", Role.FORK, same, ignores_content=True),
    Spec(internals.UnzipContainer, "unzip", Role.FORK, same),
    Spec(internals.DemuxContainer, "demux", Role.DEMUX),
    Spec(internals.RoundRobinContainer, "round_robin_demux", Role.DEMUX, same, deals_in_turn=True),
    Spec(
        internals.SplitContainer,
        "random_split",
        Role.SPLIT,
        same,
        renamed_arguments=lambda pipe: {"weights": pipe.norm_weights, "keys": pipe.keys},
    ),
    Spec(internals.Child, "child", Role.BRANCH),  # `spec_of` gives it its container's name.
    Spec(internals.SplitChild, "random_split", Role.BRANCH),
    Spec(internals.MapUnzipChild, "unzip", Role.TRANSFORM, same),
)
