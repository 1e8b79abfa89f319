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
from safeloader.plan.callables import names_in, reachable_functions
from safeloader.storage.identity import identify_path
from safeloader.storage.retries import Company, retrying, retrying_items
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.collating import collate
from safeloader.upstream.iteration import function_of, is_column, selected_rows

_W = iter_pipes.IterableWrapper


def guarded(node: Node, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function` under the loader's `retries` and `max_skipped`."""
    executor = node.executor
    function = retrying(function, executor.options.retries, company_of(node))
    return executor.skips.calling(node, function) if executor.skips.are_possible else function


def company_of(node: Node, *, in_pool: bool = False) -> Company | None:
    """The threads that may draw random numbers while the node's function runs."""
    executor = node.executor
    if not executor.options.retries or not (in_pool or executor.threads_before(node)):
        return None

    def hold(stack: contextlib.ExitStack) -> bool:
        with contextlib.suppress(Busy):
            if not in_pool:
                stack.enter_context(executor.threads_paused(node))
                return True
        return False

    names = (name for function in reachable_functions(node.pipe) for name in names_in(function))
    return Company(hold, any("rand" in name.lower() for name in names))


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
    """`map` and `collate`. The built-in `map` would take a function's StopIteration for the end."""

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
        # The same loop as `called_on_each`, but one generator fewer for every item.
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
    """`flatmap`. If its items are the paths of local files, its position lies inside one of them."""

    runs_users_code = True
    _reads_files = True  # Until an item shows otherwise.

    @staticmethod
    def examples() -> list[Any]:
        return [_W([2, 0, 1]).flatmap(range), _W([(1, 2)]).flatmap(range, 1), _W([1]).flatmap(operator.neg)]

    def read(self) -> Iterator[Any]:
        retries = self.executor.options.retries
        self._function = retrying_items(function_of(self.pipe, "fn"), retries, company_of(self))
        return super().read()

    def may_be_mended(self, name: str) -> bool:
        """Its items do not say which file they are from, so any skip may have been in this one."""
        return self.executor.skips.mention("")

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if self._reads_files:
            if isinstance(item, str | PurePath) and (identity := identify_path(item)):
                self.check_file(str(item), identity)
            else:
                self._reads_files = False
        return self._function(item)
