"""What the file nodes share."""

from __future__ import annotations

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
