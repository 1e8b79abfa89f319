"""What a pipeline's sources hold: its lists of files, its other lists, its arrays and a mix's weights."""

from __future__ import annotations

import base64
import ctypes
import json
import logging
import math
import mmap
import os
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

from safeloader.checkpoint.fingerprint import checksum
from safeloader.errors import Checks, StateError
from safeloader.graph.callables import data_of
from safeloader.graph.model import Graph, Stage, build_graph
from safeloader.isolation.arrays import is_array, is_dense_tensor, root_of
from safeloader.storage import listings

Weights = dict[str, dict[str, float]]  # For each `mix`, by its key, the weight of each source.
_logger = logging.getLogger("safeloader")
_LISTED_CHANGES = 20
_NAME_BYTES = 2000
_CHUNK = 10_000
_ENDS = 32
_ARRAY_BYTES = 256 << 20  # A checksum of this much takes a fraction of a second.
_PATH = re.compile(r"[^\n/]*/[^\n]*")
_FOLDERS = re.compile(r'"(?:/|\w+://)[^"]*/')  # In JSON, of absolute paths and URLs.
_URL = re.compile(r"\w+://\S+")
_CREDENTIALS = re.compile(r"(?<=://)[^/]+(?=@)|(?<=\?)(?!#\w{10}\b).+")  # A login, or a signed query.


class Contents:
    """Nothing is read through until a state is saved or loaded."""

    def __init__(self, graph: Graph, share: Collection[object]) -> None:
        shared = set(map(id, share))  # The script may change these at any time.
        held = {stage: data_of(stage.pipe) for stage in graph.stages if type(stage.pipe) is stage.spec.cls}
        held = {stage: data for stage, data in held.items() if id(data) not in shared}
        lists = {stage: data for stage, data in held.items() if type(data) in (list, tuple) and data}
        # A lister checks the files under its roots as it runs.
        roots = {stage for stage in lists if any(each.spec.lists_files for each in graph.readers[stage])}
        self._files = {
            stage: data for stage, data in lists.items() if stage not in roots and _are_paths(data)
        }
        self.file_lists = {*roots, *self._files, *(stage for stage in graph.stages if stage.spec.refresh)}
        self._others = {stage: data for stage, data in lists.items() if stage not in self.file_lists}
        self._files |= {stage: data for stage, data in held.items() if _is_array_of_paths(data)}
        self._arrays = {stage: data for stage, data in held.items() if _is_array_of_numbers(data)}
        self.graph, self._share = graph, share
        self._mixes = {str(stage.key): stage for stage in graph.stages if stage.spec.named_inputs}
        self.weights: Weights = {key: vars(each.pipe)["weights_by_name"] for key, each in self._mixes.items()}

    @cached_property
    def saved(self) -> dict[str, Any]:
        arrays = {str(stage.index): _digest_of_array(data) for stage, data in self._arrays.items()}
        return self.required | ({"arrays": arrays} if arrays else {})

    @cached_property
    def required(self) -> dict[str, Any]:
        """What a resume cannot do without. An array may be made again with other rounding."""
        digests = {stage: _digest_of_list(data) for stage, data in self._others.items()}
        files = {
            str(stage.index): [count, checksums, names and base64.b64encode(names).decode()]
            for stage, (_, (count, checksums, names)) in self._listings.items()
        }
        return {
            "digests": {str(stage.index): each for stage, each in digests.items() if each},
            "files": files,
            **({"weights": self.weights} if self.weights else {}),
        }

    def without_added_sources(self, saved: Weights) -> Contents:
        """Of the pipeline as it was before any `mix` gained a source. A StateError if one has lost any."""
        added: set[int] = set()
        for key in sorted(saved.keys() & self._mixes.keys()):
            stage, names = self._mixes[key], self.weights[key]
            if missing := sorted(saved[key].keys() - names):
                raise StateError(
                    f"The state has the source {missing[0]!r}, which is missing from this mix. To retire a "
                    "source, keep it and give it the weight 0."
                )
            sources = zip(names, stage.inputs, strict=True)
            added.update(id(source.pipe) for name, source in sources if name not in saved[key])
        if not added:
            return self
        inputs = {
            id(stage.pipe): [each.pipe for each in stage.inputs if id(each.pipe) not in added]
            for stage in self.graph.stages
        }
        return Contents(build_graph(self.graph.output.pipe, lambda pipe: inputs[id(pipe)]), self._share)

    def changed_shares(self, saved: Weights) -> list[str]:
        """A few words for each source that has another share than it had."""
        changes = []
        for key in sorted(saved.keys() & self.weights.keys()):
            then, now = _shares(saved[key]), _shares(self.weights[key])
            changes += [
                f"{name} from {then.get(name, 0):.4g} to {share:.4g}"
                for name, share in now.items()
                if share != then.get(name, 0)
            ]
        return changes

    def check(self, saved: dict[str, Any], checks: Checks, *, in_mid_epoch: bool) -> None:
        """For a pipeline whose stages are the saved ones."""
        for index, digest in self.required["digests"].items():
            if saved["digests"].get(index, digest) != digest:
                stage = self.graph.stages[int(index)]
                checks.resume_differs(
                    f"The state is from another pipeline: stage {index}, {stage.name}, has other items. "
                    "Build the pipeline as it was, or start afresh without this state."
                )
        for stage, (root, now) in self._listings.items():
            if in_mid_epoch and str(stage.index) in saved["files"]:
                count, checksums, names = saved["files"][str(stage.index)]
                before = count, tuple(checksums), names and base64.b64decode(names)
                if change := listings.difference([root], before, now):
                    checks.resume_differs(
                        "The files have changed since the state was saved in mid-epoch: "
                        f"{_without_credentials(change)}. Restore them, or resume from a state that was "
                        "saved between two epochs."
                    )

    def check_arrays(self, saved: dict[str, Any], on_difference: Callable[[str], None]) -> None:
        for index, digest in saved.get("arrays", {}).items():
            if self.saved.get("arrays", {}).get(index, digest) != digest:
                on_difference(
                    f"The array of stage {index}, {self.graph.stages[int(index)].name}, holds other values "
                    "than when this state was saved. If its samples have changed or moved, the rest of this "
                    "epoch may repeat or lose samples."
                )

    @cached_property
    def _listings(self) -> dict[Stage, tuple[str, listings.Summary]]:
        found = {}
        for stage, data in self._files.items():
            paths, room = list(map(str, data)), _NAME_BYTES // len(self._files)
            root, (count, checksums, names) = _summary(paths, room)
            if names:  # A state holds these, to name a file that has gone.
                root, (_, _, names) = _summary(list(map(_without_credentials, paths)), room)
            found[stage] = root, (count, checksums, names)
        return found


def log_changes(changes: list[str]) -> None:
    listed, more = ", ".join(changes[:_LISTED_CHANGES]), len(changes) - _LISTED_CHANGES
    listed += f", and {more:,} more" if more > 0 else ""
    _logger.warning("The weights of mix change at this resume. As shares of 1: %s", listed)


def _shares(weights: dict[str, float]) -> dict[str, float]:
    whole = math.fsum(weights.values())
    return {name: weight / whole for name, weight in weights.items()}


def _summary(paths: list[str], room: int) -> tuple[str, listings.Summary]:
    root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (commonpath would spoil URLs)
    return root, listings.summarise([listings.Listing(root, paths)], room)


def _without_credentials(text: str) -> str:
    return _URL.sub(lambda url: _CREDENTIALS.sub(lambda each: checksum(each[0]), url[0]), text)


def _is_array_of_numbers(data: Any) -> bool:
    """In memory, and small enough to read through."""
    in_memory = (
        is_array(data) and data.dtype.kind in "biufc" and not isinstance(root_of(data).base, mmap.mmap)
    )
    return (in_memory or is_dense_tensor(data)) and 0 < data.nbytes <= _ARRAY_BYTES


def _digest_of_array(data: Any) -> int:
    if is_array(data):
        return zlib.crc32(data.ravel())
    data = data.resolve_conj().resolve_neg().contiguous()
    return zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))


def _is_array_of_paths(data: Any) -> bool:
    is_text = is_array(data) and data.ndim == 1 and data.dtype.kind in "UO" and len(data) > 0
    return is_text and _are_paths([*data[:_ENDS].tolist(), *data[-_ENDS:].tolist()])


def _are_paths(items: Sequence[Any]) -> bool:
    """By those at each end, since a long list would slow the loader's construction."""
    ends = *items[:_ENDS], *items[-_ENDS:]
    return all(isinstance(each, PurePath) or (type(each) is str and _PATH.fullmatch(each)) for each in ends)


def _digest_of_list(items: Sequence[Any]) -> int | None:
    """None unless they are plain data. Other lists are left to the resume's own check."""
    digest = 0
    try:
        for start in range(0, len(items), _CHUNK):
            text = json.dumps(items[start : start + _CHUNK], sort_keys=True)
            digest = zlib.crc32(_FOLDERS.sub('"', text).encode(), digest)
    except (TypeError, ValueError, RecursionError):
        return None
    return digest
