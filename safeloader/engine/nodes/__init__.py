"""The fast forms of built-in stages. One is used only where it gives what the installed torch gives."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, cast

import torch

from safeloader.engine.node import Node
from safeloader.engine.nodes import (
    archives,
    control,
    maps,
    openers,
    own_code,
    readers,
    shuffling,
    sources,
    threads,
)
from safeloader.errors import raise_if_from_handler
from safeloader.graph.model import Stage
from safeloader.graph.table import SPECS
from safeloader.rng import generators_untouched
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.files import cache_parts
from safeloader.upstream.stages import is_shuffling, is_upstream

# By the names that the stages' specs give in `node`.
FORMS: dict[str, type[Node]] = {
    "plain": own_code.Plain,
    "wrapped": sources.Wrapped,
    "lookup": sources.IndexLookup,
    "shuffled_lookup": sources.ShuffledLookup,
    "map": maps.Map,
    "filter": maps.Filter,
    "flatmap": maps.FlatMap,
    "batch": maps.Batch,
    "unbatch": maps.Unbatch,
    "repeat": maps.Repeat,
    "shuffle": shuffling.Shuffle,
    "shuffle_within": shuffling.ShuffleWithin,
    "shard": control.Shard,
    "header": control.Header,
    "enumerate": control.Enumerate,
    "cycle": control.Cycle,
    "concat": control.Concat,
    "zip": control.Zip,
    "mux": control.Mux,
    "mixture": control.Mixture,
    "threadpool_map": threads.ThreadPoolMap,
    "prefetch": threads.Prefetch,
    "list_files": openers.Lister,
    "open": openers.Opener,
    "open_http": openers.HttpOpener,
    "open_fsspec": openers.FsspecOpener,
    "each_stream": openers.EachStream,
    "decompress": openers.Decompress,
    "tar": archives.Tar,
    "zip_archive": archives.ZipArchive,
    "rar": archives.Rar,
    "lines": readers.Lines,
    "csv": readers.Csv,
    "chunks": readers.Chunks,
    "records": readers.Records,
    "parquet": readers.Parquet,
    "each_item": readers.EachItem,
    "webdataset": archives.WebDataset,
    "on_disk_cache": openers.OnDiskCache,
}


def register_form(name: str, form: type[Node]) -> None:
    """For a stage of our own, whose class is defined in a higher layer."""
    FORMS[name] = form


_HARMLESS = {"__init__", "__len__", "__getstate__", "__setstate__", "__repr__", "__str__", "__deepcopy__"}
_METHODS: dict[type, tuple[list[Any], dict[str, Any]]] = {}
# Runs a pipeline with its last stage in a given form.
Trial = Callable[[Any, type[Node]], Iterable[Any]]


def form_of(stage: Stage, trial: Trial | None = None) -> type[Node] | None:
    """None for a stage that has to run its own code, and whose position is not known."""
    if cache_parts(stage.pipe):
        return FORMS["on_disk_cache"]
    cls, base = stage.pipe.__class__, stage.spec.cls
    form = FORMS.get(SPECS[base].node or "") if base in SPECS else None
    if form is None or not isinstance(stage.pipe, IterDataPipe) or stage.spec.opaque:
        return None
    methods = _methods_of(base)
    own = [vars(stage.pipe), *map(vars, cls.__mro__[: cls.__mro__.index(base)])]
    if any((methods.keys() & names) - _HARMLESS for names in own):
        return None
    if not form.reads(stage) or not form.fits(stage.pipe):
        is_off = SPECS[base].node == "shuffle" and not is_shuffling(stage.pipe)
        return FORMS["plain"] if is_off and form.reads(stage) else None
    return form if trial is None or _agrees(cast(Any, form), tuple(methods.values()), trial) else None


def _methods_of(base: type) -> dict[str, Any]:
    """They are listed again only if a class has been patched since."""
    members = [list(each.__dict__.values()) for each in base.__mro__]
    known = _METHODS.get(base)
    if known is None or known[0] != members:
        methods = {
            name: method
            for each in reversed(base.__mro__)
            if is_upstream(each)
            for name, method in vars(each).items()
            if isinstance(method, FunctionType)
        }
        known = _METHODS[base] = members, methods
    return known[1]


@functools.lru_cache(maxsize=256)
def _agrees(form: Any, methods: tuple[FunctionType, ...], trial: Trial) -> bool:
    """`methods` are part of the key, so that a class that is patched later is judged again."""
    homes = (str(inspect.unwrap(each).__globals__.get("__name__")) for each in methods)
    if not all(home.startswith(("torch.", "torchdata.")) for home in homes):
        return False
    with generators_untouched(), warnings.catch_warnings(), torch.device("cpu"):
        warnings.simplefilter("ignore")
        return all(
            _outcome(theirs) == _outcome(trial(ours, form))
            for theirs, ours in zip(form.examples(), form.examples(), strict=True)
            if form.fits(ours)
        )


def _outcome(items: Iterable[Any]) -> list[Any]:
    seen: list[Any] = []
    try:
        for item in items:
            seen.append((type(item), repr(item)))
    except Exception as error:
        raise_if_from_handler(error)
        seen.append(type(error))
    return seen
