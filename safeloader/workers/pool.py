"""The main process's side of an epoch: begin it, skip into it, merge its items, and survive a death."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from safeloader.channel.connection import socket_pair
from safeloader.channel.failures import rebuild
from safeloader.channel.messages import Begin, Carried, Control, Done, End, Go, Reseed, Skip, Skipped
from safeloader.errors import WorkerError, warn_user
from safeloader.execution.mixtures import Position
from safeloader.isolation.pickling import dumps
from safeloader.workers import order
from safeloader.workers.process import ChildProcess
from safeloader.workers.supervisor import ProcessDied, Supervisor, kill, stop

T = TypeVar("T")

_CHECK_SECONDS = 0.2  # How long items that are already here may hide a death.


@dataclass
class _Pass:
    number: int
    begins: dict[ChildProcess, Begin]
    taken: dict[ChildProcess, int]  # Items skipped, or unpacked for the merge.
    ended: set[ChildProcess] = field(default_factory=set)
    carried: dict[ChildProcess, bool] = field(
        default_factory=dict
    )  # Whether each such child had reached the end.
    going: bool = False
    abandoned: bool = False

    @property
    def is_complete(self) -> bool:
        return len(self.ended) == len(self.taken)

    def to_replay(self, worker: ChildProcess, current: bool) -> float:
        reached_end = worker in self.ended or (not current and self.carried.get(worker))
        return math.inf if reached_end else self.taken[worker]


class Pool:
    def __init__(self, timeout: float | None, max_restarts: int) -> None:
        self.supervisor = Supervisor(timeout)
        self.workers: list[ChildProcess] = []
        self.dispatcher: ChildProcess | None = None
        self.carried: Carried | None = None  # Cleared by whoever reads it.
        self.mixtures: list[Position] = []  # In all children, as the epoch began.
        self._max_restarts = max_restarts
        self._deaths: list[str] = []  # In this epoch.
        self._passes: list[_Pass] = []  # The current one, after those that a replacement must read first.
        self._lost: list[ChildProcess] = []
        self._interrupted = False  # Ctrl-C may have torn a message, so the next epoch takes new processes.
        self._asked: dict[ChildProcess, object] = {}
        self._answers: dict[ChildProcess, Any] = {}
        self._turns: deque[tuple[ChildProcess, deque[Any]]] = deque()
        self._on_progress: Callable[[int], object] = lambda more: None
        self._progress: dict[ChildProcess, int] = {}
        self._lock = threading.RLock()  # A prefetching stage merges in a thread of its own.

    def add(self, child: ChildProcess, *, dispatches: bool = False) -> ChildProcess:
        if dispatches:
            self.dispatcher = child
        else:
            self.workers.append(child)
        self.supervisor.children.append(child)
        return child

    def connect(self, workers: int) -> list[Any]:
        """Give the dispatcher a connection for each worker, and return the workers' ends."""
        assert self.dispatcher is not None
        pairs = [socket_pair() for _ in range(workers)]
        self.dispatcher.peers = [ours for ours, _ in pairs]
        return [theirs for _, theirs in pairs]

    def begin_epoch(self, seeds: Any, iter_reset_fn: Any) -> None:
        self._deaths.clear()
        spawned = {worker: seeds.spawn(index) for index, worker in enumerate(self.workers)}
        if self.dispatcher:
            spawned[self.dispatcher] = spawned[self.workers[0]].spawn(0)  # As upstream passes it on.
        self._begin(spawned, iter_reset_fn and dumps(iter_reset_fn))
        self.mixtures = [position for child in spawned for position in self._answers[child].mixtures]

    def reseed_mixtures(self, seed: str) -> None:
        begins = self._passes[-1].begins
        begins.update({child: begin._replace(mixture_seed=seed) for child, begin in begins.items()})
        self._supervised(partial(self._ask, dict.fromkeys(begins, Reseed(seed))))

    @property
    def is_mid_pass(self) -> bool:
        """Whether the children are sound, and have been read from but not to their end."""
        sound = not self._interrupted and all(child.alive for child in self.supervisor.children)
        return sound and any(last.going and not last.is_complete for last in self._passes[-1:])

    def begin_again(self) -> None:
        """Close the pass, which makes the children report what it carried, and begin one without seeding."""
        self._begin(dict.fromkeys(self.supervisor.children), None)

    def abandon(self) -> None:
        """Make a thread that is still merging give up."""
        if self._passes:
            self._passes[-1].abandoned = True

    def close(self) -> None:
        self.abandon()
        with self._lock:
            self._turns.clear()
            self.supervisor.close()

    def skip(self, count: int, on_progress: Callable[[int], object]) -> int:
        """Have the workers drop their parts of the first `count` items. Returns how many there were."""
        current = self._passes[-1]
        lengths = [math.inf] * len(self.workers)
        self._on_progress, self._progress = on_progress, {}
        while True:
            # Each worker that turns out to be short raises the others' shares.
            wanted = dict(zip(self.workers, order.shares(count, lengths), strict=True))
            requests = {worker: Skip(total) for worker, total in wanted.items()}
            current.taken = self._supervised(partial(self._skip, requests))
            if current.taken == wanted:
                self._on_progress = lambda more: None
                return sum(wanted.values())
            for index, worker in enumerate(self.workers):
                if current.taken[worker] < wanted[worker]:
                    lengths[index] = current.taken[worker]

    def control(self, action: str, function: Any, *arguments: object) -> None:
        message = Control(action, function and dumps(function), arguments)
        # A worker must not be waiting for a dispatcher that is paused.
        groups = [self.workers, [self.dispatcher] if self.dispatcher else []]
        for group in groups if action == "pause" else reversed(groups):
            self.supervisor.restart_timeout()
            self._supervised(partial(self._ask, {child: message for child in group if child.alive}))
        self.supervisor.time_left = math.inf

    def items(self) -> Iterator[Any]:
        if self._passes[-1].going:  # A stage in this process is reading the workers' output again.
            self.begin_again()
        current = self._passes[-1]
        current.going = True
        with self._lock:
            for worker in self.workers:
                worker.connection.send(Go(current.number))
        first = order.turn_order([current.taken[worker] for worker in self.workers])
        turns = self._turns = deque((self.workers[index], deque()) for index in first)
        check_at = monotonic() + _CHECK_SECONDS
        while turns:
            worker, items = turns[0]
            if not items:
                if not self._refill(current, worker, items):
                    turns.popleft()
                continue
            if monotonic() > check_at:
                self.collect()
                check_at = monotonic() + _CHECK_SECONDS
            turns.rotate(-1)
            yield items.popleft()
        self.collect()

    def collect(self) -> None:
        """Take in what has arrived, without waiting."""
        self._supervised(self._listen)

    def last_supplier(self) -> int:
        """The worker that the item just merged came from."""
        return self.workers.index(self._turns[-1][0])

    def has_next(self) -> bool:
        """Whether the next item is already in this process."""
        return bool(self._turns and (self._turns[0][1] or self._turns[0][0].receiver.arrived))

    def _refill(self, current: _Pass, worker: ChildProcess, items: deque[Any]) -> bool:
        def unpack() -> bool:
            while not (current.abandoned or worker.receiver.arrived):
                self._listen([worker])
            if current.abandoned:
                raise RuntimeError("This epoch has been abandoned: the loader began another, or shut down.")
            message = worker.receiver.arrived.popleft()
            if not isinstance(message, End):
                items.extend(worker.receiver.open(message))
                current.taken[worker] += len(items)
            elif message.failure:
                raise rebuild(message.failure)
            else:
                current.ended.add(worker)
            return worker not in current.ended

        return self._supervised(unpack)

    def _begin(self, seeds: dict[ChildProcess, Any], iter_reset_fn: bytes | None) -> None:
        self.abandon()
        with self._lock:
            number = self._passes[-1].number + 1 if self._passes else 0
            begins = {child: Begin(number, each, iter_reset_fn) for child, each in seeds.items()}
            current = _Pass(number, begins, dict.fromkeys(self.workers, 0))
            new_epoch = any(seeds.values())
            stopped = self._interrupted or not all(child.alive for child in self.supervisor.children)
            if stopped or not self._max_restarts:
                self._passes.clear()
            elif new_epoch:  # A pass that was left unfinished has yet to report what it carried.
                self._passes = [past for past in self._passes if past.carried or not past.is_complete]
            self._passes.append(current)
            self._turns.clear()
            try:
                if stopped:
                    self._interrupted, self._lost = False, []
                    self._launch(self.supervisor.children)
                self._supervised(partial(self._ask, begins))
            except BaseException:
                stop(self.supervisor.children)  # A hook that failed half-way leaves its process in doubt.
                raise
            if new_epoch:
                self._passes = [past for past in self._passes if past.carried or past is current]

    def _supervised(self, step: Callable[[], T]) -> T:
        """Run a step that does no harm when repeated, replacing the processes that die meanwhile."""
        with self._lock:
            while True:
                try:
                    if self._lost:
                        self._replace_lost()
                    return step()
                except KeyboardInterrupt:
                    self._interrupted = True
                    raise
                except ProcessDied as death:
                    self._deaths.append(str(death))
                    # What the dispatcher had dealt to the dead worker can only be dealt again to all.
                    self._lost = list(
                        {*self._lost, *(self.supervisor.children if self.dispatcher else [death.child])}
                    )
                self._charge_restart()

    def _charge_restart(self) -> None:
        if len(self._deaths) <= self._max_restarts:
            warn_user(
                f"{self._deaths[-1]}. Replacing it and fast-forwarding: "
                f"restart {len(self._deaths)} of {self._max_restarts} in this epoch."
            )
            return
        self._lost = []
        kill(self.supervisor.children)
        if not self._max_restarts:
            raise WorkerError(
                f"{self._deaths[-1]}. To replace a dead worker and carry on, pass max_restarts=1."
            )
        history = "".join(f"\n  {index}. {death}" for index, death in enumerate(self._deaths, 1))
        raise WorkerError(f"max_restarts={self._max_restarts} is used up. In this epoch:{history}")

    def _replace_lost(self) -> None:
        group = [child for child in self.supervisor.children if child in self._lost]
        workers = [child for child in group if child is not self.dispatcher]
        self._launch(group)
        self.supervisor.note_progress()
        for past in self._passes:
            self._ask({child: past.begins[child] for child in group})
            totals = {each: past.to_replay(each, past is self._passes[-1]) for each in workers}
            reached = self._skip({each: Skip(total) for each, total in totals.items() if total})
            if any(total < past.taken[each] for each, total in reached.items()):
                self._lost = []
                kill(self.supervisor.children)
                raise WorkerError(
                    f"{self._deaths[-1]}, and its replacement has fewer items than it had already delivered. "
                    "max_restarts needs a pipeline that gives the same items for the same seed."
                )
        if self._passes[-1].going:
            for worker in workers:
                worker.connection.send(Go(self._passes[-1].number))
        self._lost = []

    def _launch(self, group: Sequence[ChildProcess]) -> None:
        kill(group)
        if self.dispatcher:
            for worker, end in zip(self.workers, self.connect(len(self.workers)), strict=True):
                worker.peers = [end]
        for child in group:
            self._asked.pop(child, None)
            child.start()

    def _skip(self, requests: dict[ChildProcess, Skip]) -> dict[ChildProcess, int]:
        self._ask(requests)
        for worker, request in requests.items():
            if self._answers[worker].total < request.total < math.inf:
                for message in worker.receiver.arrived:
                    if isinstance(message, End) and message.failure:
                        raise rebuild(message.failure)
        return {worker: self._answers[worker].total for worker in requests}

    def _ask(self, requests: Mapping[ChildProcess, object]) -> None:
        """Send each child its request, unless it has it already, and wait for the answers."""
        while True:
            for child, request in requests.items():
                if self._asked.get(child) is not request and child.booted:
                    self._asked[child] = request
                    self._answers.pop(child, None)
                    if isinstance(request, Begin):
                        child.receiver.begin(request.number)
                    child.connection.send(request)
            silent = [child for child in requests if not child.booted or child not in self._answers]
            if not silent:
                return
            self._listen(silent)

    def _listen(self, awaited: Sequence[ChildProcess] = ()) -> None:
        if awaited:
            self.supervisor.raise_if_late(dict.fromkeys([*awaited, *filter(None, [self.dispatcher])]))
        for child, message in self.supervisor.poll(awaited):
            if isinstance(message, Done) and message.failure:
                raise rebuild(message.failure)
            if isinstance(message, Carried):
                self._note_carried(child, message)
            elif isinstance(message, Done | Skipped) and message.number == child.receiver.number:
                if isinstance(message, Done) or message.final:
                    self._answers[child] = message
                if isinstance(message, Skipped):
                    self.supervisor.note_progress()
                    self._on_progress(message.total - self._progress.get(child, 0))
                    self._progress[child] = message.total
        self.supervisor.raise_if_dead()

    def _note_carried(self, child: ChildProcess, message: Carried) -> None:
        if child not in self._lost and not (self.carried and self.carried.ended):
            self.carried = message
        for past in self._passes:
            if past.number == message.number:
                past.carried[child] = message.ended
