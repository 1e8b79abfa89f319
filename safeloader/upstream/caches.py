"""Find the settings of an `on_disk_cache` in the stages that `end_caching` builds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from safeloader.upstream.api import DataPipe, iter_pipes
from safeloader.upstream.internals import CacheFulfiller, CacheWaiter


@dataclass(frozen=True)
class CacheParts:
    source: DataPipe  # What `on_disk_cache` was called on.
    cell: DataPipe  # What the stage `on_disk_cache` reads.
    last: DataPipe  # It gives the `(path, data)` pairs to save.
    key_of: Callable[[Any], Any]
    hashes: Mapping[str, str] | None
    hash_type: str
    extra_check: Callable[[str], bool] | None
    mode: str
    timeout: float

    def is_start(self, pipe: Any) -> bool:
        return isinstance(pipe, iter_pipes.OnDiskCacheHolder) and pipe.source_datapipe is self.cell


def cache_parts(pipe: Any) -> CacheParts | None:
    """None unless `pipe` is what `end_caching` returned, which is `saved.concat(cached).concat(listed)`."""
    if (inner := _two_of(pipe)[0]) is None:
        return None
    fulfiller, waiter = _two_of(inner)
    if not isinstance(fulfiller, CacheFulfiller) or not isinstance(waiter, CacheWaiter):
        return None
    try:
        saver, cell = fulfiller.source_datapipe, fulfiller.memory_cell_dp
        demux = cell.source_datapipe.main_datapipe
        settings = demux.classifier_fn.keywords
        names = "filepath_fn", "hash_dict", "hash_type", "extra_check_fn"
        key_of, hashes, hash_type, extra_check = (settings[name] for name in names)
        ends = demux.main_datapipe, cell, saver.source_datapipe
        return CacheParts(*ends, key_of, hashes, hash_type, extra_check, saver.mode, waiter.timeout)
    except AttributeError:  # A service has put one of its own stages in there.
        return None


def _two_of(pipe: Any) -> tuple[Any, Any]:
    inputs: Any = pipe.datapipes if iter_pipes.Concater in type(pipe).__mro__ else ()
    return (inputs[0], inputs[1]) if len(inputs) == 2 else (None, None)
