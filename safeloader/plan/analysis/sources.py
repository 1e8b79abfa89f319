"""Inspect a source without reading it: its files, its count, its order, and whether it can start again."""

from __future__ import annotations

import dis
import inspect
import os
from collections.abc import Iterator
from io import IOBase
from itertools import islice
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data.datapipes.utils.common import match_masks

from safeloader.plan.callables import entry_functions, iterable_of
from safeloader.plan.flow import Step
from safeloader.stages import spec_of
from safeloader.upstream.api import DataPipe, iter_pipes
from safeloader.upstream.stages import is_upstream

_MAX_ROOTS = 64


def local_roots(lister: DataPipe) -> list[str] | None:
    """The folders of a FileLister, if they are a short, plain list."""
    if not isinstance(lister, iter_pipes.FileLister) or spec_of(lister).opaque:
        return None
    roots = None if spec_of(lister.datapipe).opaque else iterable_of(lister.datapipe)
    if not isinstance(roots, list | tuple) or len(roots) > _MAX_ROOTS:
        return None
    return list(map(os.fspath, roots)) if all(isinstance(root, str | os.PathLike) for root in roots) else None


def count_files(lister: Any, at_most: int) -> int | None:
    """How many files a local FileLister matches. The search stops at `at_most`."""
    roots = local_roots(lister)
    if roots is None:
        return None
    names = (name for root in roots for name in _file_names(root, lister.recursive))
    try:
        return sum(1 for _ in islice((name for name in names if match_masks(name, lister.masks)), at_most))
    except OSError:
        return None


def _file_names(root: str, recursive: bool) -> Iterator[str]:
    """Unlike `os.walk`, this does not list the whole of a huge folder before its first answer."""
    if os.path.isfile(root):
        yield os.path.basename(root)
        return
    folders = [root]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield entry.name
                elif recursive and not entry.is_symlink():
                    folders.append(entry.path)


def is_in_memory(items: object) -> bool:
    """Whether reading this collection, tensor or array runs no code of the user's."""
    kind = type(items)
    if kind.__module__ == "builtins":
        return kind is not GeneratorType
    is_array = any(f"{base.__module__}.{base.__name__}" == "numpy.ndarray" for base in kind.__mro__)
    return is_array or issubclass(kind, (list, tuple, str, bytes, dict, set, frozenset, torch.Tensor))


def is_ours(step: Step) -> bool:
    """Whether `from_dataset`, `from_files`, `mix` or `pack` made the step."""
    return type(step.members[-1].pipe).__module__.startswith("safeloader.")


def is_one_shot(pipe: DataPipe) -> bool:
    """Whether a second pass would carry on where the first stopped."""
    if (items := iterable_of(pipe)) is not None and not spec_of(pipe).opaque:
        kind = type(items)
        uncopied = not vars(pipe)["deepcopy"] or issubclass(kind, GeneratorType | IOBase)
        return uncopied and hasattr(kind, "__next__") and not _rewinds(pipe)
    own = {name for base in type(pipe).__mro__ if not is_upstream(base) for name in vars(base)}
    return "__next__" in own and not _has_reset(type(pipe)) and not _rewinds(pipe)


def _has_reset(cls: Any) -> bool:
    return not inspect.unwrap(cls.reset).__module__.startswith("torch.")


def _rewinds(pipe: DataPipe) -> bool:
    """Whether `__iter__` does more than `return self`."""
    return any(
        instruction.opname.startswith(("STORE_ATTR", "CALL", "YIELD"))
        for function in entry_functions(pipe)
        if function.__name__ == "__iter__"
        for instruction in dis.get_instructions(function)
    )


def known_count(step: Step, at_most: int) -> float | None:
    """A step's length, with the files of a local FileLister counted up to `at_most`."""
    while step.length is None and step.role.one_for_one and not step.opaque and step.inputs:
        if step.name == "end_caching":  # One archive may become many files.
            return None
        step = step.inputs[0]
    return count_files(step.pipe, at_most) if step.length is None else step.length


def is_ordered_by_salted_hash(items: Any) -> bool:
    """Whether `items` is a set of strings or paths, which each new interpreter orders differently."""
    if (
        type(items) not in (set, frozenset)
        or len(items) < 2
        or os.environ.get("PYTHONHASHSEED", "").isdigit()
    ):
        return False
    parts = (part for item in islice(items, 64) for part in (item if type(item) is tuple else (item,)))
    return any(issubclass(type(part), str | bytes | os.PathLike) for part in parts)
