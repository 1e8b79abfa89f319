"""What the script changes in a dataset or sampler after it has made the loader.

A change to an object in `share` is sent to the workers. Any other has no effect, and gets a warning.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from torch import is_tensor
from torch.utils.data import BatchSampler

from safeloader.datasets.handles import (
    CONTAINERS,
    Handle,
    Path,
    Settings,
    changed,
    handles_in,
    is_copied,
    settings_of,
    with_epochs,
)
from safeloader.datasets.indexed import SamplerHandle
from safeloader.errors import ConfigError, warn_user
from safeloader.graph.parts import PLAIN_TYPES
from safeloader.graph.table import spec_of
from safeloader.isolation.arrays import is_array
from safeloader.isolation.pickling import dumps
from safeloader.rng import is_generator
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe


class SharedChanges:
    """Make it when the workers start, from the pipe that they start with."""

    def __init__(self, pipe: DataPipe) -> None:
        self._sent = {handle: settings_of(handle) for handle in handles_in(pipe) if handle.is_shared}
        for number, handle in enumerate(self._sent):
            handle.number = number

    def added_to(self, reset_fn: Any) -> Any:
        """A function for the workers to call on their pipes, which also brings the changes since the last."""
        changes = {}
        for handle, before in self._sent.items():
            now = self._sent[handle] = settings_of(handle)
            if paths := _set_by_script(before, now):
                changes[handle.number] = [(path, _pickled(handle, path, now[path][0])) for path in paths]
        return partial(_receive, changes, reset_fn) if changes else reset_fn


class LostChanges:
    """Make it from the script's own pipe, when the loader copies that."""

    def __init__(self, original: DataPipe, share: Collection[object]) -> None:
        self._shared = set(map(id, share))
        handles = handles_in(original)
        self._roots = {id(each.dataset) for each in handles}
        self._copied = {each: self._settings_of(each) for each in handles}

    def _settings_of(self, handle: Handle) -> Settings:
        def is_private(value: Any) -> bool:
            # A sampler's dataset has a handle of its own.
            is_others = id(value) in self._roots and value is not handle.dataset
            is_copy = type(value) in CONTAINERS or is_copied(value)
            return is_copy and not is_others and id(value) not in self._shared

        # A dataset's large data is shared and may be a cache. A sampler's are its weights.
        large = isinstance(handle, SamplerHandle)
        return settings_of(handle, is_private, large=large) if is_private(handle.dataset) else {}

    def warn(self) -> None:
        """Call it before each epoch."""
        for handle, before in list(self._copied.items()):
            now = self._copied[handle] = self._settings_of(handle)
            paths = _set_by_script(before, now)
            # The loader makes the script's calls of `set_epoch` itself.
            by_epoch = (
                {path for epoch in (0, 1) for path, _ in handle.changed_by_set_epoch(epoch)} if paths else ()
            )
            if lost := [path for path in paths if path not in by_epoch]:
                del self._copied[handle]
                name = _name(handle, lost[0])
                warn_user(
                    f"{name} has changed since the loader was made, but the loader reads a copy. To change "
                    f"it between epochs, pass the {name.partition('.')[0]} to the loader in share=[...]."
                )


def warn_of_repeated_order(pipes: Iterable[Any], reached: Collection[object]) -> None:
    """Call it when a second epoch begins. `reached` are the objects that the loader reads uncopied."""
    for pipe in pipes:
        dataset = vars(pipe).get(spec_of(pipe).data or "")
        if isinstance(dataset, DATAPIPE_TYPES) or any(each is dataset for each in reached):
            continue
        if next(with_epochs(dataset), None) is not None:
            warn_user(
                f"{type(dataset).__name__} has a set_epoch, but your calls do not reach the copy that the "
                "loader reads, so it gives the same order in every epoch. Replace the wrapper and its "
                "sharding_filter with safeloader.from_dataset(dataset), which calls set_epoch in each epoch."
            )


def _set_by_script(before: Settings, now: Settings) -> list[Path]:
    """Without what the script's own reading leaves, such as a file that is opened on first use."""

    def is_setting(old: Any, new: Any) -> bool:
        if old is None:
            return (
                type(new) in (*PLAIN_TYPES, *CONTAINERS) or callable(new) or is_array(new) or is_tensor(new)
            )
        return not (new is old and is_generator(new))

    paths = changed(before, now)
    # A new object comes with all its attributes.
    replaced = {path for path in paths if before.get(path, [None])[0] is not now[path][0]}
    outermost = (path for path in paths if not any(path[:end] in replaced for end in range(len(path))))
    return [path for path in outermost if is_setting(before.get(path, [None])[0], now[path][0])]


def _pickled(handle: Handle, path: Path, value: Any) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise ConfigError(
            f"{_name(handle, path)} has changed, and cannot be sent to the workers: {error}. Make a new "
            "loader after this change."
        ) from error


def _receive(changes: dict[int, list[tuple[Path, bytes]]], reset_fn: Any, pipe: DataPipe) -> Any:
    for handle in handles_in(pipe):
        handle.changes = [(path, pickle.loads(value)) for path, value in changes.get(handle.number, ())]
    return reset_fn(pipe) if reset_fn else pipe


def _name(handle: Handle, path: Path) -> str:
    holder, names = handle.dataset, path[1:]
    if type(holder) is BatchSampler and len(names) > 1 and names[0] == "sampler":  # `batch_size` made it.
        holder, names = holder.sampler, names[1:]
    return ".".join(map(str, (type(holder).__name__, *names)))
