"""The private parts of upstream's file readers and of its disk cache."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeloader.upstream.api import DataPipe, iter_pipes
from safeloader.upstream.internals import CacheFulfiller, CacheWaiter

from torchdata.datapipes.iter.util import dataframemaker, webdataset
from torchdata.datapipes.utils import common

# Raises a TypeError unless the item is a path and a binary stream.
check_pair: Callable[[Any], None] = common.validate_pathname_binary_tuple
# A member's path as the key of its sample and its suffix.
split_suffix: Callable[[str], tuple[str, str]] = webdataset.pathsplit


class TextSettings(NamedTuple):
    """The arguments of `readlines` and `parse_csv` that have the same names."""

    skip_lines: int
    strip_newline: bool
    decode: bool
    encoding: str
    errors: str
    return_path: bool
    as_tuple: bool


def text_settings(pipe: Any) -> TextSettings:
    return TextSettings(*(getattr(pipe._helper, f"_{name}") for name in TextSettings._fields))


def csv_reader(pipe: Any, lines: Iterator[Any]) -> Any:
    return pipe._csv_reader(lines, **pipe.fmtparams)


def is_on_google_drive(pipe: Any, url: str) -> bool:
    """Whether `read_from_remote` would treat this URL specially."""
    if not isinstance(pipe, iter_pipes.OnlineReader):
        return False
    return re.match(r"(drive|docs)\.google\.com", urllib.parse.urlparse(url).netloc) is not None


def row_groups(pipe: Any, path: Any, start: int) -> Iterator[Any]:
    """What `load_parquet_as_df` makes of a file, from the row group `start` on."""
    file = dataframemaker.parquet.ParquetFile(path)
    for index in range(start, file.num_row_groups):
        table = file.read_row_group(index, columns=pipe.columns, use_threads=pipe.use_threads)
        yield dataframemaker.torcharrow.from_arrow(table, dtype=pipe.dtype)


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
