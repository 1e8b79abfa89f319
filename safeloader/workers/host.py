"""The loop of a process that runs streams: it gives each its turn, and obeys the main process."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from safeloader.channel import connection as connections
from safeloader.channel.chunks import WINDOW_BYTES, Window
from safeloader.channel.connection import Connection, Line
from safeloader.channel.messages import Stop, Taken, Want
from safeloader.channel.segments import release_memory
from safeloader.isolation.copying import isolate
from safeloader.rng import GlobalStates, global_states, restore_global_states
from safeloader.upstream.operations import swap_worker_info
from safeloader.workers.producer import Job, Producer
from safeloader.workers.worker import Dispatcher

_STRANDED_SECONDS = 0.02
_IDLE_SECONDS = 0.5  # After an epoch, before its memory is given back.


class Hosted(NamedTuple):
    """One stream of a process, or the dispatcher."""

    role: Any  # The class of its producer.
    name: str
    job: Job
    window: Window
    peers: int  # How many connections it has to the dispatcher, or to the workers.


class _Globals(NamedTuple):
    """What a stream would have to itself in a process of its own."""

    generators: GlobalStates
    worker_info: Any


class Host:
    """A worker process calls `serve`. Without workers, the main process calls `step` while it waits."""

    def __init__(self, streams: Sequence[Hosted], main: Connection, peers: list[Connection]) -> None:
        self._main = main
        self._listening = {main: -1}  # With the number of the stream that each connection belongs to.
        self._producers: list[Producer] = []
        for index, (role, name, job, window, count) in enumerate(streams):
            if job.options.shares_process:
                pipe = isolate(job.pipe, job.shared).value
                init_fn, reset_fn = isolate((job.init_fn, job.reset_fn), job.shared).value
                job = replace(job, pipe=pipe, init_fn=init_fn, reset_fn=reset_fn)
            own, peers = peers[:count], peers[count:]
            self._producers.append(role(name, job, Line(main, index), own, window))
            if role is Dispatcher:  # A worker reads its connection to the dispatcher itself.
                self._listening |= dict.fromkeys(own, index)
        self._senders = [sender for producer in self._producers for sender in producer.senders]
        self._takes_turns = any(each.job.options.shares_process for each in streams)
        self._current: Producer | None = None  # The one whose globals are in place.
        self._globals: dict[Producer | None, _Globals] = {}
        self._wanted: dict[Producer, int] = {}  # Those that the main process waits for, after so many chunks.
        self._busy = threading.Event()

    def serve(self) -> None:
        threading.Thread(target=self._free_stranded_items, name="safeloader-flush", daemon=True).start()
        while not self._main.closed:
            can_produce = self._produce(reads_ahead=True)
            has_garbage = any(producer.has_garbage for producer in self._producers)
            ready = connections.wait(
                self._listening, 0 if can_produce else _IDLE_SECONDS if has_garbage else None
            )
            if has_garbage and not ready:
                for producer in self._producers:
                    producer.has_garbage = False
                release_memory()
            if not self._obey(ready):
                return

    def step(self) -> None:
        """Answer what has been asked, and make a chunk that is waited for. The script keeps its globals."""
        with self._scripts_globals_kept():
            self._obey(connections.wait(self._listening, 0))
            self._produce(reads_ahead=False)

    def close(self) -> None:
        with self._scripts_globals_kept():
            for producer in self._producers:
                producer.close()

    def _produce(self, *, reads_ahead: bool) -> bool:
        """Make one chunk, if any stream can. Returns whether another can follow."""
        if producer := self._next_producer(reads_ahead):
            self._busy.set()
            self._give_turn(producer)
            producer.make_chunk()
            producer = self._next_producer(reads_ahead)
        if producer is None:
            self._busy.clear()
            for sender in self._senders:
                sender.flush()
        return producer is not None

    def _next_producer(self, reads_ahead: bool) -> Producer | None:
        ready = [producer for producer in self._producers if producer.can_produce()]
        if not (ready and self._takes_turns):
            return ready[0] if ready else None
        for producer in ready:
            if self._wanted.get(producer) == producer.senders[0].chunks_sent:
                return producer
        # The streams share one window, which the stream that is waited for may exceed.
        in_flight = [size for sender in self._senders for size in sender.in_flight]
        if reads_ahead and (len(in_flight) < 2 or sum(in_flight) < WINDOW_BYTES):
            return min(ready, key=lambda producer: producer.stream.count)
        return None

    def _obey(self, ready: set[int]) -> bool:
        """False if the process has been told to stop."""
        for connection, index in self._listening.items():
            for message in connection.receive() if connection.socket.fileno() in ready else ():
                if isinstance(message, Stop):
                    self.close()
                    return False
                index, message = message if connection is self._main else (index, message)
                producer = self._producers[index]
                if isinstance(message, Want):
                    self._wanted[producer] = message.chunks if message.number == producer.number else -1
                    continue
                if not isinstance(message, Taken):  # That runs no code of the user's.
                    self._wanted.pop(producer, None)
                    self._give_turn(producer)
                producer.obey(message, connection)
        return True

    def _give_turn(self, producer: Producer | None) -> None:
        if not self._takes_turns or producer is self._current:
            return
        theirs = self._globals.get(producer) or self._globals.get(None)
        worker_info = swap_worker_info(theirs.worker_info if theirs else None)
        self._globals[self._current] = _Globals(global_states(), worker_info)
        self._current = producer
        if theirs:
            restore_global_states(theirs.generators)
        for sender in producer.senders if producer else ():
            sender.restart_clock()

    @contextlib.contextmanager
    def _scripts_globals_kept(self) -> Iterator[None]:
        is_scripts_turn = self._current is None
        try:
            yield
        finally:
            if is_scripts_turn:
                self._give_turn(None)

    def _free_stranded_items(self) -> None:
        while self._busy.wait():
            time.sleep(_STRANDED_SECONDS)
            # It sleeps through a stall, where a thread that runs could crash the dump of the stacks.
            self._busy.clear()
            for sender in self._senders:
                if sender.flush_stranded():
                    self._busy.set()
