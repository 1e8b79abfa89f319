"""Runs the graph of one process for one epoch, after it has been sharded and seeded."""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from safeloader.errors import warn_user
from safeloader.execution import binding, prefetchers
from safeloader.execution.buffered import Expanding, Replaying
from safeloader.execution.forms import form_of
from safeloader.execution.hooks import OwnIteration
from safeloader.execution.node import CannotSeek, Node
from safeloader.execution.nodes.own_code import OwnCode
from safeloader.execution.nodes.prefetch import Prefetch
from safeloader.execution.reshuffles import Reshuffles, draw_seed
from safeloader.execution.resuming.counters import counting_nodes
from safeloader.execution.resuming.file_log import File
from safeloader.execution.skips import Skips
from safeloader.execution.state import draws
from safeloader.execution.state.declared import Declared, declared_by, scalars_of
from safeloader.execution.state.watch import Watch, is_cache
from safeloader.execution.taps import Peers, Sampled, SamplesItself, Tap
from safeloader.execution.thread_seeds import ThreadSeeds
from safeloader.options import Options
from safeloader.plan.comparing import Check, plan_checks, runs_users_code, threads_of
from safeloader.plan.model import Graph, Stage, build_graph
from safeloader.plan.parts import PLAIN_TYPES
from safeloader.plan.seeking import reasons_to_replay
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.iteration import check_pass


class Executor:
    """Has a node for each stage, and answers what nodes have to know about one another."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        watches: Mapping[Stage, Watch],
        reshuffles: Reshuffles,
        skips: Skips,
        initial: dict[int, dict[str, Any]],
        *,
        seeks: bool,
        peers: Peers | None = None,
        forms: Mapping[Stage, type[Node] | None] | None = None,
    ) -> None:
        """`initial` keeps, from epoch to epoch, the scalars that stages with a state began with.

        Without `peers` nothing is sampled or shared, as in an epoch that an earlier release began.
        """
        self.graph, self.options, self.watches, self.peers = graph, options, watches, peers
        self.reshuffles, self.skips = reshuffles, skips
        # torch's profiler gets its rows from the wrapper.
        self.optimizes = options.optimize and (
            skips.are_possible or not torch._C._autograd._profiler_enabled()
        )
        self.has_drawn = self.is_seeking = self.wants_checkpoints = False
        self.slow_because: str | None = None  # Why the last position that was saved has to be replayed.
        self.nodes: dict[Stage, Node] = {}  # The one that its readers open.
        self.on_progress: Callable[[int, float], object] = lambda done, total: None
        self.warn: Callable[[str], object] = warn_user
        self.on_file: Callable[[File], object] = lambda file: None
        self.on_sampled: Callable[[Sampled], object] = lambda sampled: None
        self.on_other_samples: Callable[[str], object] = lambda text: None
        self.draws_from_script = False  # In the epoch that is being resumed.
        self.taps: dict[Stage, Tap] = {}
        self._inner: dict[Stage, Node] = {}
        self._tables: dict[Stage, list[Stage]] = {}  # The map-style pipes in which a stage looks items up.
        self._before: dict[Node, list[Node]] = {}
        self._undo: list[Callable[[], object]] = []
        self._build(forms or {stage: form_of(stage, _try_form) for stage in graph.stages}, initial, seeks)
        self._has_threads = any(isinstance(self.inner_node(stage), Prefetch) for stage in graph.stages)
        self.output = self.nodes[graph.output]
        self.all_nodes = self.nodes_before(self.output) + [self.output]  # noqa: RUF005
        self._by_key = {node.key: node for node in self.all_nodes}

    def bind(self) -> None:
        """Change the stages for this epoch. `release` undoes it."""
        self.reshuffles.recording, self.reshuffles.repeating = self._not_counting_draws, self._repeat_draw
        shared = self.reshuffles.shared
        for stage in reversed(self.graph.stages):
            if stage in shared or (stage.spec.has_shard_groups and vars(stage.pipe)["num_of_instances"] > 1):
                shared.update(stage.inputs)
            if stage.spec.self_seeding:
                vars(stage.pipe)["reset"] = partial(self.reshuffles.reset, stage)
                self._undo.append(partial(vars(stage.pipe).pop, "reset"))
            node = self.inner_node(stage)
            if (node.is_required or stage in self.taps) and not self.optimizes:
                self.bind_stage(stage.pipe, self.taps.get(stage, node).open)
            if isinstance(stage.pipe, SamplesItself):
                stage.pipe.use_executor(self, stage)
            if stage.spec.reads_in_thread and not (self.optimizes and isinstance(node, Prefetch)):
                prefetchers.shield(stage.pipe)
                self._undo.append(partial(prefetchers.unshield, stage.pipe))
            for source in stage.inputs if self.optimizes and not node.opens_inputs else ():
                if isinstance(source.pipe, IterDataPipe):
                    self.bind_stage(source.pipe, partial(self._open_for_stage, source))

    def bind_stage(self, pipe: Any, opener: Callable[[], Iterator[Any]]) -> None:
        binding.bind(pipe, opener)
        self._undo.append(partial(binding.unbind, pipe))

    def on_release(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def open(self) -> Iterator[Any]:
        pipe: Any = self.graph.output.pipe
        is_iterable = isinstance(pipe, IterDataPipe)
        if is_iterable and (self.optimizes or self.output.is_required or isinstance(self.output, Tap)):
            return self.output.open()
        items: Iterator[Any] = pipe.__class__.__iter__(pipe) if is_iterable else iter(pipe)
        return items

    def inner(self, graph: Graph, forms: Mapping[Stage, type[Node]]) -> Executor:
        """For stages that one node runs as a whole. None of them seeks or skips."""
        chosen = {stage: forms.get(stage) or form_of(stage, _try_form) for stage in graph.stages}
        inner = Executor(graph, self.options, {}, Reshuffles(), Skips(0), {}, seeks=False, forms=chosen)
        inner.warn = self.warn
        return inner

    def fill_queues(self) -> None:
        for node in self.threads_before(self.output):
            node.fill()

    def stop_threads(self, seconds: float | None) -> None:
        for node in reversed(self.all_nodes):
            if self.optimizes and isinstance(node, Prefetch):
                node.stop(seconds)
            elif node.stage.spec.reads_in_thread:
                prefetchers.stop(node.pipe, seconds)

    def release(self, seconds: float | None = None) -> None:
        self.stop_threads(seconds)
        for node in self.all_nodes:
            node.forget_pass()
        while self._undo:
            self._undo.pop()()

    def evidence(self) -> dict[int, Any]:
        return {node.key: each for node in self.all_nodes if (each := node.evidence()) is not None}

    def check(self, evidence: Mapping[int, Any]) -> None:
        for key, each in evidence.items():
            if node := self._by_key.get(key):
                node.check(each)

    def samples(self) -> dict[int, Any]:
        """What the taps have seen, for a resume to compare with."""
        return {tap.key: each for tap in self.taps.values() if (each := tap.sampler.evidence())}

    def expect(self, samples: Mapping[int, Any]) -> None:
        for tap in self.taps.values():
            tap.sampler.expect(samples.get(tap.key, []))

    @cached_property
    def first_draws(self) -> draws.States:
        """The global generators as the epoch began. A stream sets this before its first item."""
        return draws.current()

    @cached_property
    def shape(self) -> int:
        """A position fits only nodes of the same kinds."""
        kinds = [(node.key, type(node).__name__, bool(node.declared)) for node in self.all_nodes]
        return zlib.crc32(repr(kinds).encode())

    @cached_property
    def expanding(self) -> list[Expanding]:
        return [node for node in self.all_nodes if isinstance(node, Expanding) and node.seeks]

    @cached_property
    def thread_seeds(self) -> ThreadSeeds:
        return ThreadSeeds(self.graph, self.reshuffles)

    @cached_property
    def counting(self) -> list[Node]:
        return counting_nodes(self.output)

    def nodes_before(self, node: Node) -> list[Node]:
        """Each comes after its inputs."""
        if node not in self._before:
            found: dict[Node, None] = {}
            pending = list(node.inputs)
            while pending:
                if (each := pending.pop()) not in found:
                    found[each] = None
                    pending += each.inputs
            self._before[node] = sorted(found, key=lambda each: (each.stage.index, each.key < 0, each.key))
        return self._before[node]

    def threads_before(self, node: Node) -> list[Prefetch]:
        """The nearest first. `node` itself is among them if it has a thread."""
        if not self._has_threads:
            return []
        return [each for each in (node, *reversed(self.nodes_before(node))) if isinstance(each, Prefetch)]

    def threads_paused(self, node: Node) -> contextlib.AbstractContextManager[object]:
        return _paused(self.threads_before(node)) if self._has_threads else contextlib.nullcontext()

    def drawn(self) -> draws.States:
        """The global generators that have moved in this epoch."""
        moved = draws.changed(draws.current(), self.first_draws)
        self.has_drawn |= bool(moved)
        return moved

    @contextlib.contextmanager
    def _not_counting_draws(self) -> Iterator[None]:
        """A seed that the state records is no reason to save the generator that it came from."""
        was_unmoved = draws.current()["torch"] == self.first_draws["torch"]
        yield
        if was_unmoved:
            self.first_draws = self.first_draws | {"torch": draws.current()["torch"]}

    def _repeat_draw(self) -> None:
        """Functions that share the generator then get the draws that they got after the recorded one."""
        if draws.current()["torch"] != self.first_draws["torch"]:
            draw_seed()

    def kept_by(self, node: Node) -> dict[int, Any]:
        """What outlives a pass in `node` and all before it."""
        nodes = [*self.nodes_before(node), node]
        for each in nodes:
            if each.key >= 0 and (watch := self._undeclared_watch(each)):
                watch.look()
                if watch.change and (paths := watch.carried()):
                    raise CannotSeek(_remembers(watch, paths[0]))
        return {each.key: kept for each in nodes if (kept := each.all_kept()) is not None}

    def load_kept(self, kept: Mapping[int, Any]) -> None:
        for key, each in kept.items():
            if node := self._by_key.get(key):
                node.load_all(each)

    def change_in(self, node: Node) -> str | None:
        """What `node`, or a map-style pipe that it reads, remembers."""
        for each in (node, *map(self.inner_node, self._tables.get(node.stage, ()))):
            if watch := self._undeclared_watch(each):
                watch.look()
                if watch.change:
                    self._check_unshared(watch, watch.change)
                    return _remembers(watch, watch.change)
        return None

    def _check_unshared(self, watch: Watch, path: str) -> None:
        """Each stage is brought to its position by itself, which is wrong if another uses what it changes."""
        ours = _places(watch)
        for other in self.watches.values():
            if other is not watch and not other.is_empty:
                other.look()
                if ours & _places(other):
                    raise CannotSeek(_remembers(watch, path))

    def _undeclared_watch(self, node: Node) -> Watch | None:
        watch = self.watches.get(node.stage)
        if watch is None or watch.is_empty or node.declared or node.declares_all:
            return None
        runs_functions = not (node.stage.spec.opaque and isinstance(node.pipe, IterDataPipe))
        return (
            None if self.options.resume == "seek" and runs_functions and not is_cache(node.stage) else watch
        )

    def carried_by(self, watch: Watch) -> str | None:
        """The name of something that the stage leaves for the next epoch, and that a mark does not hold."""
        node, paths = self.inner_node(watch.stage), watch.carried()
        if paths and node.declared:
            try:
                node.declared.dump()
            except CannotSeek:
                return watch.name(paths[0])
        return watch.name(paths[0]) if paths and self._undeclared_watch(node) else None

    def _build(
        self, forms: Mapping[Stage, type[Node] | None], initial: dict[int, dict[str, Any]], seeks: bool
    ) -> None:
        graph = self.graph
        targets = {stage: each for stage in graph.stages if (each := declared_by(stage)) is not None}
        uses = Counter(map(id, targets.values()))
        targets = {stage: target for stage, target in targets.items() if uses[id(target)] == 1}
        reasons = reasons_to_replay(
            graph, lambda stage: bool(forms[stage]) or targets.get(stage) is stage.pipe
        )
        asked = {graph.output} if seeks and self.optimizes else set()
        for stage in reversed(graph.stages):
            if stage in asked and stage not in reasons:
                asked.update(each for each in stage.inputs if isinstance(each.pipe, IterDataPipe))
        checks = self._plan_checks()
        for stage in graph.stages:
            form = forms[stage]
            if form and len(graph.readers[stage]) > 1 and not form.is_required:
                form = None
            node = (form or OwnCode)(stage, [self.nodes[each] for each in stage.inputs], self)
            node.seeks, self._inner[stage] = stage in asked and stage not in reasons, node
            if stage in targets:
                scalars = initial.setdefault(id(targets[stage]), scalars_of(targets[stage]))
                node.declared = Declared(targets[stage], scalars)
            for source in node.inputs:
                source.readers.append(node)
            if form and stage.inputs and not isinstance(stage.inputs[0].pipe, IterDataPipe):
                self._tables[stage] = list(graph.before(stage))
            watches = (self.watches.get(each) for each in (stage, *self._tables.get(stage, ())))
            may_change = any(watch and not watch.is_empty for watch in watches)
            replays = stage in reasons or (may_change and not (node.declared or node.declares_all))
            if stage in checks:
                node = self._add_tap(node, checks[stage])
            if stage in asked and replays:
                node = Replaying(inner := node, reasons.get(stage))
                node.seeks = True
                inner.readers.append(node)
            self.nodes[stage] = node

    def _plan_checks(self) -> dict[Stage, Check]:
        graph, peers = self.graph, self.peers
        if peers is None:
            return {}
        checks = plan_checks(graph, peers.replicated, has_hooks=peers.has_hooks, ours=OwnIteration)
        if not any(check.shares_generators for check in checks.values()):
            return checks
        # The generators are global, so they cannot be swapped while another thread may draw from them.
        thread_of = threads_of(graph)
        threads = {thread_of[stage] for stage in graph.stages if runs_users_code(stage)}
        if peers.role == "main":
            threads.add(None)  # The script's own.
        if len(threads) == 1 and not peers.in_thread and peers.role != "dispatcher":
            return checks
        return {stage: replace(check, shares_generators=False) for stage, check in checks.items()}

    def _add_tap(self, inner: Node, check: Check) -> Tap:
        stage = inner.stage
        tap = self.taps[stage] = Tap(inner, check, ~(len(self.graph.stages) + stage.index))
        tap.seeks = inner.seeks
        inner.readers.append(tap)
        for source in [] if check.only_for_reader else filter(None, map(self.taps.get, stage.inputs)):
            tap.sampler.inputs.append(source.sampler)
            if tap.sampler.generators and tap.wraps_calls:
                source.reader_generators.append(tap.sampler.generators)
        return tap

    def inner_node(self, stage: Stage) -> Node:
        """The one that runs the stage, under any that samples or replays it."""
        return self._inner[stage]

    def _open_for_stage(self, stage: Stage) -> Iterator[Any]:
        node = self.inner_node(stage)
        items = self.nodes[stage].open()
        if not isinstance(node, OwnCode):
            return _checked(node, items)
        # A user's stage may close its input or read it in two threads, which only a generator is safe for.
        return items if self.nodes[stage] is node else (item for item in items)


@contextlib.contextmanager
def _paused(threads: list[Prefetch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for thread in threads:
            stack.enter_context(thread.paused())
        yield


def _checked(node: Node, items: Iterator[Any]) -> Iterator[Any]:
    """Like torch, let only a stage's latest iterator go on."""
    pipe, number = node.pipe, None
    for item in items:
        number = node.pass_number if number is None else number
        yield item
        if pipe._valid_iterator_id != number:
            check_pass(pipe, number)


def _places(watch: Watch) -> set[object]:
    """What has changed: objects by their ids, and numbers by the names of their variables."""
    facts = (watch.latest[path] for path in watch.differences() if path in watch.latest)
    return {
        (fact.name, fact.scripts or id(fact.holder)) if type(fact.value) in PLAIN_TYPES else id(fact.value)
        for fact in facts
    }


def _remembers(watch: Watch, path: str) -> str:
    return f"{watch.name(path)} changes as the pipeline runs"


def _try_form(pipe: Any, form: type[Node]) -> Iterator[Any]:
    graph = build_graph(pipe)
    forms = {**dict.fromkeys(graph.stages), graph.output: form}
    executor = Executor(graph, Options(), {}, Reshuffles(), Skips(0), {}, seeks=False, forms=forms)
    executor.optimizes = True
    executor.bind()
    try:
        yield from executor.open()
    finally:
        executor.release()
