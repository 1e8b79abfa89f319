"""Hold a folder's list of files in little memory, and summarise it so that a resume can name what changed."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

_CHUNK = 4096
_MOST_FOLDERS = 200
_MOST_NAMES = 5000
_NAMES_SHOWN = 5

# The number of files, a checksum for each folder (or one for all), and the packed names if they fit.
Summary = tuple[int, tuple[int, ...], bytes | None]


class Listing:
    """The paths under `root`, compressed. Its checksum is the same under another root."""

    def __init__(self, root: str, paths: Iterable[str]) -> None:
        self.root = root
        self.count = self.checksum = 0
        self._chunks: list[bytes] = []
        # A lister may give absolute paths, or those of a file system without its protocol.
        bare = root.rpartition("://")[2]
        self._prefixes = [each.rstrip("/") + "/" for each in (root, os.path.abspath(root), bare)]
        remaining = iter(paths)
        while chunk := list(islice(remaining, _CHUNK)):
            self.count += len(chunk)
            self.checksum = zlib.crc32(_encoded(map(self.relative, chunk)), self.checksum)
            self._chunks.append(_packed(chunk))

    def __iter__(self) -> Iterator[str]:
        for chunk in self._chunks:
            yield from _unpacked(chunk)

    def relative(self, path: str) -> str:
        for prefix in self._prefixes:
            if (start := path.find(prefix)) >= 0:
                return path[start + len(prefix) :]
        return os.path.basename(path)


def summarise(listings: Sequence[Listing], room: int) -> Summary:
    """`room` is the most bytes to spend on names."""
    count, checksums = sum(each.count for each in listings), tuple(each.checksum for each in listings)
    if len(checksums) > _MOST_FOLDERS:
        checksums = (zlib.crc32(repr(checksums).encode()),)
    if count > _MOST_NAMES:
        return count, checksums, None
    names = _packed(
        (f"{index}/{each.relative(path)}" for index, each in enumerate(listings) for path in each), 9
    )
    return count, checksums, names if len(names) <= room else None


def names_in(summary: Summary) -> list[str]:
    """The files under their roots, or nothing if there were too many to keep."""
    return [name.partition("/")[2] for name in _unpacked(summary[2])] if summary[2] else []


def difference(roots: Sequence[str], before: Summary, now: Summary) -> str | None:
    """What has changed, in words that name the files, or else their folders."""
    if before[:2] == now[:2]:
        return None
    if before[2] is not None and now[2] is not None:
        old, new = Counter(_unpacked(before[2])), Counter(_unpacked(now[2]))
        changes = [(old - new, "gone"), (new - old, "new")]
        if parts := [
            f"{_few([_path(roots, name) for name in names])} ({what})" for names, what in changes if names
        ]:
            return ", and ".join(parts)
    folders = list(roots)
    if len(roots) == len(before[1]) == len(now[1]):
        folders = [
            root
            for root, old_sum, new_sum in zip(roots, before[1], now[1], strict=True)
            if old_sum != new_sum
        ]
    counts = (
        f"had {before[0]} files and now has {now[0]}"
        if before[0] != now[0]
        else "has other names or another order"
    )
    return f"the list of {_few(folders)} {counts}"


def _path(roots: Sequence[str], name: str) -> str:
    index, _, relative = name.partition("/")
    root = roots[int(index)] if int(index) < len(roots) else ""
    return root if os.path.basename(root) == relative else os.path.join(root, relative)


def _few(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _encoded(names: Iterable[str]) -> bytes:
    return "\0".join([*names, ""]).encode(errors="surrogatepass")


def _packed(names: Iterable[str], level: int = 1) -> bytes:
    return zlib.compress(_encoded(names), level)


def _unpacked(data: bytes) -> list[str]:
    return zlib.decompress(data).decode(errors="surrogatepass").split("\0")[:-1]
