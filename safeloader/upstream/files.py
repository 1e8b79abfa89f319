"""The private settings and helpers of upstream's file stages."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safeloader.upstream.api import iter_pipes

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
