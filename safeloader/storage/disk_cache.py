"""The files of an `on_disk_cache`, in torchdata's layout, safe against other processes and against kills.

An entry is the file at its key, or the files named in `KEY.torchdata_list`. Each file appears by a rename,
and the one that completes the entry comes last. torchdata writes in place instead, and a killed run leaves
`KEY.promise.UUID` beside an entry that may be half written.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader.errors import warn_user
from safeloader.storage.locks import locked

_LIST = ".torchdata_list"
_PROMISE = re.compile(r"(.*)\.promise(\.[^.]+)?")
_BOOKKEEPING = re.compile(r"\.(torchdata_list|promise\.[0-9a-f-]{36}|safeloader-(lock|part))$")


def is_bookkeeping(path: str) -> bool:
    """Whether a cache keeps this file for itself."""
    return _BOOKKEEPING.search(path) is not None


@dataclass
class DiskCache:
    """One pass over a cache. The settings are those of `on_disk_cache` and `end_caching`."""

    mode: str = "wb"
    timeout: float = 300
    hashes: Mapping[str, str] | None = None
    hash_type: str = "sha256"
    extra_check: Callable[[str], bool] | None = None
    _promises: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def files(self, key: Any, make: Callable[[], Iterable[tuple[Any, Any]]]) -> list[Any]:
        """The entry's paths, after writing the `(path, data)` pairs of `make()` if it is not complete."""
        if (found := self._complete(key)) is not None:
            return found
        os.makedirs(os.path.dirname(key) or ".", exist_ok=True)
        with locked(_beside(key, "lock"), self.timeout) as lock:
            if (found := self._complete(key)) is not None:
                return found
            return self._fill(key, make(), _Writer(lock))

    def _complete(self, key: Any) -> list[Any] | None:
        listed = _read_list(key)
        if listed is None:
            if not os.path.isfile(key) or not self._is_valid(key):
                return None
            if self.hashes is not None:
                return [key]
        elif not listed or not all(map(os.path.isfile, listed)):
            return None
        if promises := self._promises_of(key):
            if os.access(os.path.dirname(key) or ".", os.W_OK):
                return None
            warn_user(f"{promises[0]} shows that {key} may be half written, and its folder is read-only.")
        return listed or [key]

    def _is_valid(self, path: str) -> bool:
        if self.hashes is not None:
            digest = hashlib.new(self.hash_type)
            with open(path, "rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
            if digest.hexdigest() != self.hashes.get(path):
                return False
        return self.extra_check is None or bool(self.extra_check(path))

    def _promises_of(self, key: str) -> list[str]:
        folder, name = os.path.split(key)
        if folder not in self._promises:
            found = self._promises[folder] = {}
            for match in filter(None, map(_PROMISE.fullmatch, os.listdir(folder or "."))):
                found.setdefault(match[1], []).append(os.path.join(folder, match[0]))
        return list(filter(os.path.exists, self._promises[folder].get(name, ())))

    def _fill(self, key: Any, outputs: Iterable[tuple[Any, Any]], writer: _Writer) -> list[Any]:
        paths: dict[Any, None] = {}
        own = None
        for path, data in outputs:
            if path in paths:
                warn_user(
                    f"end_caching saves several items to {path}, and only the last is kept. "
                    "Give it a filepath_fn that tells them apart, or filter the others out."
                )
            paths[path] = None
            if path == key:
                own = data
            else:
                writer.write(path, data, self.mode)
        listing = f"{key}{_LIST}"
        if paths.keys() - {key}:
            writer.write(listing, b"".join(os.fsencode(path) + b"\n" for path in paths), "wb")
        if key in paths:
            writer.write(key, own, self.mode)
        if not paths.keys() - {key}:
            _remove(listing)
        # With nothing made, a half-written file is still there, and must stay marked.
        if paths or not os.path.isfile(key):
            for promise in self._promises_of(key):
                _remove(promise)
        return list(paths)


class _Writer:
    """Writes under a name of its own and renames. The lock file holds that name for whoever comes next."""

    def __init__(self, lock: int | None) -> None:
        self._lock = lock
        self._token = uuid.uuid4().hex
        self._host = socket.gethostname().encode()
        if lock is not None:
            host, _, path = os.pread(lock, 1 << 16, 0).partition(b"\0")
            # Some file systems lock only within a machine, and the other writer may then be alive.
            if host == self._host and path.endswith(b".safeloader-part"):
                _remove(path)

    def write(self, path: str, data: Any, mode: str) -> None:
        folder = os.path.dirname(path)
        os.makedirs(folder or ".", exist_ok=True)
        part = os.path.abspath(os.path.join(folder, f".{self._token}.safeloader-part"))
        if self._lock is not None:
            os.ftruncate(self._lock, os.pwrite(self._lock, self._host + b"\0" + os.fsencode(part), 0))
        try:
            with open(part, mode) as file:
                file.write(data)
            os.replace(part, path)
        except BaseException:
            _remove(part)
            raise


def _beside(key: str, kind: str) -> str:
    folder, name = os.path.split(key)
    return os.path.join(folder, f".{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.safeloader-{kind}")


def _read_list(key: str) -> list[str] | None:
    try:
        with open(f"{key}{_LIST}", "rb") as file:
            # Two runs of torchdata at once append each name twice.
            return list(dict.fromkeys(os.fsdecode(line.removesuffix(b"\n")) for line in file))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _remove(path: str | bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
