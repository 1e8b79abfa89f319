"""Nodes that call a user's function on each item."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import PurePath
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.execution.buffered import Expanding
from safeloader.execution.node import Busy, Node
from safeloader.execution.resuming.file_checks import ChecksFiles
from safeloader.execution.skips import SKIPPED
from safeloader.storage.identity import identify_path
from safeloader.storage.retries import PauseThreads, retrying, retrying_items
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.collating import collate
from safeloader.upstream.iteration import function_of, is_column, selected_rows

_W = iter_pipes.IterableWrapper


def guarded(node: Node, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function` under the loader's `retries` and `max_skipped`."""
    executor = node.executor
    if retries := executor.options.retries:
        function = retrying(function, retries, _pausing_threads(node))
    return executor.skips.calling(node, function) if executor.skips.are_possible else function


def _pausing_threads(node: Node) -> PauseThreads | None:
    """None if no `prefetch` thread runs beside the node's function."""

    def pause(stack: contextlib.ExitStack) -> bool:
        try:
            stack.enter_context(node.executor.threads_paused(node))
        except Busy:
            return False
        return True

    return pause if node.executor.threads_before(node) else None


def called_on_each(node: Node, function: Callable[[Any], Any], source: Iterable[Any]) -> Iterator[Any]:
    function = guarded(node, function)
    for item in source:
        try:
            result = function(item)
        except Exception as error:
            node.blame(error, item)
            raise
        if result is not SKIPPED:
            yield result


class Map(Node):
    """`map` and `collate`. Python's `map` is not used: it would end silently on a StopIteration."""

    @staticmethod
    def examples() -> list[Any]:
        rows = [[{"a": 1, "b": 0.5}, {"a": 2, "b": 1}], [(1, 0.5), (2.5, 1.5)], [1, 1 << 63]]
        return [
            _W([1, 2]).map(str),
            _W([(1, 2)]).map(str, 1, -1),
            _W([[1, 2]]).collate(sum),
            _W(rows).collate(),
        ]

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        function = function_of(self.pipe, "fn")
        function, skipped = guarded(self, collate if function is default_collate else function), SKIPPED
        # This repeats `called_on_each`, to save a generator step for every item.
        for item in self.inputs[0].open():
            try:
                result = function(item)
            except Exception as error:
                self.blame(error, item)
                raise
            if result is not skipped:
                yield result


class Filter(Node):
    """`filter`."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W([0, 1, 2]).filter(bool), _W([(1, 0), (0, 1)]).filter(bool, 1), _W([1]).filter(abs)]

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        function = guarded(self, function_of(self.pipe, "filter_fn"))
        for item in self.inputs[0].open():
            try:
                keeps = function(item)
                if keeps is not True and keeps is not False and keeps is not SKIPPED:
                    keeps, item = _select(keeps, item)
            except Exception as error:
                self.blame(error, item)
                raise
            if keeps is True:
                yield item
            elif type(item) is not int:
                StreamWrapper.close_streams(item)


def _select(condition: Any, item: Any) -> tuple[bool, Any]:
    if not is_column(condition):
        raise ValueError(
            f"Boolean output is required for `filter_fn`, but it returned a {type(condition).__name__}. "
            "Wrap its result in bool()."
        )
    return selected_rows(condition, item)


class FlatMap(Expanding, ChecksFiles):
    """`flatmap`. If its inputs are paths of local files, a resume checks that those have not changed."""

    runs_users_code = True
    _reads_files = True  # Until an item shows otherwise.

    @staticmethod
    def examples() -> list[Any]:
        return [_W([2, 0, 1]).flatmap(range), _W([(1, 2)]).flatmap(range, 1), _W([1]).flatmap(operator.neg)]

    def read(self) -> Iterator[Any]:
        retries = self.executor.options.retries
        self._function = retrying_items(function_of(self.pipe, "fn"), retries, _pausing_threads(self))
        return super().read()

    def may_be_mended(self, name: str) -> bool:
        """Its outputs have no origin, so any skipped sample may have come from this file."""
        return self.executor.skips.mention("")

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if self._reads_files:
            if isinstance(item, str | PurePath) and (identity := identify_path(item)):
                self.check_file(str(item), identity)
            else:
                self._reads_files = False
        return self._function(item)
