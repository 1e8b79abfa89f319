"""The main process's side of the workers' epoch: begin it, skip into it, merge its items and leave it.

A resume and a restart send the same requests: `Begin` with a bookmark, and then `Skip`.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from safeloader.channel.failures import rebuild
from safeloader.channel.messages import (
    Begin,
    Control,
    End,
    Go,
    LeftOut,
    Marked,
    Progressed,
    Reseed,
    Settle,
    Skip,
)
from safeloader.errors import StateError, WorkerError, warn_user
from safeloader.execution.marks import Bookmark, Leaving, Mark
from safeloader.execution.progress import MarkLog
from safeloader.execution.runner import Reseeding, Started
from safeloader.isolation.pickling import dumps
from safeloader.options import Options
from safeloader.workers import order
from safeloader.workers.passes import EpochOrders, Lane, Pass
from safeloader.workers.process import ChildProcess
from safeloader.workers.requests import Reported, Requests
from safeloader.workers.supervisor import ProcessDied, Supervisor, kill, stop

T = TypeVar("T")

_CHECK_SECONDS = 0.2  # How long items that are already here may hide a death.
_MOST_MARKS = 8


class Pool:
    """The workers of one loader. Set `orders` before upstream's service begins an epoch."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.orders = EpochOrders()
        self.started: list[Started] = []  # For each worker, and then for the dispatcher.
        self.supervisor = Supervisor(options.timeout)
        self._requests = Requests(self.supervisor, self._take_news)
        self.connect = self._requests.connect
        self.workers = self._requests.workers
        self._deaths: list[str] = []  # In this epoch.
        self._passes: list[Pass] = []  # The current one, after those that a replacement must read first.
        self._numbers = iter(range(1 << 62))
        self._lost: list[ChildProcess] = []
        self._unfinished_steps = 0  # An exception that interrupts one may have torn a message.
        self._turns: deque[tuple[ChildProcess, Lane]] = deque()
        self._on_progress: Callable[[ChildProcess, int], object] = lambda child, total: None
        self._warnings: list[str] = []
        self._lock = threading.RLock()  # A prefetching stage merges in a thread of its own.

    def add(self, child: ChildProcess, *, dispatches: bool = False) -> ChildProcess:
        if dispatches:
            self._requests.dispatcher = child
        else:
            self.workers.append(child)
        self.supervisor.children.append(child)
        return child

    def begin_epoch(self, seeds: Any, iter_reset_fn: Any) -> None:
        orders, function = self.orders, iter_reset_fn and dumps(iter_reset_fn)
        spawned = {worker: seeds.spawn(index) for index, worker in enumerate(self.workers)}
        if dispatcher := self._requests.dispatcher:
            spawned[dispatcher] = spawned[self.workers[0]].spawn(0)  # As upstream passes it on.
        bookmarks = orders.bookmarks or [Bookmark()] * len(spawned)
        self._begin(
            {
                child: Begin(0, its_seeds, function, orders.label, bookmark, orders.reseeding)
                for (child, its_seeds), bookmark in zip(spawned.items(), bookmarks, strict=True)
            }
        )
        self._passes = [each for each in self._passes if each.carried or not each.is_over]

    def reseed(self, reseeding: Reseeding) -> None:
        lanes = self._passes[-1].lanes
        for lane in lanes.values():
            lane.begin, lane.marks = lane.begin._replace(reseeding=reseeding), MarkLog()
        self._note_start(self._ask(dict.fromkeys(lanes, Reseed(reseeding))))

    def skip(self, count: float, on_progress: Callable[[int], object]) -> int:
        """Have the workers drop their parts of the first `count` items. Returns how many there were."""
        current, totals = self._passes[-1], dict.fromkeys(self.workers, 0)
        current.was_read = True

        def note(child: ChildProcess, total: int) -> None:
            on_progress(total - totals[child])
            totals[child] = total

        marks = (lane.begin.bookmark.mark for lane in current.workers)
        lengths = [mark.count if mark and mark.ended else math.inf for mark in marks]
        self._on_progress = note
        while True:
            # Each worker that turns out to be short raises the others' shares.
            wanted = lengths if count == math.inf else order.shares(int(count), lengths)
            requests = {worker: Skip(total) for worker, total in zip(self.workers, wanted, strict=True)}
            reached = self._supervised(partial(self._skip, requests))
            for index, (lane, total) in enumerate(zip(current.workers, reached.values(), strict=True)):
                lane.taken = total
                lengths[index] = total if total < wanted[index] else lengths[index]
                lane.ended = lengths[index] == total
            if count == math.inf or list(reached.values()) == wanted:
                self._on_progress = lambda child, total: None
                return sum(reached.values())

    def items(self) -> Iterator[Any]:
        if self._passes[-1].going:  # A stage in this process is reading the workers' output again.
            self._begin({child: Begin(0, None) for child in self._passes[-1].lanes})
        current = self._passes[-1]
        current.going = current.was_read = True
        self._supervised(partial(self._go, self.workers))
        first = order.turn_order([lane.taken for lane in current.workers])
        turns = self._turns = deque((self.workers[index], current.workers[index]) for index in first)
        check_at = monotonic() + _CHECK_SECONDS
        while turns:
            worker, lane = turns[0]
            if not lane.unpacked:
                if not self._supervised(partial(self._unpack, current, worker, lane)):
                    turns.popleft()
                continue
            if lane.uncounted:
                self._count_skips(current, lane, lane.merged)
            if monotonic() > check_at:
                self.collect()
                check_at = monotonic() + _CHECK_SECONDS
            turns.rotate(-1)
            yield lane.unpacked.popleft()
        self.collect()

    def collect(self) -> None:
        """Take in what has arrived, without waiting."""
        self._supervised(self._requests.listen)

    def count_merged(self) -> int:
        return sum(self._passes[-1].shares(None))

    def last_supplier(self) -> int:
        """The worker that the item just merged came from."""
        return self.workers.index(self._turns[-1][0])

    def has_next(self) -> bool:
        """Whether the next item is already in this process."""
        return bool(self._turns and (self._turns[0][1].unpacked or self._turns[0][0].receiver.arrived))

    def marks(self, delivered: int | None) -> list[Mark | None]:
        """Each child's mark for a state. Without `delivered`, the epoch will be read from its start."""
        # Without the lock, which a prefetching thread may hold while it waits for a worker.
        first = next((each for each in self._passes if not each.is_over), None)
        if first is None:
            return [None] * len(self.supervisor.children)
        # A state's `delivered` may be lowered by one, for a framework that reads one item ahead.
        lower, shares = first.shares(max((delivered or 0) - 1, 0)), first.shares(delivered or 0)
        marks = [
            lane.marks.before(count, lane.ended and lane.taken == share and delivered is not None)
            for lane, count, share in zip(first.workers, lower, shares, strict=True)
        ]
        return [*marks, *(lane.marks.before(0) for lane in list(first.lanes.values())[len(marks) :])]

    def leave(self, delivered: int | None, *, finished: bool, surplus: bool) -> str | None:
        """End the epoch. Returns the name of something that it leaves and that no mark can hold."""
        self.abandon()
        with self._lock:
            self._deaths.clear()
            failed = not self._is_sound()
            passes = [each for each in self._passes if not each.is_over]
            if passes and passes[-1].was_read:
                self._plan_leaving(passes[-1], delivered, Leaving(0, finished, surplus, failed))
            for each in passes:
                each.is_over = True
            if not any(each.remembers and each.was_read for each in passes) and failed:
                self._passes = [each for each in self._passes if each not in passes]
                return None
            if failed:
                self._recover()
            elif passes and passes[-1].was_read:
                self._supervised(partial(self._settle, passes[-1], self.supervisor.children))
            for each in passes:
                each.carried = passes[-1].carried
            return passes[-1].carried if passes else None

    def control(self, action: str, function: Any, *arguments: object) -> None:
        message = Control(action, function and dumps(function), arguments)
        # A worker must not be waiting for a dispatcher that is paused.
        groups = [self.workers, [self._requests.dispatcher] if self._requests.dispatcher else []]
        for group in groups if action == "pause" else reversed(groups):
            self.supervisor.restart_timeout()
            self._ask({child: message for child in group if child.alive and self._is_sound()})
        self.supervisor.time_left = math.inf

    def abandon(self) -> None:
        """Make a thread that is still merging give up."""
        if self._passes:
            self._passes[-1].abandoned = True

    def close(self) -> None:
        self.abandon()
        with self._lock:
            self._turns.clear()
            for lane in self._passes[-1].workers if self._passes else ():
                lane.unpacked.clear()
            self.supervisor.close()

    def _begin(self, begins: dict[ChildProcess, Begin]) -> None:
        self.abandon()
        with self._lock:
            number = next(self._numbers)
            lanes = {
                child: Lane(
                    begin._replace(number=number), MarkLog(begin.bookmark.mark), [*begin.bookmark.skips]
                )
                for child, begin in begins.items()
            }
            current = Pass(number, lanes, [lanes[worker] for worker in self.workers])
            self._turns.clear()
            try:
                if not self._is_sound():
                    self._recover()
                self._passes.append(current)
                self._note_start(self._ask({child: lane.begin for child, lane in lanes.items()}))
            except BaseException:
                stop(self.supervisor.children)  # A hook that failed half-way leaves its process in doubt.
                self._passes = [each for each in self._passes if each is not current]
                raise

    def _note_start(self, answers: dict[ChildProcess, Started | None]) -> None:
        self.started = [each for each in answers.values() if each]
        for child, started in answers.items():
            if started and not self._passes[-1].lanes[child].marks:
                self._passes[-1].lanes[child].marks.add(started.mark)

    def _plan_leaving(self, current: Pass, delivered: int | None, leaving: Leaving) -> None:
        shares = current.shares(delivered)
        others = list(current.lanes.values())[len(shares) :]
        leaving = leaving._replace(must_read_on=any(lane.marks.remembers for lane in others))
        for lane, share in zip([*current.workers, *others], [*shares, sum(shares)], strict=False):
            lane.leaving = leaving._replace(taken=share)
            lane.marks.forget_before(share)
            lane.taken, lane.ended = share, lane.ended and lane.taken == share
            lane.unpacked.clear()

    def _settle(self, current: Pass, group: list[ChildProcess]) -> None:
        lanes, dispatcher = current.lanes, self._requests.dispatcher
        ends = [lane.marks.last for lane in lanes.values() if lane.ended]
        is_finished = all(lane.leaving and lane.leaving.finished for lane in lanes.values())
        if is_finished and len(ends) == len(lanes):  # Nobody has read ahead, and the last marks say all.
            current.carried = next((mark.carried for mark in ends if mark and mark.carried), None)
            return
        ask = self._requests.ask
        answers = ask(
            {
                child: Settle(each)
                for child in group
                if child is not dispatcher and (each := lanes[child].leaving)
            }
        )
        if dispatcher and (leaving := lanes[dispatcher].leaving):
            fed = sum(each.fed for each in answers.values())
            answers |= ask({dispatcher: Settle(leaving._replace(taken=max(leaving.taken, fed)))})
        current.carried = next((each.carried for each in answers.values() if each.carried), current.carried)

    def _go(self, workers: list[ChildProcess]) -> None:
        for worker in workers:
            worker.connection.send(Go(self._passes[-1].number))

    def _unpack(self, current: Pass, worker: ChildProcess, lane: Lane) -> bool:
        """False at the worker's end."""
        while not (current.abandoned or lane.ended or worker.receiver.arrived):
            self._requests.listen([worker])
        if current.abandoned:
            raise Reported(
                RuntimeError("This epoch has been abandoned: the loader began another, or shut down.")
            )
        message = None if lane.ended else worker.receiver.arrived.popleft()
        if message and not isinstance(message, End):
            lane.unpacked.extend(items := worker.receiver.open(message))
            lane.taken += len(items)
            return True
        try:
            self._count_skips(current, lane, math.inf)
        except Exception as error:
            raise Reported(error) from None
        if message and message.failure:
            raise Reported(rebuild(message.failure))
        lane.ended = True
        return False

    def _count_skips(self, current: Pass, lane: Lane, up_to: float) -> None:
        while lane.uncounted and lane.uncounted[0].skip.before_item <= up_to:
            _, skip, failure = lane.uncounted.popleft()
            merged = sum(each.merged for each in current.workers)
            self.orders.on_skip(current.workers.index(lane), skip, rebuild(failure), merged)
            lane.skips.append(skip)

    def _skip(self, requests: dict[ChildProcess, Skip]) -> dict[ChildProcess, int]:
        reached = self._requests.ask(requests)
        for worker, request in requests.items():
            for message in worker.receiver.arrived if reached[worker] < request.total < math.inf else ():
                if isinstance(message, End) and message.failure:
                    raise Reported(rebuild(message.failure))
        return reached

    def _take_news(self, child: ChildProcess, message: Any) -> None:
        current = self._passes[-1] if self._passes else None
        if isinstance(message, Progressed):
            self.supervisor.note_progress()
            self._on_progress(child, message.total)
        elif not isinstance(message, Marked | LeftOut):
            self._warnings.append(message.text)
        elif current and current.number == message.number:
            lane = current.lanes[child]
            if isinstance(message, LeftOut):
                lane.uncounted.append(message)
                return
            lane.marks.add(message.mark)
            if len(lane.marks) <= _MOST_MARKS:
                return
            delivered = self.orders.delivered() if child in self.workers else None
            if delivered is None:  # A state will need the first mark, and a restart at most the last.
                lane.marks.forget_before(lane.merged if child in self.workers else math.inf, keep_first=True)
            else:
                lane.marks.forget_before(current.shares(max(delivered - 1, 0))[self.workers.index(child)])

    def _ask(self, requests: Mapping[ChildProcess, object]) -> dict[ChildProcess, Any]:
        return self._supervised(partial(self._requests.ask, requests))

    def _is_sound(self) -> bool:
        return not self._unfinished_steps and all(child.alive for child in self.supervisor.children)

    def _supervised(self, step: Callable[[], T]) -> T:
        """Run a step that does no harm when repeated, replacing the processes that die meanwhile."""
        with self._lock:
            while True:
                self._unfinished_steps += 1
                try:
                    if self._lost:
                        self._replace_lost()
                    result = step()
                except Reported as reported:
                    error: BaseException | None = reported.error
                except ProcessDied as death:
                    self._deaths.append(str(death))
                    # What the dispatcher had dealt to the dead worker can only be dealt again to all.
                    group = self.supervisor.children if self._requests.dispatcher else [death.child]
                    self._lost, error = list({*self._lost, *group}), None
                else:
                    self._unfinished_steps -= 1
                    while self._warnings:
                        self.orders.on_warning(self._warnings.pop(0))
                    return result
                self._unfinished_steps -= 1
                if error:
                    raise error
                self._charge_restart()

    def _charge_restart(self) -> None:
        most = self.options.max_restarts
        if len(self._deaths) <= most:
            warn_user(
                f"{self._deaths[-1]}. Replacing it and fast-forwarding: "
                f"restart {len(self._deaths)} of {most} in this epoch."
            )
            return
        self._lost = []
        kill(self.supervisor.children)
        if not most:
            raise WorkerError(
                f"{self._deaths[-1]}. To replace a dead worker and carry on, pass max_restarts=1."
            )
        history = "".join(f"\n  {index}. {death}" for index, death in enumerate(self._deaths, 1))
        raise WorkerError(f"max_restarts={most} is used up. In this epoch:{history}")

    def _recover(self) -> None:
        """After a fault that ended an epoch, start new processes, and give them what the old ones carried."""
        if any(each.was_replayed_in_vain for each in self._passes):
            self._passes = []
            warn_user(
                "The new workers could not read the earlier epochs again, so what the stages carried from "
                "those is lost. If it decides their order, samples may repeat or be lost."
            )
        self._unfinished_steps, self._lost = 0, list(self.supervisor.children)
        try:
            self._supervised(lambda: None)
        except WorkerError:
            for each in self._passes:
                each.was_replayed_in_vain = True
            raise

    def _replace_lost(self) -> None:
        group = [child for child in self.supervisor.children if child in self._lost]
        workers = [child for child in group if child in self.workers]
        self._requests.launch(group)
        self.supervisor.note_progress()
        for past in self._passes:
            lanes = {child: past.lanes[child] for child in group}
            self._requests.ask({child: lane.begin_again() for child, lane in lanes.items()})
            if not past.was_read:
                continue
            totals = {each: math.inf if lanes[each].ended else lanes[each].taken for each in workers}
            try:
                reached = self._skip({each: Skip(total) for each, total in totals.items()})
            except Reported as reported:
                if isinstance(reported.error, StateError):
                    raise self._cannot_catch_up() from reported.error
                raise
            if any(total < lanes[each].taken for each, total in reached.items()):
                raise self._cannot_catch_up()
            if past.is_over:
                self._settle(past, group)
        if self._passes and self._passes[-1].going and not self._passes[-1].is_over:
            self._go(workers)
        self._lost = []

    def _cannot_catch_up(self) -> WorkerError:
        self._lost = []
        kill(self.supervisor.children)
        return WorkerError(
            f"{''.join(self._deaths[-1:]) or 'A worker was stopped'}, and its replacement has other files or "
            "fewer items than it had. A restart needs a pipeline that gives the same items for the same seed."
        )
