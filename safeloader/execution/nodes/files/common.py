"""What the file nodes share."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any

from safeloader.execution.node import Node
from safeloader.upstream.iteration import unwrapped


def own_code(node: Node) -> Callable[[Any], Iterator[Any]]:
    """What the stage's own `__iter__` makes of one item. It runs on a copy whose input is a list."""
    cls, source = node.pipe.__class__, node.stage.inputs[0].pipe
    iterate = unwrapped(cls, "__iter__") or cls.__iter__
    attribute = next(name for name, value in vars(node.pipe).items() if value is source)
    copy = object.__new__(cls)
    vars(copy).update(vars(node.pipe))

    def run(item: Any) -> Iterator[Any]:
        vars(copy)[attribute] = iter((item,))
        return iterate(copy)  # type: ignore[no-any-return]

    return run


def name_of(item: Any) -> Any:
    """Of a path, or of a `(path, stream)` pair."""
    return item[0] if isinstance(item, tuple | list) and item else item


class FileChecker:
    """Reports each file or folder that a node comes to, and knows what the saved run had in its place.

    A state has only the last few. Two running checksums stand for the earlier ones: one of their names, and
    one of their contents.
    """

    def __init__(self, node: Node) -> None:
        self.saved: dict[int, Any] = {}  # Facts by the files' numbers, and checksums by their complements.
        self.checksums: tuple[int, int] | None = None  # The node keeps them.
        self._node = node

    def add(self, fact: Any, name: str, content: str) -> Any:
        """Returns the saved run's `fact`, if the saved position depends on that."""
        names, contents = self.checksums or (0, 0)
        names = zlib.crc32(name.encode(errors="surrogatepass"), names)
        self.checksums = names, zlib.crc32(content.encode(), contents)
        node = self._node
        node.executor.on_file((node.key, node.calls, fact, self.checksums))
        return self.saved.get(node.calls)

    def earlier_one_differs(self) -> bool:
        """Whether the same names have led to the one just added, with other contents."""
        saved, now = self.saved.get(~self._node.calls), self.checksums
        return bool(saved and now and saved[0] == now[0] and saved[1] != now[1])
