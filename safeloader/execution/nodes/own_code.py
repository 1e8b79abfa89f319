"""Nodes that run a stage's own `__iter__`, without torch's wrapper."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from safeloader.execution.node import NO_ITEM, Node, Saved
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

    def restore(self, saved: Saved) -> None:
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
