"""Upstream's public names, for the rest of the package and for users."""

from typing import Any, TypeAlias

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.dataloader2 import (
    CheckpointableReadingServiceInterface,
    DataLoader2,
    DataLoader2Iterator,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    PauseIteration,
    ReadingServiceInterface,
    SequentialReadingService,
)
from torchdata.dataloader2.adapter import Adapter, CacheTimeout, Shuffle
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.utils import WorkerInfo
from torchdata.datapipes import iter as iter_pipes
from torchdata.datapipes import map as map_pipes

DataPipe: TypeAlias = "IterDataPipe[Any] | MapDataPipe[Any]"
DATAPIPE_TYPES = (IterDataPipe, MapDataPipe)

__all__ = [
    "DATAPIPE_TYPES",
    "SHARDING_PRIORITIES",
    "Adapter",
    "CacheTimeout",
    "CheckpointableReadingServiceInterface",
    "DataLoader2",
    "DataLoader2Iterator",
    "DataPipe",
    "DistributedReadingService",
    "InProcessReadingService",
    "IterDataPipe",
    "MapDataPipe",
    "MultiProcessingReadingService",
    "PauseIteration",
    "ReadingServiceInterface",
    "SeedGenerator",
    "SequentialReadingService",
    "Shuffle",
    "WorkerInfo",
    "iter_pipes",
    "map_pipes",
]
