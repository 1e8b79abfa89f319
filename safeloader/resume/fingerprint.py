"""Recognise a pipeline in another process, release or machine: its stages, plain arguments and lengths."""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import accumulate, islice, zip_longest
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import torch

from safeloader.isolation.arrays import is_array
from safeloader.plan.lengths import Hidden, Length, whole_lengths
from safeloader.plan.model import Graph, Stage
from safeloader.plan.parts import attributes_of
from safeloader.stages import ENDLESS
from safeloader.upstream.api import DATAPIPE_TYPES

_SHOWN_BYTES = 3000
_SHOWN_PER_STAGE = 160
_ENDS = 16  # Of a long sequence, only this many items at each end count, and its length.
_DEPTH = 4
_IRRELEVANT = frozenset({"device", "timeout"})


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    shape: str  # A digest of the stages and edges alone.
    stages: tuple[str, ...]  # The first ones, shortened, for showing a difference.

    def difference(self, saved: Fingerprint) -> str:
        for index, (then, now) in enumerate(zip_longest(saved.stages, self.stages, fillvalue="(no stage)")):
            if then != now:
                return f"stage {index}\n  saved:   {then}\n  current: {now}"
        return f"the fingerprint\n  saved:   {saved.digest}\n  current: {self.digest}"


def fingerprint_of(graph: Graph) -> Fingerprint:
    """With every path in full, as version 1 states have it."""
    return _fingerprint(graph, describe)


def portable_fingerprint_of(graph: Graph, file_lists: Collection[Stage]) -> Fingerprint:
    """The same under another root. The sources in `file_lists` are checked by other means."""
    texts = _Texts(_without_root)
    return _fingerprint(
        graph,
        lambda stage, length: (
            f"{stage.name}(paths)" if stage in file_lists else texts.of_stage(stage, length)
        ),
    )


def describe(stage: Stage, length: Length | None = None) -> str:
    return _Texts(str).of_stage(stage, length)


def _fingerprint(graph: Graph, text_of: Callable[[Stage, Length], str]) -> Fingerprint:
    lengths = whole_lengths(graph)
    shape = [[stage.name, [each.index for each in stage.inputs]] for stage in graph.stages]
    texts = [text_of(stage, lengths[stage]) for stage in graph.stages]
    short = [
        text if len(text) <= _SHOWN_PER_STAGE else f"{text[: _SHOWN_PER_STAGE - 12]}... #{_digest(text)[:6]}"
        for text in texts
    ]
    fitting = sum(size <= _SHOWN_BYTES for size in accumulate(len(json.dumps(text)) for text in short))
    return Fingerprint(_digest([shape, texts]), _digest(shape), tuple(short[:fitting]))


def _without_root(value: str | PurePath) -> str:
    text = str(value)
    if not (isinstance(value, PurePath) or re.match(r"/\S|\w+://", text)):
        return text
    path = PurePath(text)
    return f".../{path.name if path.suffix else ''}"  # A name without a suffix may be the root's own.


@dataclass(frozen=True)
class _Texts:
    """Describes stages and their arguments."""

    of_string: Callable[[str | PurePath], str]

    def of_stage(self, stage: Stage, length: Length | None) -> str:
        arguments = self._arguments(stage.pipe, _DEPTH)
        if renamed := stage.spec.renamed_arguments:
            arguments |= {name: self._plain(value, _DEPTH) for name, value in renamed(stage.pipe).items()}
        text = f"{stage.name}({_listed(arguments)})"
        # Later lengths follow from these. A release that knows more of them must give the same digest.
        if stage.inputs or length is None or isinstance(length, Hidden) or length == ENDLESS:
            return text
        return f"{text} of {int(length)}"

    def _arguments(self, value: Any, depth: int) -> dict[str, str]:
        """The attributes that are named as constructor arguments. Others may be clocks, ids or counters."""
        attributes = attributes_of(value)
        found = {
            name: attributes.get(name, attributes.get(f"_{name}"))
            for name in _parameters(value.__class__) - _IRRELEVANT
        }
        return {name: self._plain(each, depth) for name, each in found.items() if each is not None}

    def _plain(self, value: Any, depth: int) -> str:
        try:
            return self._text_of(value, depth)
        except Exception:  # An argument that cannot be looked at is no reason to refuse the pipeline.
            return type(value).__name__

    def _text_of(self, value: Any, depth: int) -> str:
        cls = type(value)
        if issubclass(cls, DATAPIPE_TYPES) or not depth:
            return ""
        if issubclass(cls, enum.Enum):
            return str(value.name)
        if value is None or cls is bool:
            return str(value)
        if issubclass(cls, Real):
            return str(int(value) if issubclass(cls, Integral) else float(value))
        if issubclass(cls, str | PurePath):
            return json.dumps(self.of_string(value)[:1000])
        if cls is range:
            return f"range({value.start}, {value.stop}, {value.step})"
        if issubclass(cls, torch.Tensor) or is_array(value):
            return f"array{list(value.shape)}"
        if issubclass(cls, list | tuple | dict | set | frozenset):
            return self._collection(value, depth - 1)
        if cls is functools.partial:
            keywords = _listed({name: self._plain(each, depth - 1) for name, each in value.keywords.items()})
            arguments = self._collection(value.args, depth - 1)
            return f"partial({self._plain(value.func, depth)}, {arguments}, {keywords})"
        if issubclass(cls, type) or inspect.isroutine(value):
            return str(getattr(value, "__name__", cls.__name__))
        if cls.__module__.startswith(("multiprocessing", "threading", "_thread")):
            return ""
        return f"{cls.__name__}({_listed(self._arguments(value, depth - 1))})"

    def _collection(self, value: Any, depth: int) -> str:
        long = len(value) > 2 * _ENDS
        if isinstance(value, dict):
            parts = [
                f"{self._plain(key, depth)}: {self._plain(each, depth)}"
                for key, each in islice(value.items(), _ENDS)
            ]
            parts = [] if len(value) > _ENDS else sorted(parts)  # Its order may come from a set.
        elif isinstance(value, set | frozenset):
            parts = [] if long else sorted(self._plain(each, depth) for each in value)
        else:
            parts = [
                self._plain(each, depth) for each in ([*value[:_ENDS], *value[-_ENDS:]] if long else value)
            ]
        shown = ", ".join(filter(None, parts))
        return f"[{len(value)} items #{_digest(shown)[:8]}]" if long or len(shown) > 100 else f"[{shown}]"


def _listed(arguments: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(arguments.items()) if value)


@functools.lru_cache(maxsize=512)
def _parameters(cls: Any) -> frozenset[str]:
    initialisers = (
        inspect.unwrap(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base)
    )
    codes = [each.__code__ for each in initialisers if inspect.isfunction(each)]
    return frozenset(
        name for code in codes for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
