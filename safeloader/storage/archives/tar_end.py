"""Tell the end of a tar archive from damage, which `tarfile` takes for the end."""

from __future__ import annotations

import gzip
import tarfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from safeloader.storage.archives.tar_headers import BLOCK, is_header
from safeloader.storage.window import CHUNK
from safeloader.upstream.borrowing import Overlay

_LONGEST_PADDING = (1 << 20) + 2 * BLOCK


def damaged(path: str, what: str) -> tarfile.ReadError:
    return tarfile.ReadError(f"{what}: the archive {path} is damaged")


def check_end(
    path: str, offset: int, zeros: int, rest: Iterable[bytes], warn: Callable[[str], object]
) -> None:
    """A header was due at `offset`, where there are only so many `zeros`, at most a block, before `rest`."""
    if zeros < BLOCK:
        if not offset:
            raise damaged(path, "truncated header at byte 0" if zeros else "empty file")
        warn(f"{path} has no end-of-archive marker. It may have been cut after a member.")
        return
    length, has_more = BLOCK, False
    try:
        for chunk in rest:  # Reading on also makes a decompressor verify its checksum.
            if chunk.count(0) < len(chunk):
                blocks = (chunk[at : at + BLOCK] for at in range(0, len(chunk), BLOCK))
                if any(map(is_header, blocks)) or (length == BLOCK and any(chunk[:BLOCK])):
                    raise damaged(path, f"zeros in place of a header at byte {offset}, with more after them")
                has_more = True
            length += len(chunk)
    except gzip.BadGzipFile as error:
        if not str(error).startswith("Not a gzipped file"):
            raise
        has_more = True
    if has_more or length > _LONGEST_PADDING:
        warn(f"{path} goes on after its end marker at byte {offset}. It may be damaged.")


def make_strict(archive: tarfile.TarFile, path: str, warn: Callable[[str], object]) -> None:
    """Have an open archive raise for damage in its further headers, unless it was told to pass over that."""
    if archive.ignore_zeros:
        return
    plain = archive.tarinfo

    def read_header(archive: Any) -> Any:
        file, offset = archive.fileobj, archive.offset
        block = file.read(BLOCK)
        if not any(block):
            check_end(path, offset, len(block), iter(partial(file.read, CHUNK), b""), warn)
            return None
        unread = [block]
        archive.fileobj = Overlay(file, read=lambda size: unread.pop() if unread else file.read(size))
        try:
            return plain.fromtarfile(archive)
        except tarfile.HeaderError as error:
            raise damaged(path, f"{error} at byte {offset}") from None
        finally:
            archive.fileobj = file

    vars(archive)["tarinfo"] = Overlay(plain, fromtarfile=read_header)
