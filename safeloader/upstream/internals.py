"""The private stages, helpers and attributes of upstream that show what the user wrote and has read."""

from __future__ import annotations

import gc
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data.datapipes import datapipe as torch_datapipe
from torch.utils.data.datapipes.iter import combining as torch_combining

from safeloader.upstream.api import DataPipe

from torchdata.datapipes.iter.util import cacheholder, combining, dataframemaker

CacheFulfiller: Any = cacheholder._FulfilledPromisesIterDataPipe
CacheListReader: Any = cacheholder._ExtractFilesFromList
CacheMemoryCell: Any = cacheholder._MemoryCellIterDataPipe
CacheWaiter: Any = cacheholder._WaitPendingCacheItemIterDataPipe

# The functions that upstream gives to the `map` stages that it adds by itself.
CACHE_READERS = (cacheholder._read_bytes, cacheholder._read_str)
DATAFRAME_MAKER = dataframemaker._construct_dataframe
INDEX_DROPPER = combining._drop_index


def fork_copies(container: DataPipe) -> bool:
    return vars(container)["copy_fn"] is not torch_combining._no_op


def items_yielded(pipe: DataPipe) -> int:
    """In the latest pass; but in all passes together for a child of `fork`, `demux` or `unzip`."""
    return int(vars(pipe).get("_number_of_samples_yielded", 0))


def is_loaded_map(pipe: DataPipe) -> bool:
    """Whether a `to_map_datapipe` has read its source."""
    return vars(pipe).get("_map") is not None


def has_live_iterator(pipe: DataPipe) -> bool:
    """Whether a pass over `pipe` is suspended. This searches the heap, so ask last."""
    for holder in gc.get_referrers(pipe):
        # Up to Python 3.10 a generator's variables belong to its frame.
        frame = holder.gi_frame if type(holder) is GeneratorType else holder
        if type(frame) is not FrameType or frame.f_code.co_name != "wrap_generator":
            continue
        if frame.f_locals.get("iterator_id", -1) == vars(pipe).get("_valid_iterator_id"):
            return True
    return False


def unwrapped_dataset(dataset: Any) -> Any:
    """The DataPipe that torch's DataLoader was given, or else the dataset as it is."""
    wrapped = isinstance(dataset, torch_datapipe._DataPipeSerializationWrapper)
    return dataset._datapipe if wrapped else dataset


def unsharded_pipe(loader: Any) -> Any:
    """A DataLoader2's pipe after its adapters, and before its reading service."""
    return loader._datapipe_before_reading_service_adapt
