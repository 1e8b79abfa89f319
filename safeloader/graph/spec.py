"""The facts that the table states about a stage class."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

ENDLESS = math.inf
# A stage's length, from the stage and its inputs' lengths. None means that only reading it can tell.
Formula = Callable[[Any, Sequence[Any]], Any]


class Role(Enum):
    """What a stage does to the items that it reads."""

    SOURCE = "yields items of its own"
    PASS = "yields every item as it is"
    TRANSFORM = "makes one item of each item"
    NUMBER = "gives each item its position"
    FILTER = "drops items by their content"
    LIMIT = "stops after a count"
    EXPAND = "makes any number of items of each item"
    GROUP = "makes one sample of several items"
    SHUFFLE = "changes the order at random"
    SHARD = "keeps this replica's share"
    DISPATCH = "deals items from one process to the workers"
    BATCH = "gathers samples into batches"
    UNBATCH = "takes batches apart"
    COLLATE = "turns a batch into tensors"
    CYCLE = "reads its input again and again"
    CACHE = "replays its first pass"
    INDEX = "reads all its input into a table"
    CONCAT = "reads its inputs one after the other"
    ZIP = "pairs its inputs by position"
    INTERLEAVE = "takes turns among its inputs"
    LOOKUP = "pairs its first input with another by key"
    FORK = "gives every item, or a column of it, to each child"
    DEMUX = "gives each item to one child"
    SPLIT = "assigns items to parts by position and seed"
    BRANCH = "is one child of a fork, demux or split"
    UNKNOWN = "runs code that we cannot see into"

    @property
    def passes_items(self) -> bool:
        """It yields the very objects that it reads, though perhaps not all of them, or not in order."""
        return self in _PASS_ITEMS

    @property
    def one_for_one(self) -> bool:
        """It yields one item for each that it reads."""
        return self in _ONE_FOR_ONE


_PASS_ITEMS = {
    *(Role.PASS, Role.FILTER, Role.LIMIT, Role.SHUFFLE, Role.SHARD, Role.DISPATCH, Role.CYCLE, Role.CACHE),
    *(Role.CONCAT, Role.INTERLEAVE, Role.FORK, Role.DEMUX, Role.SPLIT, Role.BRANCH),
}
_ONE_FOR_ONE = {Role.PASS, Role.TRANSFORM, Role.NUMBER, Role.SHUFFLE, Role.COLLATE, Role.DISPATCH, Role.CACHE}


@dataclass(frozen=True)
class Spec:
    """One entry of the table. A subclass gets its base's entry, with its own name and no `node`."""

    cls: type  # The built-in class, or the user's own if it derives from none.
    name: str  # What the user wrote, such as "map". Saved fingerprints contain it.
    role: Role
    length: Formula | None = None  # Without one, the stage's `__len__` is asked.
    node: str | None = None  # The executor's fast form for exactly this class.
    opaque: bool = False  # Code that we do not know decides which items it yields.

    # Its settings.
    data: str | None = None  # The attribute that holds a source's items.
    function: str | None = None  # The attribute that holds the function that it calls on each item.
    read_ahead: str | None = None  # The attribute that says how many items it may take before it yields.
    stated_length: Callable[[Any], int] | None = None  # Used where `length` gives no answer.
    renamed_arguments: Callable[[Any], dict[str, Any]] | None = None  # Those kept under other names.
    named_inputs: Callable[[Any], dict[str, Any]] | None = None  # Gives the sources of a `mix`, by name.
    requires: str | None = None  # An optional package that it imports.

    # Its randomness.
    self_seeding: bool = False  # Each pass seeds itself from torch's generator, unless `set_seed` came first.
    mixes_at_random: bool = False  # It picks among its inputs with a generator that no service seeds.
    within_batches: bool = False  # It acts on the samples inside each batch, and keeps the batch's size.

    # How it runs.
    reads_in_thread: bool = False
    syncs_ranks: bool = False
    has_shard_groups: bool = False  # It keeps one share for each sharding group, and combines them.
    # It ends `source > sharding_filter > this`, which the user sees as one source that is sharded already.
    reads_share: bool = False
    deals_in_turn: bool = False  # Its children get items by position.
    ends_with_shortest: bool = False  # A join that stops when one input does.
    ignores_content: bool = False  # It works alike on any items, because it never looks into one.
    wraps_items: bool = False  # An EXPAND or GROUP stage whose items hold the very objects that it read.

    # Files.
    lists_files: bool = False
    listed: Callable[[Any], list[str]] | None = None  # Gives a line for each file, for ranks to compare.
    # Called with `retries` in the main process before each epoch, to notice files that have changed.
    refresh: Callable[[Any, int], None] | None = None
    opens_streams: bool = False  # Its items are (name, stream) pairs.
    picklable_streams: bool = False  # Those streams may be sent to another process.
    reads_streams: bool = False
    unpacks_archives: bool = False

    @property
    def only_passes_on(self) -> bool:
        """Like `prefetch`, `pin_memory` and `fullsync`, it may stand after the workers and change nothing."""
        return (self.reads_in_thread or self.syncs_ranks) and not self.opaque


def same(pipe: Any, inputs: Sequence[Any]) -> Any:
    """The length of the first input. Any other input is a table to look things up in."""
    return inputs[0]


def unknown(pipe: Any, inputs: Sequence[Any]) -> None:
    """For a stage whose `__len__` reads the source, or counts items that it may skip or merge."""


def share_of(count: float, shards: int, shard: int) -> float:
    """How many of `count` items, dealt in turn, go to `shard`."""
    return count if count == ENDLESS else (count + shards - 1 - shard) // shards
