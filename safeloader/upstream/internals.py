"""The private stages, helpers and attributes of upstream that show what the user wrote and has read."""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data.datapipes import datapipe as torch_datapipe
from torch.utils.data.datapipes.iter import combining as torch_combining

from safeloader.upstream.api import DataPipe

from torchdata.datapipes.iter.transform import callable as transforms
from torchdata.datapipes.iter.util import (
    cacheholder,
    combining,
    dataframemaker,
    plain_text_reader,
    randomsplitter,
)
from torchdata.datapipes.map.util import unzipper

Child: Any = torch_combining._ChildDataPipe
ForkContainer: Any = torch_combining._ForkerIterDataPipe
DemuxContainer: Any = torch_combining._DemultiplexerIterDataPipe
RoundRobinContainer: Any = combining._RoundRobinDemultiplexerIterDataPipe
UnzipContainer: Any = combining._UnZipperIterDataPipe
MapUnzipChild: Any = unzipper._UnZipperMapDataPipe
SplitContainer: Any = randomsplitter._RandomSplitterIterDataPipe
SplitChild: Any = randomsplitter.SplitterIterator
AsyncBatchMapper: Any = transforms._BatchAsyncMapperIterDataPipe
CSVBaseParser: Any = plain_text_reader._CSVBaseParserIterDataPipe
CacheFulfiller: Any = cacheholder._FulfilledPromisesIterDataPipe
CacheListReader: Any = cacheholder._ExtractFilesFromList
CacheMemoryCell: Any = cacheholder._MemoryCellIterDataPipe
CacheWaiter: Any = cacheholder._WaitPendingCacheItemIterDataPipe

# torch's prototype for dataframes, abstract bases and the services' plumbing. They run as opaque stages.
_UNMODELLED = {
    "torch.utils.data.datapipes.dataframe.dataframes": "DataFrameTracedOps DataFrameTracer",
    "torch.utils.data.datapipes.dataframe.datapipes": """ConcatDataFramesPipe DataFramesAsTuplesPipe
        ExampleAggregateAsDataFrames FilterDataFramesPipe PerRowDataFramesPipe ShuffleDataFramesPipe""",
    "torch.utils.data.datapipes.datapipe": """DFIterDataPipe _IterDataPipeSerializationWrapper
        _MapDataPipeSerializationWrapper""",
    "torch.utils.data.datapipes.iter.sharding": "_ShardingIterDataPipe",
    "torchdata.dataloader2.communication.iter": "NonBlocking QueueWrapper _IterateQueueDataPipes",
    "torchdata.dataloader2.communication.map": "NonBlockingMap QueueWrapperForMap",
    "torchdata.dataloader2.utils.dispatch": "_DummyIterDataPipe",
}
UNMODELLED: list[type] = [
    cls
    for module, names in _UNMODELLED.items()
    for name in names.split()
    if (cls := getattr(sys.modules.get(module), name, None))
]

# The functions that upstream gives to the stages that it adds by itself.
CACHE_READERS = (cacheholder._read_bytes, cacheholder._read_str)
DATAFRAME_MAKER = dataframemaker._construct_dataframe
INDEX_DROPPER = combining._drop_index
NO_OP = transforms._no_op_fn


def fork_copies(container: DataPipe) -> bool:
    return vars(container)["copy_fn"] is not torch_combining._no_op


def items_yielded(pipe: DataPipe) -> int:
    """In the latest pass; but in all passes together for a child of `fork`, `demux` or `unzip`."""
    return int(vars(pipe).get("_number_of_samples_yielded", 0))


def is_loaded_map(pipe: DataPipe) -> bool:
    """Whether a `to_map_datapipe` has read its source."""
    return vars(pipe).get("_map") is not None


def unwrapped_dataset(dataset: Any) -> Any:
    """The DataPipe that torch's DataLoader was given, or else the dataset as it is."""
    wrapped = isinstance(dataset, torch_datapipe._DataPipeSerializationWrapper)
    return dataset._datapipe if wrapped else dataset


def unsharded_pipe(loader: Any) -> Any:
    """A DataLoader2's pipe after its adapters, and before its reading service."""
    return loader._datapipe_before_reading_service_adapt
