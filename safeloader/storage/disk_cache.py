"""The files of an `on_disk_cache`, in torchdata's layout, safe against other processes and against kills.

An entry is the file at its key, or the files named in `KEY.torchdata_list`. Each file appears by a rename,
and the one that completes the entry comes last. torchdata writes in place instead, and a killed run leaves
`KEY.promise.UUID` beside an entry that may be half written.

Each file records the items that it is known to be right for. When another item leads to it, that item's data
is made and compared. The record is an extended attribute, since an extra file could be listed as data.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import hashlib
import io
import os
import pickle
import re
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import ConfigError, warn_user

Outputs = Iterable[tuple[Any, Any]]  # Paths and their data.

_LIST = ".torchdata_list"
_PROMISE = re.compile(r"(.*)\.promise(\.[^.]+)?")
_BOOKKEEPING = re.compile(r"\.(torchdata_list|promise\.[0-9a-f-]{36}|safeloader-(lock|part))$")
_ITEMS = "user.safeloader.items"
_MOST_ITEMS = 64
# A signed URL has another query in each run. Comparing its data each time would make the cache useless.
_SIGNED_QUERY = re.compile(r"\?(.*&)?([\w-]*signature|sig|token)=.*", re.IGNORECASE)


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
    _unsaved_items: dict[Any, list[bytes]] = field(default_factory=dict)  # Where the attribute cannot be set.

    def files(self, key: Any, make: Callable[[], Outputs], item: Any = None) -> list[Any]:
        """The paths of `item`'s entry. If it is not complete, the outputs of `make()` are written first."""
        if (found := self._complete(key)) is None:
            with self._locked(key) as follows_kill:
                if (found := self._complete(key)) is None:
                    return self._fill(key, make(), item, follows_kill)
        is_single = found == [key]
        if is_single and self.hashes is not None:  # The user has said what the file must hold.
            return found
        recorded_in = key if is_single else f"{key}{_LIST}"
        items = self._items_of(recorded_in)
        if (name := _name_of(item)) not in items:
            if items:
                made = [(os.fspath(path), self._holds(path, data)) for path, data in make()]
                if made != [(os.fspath(path), True) for path in found]:
                    raise _collision(key, item)
            self._record(recorded_in, [*items, name])
        return found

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
            raise OSError(
                f"{promises[0]} shows that {key} may be half written, and its folder is read-only. Run once "
                "with write access, or delete the promise if the file is whole."
            )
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

    @contextlib.contextmanager
    def _locked(self, key: Any) -> Iterator[bool]:
        """Yields True if we hold a lock file that was already there, as a killed process leaves it.

        The lock only saves work. Without it, two processes both write the entry, each by renames.
        """
        import filelock

        folder, name = os.path.split(key)
        path = os.path.join(folder, f".{_digest(name)}.safeloader-lock")
        os.makedirs(folder or ".", exist_ok=True)
        existed, is_held = os.path.exists(path), False
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(path, self.timeout))
            except filelock.Timeout:
                warn_user(f"{path} was held for {self.timeout:g} s, so this process does the work itself.")
            except (OSError, NotImplementedError):  # The file system has no locks.
                _remove(path)
            else:
                stack.callback(_remove, path)
                is_held = True
            yield existed and is_held

    def _fill(self, key: Any, outputs: Outputs, item: Any, follows_kill: bool) -> list[Any]:
        listing = f"{key}{_LIST}"
        stale = {os.fspath(key), listing, *(_read_list(key) or ())}
        # With the host in it, because some file systems lock only within a machine.
        writer = _digest(f"{socket.gethostname()} {key}")
        folders: set[str] = set()

        def write(path: Any, data: Any, mode: str) -> None:
            prefix = os.path.join(folder := os.path.dirname(path) or ".", f".{writer}")
            if folder not in folders:
                folders.add(folder)
                os.makedirs(folder, exist_ok=True)
                for leftover in glob.glob(f"{glob.escape(prefix)}.*.safeloader-part") if follows_kill else ():
                    _remove(leftover)
            part = f"{prefix}.{uuid.uuid4().hex}.safeloader-part"
            try:
                with open(part, mode) as file:
                    file.write(data)
                self._publish(part, path, item, is_stale=os.fspath(path) in stale)
            finally:
                _remove(part)

        paths: dict[Any, None] = {}
        own = None
        for path, data in outputs:
            if path in paths:
                raise ConfigError(
                    f"end_caching saves several items to {path}, which would keep only the last. Give it a "
                    "filepath_fn that tells them apart, or filter the others out."
                )
            paths[path] = None
            if path == key:
                own = data
            else:
                write(path, data, self.mode)
        if paths.keys() - {key}:
            write(listing, b"".join(os.fsencode(path) + b"\n" for path in paths), "wb")
        if key in paths:
            write(key, own, self.mode)
        if not paths.keys() - {key}:
            _remove(listing)
        # If nothing was made, a half-written file is still there, and its promise has to stay.
        if paths or not os.path.isfile(key):
            for promise in self._promises_of(key):
                _remove(promise)
        return list(paths)

    def _publish(self, part: str, path: Any, item: Any, is_stale: bool) -> None:
        """Rename `part` to `path`. Another item's file there must be stale or hold the same data."""
        name = _name_of(item)
        self._record(part, [name])
        items = [] if is_stale or not os.path.isfile(path) else self._items_of(path)
        if items and name not in items and not filecmp.cmp(part, path, shallow=False):
            raise _collision(path, item)
        os.replace(part, path)
        if unsaved := self._unsaved_items.pop(part, None):
            self._unsaved_items[path] = unsaved

    def _holds(self, path: Any, data: Any) -> bool:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") if "b" in self.mode else open(path, newline="") as file:
            return bool(file.read() == (data if isinstance(data, str) else bytes(data)))

    def _items_of(self, path: Any) -> list[bytes]:
        if path in self._unsaved_items:
            return self._unsaved_items[path]
        try:
            return os.getxattr(path, _ITEMS).split()
        except (OSError, AttributeError):  # macOS has no `getxattr`.
            return []

    def _record(self, path: Any, items: list[bytes]) -> None:
        try:
            os.setxattr(path, _ITEMS, b" ".join(items[-_MOST_ITEMS:]))
        except (OSError, AttributeError):
            self._unsaved_items[path] = items[-_MOST_ITEMS:]


def _collision(path: Any, item: Any) -> ConfigError:
    return ConfigError(
        f"The cache holds {path} for another item, and {item!r:.200} would put different data there. "
        "Use a filepath_fn that gives each item its own name. If the source has changed, clear the cache."
    )


def _name_of(item: Any) -> bytes:
    return _digest(repr(_plain(item))).encode()


def _plain(item: Any) -> Any:
    """An item as plain data, without what changes from run to run: streams and signatures."""
    if isinstance(item, str | os.PathLike):
        return _SIGNED_QUERY.sub("", os.fsdecode(item))
    if isinstance(item, Mapping):
        return _plain(list(item.items()))
    if isinstance(item, tuple | list):
        return [_plain(part) for part in item]
    try:
        return pickle.dumps(item) if not isinstance(item, StreamWrapper | io.IOBase) else None
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(item)


def _digest(text: Any) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _read_list(key: str) -> list[str] | None:
    try:
        with open(f"{key}{_LIST}", "rb") as file:
            # Two runs of torchdata at once append each name twice.
            return list(dict.fromkeys(os.fsdecode(line.removesuffix(b"\n")) for line in file))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
