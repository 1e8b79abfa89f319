"""Pickle a pipeline, for a spawned worker or a saved state: lambdas and closures included."""

from __future__ import annotations

import ast
import copyreg
import functools
import io
import operator
import os
import sys
import tokenize
import types
from collections.abc import Callable, Iterable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

from safeloader.graph.model import build_graph
from safeloader.graph.parts import PLAIN_TYPES, nested_types, parts_of
from safeloader.isolation import arrays, copying
from safeloader.isolation.copying import uses_default_pickling
from safeloader.rng import generator_at, global_generators
from safeloader.upstream import stages
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe


def find_culprit(value: object, attempt: Callable[[object], object]) -> tuple[str, object] | None:
    """The path to the innermost part on which `attempt` raises, and that part."""
    if not _fails(attempt, value):
        return None
    path, seen = "", {id(value)}
    while True:
        for step, part, _ in parts_of(value):
            if type(part) not in PLAIN_TYPES and id(part) not in seen and _fails(attempt, part):
                seen.add(id(part))
                path, value = path + step, part
                break
        else:
            return path, value


def _fails(attempt: Callable[[object], object], value: object) -> bool:
    try:
        attempt(value)
    except Exception:
        return True
    return False


class PipePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.classes: list[type] = []  # Every class met, some of which travel by value.
        self._generators = global_generators()

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, DATAPIPE_TYPES) and uses_default_pickling(value):
            return copyreg.__newobj__, (cls,), stages.state_of(value)  # type: ignore[attr-defined]
        if id(value) in self._generators:
            return generator_at, self._generators[id(value)]
        if arrays.is_array(value):
            return arrays.reduce_memory_map(value)
        if get_spawning_popen() is not None and (recipe := _reduce_for_child(value)):
            return recipe
        if cls is torch.UntypedStorage:
            # Tensors of the newer dtypes, such as uint16, have one. torch can unpickle only typed storages.
            return _view_on(value, torch.uint8)._typed_storage().__reduce__()
        if cls is torch.TypedStorage and value.dtype in (torch.uint16, torch.uint32, torch.uint64):
            # torch 2.5 gives these a typed storage, which it cannot pickle.
            return _typed_storage, (value._untyped_storage, value.dtype)
        if recipe := copying.reduce_iterator(value):
            return recipe
        if issubclass(cls, type):
            self.classes.append(value)
        if issubclass(cls, type | types.FunctionType) and _script_defines(value):
            return NotImplemented
        return super().reducer_override(value)


class SourcesFirst:
    """Pickles as `pipe` does, but without recursing along its stages."""

    def __init__(self, pipe: DataPipe) -> None:
        self.pipe = pipe

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([stage.pipe for stage in build_graph(self.pipe).stages], -1)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    PipePickler(file).dump(value)
    return file.getvalue()


def unpicklable_part(value: object) -> tuple[str, object] | None:
    """What keeps `value` from reaching a spawned worker, and the path to it. Other stages are not judged."""

    def attempt(part: object) -> None:
        with open(os.devnull, "wb") as nowhere:
            _Probe(nowhere, value).dump(part)

    return find_culprit(value, attempt)


def explain_unpicklable(pipe: DataPipe) -> str | None:
    for stage in build_graph(pipe).stages:
        if found := unpicklable_part(stage.pipe):
            return f"{stage.name}{found[0]}, a {type(found[1]).__name__}"
    return None


class _Probe(PipePickler):
    """Pickles only what might fail."""

    def __init__(self, file: Any, judged: object) -> None:
        super().__init__(file)
        self._judged = judged

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if (
            (issubclass(cls, DATAPIPE_TYPES) and value is not self._judged)
            or cls.__module__.startswith("multiprocessing.")
            or issubclass(cls, torch.Tensor)
            or (arrays.is_array(value) and not value.dtype.hasobject)
        ):
            return int, ()
        recipe = super().reducer_override(value)
        if value is self._judged and recipe is not NotImplemented and type(recipe[-1]) is dict:
            return *recipe[:-1], {name: each for name, each in recipe[-1].items() if not _is_plain([each])}
        return recipe


def _is_plain(values: Iterable[Any]) -> bool:
    """Whether these are plain data. Pickling many rows to find out would take memory for each of them."""
    return all(kind in PLAIN_TYPES or kind in (list, tuple, set, dict) for kind in nested_types(values))


def _reduce_for_child(value: Any) -> Any:
    """What stays connected to this process when multiprocessing hands it to a child: shared memory, pipes."""
    cls = type(value)
    if cls is torch.Tensor and value.layout is torch.strided and value.is_cpu and value.is_shared():
        return _view_on, (
            value.untyped_storage(),
            value.dtype,
            value.storage_offset(),
            value.shape,
            value.stride(),
        )
    # torch's other reducers would move the loader's own tensors into shared memory.
    is_torchs = issubclass(cls, torch.Tensor | torch.TypedStorage | torch.UntypedStorage)
    if callable(value) or (is_torchs and not (cls is torch.UntypedStorage and value.is_shared())):
        return None
    reducer = ForkingPickler._extra_reducers.get(cls)  # type: ignore[attr-defined]
    return reducer and reducer(value)


def _view_on(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _typed_storage(storage: torch.TypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return _view_on(storage._untyped_storage, dtype)._typed_storage()  # type: ignore[no-any-return]


def _script_defines(value: Any) -> bool:
    """Whether a new process that imports the main script will find this function or class in it.

    Those go by name, as with `pickle`, so that the globals they use need not be pickled.
    """
    main = sys.modules["__main__"]
    if value.__module__ != "__main__" or "<" in value.__qualname__:
        return False
    try:
        found = operator.attrgetter(value.__qualname__)(main)
    except AttributeError:
        return False
    imported_again = not getattr(main.__spec__, "name", "").endswith("__main__")
    path = getattr(main, "__file__", "") if imported_again else ""
    return found is value and value.__qualname__.partition(".")[0] in _names_outside_main_guard(path)


@functools.cache
def _names_outside_main_guard(path: str) -> frozenset[str]:
    if not path.endswith(".py") or not os.path.isfile(path):
        return frozenset()
    with tokenize.open(path) as script:
        body = ast.parse(script.read()).body
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    outside: set[str] = set()
    inside: set[str] = set()
    for statement in body:
        guarded = isinstance(statement, ast.If) and "__name__" in ast.dump(statement.test)
        nodes = [statement] if isinstance(statement, definitions) else ast.walk(statement)
        (inside if guarded else outside).update(node.name for node in nodes if isinstance(node, definitions))
    return frozenset(outside - inside)
