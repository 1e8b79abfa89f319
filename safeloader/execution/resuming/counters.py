"""How far each stage had read at some item. A filter that now keeps other items shows in them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from safeloader.execution.node import Node

Counted = tuple[tuple[Any, Any], ...]  # Pairs of a key and a count.
Counters = tuple[int, int, Counted]  # The stream's count, the executor's shape, and what the nodes counted.


def counting_nodes(last: Node) -> list[Node]:
    """Those that count, among `last` and the nodes before it that run in its thread."""
    found, pending = {}, [last]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = type(node).counted is not Node.counted and node.key >= 0
            pending += [] if node.stage.spec.reads_in_thread else node.inputs
    return [node for node, counts in found.items() if counts]


def counted_by(nodes: Iterable[Node], *, with_replayed: bool = False) -> Counted:
    reading = [node for node in nodes if (node.seeks or with_replayed) and node.is_suspended]
    return tuple([pair for node in reading for pair in node.counted()])


def counters_differ(saved: Counters | None, now: Counters | None) -> bool:
    """A node that a seek has positioned has no counter until it is read again."""
    if saved is None or now is None or saved[:2] != now[:2]:
        return False
    known = dict(saved[2])
    return any(known.get(key, counter) != counter for key, counter in now[2])
