"""What is particular to Hugging Face's streaming datasets. The library is never imported here."""

from __future__ import annotations

import sys
from typing import Any


def is_streaming(dataset: Any) -> bool:
    cls = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return cls is not None and isinstance(dataset, cls)


def saves_its_position(dataset: Any) -> bool:
    """False if it has a shuffle buffer: its state leaves the buffer out, so a load would lose samples."""
    pending = [vars(dataset).get("_ex_iterable")]
    while pending:
        step = pending.pop()
        if step is None or hasattr(step, "buffer_size"):
            return False
        pending += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return True


def split_among(dataset: Any) -> int:
    """The number of ranks that `split_dataset_by_node` has divided it among."""
    return int(getattr(vars(dataset).get("_distributed"), "world_size", 1))


def view_of(dataset: Any, replicas: int) -> Any:
    """A dataset over the same files for one pass, in smaller shards if there are too few and it can.

    The original keeps its epoch in memory that forked workers share, and keeps a loaded state for ever.
    """
    if dataset.num_shards < replicas and hasattr(dataset, "reshard"):
        return dataset.reshard()
    return dataset.shard(1, 0)
