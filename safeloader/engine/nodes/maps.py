"""Nodes that call a function on each item, and those that make batches and take them apart."""

from __future__ import annotations

import contextlib
import operator
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.engine.buffered import Expanding
from safeloader.engine.node import Busy, Node
from safeloader.engine.skips import SKIPPED
from safeloader.errors import StateError
from safeloader.storage.identity import Identity, identify_path
from safeloader.storage.retries import PauseThreads, retrying, retrying_items
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.loading import collate
from safeloader.upstream.stages import function_of, is_column, selected_rows, unbatched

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


class ChecksFiles(Node):
    """Reports each file or folder that it comes to, and compares it with the one that the saved run had.

    A state has only the last few. Two running checksums stand for the earlier ones' names and contents.
    """

    _checksums: tuple[int, int] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._saved: dict[int, Any] = {}  # Facts by the files' numbers, and checksums by their complements.

    def keep(self) -> Any:
        return self._checksums

    def load(self, kept: Any) -> None:
        self._checksums = kept

    def check(self, evidence: Any) -> None:
        self._saved = evidence

    def may_be_mended(self, name: str) -> bool:
        """What was skipped is skipped again, so its file may have changed since."""
        return self.executor.skips.mention(name)

    def check_file(self, path: str, identity: Identity) -> None:
        name, size, content = os.path.basename(path.partition("?")[0]), identity.size, identity.content
        may_differ = self.may_be_mended(name)
        # Contents are compared only where the same is known of them, as it may not be under another root.
        kind = f"{name} {may_differ} {size is None} {content is None}"
        saved = self.report((name[-40:], *identity), kind, f"{size} {content}")
        if saved and saved[0] == name[-40:] and not may_differ:
            if identity.differs_from(Identity(*saved[1:])):
                raise _changed(path)
            if identity.was_written_since(Identity(*saved[1:])):
                message = (
                    f"{path} has been written to since this state was saved. Its size and a sample of it are "
                    "the same. If the rest is not, this epoch may repeat or lose samples."
                )
                if self.executor.peers:
                    self.executor.options.checks.resume_differs(message, self.executor.warn)
                else:  # The release that saved the state would have loaded it.
                    self.executor.warn(message)
        if self.earlier_one_differs():
            raise _changed(f"A file that is read before {path}")

    def report(self, fact: Any, name: str, content: str) -> Any:
        """Returns the saved run's `fact`, if the saved position depends on that."""
        names, contents = self._checksums or (0, 0)
        names = zlib.crc32(name.encode(errors="surrogatepass"), names)
        self._checksums = names, zlib.crc32(content.encode(), contents)
        self.executor.on_file((self.key, self.calls, fact, self._checksums))
        return self._saved.get(self.calls)

    def earlier_one_differs(self) -> bool:
        """Whether the same names have led to the one just reported, with other contents."""
        saved, now = self._saved.get(~self.calls), self._checksums
        return bool(saved and now and saved[0] == now[0] and saved[1] != now[1])


def _changed(file: str) -> StateError:
    return StateError(
        f"{file} has changed since this state was saved, and the saved position depends on it. Restore the "
        "file, or load a state from between two epochs."
    )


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


class Batch(Node):
    """`batch`. It holds nothing while it waits."""

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        return type(pipe.batch_size) is int

    @staticmethod
    def examples() -> list[Any]:
        return [_W(range(5)).batch(2), _W(range(5)).batch(2, True, tuple), _W(range(4)).batch(2)]

    @property
    def follows_origin(self) -> bool:
        return False

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        pipe, source = self.pipe, self.inputs[0].open()
        while True:
            size = pipe.batch_size  # A later stage may change it, as for a ramp-up.
            batch = list(islice(source, size))
            if len(batch) < size:
                break
            yield pipe.wrapper_class(batch)
        if batch and not pipe.drop_last:
            yield pipe.wrapper_class(batch)


class Unbatch(Expanding):
    """`unbatch`."""

    @staticmethod
    def examples() -> list[Any]:
        nested = [[[1, 2], [3]], [], [[4]]]
        return [*(_W(nested).unbatch(level) for level in (-1, 0, 1, 3)), _W([(1, 2)]).unbatch()]

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if self.pipe.unbatch_level == 1 and isinstance(item, list):
            return item
        return unbatched(self.pipe, item)  # type: ignore[no-any-return]


class Repeat(Expanding):
    """`repeat`."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W("ab").repeat(3)]

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        return (item for _ in range(self.pipe.times))
