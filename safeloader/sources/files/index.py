"""The index: the blocks of each file. It is made once, and kept in the cache or beside the data.

The index of a folder is a NumPy `.npz` file without pickles. `header` is JSON, with the format's number, a
digest of the folder's URL and a row for each file. `blocks` has four numbers for each block of those files.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import tarfile
import tempfile
import threading
import time
import uuid
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import filelock
import numpy as np
import torch.distributed
from tqdm.auto import tqdm

from safeloader.errors import ConfigError, warn_user
from safeloader.sources.files import access
from safeloader.sources.files.access import ByteSource, File, is_http, is_remote, public, split
from safeloader.sources.files.formats import Block, Unusable, format_of
from safeloader.storage.retries import attempt

T = TypeVar("T")

NAME = "_safeloader_index.npz"
RETRIES = 5  # The files are indexed before there is a loader, whose `retries` could be used.
_FORMAT = 1
_THREADS = 32
_MOST_UNREACHABLE = 100
_NO_BLOCKS = np.zeros((0, len(Block._fields)), np.int64)


class Entry(NamedTuple):
    """What is known about one version of one file."""

    file: File  # Its size is -1 if it could not be reached.
    blocks: Any = _NO_BLOCKS  # An array with a row for each `Block`.
    checksum: int = 0  # Of all its bytes, or of a parquet file's footer.
    damage: str = ""  # Why there are no samples after those in `blocks`.
    probe: int = 0  # Beside the data: a checksum of a few of its bytes, by which a copy is recognised.

    @property
    def samples(self) -> int:
        return int(self.blocks[:, 2].sum())

    def error(self) -> Exception:
        kind = ValueError if self.file.size >= 0 else OSError
        return kind(f"Cannot read {public(self.file.url)}: {self.damage}")


class Index:
    """The entries of a fixed list of files. Every copy of a pipeline in a process shares one."""

    def __init__(self, patterns: Sequence[str], cache_dir: str) -> None:
        self._cache_dir = cache_dir
        urls = _urls(patterns)
        self.entries = _entries_of(_describe_all(urls, RETRIES), cache_dir, RETRIES)
        # Listing many or remote files again for the first epoch would double the wait.
        self._is_new = len(urls) > 1000 or any(map(is_remote, urls))
        # Workers have copies of this object. They learn of a change from this file.
        self._news = os.path.join(tempfile.gettempdir(), f"safeloader-{uuid.uuid4().hex}.npz")
        self._time = time.time_ns()

    def __deepcopy__(self, memo: Any) -> Index:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"entries": _packed(self.entries, None), "_is_new": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, entries=_unpacked(state["entries"], "")[1])

    def refresh(self, retries: int = 0) -> None:
        """Index the files that have changed."""
        is_new, self._is_new = self._is_new, False
        if is_new and all(entry.file.size >= 0 for entry in self.entries):
            return
        retries, self._time = max(retries, RETRIES), time.time_ns()
        listed = _describe_all([entry.file.url for entry in self.entries], retries)
        changed = [now for now, old in zip(listed, self.entries, strict=True) if now.file != old.file]
        if changed:
            fresh = {entry.file.url: entry for entry in _entries_of(changed, self._cache_dir, retries)}
            self.entries = [fresh.get(entry.file.url, entry) for entry in self.entries]
            _write(self._news, _packed(self.entries, None), mode=0o600)
            os.utime(self._news, ns=(self._time, self._time))
            weakref.finalize(self, _remove, self._news, os.getpid())

    def current(self) -> list[Entry]:
        """The entries as the main process last found them."""
        with contextlib.suppress(FileNotFoundError), open(self._news, "rb") as file:
            if (written := os.fstat(file.fileno()).st_mtime_ns) > self._time:
                self.entries, self._time = _unpacked(file.read(), "")[1], written
        return self.entries


def write_beside(patterns: Sequence[str], cache_dir: str) -> dict[str, list[Entry]]:
    """Index the files, and add them to the index in each one's folder. Returns them by that index's URL."""
    urls = _urls(patterns)
    if url := next(filter(is_http, urls), None):
        raise ConfigError(f"Cannot write beside {public(url)}. Run this on the folder that the server has.")
    entries = _entries_of(_describe_all(urls, RETRIES), cache_dir, RETRIES, trusts_copies=False)
    entries = _in_threads(lambda entry: entry._replace(probe=_probe(entry.file)), entries)
    written = {}
    for folder, ours in _by_folder(entries).items():
        is_copy, earlier = _read_beside(folder)
        # The entries of a copy keep their old versions, so that they are checked as copies from now on too.
        kept = [
            each._replace(file=each.file._replace(version="copy")) if is_copy else each for each in earlier
        ]
        _write(folder + NAME, _packed(_merged(kept, ours), folder))
        written[folder + NAME] = ours
    return written


def _urls(patterns: Sequence[str]) -> list[str]:
    urls = [url for pattern in patterns for url in access.expand(pattern, RETRIES)]
    for url, count in Counter(urls).items():
        format_of(File(url, 0, ""))
        if count > 1:
            raise ConfigError(f"{public(url)} is named {count} times, so its samples would be repeated.")
    return urls


def _describe_all(urls: Sequence[str], retries: int) -> list[Entry]:
    """Entries without blocks. A few files that cannot be reached are left for `max_skipped` to decide."""
    known: dict[str, File] = {}
    for folder, count in Counter(split(url)[0] for url in urls if is_remote(url)).items():
        if count > _THREADS and not is_http(folder):
            with contextlib.suppress(OSError):  # One may have the right to read files and not to list them.
                known |= attempt(functools.partial(access.describe_folder, folder), retries, folder)
    failures: list[Exception] = []

    def describe(url: str) -> Entry:
        try:
            return Entry(known.get(url) or attempt(lambda: access.describe(url), retries, public(url)))
        except (ConfigError, ImportError):
            raise
        except Exception as error:
            failures.append(error)
            if len(failures) >= min(len(urls), _MOST_UNREACHABLE):
                raise
            return _unreachable(url, error)

    asks_server = any(is_remote(url) and url not in known for url in urls)
    return _in_threads(describe, urls) if asks_server else list(map(describe, urls))


def _unreachable(url: str, error: Exception) -> Entry:
    return Entry(File(url, -1, ""), damage=f"{type(error).__name__}: {error}")


def _entries_of(listed: list[Entry], cache_dir: str, retries: int, trusts_copies: bool = True) -> list[Entry]:
    """Each comes from the cache, from the index beside the file, or else from reading the file."""
    folders = _by_folder(entry for entry in listed if entry.file.size >= 0)
    found: dict[str, Entry] = {}

    def missing(folder: str) -> list[File]:
        return [entry.file for entry in folders[folder] if entry.file.url not in found]

    def look_up(folder: str) -> None:
        cached = _read_cached(cache_dir, folder)
        found.update(_matching(missing(folder), cached))
        if missing(folder) and trusts_copies:
            is_copy, beside = _read_beside(folder)
            found.update(_matching(missing(folder), beside))
            # A file that we have seen here in another version has changed, whatever a probe says.
            seen = {split(entry.file.url)[1] for entry in cached}
            unseen = [file for file in missing(folder) if split(file.url)[1] not in seen]
            copies = _copies(unseen, [each for each in beside if is_copy or each.file.version == "copy"])
            found.update(copies)
            _add_to_cache(cache_dir, folder, list(copies.values()))

    _in_threads(look_up, list(folders))
    if incomplete := [folder for folder in folders if missing(folder)]:
        with _one_at_a_time(cache_dir, incomplete):
            for folder in incomplete:  # Another process may have done the work while this one waited.
                found.update(_matching(missing(folder), _read_cached(cache_dir, folder)))
            made: list[Entry] = []
            try:
                _make_all([file for folder in incomplete for file in missing(folder)], retries, made)
            finally:  # What was done before an interruption is kept.
                for folder, entries in _by_folder(made).items():
                    _add_to_cache(cache_dir, folder, entries)
            found.update((entry.file.url, entry) for entry in made)
    return [found.get(entry.file.url, entry) for entry in listed]


def _matching(files: Iterable[File], entries: Iterable[Entry]) -> dict[str, Entry]:
    known = {(split(entry.file.url)[1], *entry.file[1:3]): entry for entry in entries}
    pairs = ((file, known.get((split(file.url)[1], *file[1:3]))) for file in files)
    return {file.url: Entry(file, *entry[1:]) for file, entry in pairs if entry}


def _copies(files: Iterable[File], entries: Iterable[Entry]) -> dict[str, Entry]:
    """An upload or a copy has other versions than those in the index that came with it."""
    known = {(split(entry.file.url)[1], entry.file.size): entry for entry in entries}
    pairs = [(file, entry) for file in files if (entry := known.get((split(file.url)[1], file.size)))]
    probes = _in_threads(_probe, [file for file, _ in pairs])
    return {
        file.url: entry._replace(file=file)
        for (file, entry), probe in zip(pairs, probes, strict=True)
        if probe == entry.probe
    }


def _probe(file: File) -> int:
    # Parquet and compressed files end in a summary of their contents. A tar ends in zeros.
    start = file.size // 2 if format_of(file).has_byte_ranges else file.size
    with ByteSource(file, RETRIES) as source:
        return zlib.crc32(source.fetch(max(start - 2048, 0), start + 2048))


def _make_all(files: list[File], retries: int, made: list[Entry]) -> None:
    """Ranks divide the work through their store. It is no collective, since one rank alone may be here."""
    store, stopped = _store(), threading.Event()
    step = len(files) // 1024 + 1
    tasks = [files[start : start + step] for start in range(0, len(files), step)]
    bar = tqdm(desc="Indexing", total=sum(file.size for file in files), unit="B", unit_scale=True, delay=1)

    def progress(size: int) -> None:
        if stopped.is_set():
            raise CancelledError
        bar.update(size)

    def make(task: list[File]) -> list[Entry]:
        entries = [_make(file, retries, progress) for file in task]
        made.extend(entries)
        return entries

    def make_unless_taken(task: list[File]) -> bool:
        if store is None or store.add(f"{_digest(task)}/taken", 1) == 1:
            entries: list[Entry] = []
            try:
                entries = make(task)
            finally:
                if store is not None:
                    store.set(_digest(task), _packed(entries, None))
            return True
        return False

    with bar:
        try:
            threads = _THREADS // 2 if any(is_remote(file.url) for file in files) else os.cpu_count() or 1
            done = _in_threads(make_unless_taken, tasks, min(threads, _THREADS // 2), stopped.set)
            for task in (task for task, is_done in zip(tasks, done, strict=True) if not is_done):
                # If the other rank has failed or takes too long, this one does the work too.
                deadline = time.monotonic() + store.timeout.total_seconds()
                while not (is_there := store.check([_digest(task)])) and time.monotonic() < deadline:
                    time.sleep(0.05)
                if is_there and (entries := _unpacked(store.get(_digest(task)), "")[1]):
                    made.extend(entries)
                    bar.update(sum(file.size for file in task))
                else:
                    make(task)
        finally:
            stopped.set()


def _make(file: File, retries: int, progress: Callable[[int], object]) -> Entry:
    blocks: list[Block] = []
    checksum, counted, damage, form = 0, 0, "", format_of(file)

    def on_read(data: bytes) -> None:
        nonlocal checksum, counted
        checksum, counted = zlib.crc32(data, checksum), counted + len(data)
        progress(len(data))

    try:
        with ByteSource(file, retries) as source:
            source.on_read = on_read
            for block in form.blocks(source) if file.size else ():
                if form.compression and blocks:  # It cannot be entered in the middle.
                    whole = blocks.pop()
                    block = whole._replace(
                        size=whole.size + block.size, samples=whole.samples + block.samples
                    )
                blocks.append(block)
    except (CancelledError, ConfigError, ImportError):
        raise
    except Exception as error:
        if source.has_failed:
            return _unreachable(file.url, error)
        damage = str(error)
        # After a wrong checksum in a compressed file, any of its samples may be wrong.
        if isinstance(error, Unusable) or not isinstance(error, EOFError | ValueError | tarfile.TarError):
            blocks = []
    progress(max(file.size - counted, 0))
    return Entry(file, np.array(blocks, np.int64).reshape(-1, len(Block._fields)), checksum, damage)


def _store() -> Any:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore("safeloader-index", c10d._get_default_store())


@contextlib.contextmanager
def _one_at_a_time(cache_dir: str, folders: list[str]) -> Iterator[None]:
    """For processes that have no process group yet. The lock only saves work, so it may fail."""
    with contextlib.ExitStack() as stack:
        if _store() is None:
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(_cache_path(cache_dir, folders[0]) + ".indexing"))
        yield


def _in_threads(
    function: Callable[[Any], T],
    items: Sequence[Any],
    threads: int = _THREADS,
    stop: Callable[[], object] = bool,
) -> list[T]:
    """`stop` tells the running calls that nobody waits for them any more."""
    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            stop()
            raise


def _by_folder(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    folders = defaultdict(list)
    for entry in entries:
        folders[split(entry.file.url)[0]].append(entry)
    return folders


def _merged(old: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    by_name: Mapping[str, Entry] = {
        split(each.file.url)[1]: each for each in (*old, *new) if each.file.size >= 0
    }
    return list(by_name.values())


def _cache_path(cache_dir: str, folder: str) -> str:
    return os.path.join(cache_dir, "index", f"{_digest(folder)}.npz")


def _read_cached(cache_dir: str, folder: str) -> list[Entry]:
    try:
        with open(_cache_path(cache_dir, folder), "rb") as file:
            return _unpacked(file.read(), folder)[1]
    except (OSError, ValueError):
        return []


def _add_to_cache(cache_dir: str, folder: str, entries: list[Entry]) -> None:
    path = _cache_path(cache_dir, folder)
    try:
        if entries:
            with filelock.FileLock(path + ".writing"):
                _write(path, _packed(_merged(_read_cached(cache_dir, folder), entries), folder))
    except (OSError, NotImplementedError) as error:
        warn_user(f"The index cannot be kept ({error}), so each job will make it again. Pass a cache_dir.")


def _read_beside(folder: str) -> tuple[bool, list[Entry]]:
    """Whether the index was written in another place, and its entries."""
    url = folder + NAME
    try:
        with ByteSource(attempt(lambda: access.describe(url), RETRIES, public(url)), RETRIES) as source:
            place, entries = _unpacked(source.read(), folder)
    except OSError:
        return False, []
    except ValueError as error:
        warn_user(f"{public(url)} is ignored, because {error}. Run `safeloader index` again.")
        return False, []
    return place != _digest(folder), entries


def _packed(entries: Sequence[Entry], folder: str | None) -> bytes:
    """With a folder, only the files' names are stored."""
    rows = [
        [file.url if folder is None else split(file.url)[1], *file[1:], len(blocks), *rest]
        for file, blocks, *rest in entries
    ]
    header = json.dumps({"format": _FORMAT, "place": _digest(folder), "files": rows}).encode()
    blocks, buffer = np.concatenate([_NO_BLOCKS, *(entry.blocks for entry in entries)]), io.BytesIO()
    np.savez(buffer, header=np.frombuffer(header, np.uint8), blocks=blocks)
    return buffer.getvalue()


def _unpacked(data: bytes, folder: str) -> tuple[str, list[Entry]]:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            header, blocks = json.loads(arrays["header"].tobytes()), arrays["blocks"]
        entries, end = [], 0
        for name, size, version, has_ranges, count, checksum, damage, probe in header["files"]:
            file = File(folder + name, int(size), str(version), bool(has_ranges))
            entries.append(Entry(file, blocks[end : (end := end + count)], int(checksum), str(damage), probe))
        fits = blocks.dtype == np.int64 and blocks.shape == (end, len(Block._fields)) and (blocks >= 0).all()
        if header["format"] == _FORMAT and fits:
            return header["place"], entries
    except Exception as error:
        raise ValueError(f"it is damaged ({error})") from error
    raise ValueError("it is damaged or from another release")


def _write(url: str, data: bytes, mode: int = 0o666) -> None:
    """Readers see the old file or the new one, never a part."""
    if is_remote(url):
        filesystem, path = access.locate(url)
        attempt(lambda: filesystem.pipe_file(path, data), RETRIES, url)
        return
    partial = f"{url}.{uuid.uuid4().hex}"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(partial, url)
    finally:
        _remove(partial, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
