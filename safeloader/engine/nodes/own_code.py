"""Run a stage's own `__iter__` without torch's wrapper, and make the `iter()` in its code open a node.

Python looks `__iter__` up on the class. A user's stage has to keep its class, so the method is replaced for
the epoch by a descriptor that tells the stage from other instances. torch's classes must not be patched, so
a stage that has torch's `__iter__` gets a subclass instead. Both are undone before services and hooks see the
graph again, since they know stages by their exact classes.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import os
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from safeloader.engine.node import NO_ITEM, Node, Record
from safeloader.graph.callables import names_in, reachable_functions
from safeloader.upstream.stages import WRAPPER_ATTRIBUTES, check_pass, is_upstream, unwrapped


class OwnCode(Node):
    """Any stage. Its inputs are bound, so that the `iter()` in its code opens their nodes."""

    opens_inputs = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._class = self.pipe.__class__
        self._iterate = unwrapped(self._class, "__iter__")
        if self.stage.spec.opaque and any(
            names_in(function) & WRAPPER_ATTRIBUTES for function in reachable_functions(self.pipe)
        ):
            self._iterate = None
        self._iterator: Any = None  # Made, and not yet read.
        self._shown: Any = None
        self._was_opened = False

    @property
    def follows_origin(self) -> bool:
        return False

    def reset(self) -> None:
        if self._iterate:  # Otherwise the wrapper does.
            super().reset()

    def open(self) -> Iterator[Any]:
        if self._pending or inspect.isgeneratorfunction(self._iterate):
            return super().open()
        # Such an `__iter__` runs at once and before the reset, which the children of a fork rely on.
        if self._iterator is None or self._was_opened:
            self._begin_pass()
        self._was_opened = True
        items = _WithAttributes(super().open())
        items.iterator = self._iterator
        return items

    def own_iterator(self) -> Any:
        """For a script that asks for its attributes, which it may do before the first item."""
        if (
            self._shown is None
            and not self._was_opened
            and self._iterator is None
            and not inspect.isgeneratorfunction(self._iterate)
        ):
            self._begin_pass()
        return self._shown

    def restore(self, saved: Record) -> None:
        self._iterator = None
        super().restore(saved)

    def _begin_pass(self) -> None:
        for node in self.inputs:
            node.forget_pass()
        self._iterator = self._iter()
        self.reset()

    def items(self) -> Generator[Any, Any, None]:
        pipe, (iterator, self._iterator) = self.pipe, (self._iterator, None)
        try:
            if iterator is None:
                self.start()
                iterator = self._iter()
            self._used, number = True, self.pass_number
            if inspect.isgeneratorfunction(self._iterate):
                send, sent = iterator.send, None
                while True:
                    sent = yield send(sent)
                    if pipe._valid_iterator_id != number:
                        check_pass(pipe, number)
            advance = (unwrapped(self._class, "__next__") if iterator is pipe else None) or next
            while True:
                if self._iterate:
                    check_pass(pipe, number)
                yield advance(iterator)
        except StopIteration:
            return
        except Exception as error:
            self.blame(error, NO_ITEM)
            raise

    def _iter(self) -> Any:
        iterator = (self._iterate or self._class.__iter__)(self.pipe)
        if self.stage is self.executor.graph.output and not inspect.isgenerator(iterator):
            self._shown = iterator
        return iterator


class Plain(OwnCode):
    """A built-in stage that holds nothing between two items, so that its inputs' positions are its own."""

    @property
    def follows_origin(self) -> bool:
        return True


class _WithAttributes(itertools.chain[Any]):
    """Shows the attributes of the stage's own iterator, as torch's wrapper does."""

    iterator: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)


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
