"""Compare what the streams of an epoch read: the rules `streams-disagree` and `streams-identical`.

Workers report to their rank's main process. Ranks pass on what they have whenever they share their marks.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from safeloader.checkpoint.streams import Streams
from safeloader.engine import digests
from safeloader.engine.digests import Kind, Summary, Verdict
from safeloader.engine.taps import HEAD, Known, Sampled, trusted_fields
from safeloader.errors import Checks, LintError, LintWarning, warn_user
from safeloader.graph.comparing import Check
from safeloader.graph.plan import Axis
from safeloader.linting.findings import Finding, Report

MAIN = -1  # In place of a worker's number. The dispatcher has the number after the last worker's.
DISAGREE, IDENTICAL = "streams-disagree", "streams-identical"
_FIRST_ITEMS = 4
_KEPT = 4096  # Reports that wait for slower streams.
_SENT = 64  # To the other ranks at one time. Checksums cover all earlier samples, so a few will do.
_COPIES_AT = 64  # Streams may begin alike, as with a header, so fewer equal items prove nothing.
# So many keys at other positions are no coincidence. Noise in an integer or a word repeats more easily.
_MOVED, _MOVED_EXACT = 3, 16

_SAME_ORDER = (
    "give every worker and rank the same data in the same order: sort lists of files, and draw from the "
    "global generators of random, numpy or torch, or from one that a set_seed(seed) method seeds. The global "
    "ones are shared only if the stage draws for its first items, and no other thread runs your code"
)
_FIXES = {
    "list": "give every rank the same list, in the same order: sorted(os.listdir(folder))",
    "seed": "leave the seed of a shuffle before the sharder to the loader, and call loader.seed()",
    "stages": "build the same pipeline on every rank, with the same settings and seeds before the sharder",
    "shares": "give every rank the same num_workers, or pass num_streams to the loader",
}

# For the last loaders that this process began, their serial numbers on each rank.
_begun: deque[list[int]] = deque(maxlen=64)


class StreamId(NamedTuple):
    """Which stream a report is from, as the epoch numbers it."""

    rank: int
    child: int


class Comparison:
    """For one epoch on one rank. Its methods raise a LintError, unless the rule has been turned down."""

    def __init__(self, checks: Checks, streams: Streams | None = None, *, is_shared: bool = False) -> None:
        """`is_shared`: other ranks read some of the streams."""
        self._checks, self._is_shared = checks, is_shared
        self._streams = streams or Streams(1, 0, [], [], is_custom=False, in_step=True)
        self._first: dict[Any, tuple[StreamId, Sampled]] = {}  # The first report of each position.
        self._unsent: list[tuple[StreamId, Sampled]] = []
        self._said: set[str] = set()
        self._lock = threading.RLock()  # A prefetching thread may report.

    def begin(
        self, known: Mapping[StreamId, list[Known]], last: Comparison, agree: Callable[[Any], list[Any]]
    ) -> None:
        """Compare what each stream knows before its first item. `agree` exchanges a message among ranks."""
        first: dict[str, tuple[StreamId, Known]] = {}
        differing = []
        for source, each in ((source, each) for source, listed in known.items() for each in listed):
            is_dispatcher = source.child == self._streams.workers > 0 and each.what != "shares"
            other, theirs = first.setdefault(f"{is_dispatcher} {each.stage} {each.label}", (source, each))
            if _differ_along(source, other) & each.axes and theirs.digest != each.digest:
                differing.append(((other, theirs), (source, each)))
        if self._is_shared:
            self._compare_ranks(
                {key: each for key, each in first.items() if self._crosses(each[1].axes)}, last, agree
            )
        if differing:
            self._report_known(*differing[0])

    def check_pairing(self, serials: list[int]) -> None:
        """Ranks connect whichever loaders they begin first. A wrong pair shows once they have begun two.

        `serials` count, on each rank, the loaders that had been made before this one.
        """
        crossed = [
            rank
            for earlier in _begun
            if len(earlier) == len(serials)
            for rank, serial in enumerate(serials)
            if (serial - earlier[rank]) * (serials[0] - earlier[0]) < 0
        ]
        _begun.append(serials)
        if crossed:
            self._report(
                DISAGREE,
                "",
                f"rank 0 and rank {crossed[0]} began two loaders in different orders, so each loader divides "
                "its data with the other one, and some samples arrive twice and others never",
                "make the loaders, and call iter() on them, in the same order on every rank",
            )

    def add(self, source: StreamId, sampled: Sampled) -> None:
        check = sampled.check
        with self._lock:
            # An error here would pass through the main process's stages, so its reports wait for `incoming`.
            is_new = source.child == MAIN or self._compare(source, sampled)
            is_wanted = (is_new and self._crosses(check.same)) or (
                self._crosses(check.distinct) and _may_prove_copy(sampled)
            )
            if is_wanted and (self._is_shared or source.child == MAIN):
                self._unsent.append((source, sampled))
                if len(self._unsent) > 2 * _SENT + self._streams.workers:  # Ranks under "keep" seldom meet.
                    del self._unsent[_SENT + self._streams.workers]

    def outgoing(self) -> list[Any]:
        with self._lock:
            unsent, self._unsent = self._unsent, []
        return [[source, *_to_json(each)] for source, each in unsent]

    def incoming(self, every: list[list[Any]]) -> None:
        with self._lock:
            for source, *rest in chain.from_iterable(every):
                self._compare(StreamId(*source), _from_json(*rest))

    def _crosses(self, axes: Axis) -> bool:
        """Whether streams that differ along these axes may be on other ranks."""
        return bool(axes if self._streams.is_fixed else axes & Axis.RANKS)

    def _compare_ranks(
        self, ours: dict[str, tuple[StreamId, Known]], last: Comparison, agree: Callable[[Any], list[Any]]
    ) -> None:
        answers = agree([{key: each.digest for key, (_, each) in ours.items()}, last.outgoing()])
        last.incoming([samples for _, samples in answers])
        first: dict[str, tuple[int, str]] = {}
        for rank, (digests_of_rank, _) in enumerate(answers):
            for key, digest in digests_of_rank.items():
                other, theirs = first.setdefault(key, (rank, digest))
                if theirs != digest:
                    # The entries are sent only now, to give an example.
                    own = ours.get(key)
                    every = agree(own and [own[0], own[1].what, own[1].label, own[1].digest, own[1].entries])
                    pair = (every[each] for each in (other, rank))
                    self._report_known(
                        *(
                            (StreamId(*source), Known(0, label, Axis.RANKS, what, *rest))
                            for source, what, label, *rest in pair
                        )
                    )
                    return

    def _compare(self, source: StreamId, ours: Sampled) -> bool:
        """Returns whether this is the first report of its position."""
        check, place = ours.check, (ours.stage, ours.label, ours.pass_number)
        if check.distinct and _may_prove_copy(ours):
            order = None if check.in_any_order else ours.summary
            other, theirs = self._remember((*place, ours.count, ours.whole, order), source, ours)
            if _differ_along(source, other) & check.distinct:
                self._report_copies(other, source, theirs)
        if not check.same:
            return False
        # Streams that no sharder tells apart may have been divided in another way.
        group = (
            None if Axis.RANKS in check.same else source.rank,
            None if Axis.WORKERS in check.same or source.child == MAIN else source.child,
        )
        key = (*place, group, "end" if ours.ended else ours.count)
        other, theirs = self._remember(key, source, ours)
        if other != source:
            self._judge((other, theirs), (source, ours))
        return other == source

    def _remember(self, key: Any, source: StreamId, sampled: Sampled) -> tuple[StreamId, Sampled]:
        if len(self._first) >= _KEPT:
            del self._first[next(iter(self._first))]
        return self._first.setdefault(key, (source, sampled))

    def _judge(self, *pair: tuple[StreamId, Sampled]) -> None:
        (one, ours), (other, theirs) = sorted(pair, key=lambda each: each[0])
        if ours.count == theirs.count and ours.summary.matches(theirs.summary):
            return
        first, second = self._named(one, other)
        only = trusted_fields(ours.summary, ours.inputs, theirs.inputs, ours.check)
        verdict = digests.compare(ours.summary, theirs.summary, is_last=ours.ended, only=only)
        have_moved = _have_moved(ours, theirs)
        if ours.count != theirs.count:
            example = f"{first} gets {ours.count:,} items from it, and {second} gets {theirs.count:,}"
        elif verdict is Verdict.SAME and not have_moved:
            return
        elif ours.example != theirs.example:
            example = f"on {first}, {ours.example}, and on {second}, {theirs.example}"
        else:
            example = f"{first} and {second} differ within its first {ours.count:,} items"
        message = (
            f"{ours.label} does not give the same samples in the same order everywhere, so the sharder after "
            f"it would deliver some twice and others never: {example}"
        )
        if verdict is not Verdict.UNCLEAR or ours.count != theirs.count or have_moved:
            self._report(DISAGREE, ours.label, message, ours.check.fix or _SAME_ORDER)
        elif ours.ended or ours.count >= HEAD:
            unless = ", unless that is noise beside a key"
            self._report(DISAGREE, ours.label, message + unless, _SAME_ORDER, is_certain=False)

    def _report_known(self, *pair: tuple[StreamId, Known]) -> None:
        (one, ours), (other, theirs) = pair
        first, second = self._named(one, other)
        if ours.what == "shares":
            difference = f"makes {ours.digest} shares on {first} and {theirs.digest} on {second}"
        elif ours.what == "seed":
            difference = f"has one seed on {first} and another on {second}"
        else:
            difference = _difference_of_lists(first, ours, second, theirs)
        message = f"{ours.label} {difference}, so some samples would arrive twice and others never"
        self._report(DISAGREE, ours.label, message, _FIXES[ours.what])

    def _report_copies(self, one: StreamId, other: StreamId, sampled: Sampled) -> None:
        first, second = self._named(*sorted([one, other]))
        example = (
            f" (on both, {sampled.example})" if sampled.example and not sampled.check.in_any_order else ""
        )
        message = (
            f"{first} and {second} get the same {sampled.count:,} items from {sampled.label}{example}, and "
            "nothing divides them afterwards, so each sample would arrive more than once"
        )
        fix = f"add .sharding_filter() after {sampled.label}, or make it give each stream its own share"
        self._report(IDENTICAL, sampled.label, message, sampled.check.fix or fix)

    def _report(self, rule: str, stage: str, message: str, fix: str, *, is_certain: bool = True) -> None:
        action = self._checks.action(rule)
        if action == "raise" and is_certain:
            report = Report((Finding(rule, "error", stage, message, fix),))
            raise LintError(f"The loader has stopped.\n\n{report}", report)
        if action != "ignore" and rule not in self._said:
            self._said.add(rule)
            warn_user(str(Finding(rule, "warning", stage, message, fix)), LintWarning)

    def _named(self, *sources: StreamId) -> list[str]:
        streams = self._streams
        if streams.is_fixed:
            return [f"stream {child}" for _, child in sources]
        if len({rank for rank, _ in sources}) > 1 and len({child for _, child in sources} - {MAIN}) < 2:
            return [f"rank {rank}" for rank, _ in sources]
        return [f"worker {child}{f' of rank {rank}' if streams.ranks > 1 else ''}" for rank, child in sources]


class FirstItems:
    """Whether an epoch began with the same items as the last."""

    def __init__(self) -> None:
        self._last = self._now = Summary()

    @property
    def are_the_same(self) -> bool:
        has_both = self._last.position and self._now.position
        return bool(has_both) and digests.compare(self._last, self._now, is_last=True) is Verdict.SAME

    def watch(self, items: Iterator[Any]) -> Iterator[Any]:
        """`items` are those of a new epoch."""
        return chain(self._noting(islice(items, _FIRST_ITEMS)), items)

    def _noting(self, items: Iterator[Any]) -> Iterator[Any]:
        self._last, self._now = self._now, Summary()
        for position, item in enumerate(items, 1):
            self._now = self._now.with_item(position, digests.fields_of(digests.parts_of(item)))
            yield item


def _have_moved(ours: Sampled, theirs: Sampled) -> bool:
    """Whether the first items of two streams have the same keys at other positions, which noise cannot do."""
    others = dict(theirs.keys)
    for index, keys in ours.keys:
        pairs = [pair for pair in zip(keys, others.get(index, ()), strict=False) if pair[0] != pair[1]]
        moved = {one for one, _ in pairs} & {other for _, other in pairs}
        is_exact = ours.summary.fields[index].kind not in (Kind.SIGNAL, Kind.FILE)
        if len(moved) >= (_MOVED_EXACT if is_exact else _MOVED):
            return True
    return False


def _may_prove_copy(sampled: Sampled) -> bool:
    is_enough = sampled.count == _COPIES_AT or (
        sampled.ended and (sampled.count < _COPIES_AT or sampled.check.in_any_order)
    )
    return sampled.whole is not None and not sampled.pass_number and is_enough


def _differ_along(one: StreamId, other: StreamId) -> Axis:
    """Two workers of different ranks are copies only if nothing divides the ranks."""
    if one.rank != other.rank:
        return Axis.RANKS
    return Axis.WORKERS if one.child != other.child else Axis.NONE


def _difference_of_lists(first: str, ours: Known, second: str, theirs: Known) -> str:
    counts = [int(each.digest.partition(" ")[0]) for each in (ours, theirs)]
    text = f"has {counts[0]:,} entries on {first} and {counts[1]:,} on {second}"
    if counts[0] == counts[1]:
        is_reordered = len(ours.entries) == counts[0] and sorted(ours.entries) == sorted(theirs.entries)
        what = "its entries in another order" if is_reordered else "other entries"
        text = f"has {what} on {second} than on {first}"
    for index, (one, other) in enumerate(zip_longest(ours.entries, theirs.entries)):
        if one != other:
            return f"{text} (entry {index} is {one!r} on {first} and {other!r} on {second})"
    return text


def _to_json(sampled: Sampled) -> list[Any]:
    check = sampled.check
    flags = [check.same.value, check.distinct.value, check.by_counts, check.by_keys, check.in_any_order]
    return [flags, check.fix, *sampled[:2], *sampled[3:]]


def _from_json(flags: list[Any], fix: str, stage: int, label: str, *rest: Any) -> Sampled:
    same, distinct, by_counts, by_keys, in_any_order = flags
    check = Check(Axis(same), Axis(distinct), by_counts, by_keys, in_any_order, fix=fix)
    sampled = Sampled(stage, label, check, *rest)
    inputs = tuple(map(Summary.from_plain, sampled.inputs))
    return sampled._replace(summary=Summary.from_plain(sampled.summary), inputs=inputs)
