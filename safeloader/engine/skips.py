"""Leave out a sample on which a stage fails, where that shifts no other, and again on a resume."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from safeloader import rng
from safeloader.engine.node import Gap, Node
from safeloader.errors import ConfigError, StateError, explain, raise_if_from_handler
from safeloader.graph.spec import Role

SKIPPED = object()
_ERROR_LENGTH = 500


class Skipped(NamedTuple):
    """A sample, or the rest of a shard, that `max_skipped` left out."""

    stage: str
    origin: str
    error: str


class Skip(NamedTuple):
    """What a resume needs to leave the same sample out, even if it no longer fails."""

    shown: Skipped
    key: int  # Of the node.
    call: int
    given: int  # The items that the call gave before it failed.
    generators: rng.SavedStates  # As the failure left them.
    before_item: int = 0  # Of this process's stream.


class Skips:
    """The policy of one executor."""

    def __init__(self, budget: int, refusal: str | None = None) -> None:
        """`refusal` says why nothing can be skipped in this process."""
        self.report: Callable[[Skip, Exception], None] = lambda skip, error: None
        self.met_mended = False  # A sample that the saved run skipped no longer fails.
        self._budget = budget
        self._refusal = refusal
        self._recorded: dict[tuple[int, int], Skip] = {}

    @property
    def are_possible(self) -> bool:
        return bool(self._budget or self._recorded)

    def repeat(self, recorded: Iterable[Skip]) -> None:
        self._recorded = {(skip.key, skip.call): skip for skip in recorded}

    def mention(self, name: str) -> bool:
        """Whether the saved run skipped something in a file of this name."""
        return any(name in skip.shown.origin for skip in self._recorded.values())

    def calling(self, node: Node, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, giving SKIPPED in place of an error that may be skipped."""
        recorded, key = self._recorded, node.key

        def call(item: Any) -> Any:
            node.calls += 1
            if recorded and (skip := recorded.get((key, node.calls))):
                with self._as_recorded(node, skip, item):
                    function(item)
                return SKIPPED
            try:
                return function(item)
            except Exception as error:
                self._skip(node, error, item, 0)
                return SKIPPED

        return call

    def expanding(self, node: Any, item: Any, expand: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """The items of `expand()` up to an error that may be skipped. `node.given` counts them."""
        skip = self._recorded.get((node.key, node.calls))
        if skip and not skip.given:
            with self._as_recorded(node, skip, item):
                next(iter(expand()), None)
            return iter(())
        try:
            outputs = iter(expand())
        except Exception as error:
            if skip:
                raise
            self._skip(node, error, item, 0)
            return iter(())
        return self._up_to(node, skip, item, outputs) if skip else self._until_error(node, item, outputs)

    def _until_error(self, node: Any, item: Any, outputs: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from outputs
        except Exception as error:
            self._skip(node, error, item, node.given)

    def _up_to(self, node: Any, skip: Skip, item: Any, outputs: Iterator[Any]) -> Iterator[Any]:
        yield from islice(outputs, skip.given - node.given)
        with self._as_recorded(node, skip, item):
            next(outputs, None)

    @contextlib.contextmanager
    def _as_recorded(self, node: Node, skip: Skip, item: Any) -> Iterator[None]:
        """The call is made for what it draws and remembers. If it gets further now, its draws are undone."""
        before = rng.saved_states()
        with contextlib.suppress(Exception):
            yield
            self.met_mended = True
        first = node.executor.first_draws | skip.generators
        rng.load_states(
            {name: first[name] for name in rng.changed_states(rng.saved_states(), before) if name in first}
        )
        tell_readers(node, Gap(node, item, node.origin_of(item), skip.shown.origin))

    def _skip(self, node: Node, error: Exception, item: Any, given: int) -> None:
        raise_if_from_handler(error)
        text = f"{type(error).__name__}: {error}"[:_ERROR_LENGTH]
        shown = Skipped(node.label, node.origin_of(item), text)
        node.blame(error, item, shown.origin)
        if not self._budget or isinstance(error, ConfigError | StateError):
            raise error
        if why := self._refusal or _why_not(node):
            explain(error, f"max_skipped did not skip it, because {why}")
            raise error
        self.pass_on(node, Skip(shown, node.key, node.calls, given, node.executor.drawn()), error)
        tell_readers(node, Gap(node, item, shown.origin, shown.origin))

    def pass_on(self, node: Node, skip: Skip, error: Exception) -> None:
        """A skip counts when the items before it have been taken, so it waits in any thread's queue."""
        queue = next((each for each in _after(node) if hasattr(each, "queue_skip")), None)
        if queue is None:
            self.report(skip, error)
        else:
            queue.queue_skip(skip, error)


def _after(node: Node) -> Iterator[Any]:
    found = {id(each): each for each in node.readers}
    pending = list(found.values())
    for each in pending:
        yield each
        fresh = [reader for reader in each.readers if id(reader) not in found]
        found.update((id(reader), reader) for reader in fresh)
        pending += fresh


def tell_readers(node: Node, gap: Gap) -> None:
    any(each.input_skipped(gap) for each in _after(node))


def _why_not(node: Node) -> str | None:
    for each in _after(node):
        spec, name = each.stage.spec, each.stage.name
        if each.stage is node.stage:
            continue
        if spec.role is Role.SHARD and vars(each.pipe).get("num_of_instances") != 1:
            return (
                f"it comes before {name}, where one worker or rank may fail alone, and would then repeat the "
                f"samples of others. Move the stage after {name}"
            )
        if spec.role is Role.ZIP or (spec.role is Role.UNKNOWN and len(each.stage.inputs) > 1):
            return f"{name} would pair every later sample with the wrong one. Move the stage after {name}"
        if spec.role in (Role.NUMBER, Role.SPLIT) or spec.deals_in_turn:
            return f"{name} goes by position, which would shift every later sample. Move the stage after it"
    return None


class CountedSkip(NamedTuple):
    stream: int
    at: int  # This rank's items before it.
    skip: Skip
