"""The main process's side of the workers' epoch: begin it, skip into it, merge its items and leave it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import Any

from safeloader.channel.chunks import Window
from safeloader.channel.failures import rebuild
from safeloader.channel.messages import (
    Begin,
    Control,
    End,
    LeftOut,
    Marked,
    Noted,
    Progressed,
    Reseed,
    SkipTo,
)
from safeloader.engine.hooks import OwnIteration
from safeloader.engine.marks import Bookmark, Leaving, Mark, MarkLog
from safeloader.engine.origins import Counts, SourceLog, Unwrapper
from safeloader.engine.runner import Reseeding, Started
from safeloader.engine.taps import Sampled
from safeloader.graph.model import OPERATIONS
from safeloader.isolation.pickling import dumps
from safeloader.options import Options
from safeloader.upstream.api import DataPipe, IterDataPipe, WorkerInfo
from safeloader.upstream.operations import launching
from safeloader.workers.passes import (
    NOTHING_MERGED,
    EpochOrders,
    Lane,
    Merged,
    WorkerPass,
    shares,
    turn_order,
)
from safeloader.workers.process import Child
from safeloader.workers.producer import DISPATCH_WINDOW, Job
from safeloader.workers.requests import Recovery, Reported, Requests
from safeloader.workers.supervisor import Supervisor, stop
from safeloader.workers.worker import Dispatcher, Worker

_CHECK_SECONDS = 0.2  # How long items that are already here may hide a death.
_READ_AGAIN = (
    "A stage in the main process has stopped reading the workers and starts again, as header().cycle() does. "
    "They had read ahead by an unknown amount, so if their stages draw random numbers or keep a state, runs "
    "differ and a resume may repeat or lose samples. Move those stages before the one that is not replicable."
)


class Pool:
    """The streams that one service merges. Set `orders` before upstream's service begins an epoch."""

    def __init__(self, options: Options, supervisor: Supervisor) -> None:
        self.options = options
        self.orders = EpochOrders()
        self.started: list[Started] = []  # For each worker, and then for the dispatcher.
        self.supervisor = supervisor
        self.unwrapper: Unwrapper | None = None  # Set if stages in this process read items that have origins.
        self._requests = Requests(self.supervisor, self._take_news)
        self.workers = self._requests.workers
        self._recovery = Recovery(
            self.supervisor,
            self._requests,
            self._pass_news,
            lambda: self.orders,
        )
        self._supervised = self._recovery.run
        self._numbers = iter(range(1 << 62))
        self._turns: deque[tuple[Child, Lane]] = deque()
        self._on_progress: Callable[[Child, int], object] = lambda child, total: None
        self._warnings: list[str] = []
        self._sampled: deque[tuple[int, Sampled]] = deque()  # With the number of the child.

    @property
    def children(self) -> list[Child]:
        """The workers' streams, and then the dispatcher."""
        return self._requests.children

    def add(self, role: type, context: Any, job: Job, window: Window) -> Child:
        child = self.supervisor.add(role, context, job, window, self._requests.dispatcher)
        if role is Dispatcher:
            self._requests.dispatcher = child
        else:
            self.workers.append(child)
        return child

    def begin_epoch(self, seeds: Any, iter_reset_fn: Any) -> None:
        orders, function = self.orders, iter_reset_fn and dumps(iter_reset_fn)
        self._sampled.clear()
        spawned = {
            worker: seeds if worker.job.saved_services else seeds.spawn(worker.job.info.worker_id)
            for worker in self.workers
        }
        if dispatcher := self._requests.dispatcher:
            spawned[dispatcher] = spawned[self.workers[0]].spawn(0)  # As upstream passes it on.
        bookmarks = orders.bookmarks or [Bookmark()] * len(spawned)
        self._begin(
            {
                child: Begin(
                    0,
                    its_seeds,
                    function,
                    orders.label,
                    bookmark,
                    orders.reseeding,
                    orders.peers(self.number_of(child)),
                )
                for (child, its_seeds), bookmark in zip(spawned.items(), bookmarks, strict=True)
            }
        )
        self._recovery.passes = [each for each in self._passes if each.carried or not each.is_over]

    def reseed(self, reseeding: Reseeding) -> None:
        lanes = self._passes[-1].lanes
        for lane in lanes.values():
            lane.begin, lane.marks = lane.begin._replace(reseeding=reseeding), MarkLog()
        self._note_start(self._ask(dict.fromkeys(lanes, Reseed(reseeding))))

    def skip(self, count: float, on_progress: Callable[[int], object]) -> int:
        """Have the workers drop their parts of the first `count` items. Returns how many there were."""
        current, totals = self._passes[-1], dict.fromkeys(self.workers, 0)
        current.was_read = True

        def note(child: Child, total: int) -> None:
            on_progress(total - totals[child])
            totals[child] = total

        marks = (lane.begin.bookmark.mark for lane in current.workers)
        lengths = [mark.count if mark and mark.ended else math.inf for mark in marks]
        self._on_progress = note
        while True:
            # Each worker that turns out to be short raises the others' shares.
            wanted = lengths if count == math.inf else shares(int(count), lengths)
            skips = (SkipTo(total, 0 if count == math.inf else int(total)) for total in wanted)
            requests = dict(zip(self.workers, skips, strict=True))
            reached = self._supervised(partial(self._requests.skip, requests))
            for index, (lane, total) in enumerate(zip(current.workers, reached.values(), strict=True)):
                lane.taken = total
                lengths[index] = total if total < wanted[index] else lengths[index]
                lane.ended = lengths[index] == total
            if count == math.inf or list(reached.values()) == wanted:
                self._on_progress = lambda child, total: None
                return sum(reached.values())

    def items(self) -> Iterator[Any]:
        if self._passes[-1].going:  # A stage in this process is reading the workers' output again.
            if not self.has_ended:
                self._warnings.append(_READ_AGAIN)
            self._begin({child: Begin(0, None) for child in self._passes[-1].lanes})
        current = self._passes[-1]
        current.going = current.was_read = True
        self._supervised(partial(self._requests.go, current, self.workers))
        first = turn_order([lane.taken for lane in current.workers])
        turns = self._turns = deque((self.workers[index], current.workers[index]) for index in first)
        check_at = monotonic() + _CHECK_SECONDS
        while turns:
            worker, lane = turns[0]
            if not lane.unpacked:
                if not self._supervised(partial(self._unpack, current, worker, lane)):
                    turns.popleft()
                continue
            if lane.uncounted:
                current.count_skips(lane, lane.merged, self.orders)
            if monotonic() > check_at:
                self.collect()
                check_at = monotonic() + _CHECK_SECONDS
            turns.rotate(-1)
            yield lane.unpacked.popleft()
        self.collect()

    def collect(self) -> None:
        """Take in what has arrived, without waiting."""
        self._supervised(self._requests.listen)

    def merged(self, items: int | None = None) -> Merged:
        """The place after so many items of the current pass. By default, after those merged so far."""
        if not self._passes:
            return NOTHING_MERGED
        current = self._passes[-1]
        return Merged(current.number, sum(current.shares(None)) if items is None else items)

    @property
    def remembers(self) -> bool:
        return any(each.remembers and each.was_read for each in self._passes if not each.is_over)

    @property
    def has_ended(self) -> bool:
        return all(lane.ended for lane in self._passes[-1].workers)

    def lengths(self) -> list[int | None]:
        """Of each stream that the merge has read to its end."""
        return [lane.taken if lane.ended else None for lane in self._passes[-1].workers]

    def source_counts(self, delivered: int | None) -> list[Counts]:
        current = self._passes[-1]
        return list(map(SourceLog.at, (lane.sources for lane in current.workers), current.shares(delivered)))

    def number_of(self, child: Child) -> int:
        """The stream's among all of its service. The dispatcher has the number after the last."""
        info = child.job.info
        return int(info.num_workers if child is self._requests.dispatcher else info.worker_id)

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
        return first.marks(delivered) if first else [None] * len(self.children)

    def leave(self, delivered: Merged, leaving: Leaving) -> str | None:
        """End the epoch. Returns the name of something that it leaves and that no mark can hold."""
        self.abandon()
        with self.supervisor.lock:
            self.supervisor.deaths.clear()
            failed = not self.supervisor.is_sound
            passes = [each for each in self._passes if not each.is_over]
            # Passes that only a read-ahead began have left traces, which new workers will not have.
            ahead = [each for each in passes if each.number > delivered.pass_number]
            starts_anew = bool(ahead) and any(each.remembers for each in passes)
            if starts_anew:
                passes = passes[: -len(ahead)]
                self._recovery.passes = self._passes[: -len(ahead)]
            if passes and passes[-1].was_read:
                count = delivered.items if passes[-1].number == delivered.pass_number else None
                passes[-1].plan_leaving(count, leaving._replace(failed=failed))
            for each in passes:
                each.is_over = True
            if not any(each.remembers and each.was_read for each in passes) and failed:
                self._recovery.passes = [each for each in self._passes if each not in passes]
                return None
            if failed or starts_anew:
                self._recovery.replace_all()
            elif passes and passes[-1].was_read:
                self._supervised(partial(self._requests.settle, passes[-1], self.children))
            for each in passes:
                each.carried = passes[-1].carried
            return passes[-1].carried if passes else None

    def control(self, action: str, function: Any, *arguments: object) -> None:
        message = Control(action, function and dumps(function), arguments)
        # A worker must not be waiting for a dispatcher that is paused.
        groups = [self.workers, [self._requests.dispatcher] if self._requests.dispatcher else []]
        for group in groups if action == "pause" else reversed(groups):
            self.supervisor.restart_timeout()
            self._ask({child: message for child in group if self.supervisor.is_sound})
        self.supervisor.time_left = math.inf

    def abandon(self) -> None:
        """Make a thread that is still merging give up."""
        if self._passes:
            self._passes[-1].abandoned = True

    def close(self) -> None:
        self.abandon()
        with self.supervisor.lock:
            self._turns.clear()
            for lane in self._passes[-1].workers if self._passes else ():
                lane.unpacked.clear()
            self.supervisor.close()

    def _begin(self, begins: dict[Child, Begin]) -> None:
        self.abandon()
        with self.supervisor.lock:
            number = next(self._numbers)
            lanes = {
                child: Lane(
                    begin._replace(number=number),
                    MarkLog(begin.bookmark.mark),
                    [*begin.bookmark.skips],
                    is_fed=self._requests.dispatcher not in (None, child),
                )
                for child, begin in begins.items()
            }
            current = WorkerPass(number, lanes, [lanes[worker] for worker in self.workers])
            self._turns.clear()
            try:
                if not self.supervisor.is_sound:
                    self._recovery.replace_all()
                self._passes.append(current)
                self._note_start(self._ask({child: lane.begin for child, lane in lanes.items()}))
            except BaseException:
                stop(self.supervisor.processes)  # A hook that failed half-way leaves its process in doubt.
                self._recovery.passes = [each for each in self._passes if each is not current]
                raise

    def _note_start(self, answers: dict[Child, Started | None]) -> None:
        self.started = [each for each in answers.values() if each]
        for child, started in answers.items():
            if started and not self._passes[-1].lanes[child].marks:
                self._passes[-1].lanes[child].marks.add(started.mark)

    def _unpack(self, current: WorkerPass, worker: Child, lane: Lane) -> bool:
        """False at the worker's end."""
        while not (current.abandoned or lane.ended or worker.receiver.arrived):
            if worker.job.options.shares_process:
                worker.receiver.want()
            self._requests.listen([worker])
        if current.abandoned:
            raise Reported(
                RuntimeError("This epoch has been abandoned: the loader began another, or shut down.")
            )
        message = None if lane.ended else worker.receiver.arrived.popleft()
        if message and not isinstance(message, End):
            items = worker.receiver.open(
                message, lambda: current.delivered_by(lane, self.orders.leaving_at())
            )
            lane.unpacked.extend(items)
            lane.taken += len(items)
            return True
        try:
            current.count_skips(lane, math.inf, self.orders)
        except Exception as error:
            raise Reported(error) from None
        if message and message.failure:
            raise Reported(rebuild(message.failure))
        lane.ended = True
        return False

    def _take_news(self, child: Child, message: Any) -> None:
        current = self._passes[-1] if self._passes else None
        if isinstance(message, Progressed):
            self.supervisor.note_progress()
            self._on_progress(child, message.total)
        elif not isinstance(message, Marked | Noted | LeftOut):
            self._warnings.append(message.text)
        elif current and current.number == message.number:
            if isinstance(message, LeftOut):
                current.lanes[child].uncounted.append(message)
            elif isinstance(message, Noted):
                current.lanes[child].note(message)
                if message.mixed:
                    current.add_mixed(current.lanes[child], message.mixed, self.orders.delivered())
                self._sampled += ((self.number_of(child), each) for each in message.sampled)
            else:
                current.add_mark(current.lanes[child], message.mark, self.orders.delivered)

    def _pass_news(self) -> None:
        """Between two steps, where an exception cannot tear a message."""
        while self._sampled:
            self.orders.on_sampled(*self._sampled.popleft())
        while self._warnings:
            self.orders.on_warning(self._warnings.pop(0))

    def _ask(self, requests: Mapping[Child, object]) -> dict[Child, Any]:
        return self._supervised(partial(self._requests.ask, requests))

    @property
    def _passes(self) -> list[WorkerPass]:
        return self._recovery.passes


class Merge(OwnIteration, IterDataPipe[Any]):
    """Answers the calls that upstream's multiprocessing service makes on its own merging stage."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def items(self) -> Iterator[Any]:
        unwrapper = self.pool.unwrapper
        return map(unwrapper, self.pool.items()) if unwrapper else self.pool.items()

    def last_origin(self) -> Any:
        return self.pool.unwrapper and self.pool.unwrapper.origins

    def prefetch(self, buffer_size: int) -> Merge:
        return self  # The workers' windows do the prefetching, with no thread here.

    def reset_epoch(self, seed_generator: Any, iter_reset_fn: Any) -> None:
        self.pool.begin_epoch(seed_generator, iter_reset_fn)


_DEFAULT_PREFETCH = 10


def window_for(workers: int, worker_prefetch: int, main_prefetch: int) -> Window:
    if not worker_prefetch and not main_prefetch:
        return Window(1, chunk_items=1)
    is_default = worker_prefetch == main_prefetch == _DEFAULT_PREFETCH  # Other counts are the user's limit.
    return Window(int(1 + worker_prefetch + -(-main_prefetch // workers)), grows=is_default)


class Launcher:
    """Stands in for the processes and queues that upstream's service makes, and gives them to a pool.

    `streams` are the numbers of the service's workers that this rank runs, if not all.
    """

    def __init__(self, pool: Pool, arguments: dict[str, Any], streams: Container[int] | None) -> None:
        self._pool, self._streams = pool, streams
        self._init_fn = arguments["worker_init_fn"]
        self._window = window_for(
            arguments["num_workers"], arguments["worker_prefetch_cnt"], arguments["main_prefetch_cnt"]
        )

    def replacements(self) -> dict[str, object]:
        return launching(OPERATIONS, self._worker, self._dispatcher, Merge(self._pool))

    def _worker(self, context: Any, pipe: DataPipe, info: WorkerInfo, reset_fn: Any) -> Any:
        if self._streams is not None and info.worker_id not in self._streams:
            return SimpleNamespace(start=lambda: None)
        job = Job(pipe, info, self._init_fn, reset_fn, self._pool.options)
        return self._pool.add(Worker, context, job, self._window)

    def _dispatcher(self, context: Any, pipe: DataPipe, info: WorkerInfo, reset_fn: Any) -> Any:
        job = Job(pipe, info, None, reset_fn, self._pool.options)
        return self._pool.add(Dispatcher, context, job, DISPATCH_WINDOW)
