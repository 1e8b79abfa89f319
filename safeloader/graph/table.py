"""The stage table: one `Spec` for each built-in class, by family, and how to look up that of any DataPipe.

To add a stage:

1. Give its class, the name that users call, its role, its length, and each other fact in spec.py that holds.
2. Name a private class in upstream/internals.py. If one call makes several stages, add them to `EXPANSIONS`.
3. To let a resume seek through it, set `node` to a key of `FORMS` in engine/nodes. "plain" is enough for a
   stage that holds nothing between two items.

Saved fingerprints contain `name` and `renamed_arguments`, so a change to either stops old states loading.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple

from safeloader.graph.spec import ENDLESS, Role, Spec, same, share_of, unknown
from safeloader.upstream import internals
from safeloader.upstream.api import DataPipe, iter_pipes, map_pipes
from safeloader.upstream.stages import flattens_only, is_shuffling, name_of_class

# Stages that yield items from memory, and the conversions between map-style and iterable pipes.

_SOURCES = (
    Spec(iter_pipes.IterableWrapper, "IterableWrapper", Role.SOURCE, data="iterable", node="wrapped"),
    Spec(map_pipes.SequenceWrapper, "SequenceWrapper", Role.SOURCE, data="sequence"),
    Spec(iter_pipes.HuggingFaceHubReader, "HuggingFaceHubReader", Role.SOURCE, requires="datasets"),
    Spec(iter_pipes.MapToIterConverter, "to_iter_datapipe", Role.PASS, node="lookup"),
    Spec(map_pipes.IterToMapConverter, "to_map_datapipe", Role.INDEX, unknown),
    Spec(iter_pipes.Sampler, "Sampler", Role.EXPAND),
)


# Stages that change, drop or expand each item.

_map = partial(Spec, role=Role.TRANSFORM, length=same)

_MAPS = (
    _map(iter_pipes.Mapper, "map", function="fn", node="map"),
    _map(map_pipes.Mapper, "map", function="fn"),
    _map(iter_pipes.ThreadPoolMapper, "threadpool_map", function="fn", node="threadpool_map"),
    Spec(iter_pipes.Filter, "filter", Role.FILTER, function="filter_fn", node="filter"),
    Spec(iter_pipes.FlatMapper, "flatmap", Role.EXPAND, function="fn", node="flatmap"),
    Spec(iter_pipes.BatchMapper, "map_batches", Role.EXPAND, read_ahead="batch_size"),
    Spec(iter_pipes.BatchAsyncMapper, "async_map_batches", Role.TRANSFORM),
    _map(internals.AsyncBatchMapper, "async_map_batches", within_batches=True),
    _map(iter_pipes.Dropper, "drop", node="plain"),
    _map(iter_pipes.Slicer, "slice", node="plain"),
    _map(iter_pipes.Flattener, "flatten", node="plain"),
    Spec(iter_pipes.Enumerator, "enumerate", Role.NUMBER, same, ignores_content=True, node="enumerate"),
    Spec(iter_pipes.IndexAdder, "add_index", Role.NUMBER, same),
)


# Stages that gather items into batches or groups, and take them apart.


def batches(pipe: Any, inputs: Sequence[Any]) -> Any:
    if inputs[0] == ENDLESS:
        return ENDLESS
    return inputs[0] // pipe.batch_size if pipe.drop_last else -(-inputs[0] // pipe.batch_size)


_BATCHING = (
    Spec(iter_pipes.Batcher, "batch", Role.BATCH, batches, ignores_content=True, node="batch"),
    Spec(map_pipes.Batcher, "batch", Role.BATCH, batches),
    Spec(iter_pipes.BucketBatcher, "bucketbatch", Role.BATCH),
    Spec(iter_pipes.MaxTokenBucketizer, "max_token_bucketize", Role.BATCH),
    Spec(iter_pipes.DataFrameMaker, "dataframe", Role.BATCH),
    Spec(iter_pipes.UnBatcher, "unbatch", Role.UNBATCH, node="unbatch"),
    Spec(iter_pipes.Collator, "collate", Role.COLLATE, same, function="fn", node="map"),
    Spec(iter_pipes.Rows2Columnar, "rows2columnar", Role.COLLATE, same, node="plain"),
    Spec(iter_pipes.ParagraphAggregator, "lines_to_paragraphs", Role.GROUP),
    Spec(iter_pipes.WebDataset, "webdataset", Role.GROUP, node="webdataset", wraps_items=True),
    Spec(
        iter_pipes.Grouper,
        "groupby",
        Role.GROUP,
        wraps_items=True,
        read_ahead="buffer_size",
        renamed_arguments=lambda pipe: {"buffer_size": pipe.max_buffer_size},
    ),
)


# Stages that change the order at random.

_shuffler = partial(
    Spec,
    role=Role.SHUFFLE,
    self_seeding=True,
    renamed_arguments=lambda pipe: {} if is_shuffling(pipe) else {"enabled": False},
)
_buffered = partial(_shuffler, read_ahead="buffer_size")

_SHUFFLING = (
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


# Stages that decide which items are delivered, how often and where, without looking into them.

_spec = partial(Spec, ignores_content=True)


def _share(pipe: Any, inputs: Sequence[Any]) -> Any:
    return share_of(inputs[0], pipe.num_of_instances, pipe.instance_id)


def _limited(pipe: Any, inputs: Sequence[Any]) -> Any:
    return min(inputs[0], ENDLESS if pipe.limit is None else max(pipe.limit, 0))


def _cycled(pipe: Any, inputs: Sequence[Any]) -> Any:
    return ENDLESS if pipe.count is None else pipe.count and inputs[0] * pipe.count


def _repeated(pipe: Any, inputs: Sequence[Any]) -> Any:
    return inputs[0] * pipe.times


_passing = partial(_spec, role=Role.PASS, length=same)
_threaded = partial(_passing, reads_in_thread=True, read_ahead="buffer_size")
_SHARDER, _DISPATCHER = iter_pipes.ShardingFilter, iter_pipes.ShardingRoundRobinDispatcher

_CONTROL = (
    _spec(_SHARDER, "sharding_filter", Role.SHARD, _share, has_shard_groups=True, node="shard"),
    _spec(_DISPATCHER, "sharding_round_robin_dispatch", Role.DISPATCH, same, node="plain"),
    _spec(iter_pipes.Header, "header", Role.LIMIT, _limited, node="header"),
    _spec(iter_pipes.Cycler, "cycle", Role.CYCLE, _cycled, node="cycle"),
    _spec(iter_pipes.Repeater, "repeat", Role.EXPAND, _repeated, wraps_items=True, node="repeat"),
    _passing(iter_pipes.LengthSetter, "set_length", stated_length=lambda pipe: pipe.length, node="plain"),
    _threaded(iter_pipes.Prefetcher, "prefetch", node="prefetch"),
    _threaded(iter_pipes.PinMemory, "pin_memory"),
    _passing(iter_pipes.FullSync, "fullsync", syncs_ranks=True),
)


# Stages with several inputs or several children.

_join = partial(Spec, ignores_content=True)

_JOINS = (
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


# Stages that list, open, unpack, parse and save files.

_lister = partial(Spec, role=Role.EXPAND, lists_files=True, node="list_files")
_opener = partial(Spec, role=Role.TRANSFORM, length=same, opens_streams=True, node="open")
_remote_opener = partial(_opener, picklable_streams=True)
_decompressor = partial(_opener, reads_streams=True, node="decompress")
_archive = partial(Spec, role=Role.EXPAND, opens_streams=True, reads_streams=True, unpacks_archives=True)
_reader = partial(Spec, role=Role.EXPAND, reads_streams=True)

_FILES = (
    _lister(iter_pipes.FileLister, "FileLister"),
    _lister(iter_pipes.FSSpecFileLister, "list_files_by_fsspec", requires="fsspec"),
    _lister(iter_pipes.IoPathFileLister, "list_files_by_iopath", requires="iopath"),
    _lister(iter_pipes.AISFileLister, "list_files_by_ais", requires="aistore"),
    _lister(iter_pipes.S3FileLister, "list_files_by_s3"),
    Spec(iter_pipes.ShardExpander, "shard_expand", Role.EXPAND, node="each_item"),
    _opener(iter_pipes.FileOpener, "open_files"),
    _opener(iter_pipes.HttpReader, "read_from_http", length=unknown, node="open_http"),
    _opener(iter_pipes.GDriveReader, "read_from_gdrive", length=unknown),
    _opener(iter_pipes.OnlineReader, "read_from_remote", length=unknown, node="open_http"),
    _remote_opener(
        iter_pipes.FSSpecFileOpener, "open_files_by_fsspec", requires="fsspec", node="open_fsspec"
    ),
    _remote_opener(iter_pipes.IoPathFileOpener, "open_files_by_iopath", requires="iopath"),
    _remote_opener(iter_pipes.AISFileLoader, "load_files_by_ais", requires="aistore"),
    _remote_opener(iter_pipes.S3FileLoader, "load_files_by_s3"),
    _decompressor(iter_pipes.Decompressor, "decompress"),
    _decompressor(iter_pipes.Extractor, "extract"),
    _decompressor(iter_pipes.Bz2FileLoader, "load_from_bz2"),
    _decompressor(iter_pipes.XzFileLoader, "load_from_xz"),
    _archive(iter_pipes.TarArchiveLoader, "load_from_tar", node="tar"),
    _archive(iter_pipes.ZipArchiveLoader, "load_from_zip", node="zip_archive"),
    _archive(iter_pipes.RarArchiveLoader, "load_from_rar", requires="rarfile", node="rar"),
    _reader(iter_pipes.StreamReader, "read_from_stream", node="chunks"),
    _reader(iter_pipes.LineReader, "readlines", node="lines"),
    _reader(iter_pipes.CSVParser, "parse_csv", node="csv"),
    _reader(iter_pipes.CSVDictParser, "parse_csv_as_dict", node="csv"),
    _reader(internals.CSVBaseParser, "CSVBaseParser"),
    _reader(iter_pipes.TFRecordLoader, "load_from_tfrecord", requires="google.protobuf", node="records"),
    _reader(iter_pipes.JsonParser, "parse_json_files", role=Role.TRANSFORM, length=same, node="each_stream"),
    _reader(iter_pipes.RoutedDecoder, "routed_decode", role=Role.TRANSFORM, length=same, node="each_stream"),
    Spec(
        iter_pipes.ParquetDataFrameLoader,
        "load_parquet_as_df",
        Role.EXPAND,
        requires="torcharrow",
        node="parquet",
    ),
    Spec(iter_pipes.HashChecker, "check_hash", Role.PASS, same, node="each_stream"),
    Spec(iter_pipes.Saver, "save_to_disk", Role.TRANSFORM, same),
    Spec(iter_pipes.FSSpecSaver, "save_by_fsspec", Role.TRANSFORM, same, requires="fsspec"),
    Spec(iter_pipes.IoPathSaver, "save_by_iopath", Role.TRANSFORM, same, requires="iopath"),
)


# Stages that keep items in memory or on disk.

_CACHES = (
    Spec(iter_pipes.InMemoryCacheHolder, "in_memory_cache", Role.CACHE, same, ignores_content=True),
    Spec(map_pipes.InMemoryCacheHolder, "in_memory_cache", Role.PASS, same),
    Spec(iter_pipes.OnDiskCacheHolder, "on_disk_cache", Role.PASS, requires="portalocker"),
    Spec(iter_pipes.EndOnDiskCacheHolder, "end_caching", Role.TRANSFORM),
    # on_disk_cache and end_caching add these.
    Spec(internals.CacheMemoryCell, "memory_cell", Role.PASS),
    Spec(internals.CacheFulfiller, "FulfilledPromises", Role.PASS),
    Spec(internals.CacheWaiter, "WaitPendingCacheItem", Role.PASS),
    Spec(internals.CacheListReader, "ExtractFilesFromList", Role.EXPAND),
)


# The calls that upstream expands into a row of stages, so that we can show them as the user wrote them.


class Expansion(NamedTuple):
    """One row of stages, and the call that makes it."""

    name: str
    role: Role
    classes: tuple[type, ...]
    principal: int = -1  # The stage that holds the call's arguments.
    function: Any = None  # A function of upstream's own that one of the stages must have.


_WRAP, _BATCH, _MAP = iter_pipes.IterableWrapper, iter_pipes.Batcher, iter_pipes.Mapper
_MIX = (_BATCH, iter_pipes.InBatchShuffler, iter_pipes.UnBatcher)
_SORT = (_BATCH, _MAP, iter_pipes.UnBatcher)
_ASYNC = (_BATCH, internals.AsyncBatchMapper)
_FLAT_ASYNC = (*_ASYNC, iter_pipes.FlatMapper)

# The first that fits counts.
EXPANSIONS = (
    Expansion("FileLister", Role.SOURCE, (_WRAP, iter_pipes.FileLister)),
    Expansion("list_files", Role.EXPAND, (iter_pipes.FileLister,)),
    Expansion("FSSpecFileLister", Role.SOURCE, (_WRAP, iter_pipes.FSSpecFileLister)),
    Expansion("IoPathFileLister", Role.SOURCE, (_WRAP, iter_pipes.IoPathFileLister)),
    Expansion("max_token_bucketize", Role.BATCH, (_MAP, iter_pipes.Filter, iter_pipes.MaxTokenBucketizer)),
    Expansion("round_robin_demux", Role.DEMUX, (iter_pipes.Enumerator, internals.RoundRobinContainer)),
    Expansion("round_robin_demux", Role.BRANCH, (internals.Child, _MAP), 0, internals.INDEX_DROPPER),
    Expansion("dataframe", Role.BATCH, (_BATCH, _MAP), 0, internals.DATAFRAME_MAKER),
    Expansion(
        "async_map_batches", Role.TRANSFORM, (*_FLAT_ASYNC, iter_pipes.LengthSetter), 1, internals.NO_OP
    ),
    Expansion("async_map_batches", Role.TRANSFORM, _FLAT_ASYNC, 1, internals.NO_OP),
    Expansion("async_map_batches", Role.BATCH, _ASYNC, 1),
    # With use_in_batch_shuffle=False it may begin with a plain shuffle, which stays a step of its own.
    Expansion("bucketbatch", Role.BATCH, (*_MIX, *_SORT, _BATCH, *_MIX), 6),
    Expansion("bucketbatch", Role.BATCH, (*_SORT, _BATCH, *_MIX), 3),
    Expansion("bucketbatch", Role.BATCH, (*_SORT, _BATCH, iter_pipes.Shuffler), 3),
    Expansion("bucketbatch", Role.BATCH, (*_MIX, _BATCH), 3),
)


# Look up the spec of any DataPipe: a built-in one, a subclass, or the user's own.

_FAMILIES = (_SOURCES, _MAPS, _BATCHING, _SHUFFLING, _CONTROL, _JOINS, _FILES, _CACHES)
SPECS: dict[type, Spec] = {spec.cls: spec for family in _FAMILIES for spec in family}
SPECS.update({cls: Spec(cls, name_of_class(cls), Role.UNKNOWN, opaque=True) for cls in internals.UNMODELLED})


def register(*specs: Spec) -> None:
    """Add stages of our own, whose classes are defined in a higher layer."""
    SPECS.update({spec.cls: spec for spec in specs})


def spec_of(pipe: DataPipe) -> Spec:
    """The entry for the class of `pipe`, adjusted where this one stage differs from it."""
    cls = pipe.__class__  # During an epoch, `type` may give a subclass that the executor has made.
    spec = SPECS.get(cls) or _derived_spec(cls)
    if cls is internals.Child:
        return replace(spec, name=spec_of(vars(pipe)["main_datapipe"]).name)
    return replace(spec, role=Role.UNBATCH) if spec.role is Role.EXPAND and flattens_only(pipe) else spec


def has_method(pipe: Any, name: str) -> bool:
    """Whether the class of `pipe` has this method. Unlike `hasattr`, this runs no `__getattr__`."""
    return _defines(type(pipe), name)


def _defines(cls: type, name: str) -> bool:
    for base in cls.__mro__:  # noqa: SIM110 (a generator takes three times as long)
        if type(base.__dict__.get(name)) is FunctionType:
            return True
    return False


@lru_cache(maxsize=512)
def _derived_spec(cls: type) -> Spec:
    """A subclass has its base's spec. Any other class is known only by the methods that services call."""
    base = next((SPECS[each] for each in cls.__mro__ if each in SPECS), None)
    spec = base or Spec(cls, "", Role.UNKNOWN, opaque=True)
    own_classes = cls.__mro__[: cls.__mro__.index(spec.cls)]
    if any(vars(each).keys() & {"__iter__", "__next__", "__getitem__"} for each in own_classes):
        spec = replace(spec, opaque=True, length=None, stated_length=None)
    role = spec.role
    if _defines(cls, "apply_sharding"):
        role = Role.SHARD
    elif role is Role.DISPATCH:
        role = Role.PASS  # Services look for the dispatcher by its exact type.
    elif role is Role.UNKNOWN and _defines(cls, "set_shuffle") and _defines(cls, "set_seed"):
        role = Role.SHUFFLE
    return replace(spec, name=name_of_class(cls), role=role, node=None)
