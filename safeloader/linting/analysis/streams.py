"""Which steps yield open streams."""

from __future__ import annotations

from io import IOBase
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.plan.analysis.order import KEEP_ITEMS
from safeloader.plan.flow import Flow, Step
from safeloader.stages import Role
from safeloader.upstream.api import iter_pipes

ARCHIVE_LOADERS = (iter_pipes.RarArchiveLoader, iter_pipes.TarArchiveLoader, iter_pipes.ZipArchiveLoader)
# Their streams wrap a descriptor or a decoder's state, so they cannot be pickled.
PROCESS_BOUND = (
    *ARCHIVE_LOADERS,
    iter_pipes.Bz2FileLoader,
    iter_pipes.Decompressor,
    iter_pipes.FileOpener,
    iter_pipes.GDriveReader,
    iter_pipes.HttpReader,
    iter_pipes.OnlineReader,
    iter_pipes.XzFileLoader,
)
_OPENERS = (
    *PROCESS_BOUND,
    iter_pipes.AISFileLoader,
    iter_pipes.FSSpecFileOpener,
    iter_pipes.IoPathFileOpener,
    iter_pipes.S3FileLoader,
)
_READERS = (
    *ARCHIVE_LOADERS,
    iter_pipes.Bz2FileLoader,
    iter_pipes.CSVDictParser,
    iter_pipes.CSVParser,
    iter_pipes.Decompressor,
    iter_pipes.JsonParser,
    iter_pipes.LineReader,
    iter_pipes.RoutedDecoder,
    iter_pipes.StreamReader,
    iter_pipes.TFRecordLoader,
    iter_pipes.XzFileLoader,
)
_HAND_ON = (
    *KEEP_ITEMS,
    Role.BATCH,
    Role.BRANCH,
    Role.CONCAT,
    Role.DEMUX,
    Role.FORK,
    Role.INTERLEAVE,
    Role.NUMBER,
    Role.SPLIT,
    Role.UNBATCH,
    Role.ZIP,
)


def stream_origins(flow: Flow) -> dict[Step, Step]:
    """For each step whose items surely hold open streams, the step that opened them."""
    before = flow.nearest_before(_opens, through=hands_on_streams)
    return {
        step: step if _opens(step) else before[step]
        for step in flow.steps
        if _opens(step) or (step in before and hands_on_streams(step))
    }


def reads_streams(step: Step) -> bool:
    return not step.opaque and (step.is_a(*_READERS) or step.name == "end_caching")


def hands_on_streams(step: Step) -> bool:
    if step.opaque:
        return False
    if step.is_a(iter_pipes.Mapper):  # Of a (name, stream) pair, it changes only the name.
        return step.setting("input_col") == 0 and step.setting("output_col") is None and _gets_pairs(step)
    if step.role is Role.BRANCH and step.name == "unzip":
        column = step.inputs[0].setting("instance_ids")[step.setting("instance_id")]
        return column == 1 and _gets_pairs(step.inputs[0])
    if step.role is Role.LOOKUP:
        return step.setting("merge_fn") is None
    return step.role in _HAND_ON or step.is_a(iter_pipes.WebDataset, iter_pipes.Grouper, iter_pipes.Repeater)


def _gets_pairs(step: Step) -> bool:
    source = step.inputs[0]
    while source.role in (*KEEP_ITEMS, Role.FORK, Role.DEMUX, Role.BRANCH) and source.inputs:
        source = source.inputs[0]
    return source.is_a(*_OPENERS)


def _opens(step: Step) -> bool:
    items = step.setting("iterable") if step.role is Role.SOURCE else None
    if type(items) in (list, tuple) and items:
        return _is_stream(items[0])
    return step.is_a(*_OPENERS) and not step.opaque


def _is_stream(item: Any) -> bool:
    parts = item[:8] if type(item) in (list, tuple) else [item]
    return any(issubclass(type(part), IOBase | StreamWrapper) for part in parts)
