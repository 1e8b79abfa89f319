"""`from_files`: tar, JSON Lines and parquet files as one pipeline with an exact length.

- access.py finds the files and reads ranges of their bytes, through a disk cache if they are remote.
- formats.py cuts a file into blocks, and turns a block into samples.
- index.py makes, keeps and renews the list of blocks.
- order.py works out which samples a stream delivers, and in which order.
- pipe.py has the stages, which read those samples.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from safeloader.errors import ConfigError
from safeloader.upstream.api import IterDataPipe

__all__ = ["from_files"]

Path = str | os.PathLike[str]


def from_files(
    files: Path | Iterable[Path],
    *,
    shuffle: bool = False,
    columns: Sequence[str] | None = None,
    cache_dir: Path | None = None,
    cache_bytes: int = 0,
) -> IterDataPipe[dict[str, Any]]:
    """A pipe that delivers each sample of the files once per epoch, as a dict, on any workers and ranks.

    It is sharded already, so add no `sharding_filter`:

        pipe = from_files("s3://data/train-{000..127}.tar", shuffle=True).map(decode).batch(32).collate()

    This call lists the files, and indexes those that have no index yet.

    Args:
        files: A path, URL, glob or brace pattern, or a list of them. The suffix gives the format: `.tar`
            (webdataset), `.jsonl` or `.parquet`. The first two may be followed by `.gz` or `.zst`.
        shuffle: A new order over all the files in each epoch, and in each pass under `.cycle()`.
        columns: The fields to keep. By default all are kept.
        cache_dir: Where the index and cached data are kept. By default it is the user's cache folder.
        cache_bytes: How much remote data the processes of this host may keep in `cache_dir`.
    """
    patterns = _patterns(files)
    if not isinstance(shuffle, bool):
        raise ConfigError(f"shuffle must be True or False, not {shuffle!r}.")
    if columns is not None and not (
        isinstance(columns, list | tuple) and columns and all(isinstance(name, str) for name in columns)
    ):
        raise ConfigError(f"columns must be a list of names, such as ['text'], not {columns!r}.")
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise ConfigError(f"cache_dir must be the path of a local folder, not {cache_dir!r}.")
    if type(cache_bytes) is not int or cache_bytes < 0:
        raise ConfigError(f"cache_bytes must be a whole number, such as 50 * 10**9, not {cache_bytes!r}.")
    with needing_extra():
        from safeloader.sources.files import access, index, pipe

        folder = access.cache_folder(cache_dir)
        order: Any = pipe.FileOrder(index.Index(patterns, folder), shuffle)
    cache = access.RangeCache(os.path.join(folder, "data"), cache_bytes) if cache_bytes else None
    return pipe.FileReader(order.sharding_filter(), columns and tuple(dict.fromkeys(columns)), cache)


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f'from_files needs {error.name}: pip install "torch-safeloader[files]"') from error


def _patterns(files: Any) -> list[str]:
    # A pipe could be endless, and a set has another order in each process.
    is_list = isinstance(files, Iterable) and not isinstance(files, str | bytes | dict | IterDataPipe)
    given = list(files) if is_list else [files]
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise ConfigError(f"from_files takes paths, URLs or patterns, not a {type(each).__name__}.")
    if not given:
        raise ConfigError("from_files was given an empty list of files.")
    patterns = list(map(os.fsdecode, given))
    return sorted(patterns) if isinstance(files, set | frozenset) else patterns
