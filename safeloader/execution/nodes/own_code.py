"""Nodes that run a stage's own `__iter__`, without torch's wrapper."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from safeloader.execution.node import NO_ITEM, Node
from safeloader.plan.callables import names_in, reachable_functions
from safeloader.upstream.iteration import WRAPPER_ATTRIBUTES, check_pass, unwrapped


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
        self._iterator: Any = None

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
        for node in self.inputs:
            node.forget_pass()
        self._iterator = iterator = self._iter()
        self.reset()
        items = _WithAttributes(super().open())
        items.iterator = iterator
        return items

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
        return (self._iterate or self._class.__iter__)(self.pipe)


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
