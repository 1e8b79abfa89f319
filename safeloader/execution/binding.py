"""Make `iter(pipe)` give a node's items, for code that we do not run ourselves.

Python looks `__iter__` up on the class. A user's stage has to keep its class, so the method is replaced for
the epoch by a descriptor that tells the stage from other instances. torch's classes must not be patched, so
a stage that has torch's `__iter__` gets a subclass instead. Both are undone before services and hooks see the
graph again, since they know stages by their exact classes.
"""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from safeloader.upstream.stages import is_upstream

_openers: dict[int, Callable[[], Iterator[Any]]] = {}
_set_class = vars(object)["__class__"].__set__
_lock = threading.RLock()  # Loaders in several threads may have stages of one class.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def bind(pipe: Any, opener: Callable[[], Iterator[Any]]) -> None:
    _openers[id(pipe)] = opener
    if is_upstream(owner := _owner_of_iter(pipe)):
        _set_class(pipe, _bound_class(pipe.__class__))
        return
    with _lock:
        method = vars(owner)["__iter__"]
        method = method if isinstance(method, _Iter) else _Iter(method)
        method.bound.add(id(pipe))
        owner.__iter__ = method


def unbind(pipe: Any) -> None:
    _set_class(pipe, pipe.__class__)
    with _lock:
        owner = _owner_of_iter(pipe)
        if isinstance(method := vars(owner)["__iter__"], _Iter):
            method.bound.discard(id(pipe))
            if not method.bound:
                owner.__iter__ = method.__func__
    _openers.pop(id(pipe), None)


def _owner_of_iter(pipe: Any) -> Any:
    return next(cls for cls in pipe.__class__.__mro__ if "__iter__" in vars(cls))


class _Iter(staticmethod):  # type: ignore[type-arg]
    """The class, its other instances and its pickled copies all still have the user's own method."""

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        self.bound: set[int] = set()

    def __get__(self, pipe: Any, cls: Any = None) -> Any:
        return _openers[id(pipe)] if id(pipe) in self.bound else self.__func__.__get__(pipe, cls)

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.__func__], 0)


@functools.lru_cache(maxsize=512)
def _bound_class(cls: Any) -> type:
    def iterate(self: Any) -> Iterator[Any]:
        opener = _openers.get(id(self))
        return opener() if opener else cls.__iter__(self)

    def reduce(self: Any, protocol: int) -> Any:
        """A copy is an ordinary stage."""
        _set_class(self, cls)
        try:
            return self.__reduce_ex__(protocol)
        finally:
            _set_class(self, bound)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__slots__": ()}
    bound: Any = type(cls)(cls.__name__, (cls,), {**names, "__class__": property(lambda self: cls)})
    bound.__iter__, bound.__reduce_ex__ = iterate, reduce  # Afterwards, or the metaclass would wrap it.
    return bound  # type: ignore[no-any-return]
