"""The fast forms of built-in stages, by the names that their specs give in `node`."""

from safeloader.execution.node import Node
from safeloader.execution.nodes import (
    batching,
    control,
    files,
    joins,
    maps,
    own_code,
    prefetch,
    shuffling,
    sources,
    threads,
)

FORMS: dict[str, type[Node]] = {
    "plain": own_code.Plain,
    "wrapped": sources.Wrapped,
    "lookup": sources.Lookup,
    "shuffled_lookup": sources.ShuffledLookup,
    "map": maps.Map,
    "filter": maps.Filter,
    "flatmap": maps.FlatMap,
    "batch": batching.Batch,
    "unbatch": batching.Unbatch,
    "repeat": batching.Repeat,
    "shuffle": shuffling.Shuffle,
    "shuffle_within": shuffling.ShuffleWithin,
    "shard": control.Shard,
    "header": control.Header,
    "enumerate": control.Enumerate,
    "cycle": control.Cycle,
    "concat": joins.Concat,
    "zip": joins.Zip,
    "mux": joins.Mux,
    "mixture": joins.Mixture,
    "threadpool_map": threads.ThreadPoolMap,
    "prefetch": prefetch.Prefetch,
    **files.FORMS,
}


def register_form(name: str, form: type[Node]) -> None:
    """For a stage of our own, whose class is defined in a higher layer."""
    FORMS[name] = form
