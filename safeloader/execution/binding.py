"""Make `iter(pipe)` give a node's items, for code that we do not run ourselves.

The stage gets a subclass of its class for the epoch. That reaches every reference to it, and is undone before
services and hooks see the graph again, since they know stages by their exact classes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

_openers: dict[int, Callable[[], Iterator[Any]]] = {}
_set_class = vars(object)["__class__"].__set__


def bind(pipe: Any, opener: Callable[[], Iterator[Any]]) -> None:
    _set_class(pipe, _bound_class(pipe.__class__))
    _openers[id(pipe)] = opener


def unbind(pipe: Any) -> None:
    _openers.pop(id(pipe), None)
    _set_class(pipe, pipe.__class__)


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
