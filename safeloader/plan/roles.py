"""What each stage does to the items that pass through it."""

from __future__ import annotations

import inspect
from enum import Enum
from typing import Any

from safeloader.plan.lengths import behaves_as
from safeloader.upstream import internals, stages
from safeloader.upstream.api import DataPipe, iter_pipes, map_pipes


class Role(Enum):
    SOURCE = "yields items of its own"
    PASS = "hands on every item as it is"
    TRANSFORM = "makes one item of each item"
    NUMBER = "gives each item its position"
    FILTER = "drops items by their content"
    LIMIT = "stops after a count"
    EXPAND = "makes any number of items of each item"
    GROUP = "makes one sample of several items"
    SHUFFLE = "changes the order at random"
    SHARD = "keeps this replica's share"
    DISPATCH = "deals items from one process to the workers"
    BATCH = "gathers samples into batches"
    UNBATCH = "takes batches apart"
    COLLATE = "turns a batch into tensors"
    CYCLE = "reads its input again and again"
    CACHE = "replays its first pass"
    INDEX = "reads all its input into a table"
    CONCAT = "reads its inputs one after the other"
    ZIP = "pairs its inputs by position"
    INTERLEAVE = "takes turns among its inputs"
    LOOKUP = "pairs its first input with another by key"
    FORK = "gives every item, or a column of it, to each child"
    DEMUX = "gives each item to one child"
    SPLIT = "assigns items to parts by position and seed"
    BRANCH = "is one child of a fork, demux or split"
    UNKNOWN = "runs code that the linter cannot see into"


_ITER_STAGES = {
    Role.SOURCE: "HuggingFaceHubReader IterableWrapper",
    Role.PASS: "FullSync HashChecker LengthSetter MapToIterConverter OnDiskCacheHolder PinMemory Prefetcher",
    Role.TRANSFORM: """AISFileLoader BatchAsyncMapper Bz2FileLoader Decompressor Dropper EndOnDiskCacheHolder
        Extractor FSSpecFileOpener FSSpecSaver FileOpener Flattener GDriveReader HttpReader IoPathFileOpener
        IoPathSaver JsonParser Mapper OnlineReader RoutedDecoder S3FileLoader Saver Slicer ThreadPoolMapper
        XzFileLoader""",
    Role.NUMBER: "Enumerator IndexAdder",
    Role.FILTER: "Filter",
    Role.LIMIT: "Header",
    Role.EXPAND: """AISFileLister BatchMapper CSVDictParser CSVParser FSSpecFileLister FileLister FlatMapper
        IoPathFileLister LineReader ParquetDataFrameLoader RarArchiveLoader Repeater S3FileLister Sampler
        ShardExpander ShuffledFlatMapper StreamReader TFRecordLoader TarArchiveLoader ZipArchiveLoader""",
    Role.GROUP: "Grouper ParagraphAggregator WebDataset",
    Role.SHUFFLE: "InBatchShuffler Shuffler",
    Role.SHARD: "ShardingFilter",
    Role.DISPATCH: "ShardingRoundRobinDispatcher",
    Role.BATCH: "Batcher BucketBatcher DataFrameMaker MaxTokenBucketizer",
    Role.UNBATCH: "UnBatcher",
    Role.COLLATE: "Collator Rows2Columnar",
    Role.CYCLE: "Cycler",
    Role.CACHE: "InMemoryCacheHolder",
    Role.CONCAT: "Concater",
    Role.ZIP: "Zipper ZipperLongest",
    Role.INTERLEAVE: "Multiplexer MultiplexerLongest SampleMultiplexer",
    Role.LOOKUP: "IterKeyZipper MapKeyZipper",
    Role.FORK: "Forker UnZipper",
    Role.DEMUX: "Demultiplexer RoundRobinDemultiplexer",
    Role.SPLIT: "RandomSplitter",
}
_MAP_STAGES = {
    Role.SOURCE: "SequenceWrapper",
    Role.PASS: "InMemoryCacheHolder",
    Role.TRANSFORM: "Mapper UnZipper",
    Role.SHUFFLE: "Shuffler",
    Role.BATCH: "Batcher",
    Role.INDEX: "IterToMapConverter",
    Role.CONCAT: "Concater",
    Role.ZIP: "Zipper",
}
ROLES: dict[type, Role] = {
    **{
        getattr(module, name): role
        for module, table in ((iter_pipes, _ITER_STAGES), (map_pipes, _MAP_STAGES))
        for role, names in table.items()
        for name in names.split()
    },
    internals.CacheFulfiller: Role.PASS,
    internals.CacheListReader: Role.EXPAND,
    internals.CacheMemoryCell: Role.PASS,
    internals.CacheWaiter: Role.PASS,
    stages.AsyncBatchMapper: Role.TRANSFORM,
    stages.Child: Role.BRANCH,
    stages.DemuxContainer: Role.DEMUX,
    stages.ForkContainer: Role.FORK,
    stages.MapUnzipChild: Role.TRANSFORM,
    stages.SplitChild: Role.BRANCH,
    stages.SplitContainer: Role.SPLIT,
}


def role_of(pipe: DataPipe) -> Role:
    """A subclass has its base's role. A stage of the user's is known by the methods that services call."""
    if has_method(pipe, "apply_sharding"):
        return Role.SHARD
    if stages.flattens_only(pipe):
        return Role.UNBATCH
    inherited = next((ROLES[base] for base in type(pipe).__mro__ if base in ROLES), None)
    if inherited is Role.DISPATCH and type(pipe) not in ROLES:
        return Role.PASS  # Services look for the dispatcher by its exact type.
    if inherited is None and has_method(pipe, "set_shuffle") and has_method(pipe, "set_seed"):
        return Role.SHUFFLE
    return inherited or Role.UNKNOWN


def is_opaque(pipe: DataPipe) -> bool:
    """Whether code that we do not know decides which items this stage yields."""
    known = behaves_as(type(pipe))
    return known is None or not any(base in ROLES for base in known.__mro__)


def has_method(pipe: Any, name: str) -> bool:
    """Found without running a `__getattr__`."""
    return any(inspect.isfunction(vars(base).get(name)) for base in type(pipe).__mro__)
