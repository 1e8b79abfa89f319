"""Record the samples that leave a stage in the middle of a running pipeline, in whichever process."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from safeloader.auditing.running.digests import Digester
from safeloader.auditing.running.records import MAIN_PROCESS, Delivery
from safeloader.upstream.api import IterDataPipe


class Tap(IterDataPipe[Any]):
    """Hands on a stage's items, and appends their digests to a file for each epoch and process."""

    datapipe: Any
    digester: Digester
    folder: Path
    full_size: int  # Shorter batches are recorded and then dropped, as the stage's `drop_last` would.

    def __iter__(self) -> Iterator[Any]:
        with (self.folder / "current" / str(os.getpid())).open("ab", 0) as file:
            for item in self.datapipe:
                file.write(pickle.dumps(self.digester(item)))
                if not self.full_size or len(item) >= self.full_size:
                    yield item

    def __len__(self) -> int:
        return len(self.datapipe)


def insert_tap(pipe: Any, digester: Digester, folder: Path, full_size: int) -> None:
    """Turn `pipe` into a tap on a copy of itself, so that its readers need no editing."""
    inner = object.__new__(type(pipe))
    inner.__dict__ = pipe.__dict__
    pipe.__dict__ = {"datapipe": inner, "digester": digester, "folder": folder, "full_size": full_size}
    pipe.__class__ = Tap


def start_epoch(folder: Path, epoch: int) -> None:
    """A worker that is still reading the last epoch keeps writing to that epoch's file."""
    (folder / str(epoch)).mkdir(parents=True)
    (folder / "next").symlink_to(str(epoch))
    (folder / "next").replace(folder / "current")


def recorded(folder: Path) -> Delivery:
    """What the taps saw in the current epoch, with the workers taking turns as they do in the loader."""
    delivery = Delivery()
    pids = sorted(int(path.name) for path in (folder / "current").iterdir())
    workers = [pid for pid in pids if pid != os.getpid()]  # They were started in the order of their numbers.
    files = (
        _read(folder / "current" / str(pid), workers.index(pid) if pid in workers else MAIN_PROCESS)
        for pid in pids
    )
    for worker, (digests, labels) in filter(None, chain.from_iterable(zip_longest(*files))):
        delivery.add(digests, labels, worker)
    return delivery


def _read(path: Path, worker: int) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        while True:
            try:
                yield worker, pickle.load(file)
            except (EOFError, pickle.UnpicklingError):  # After a limit, a worker may be in mid-write.
                return
