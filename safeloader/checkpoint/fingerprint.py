"""Recognise a pipeline in another process, release or machine: its stages, plain arguments and lengths.

A state is copied to places that a key or a password must not reach, so a string counts by its checksum.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice, zip_longest
from numbers import Integral, Real
from operator import attrgetter
from pathlib import PurePath
from typing import Any

import torch

from safeloader.graph.lengths import Hidden, Length, whole_lengths
from safeloader.graph.model import Graph, Stage
from safeloader.graph.parts import attributes_of
from safeloader.graph.spec import ENDLESS
from safeloader.isolation.arrays import is_array
from safeloader.upstream.api import DATAPIPE_TYPES
from safeloader.upstream.stages import is_upstream

_SHOWN_BYTES = 3000
_ENDS = 16  # Of a long sequence, only this many items at each end count, and its length.
_DEPTH = 4
_IRRELEVANT = frozenset({"device", "timeout"})
_STRING = r'"(?:\\.|[^"\\])*"?'  # A text that was cut may end inside one.
_CUT = re.compile(r"\.\.\. #\w{6}$")
_NO_STAGE = "(no stage)"


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    shape: str  # A digest of the stages and edges alone.
    fixed: str | None  # A digest of the built-in stages' own settings, if it is known.
    stages: tuple[str, ...]  # The first ones, shortened, for showing a difference.


@dataclass(frozen=True)
class Difference:
    text: str
    is_users: bool  # It lies in the user's own stages, functions or data.


def checksum(value: str | PurePath) -> str:
    return f"#{_digest(str(value))[:10]}"


def without_root(value: str | PurePath) -> str:
    text = str(value)
    if not (isinstance(value, PurePath) or re.match(r"/\S|\w+://", text)):
        return text
    path = PurePath(text)
    return f".../{path.name if path.suffix else ''}"  # A name without a suffix may be the root's own.


@dataclass(frozen=True)
class Style:
    """A way to describe stages and their arguments."""

    of_string: Callable[[str | PurePath], str]
    hides_file_lists: bool = True
    longest: int = 1500  # The characters that are kept of one stage's text.
    name_of: Callable[[Stage], str] = attrgetter("name")

    def of_stage(self, stage: Stage, length: Length | None = None) -> str:
        arguments = self._arguments(stage.pipe, _DEPTH)
        if renamed := stage.spec.renamed_arguments:
            arguments |= {name: self._plain(value, _DEPTH) for name, value in renamed(stage.pipe).items()}
        text = f"{self.name_of(stage)}({_listed(arguments)})"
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


EXACT = Style(checksum, hides_file_lists=False)
PORTABLE = Style(lambda value: checksum(without_root(value)))  # The same under another root.


def fingerprint_of(graph: Graph, style: Style = EXACT, file_lists: Collection[Stage] = ()) -> Fingerprint:
    """The sources in `file_lists` are checked by other means."""
    lengths, hidden = whole_lengths(graph), file_lists if style.hides_file_lists else ()
    shape = [[style.name_of(stage), [each.index for each in stage.inputs]] for stage in graph.stages]
    texts = [
        f"{stage.name}(paths)" if stage in hidden else style.of_stage(stage, lengths[stage])
        for stage in graph.stages
    ]
    fixed = [
        {name: value for name, value in _arguments_in(text).items() if not _is_users(stage, name)}
        for stage, text in zip(graph.stages, texts, strict=True)
    ]
    short = [
        text if len(text) <= style.longest else f"{text[: style.longest - 12]}... #{_digest(text)[:6]}"
        for text in texts
    ]
    fitting = sum(size <= _SHOWN_BYTES for size in accumulate(len(json.dumps(text)) for text in short))
    return Fingerprint(_digest([shape, texts]), _digest(shape), _digest(fixed), tuple(short[:fitting]))


def difference(saved: Fingerprint, now: Fingerprint, graph: Graph) -> Difference | None:
    """The first one that is not the user's to accept, or else the first of all. `graph` gave `now`."""
    if saved.digest == now.digest:
        return None
    is_users = saved.shape == now.shape and saved.fixed in (None, now.fixed)
    found = list(_differences(saved, now, graph))
    for each in found:
        if not each.is_users:
            return each
    if found and is_users:
        return found[0]
    return Difference(f"the fingerprint\n  saved:   {saved.digest}\n  current: {now.digest}", is_users)


def _differences(saved: Fingerprint, now: Fingerprint, graph: Graph) -> Iterator[Difference]:
    is_alike = saved.shape == now.shape
    pairs = zip(saved.stages, now.stages, strict=False)
    for index, (then, text) in enumerate(
        pairs if is_alike else zip_longest(saved.stages, now.stages, fillvalue=_NO_STAGE)
    ):
        if then == text:
            continue
        old, new = _arguments_in(then), _arguments_in(text)
        # What follows the cut in a text is not known to differ.
        known = old.keys() & new.keys() if _CUT.search(then) or _CUT.search(text) else old | new
        names = sorted(name for name in known if is_alike and old.get(name) != new.get(name))
        where = f"the argument {', '.join(filter(None, names))} of " if any(names) else ""
        yield Difference(
            f"{where}stage {index}\n  saved:   {_hidden(then)}\n  current: {_hidden(text)}",
            is_alike and all(_is_users(graph.stages[index], name) for name in names),
        )


def _arguments_in(text: str) -> dict[str, str]:
    """The values in a stage's text, by names such as `fn.api_key`. All the rest has the name ''."""
    whole, was_cut = _CUT.subn("", text)
    found: defaultdict[str, str] = defaultdict(str)
    path, name = [""], ""
    for token in re.findall(rf"{_STRING}|\w+=?|\S", whole):
        if token in "([":
            path.append("")
        elif token in ")]":
            path = path[:-1] or [""]
        elif token == ",":
            path[-1] = ""
        elif token[0] != '"' and token[-1] == "=":
            path[-1] = token[:-1]
        else:
            name = ".".join(filter(None, path))
            found[name] += f"{token} "
    return {each: value for each, value in found.items() if not (was_cut and each == name)}


def _is_users(stage: Stage, name: str) -> bool:
    """False for a setting of a built-in stage, such as `batch_size`, and true for its function or data."""
    cls, name = stage.pipe.__class__, name.partition(".")[0]
    if name in ("", "indices", stage.spec.data) or not (
        is_upstream(cls) or cls.__module__.startswith("safeloader.")
    ):
        return True
    attributes = attributes_of(stage.pipe)
    value = attributes.get(name, attributes.get(f"_{name}"))
    return not isinstance(value, Real | str | PurePath | enum.Enum | list | tuple | dict | set | None)


def _hidden(text: str) -> str:
    """With a checksum for each string that is not one already, as in an older state."""
    return re.sub(
        _STRING,
        lambda each: each[0] if re.fullmatch(r'"#\w{10}"', each[0]) else f'"{checksum(each[0])}"',
        text,
    )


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
