"""Runs the graph of one process for one epoch, after it has been sharded and seeded."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from safeloader import rng
from safeloader.engine import hooks
from safeloader.engine.buffered import Expanding, Replaying
from safeloader.engine.declared import Declared, declared_by, dumps, scalars_of
from safeloader.engine.hooks import OwnIteration
from safeloader.engine.marks import counting_nodes
from safeloader.engine.memory import Memory, Watch
from safeloader.engine.node import CannotSeek, Context, EpochAware, Node, State, Wrapper
from safeloader.engine.nodes import form_of, own_code
from safeloader.engine.nodes.own_code import OwnCode
from safeloader.engine.nodes.threads import Prefetch, ThreadPoolMap
from safeloader.engine.reshuffles import Reshuffles
from safeloader.engine.skips import Skips
from safeloader.engine.snapshots import assigned_by_each_pass
from safeloader.engine.taps import Peers, SamplesItself, Tap
from safeloader.graph.analysis import reasons_to_replay
from safeloader.graph.comparing import Check, plan_checks, runs_users_code, threads_of
from safeloader.graph.model import Graph, Stage, build_graph
from safeloader.options import Options
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.stages import check_pass


class Executor(Context):
    """Makes a node for each stage, and saves what the user's code in each stage remembers."""

    skips: Skips

    def __init__(
        self,
        graph: Graph,
        options: Options,
        reshuffles: Reshuffles | None = None,
        skips: Skips | None = None,
        memory: Memory | None = None,
        *,
        seeks: bool = False,
        peers: Peers | None = None,
        forms: Mapping[Stage, type[Node] | None] | None = None,
    ) -> None:
        """Without `peers` nothing is sampled or shared, as in an epoch that an earlier release began."""
        super().__init__(graph, options, reshuffles or Reshuffles(), peers)
        self.skips, self.memory = skips or Skips(0), memory or Memory((), has_company=False)
        # torch's profiler gets its rows from the wrapper.
        self.optimizes = options.optimize and (
            self.skips.are_possible or not torch._C._autograd._profiler_enabled()
        )
        self.nodes: dict[Stage, Node] = {}  # The one that its readers open.
        self.taps: dict[Stage, Tap] = {}
        self.declared: dict[Stage, Declared] = {}
        self._inner: dict[Stage, Node] = {}
        self._tables: dict[Stage, list[Stage]] = {}  # The map-style pipes in which a stage looks items up.
        self._undo: list[Callable[[], object]] = []
        self._build(forms or {stage: form_of(stage, _try_form) for stage in graph.stages}, seeks)
        self.output = self.nodes[graph.output]
        self.all_nodes = [*self.nodes_before(self.output), self.output]
        self._by_key: dict[int, list[Node]] = {}
        for node in self.all_nodes:
            self._by_key.setdefault(node.key, []).append(node)
        # The stages whose user's code we record by ourselves.
        self._watches = {
            stage: each for stage, each in self.memory.watches.items() if self._is_watched(stage)
        }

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
                hooks.shield(stage.pipe)
                self._undo.append(partial(hooks.unshield, stage.pipe))
            for source in stage.inputs if self.optimizes and not node.opens_inputs else ():
                if isinstance(source.pipe, IterDataPipe):
                    self.bind_stage(source.pipe, partial(self._open_for_stage, source))
        if self.peers and self._has_threads:
            shared.update(self.thread_seeds.racing())

    def bind_stage(self, pipe: Any, opener: Callable[[], Iterator[Any]]) -> None:
        own_code.bind(pipe, opener)
        self._undo.append(partial(own_code.unbind, pipe))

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
        chosen = {stage: forms.get(stage) or form_of(stage, _try_form) for stage in graph.stages}
        inner = Executor(graph, self.options, forms=chosen)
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
                hooks.stop_thread(node.pipe, seconds)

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
            for node in self._by_key.get(key, ()):
                node.check(each)

    def samples(self) -> bytes:
        """What the taps have seen, as plain data for a resume to compare with."""
        seen = {tap.key: each for tap in self.taps.values() if (each := tap.sampler.evidence())}
        return dumps(seen) if seen else b""

    def expect(self, samples: Mapping[int, Any]) -> None:
        for tap in self.taps.values():
            tap.sampler.expect(samples.get(tap.key, []))

    @cached_property
    def expanding(self) -> list[Expanding]:
        return [node for node in self.all_nodes if isinstance(node, Expanding) and node.seeks]

    @cached_property
    def counting(self) -> list[Node]:
        return counting_nodes(self.output)

    @contextlib.contextmanager
    def _not_counting_draws(self) -> Iterator[None]:
        """A seed that the state records is no reason to save the generator that it came from."""
        was_unmoved = rng.state_of(torch.default_generator) == self.first_draws["torch"]
        yield
        if was_unmoved:
            self.first_draws = self.first_draws | {"torch": rng.state_of(torch.default_generator)}

    def _repeat_draw(self) -> None:
        """Functions that share the generator then get the draws that they got after the recorded one."""
        if rng.state_of(torch.default_generator) != self.first_draws["torch"]:
            rng.draw_seed()

    def state_of(self, node: Node, *, at_start: bool = False) -> State:
        state, stage = node.state(), node.stage
        if isinstance(node, Wrapper):
            return state
        if stage in self.declared:
            state["declared"] = self.declared[stage].dump()
        elif stage in self._watches and (values := self._watches[stage].values(at_start=at_start)):
            state["values"] = values
        return state

    def load_state(self, node: Node, state: State, *, is_idle: bool) -> None:
        node.set_state(state)
        stage = node.stage
        if isinstance(node, Wrapper):
            return
        if "declared" in state and stage in self.declared:
            self.declared[stage].load(state["declared"], idle=is_idle)
        elif not is_idle and ("declared" in state or stage in self.declared):
            raise CannotSeek(f"{node.label} has gained or lost its state_dict()")
        if "values" in state and stage in self.memory.watches:
            self.memory.watches[stage].load(state["values"])

    def first_states(self) -> dict[int, State]:
        """Those of all stages as the epoch begins. A `state_dict` may fail until its stage has run."""
        states: dict[int, State] = {}
        for node in self.all_nodes:
            with contextlib.suppress(CannotSeek):
                if state := self.state_of(node, at_start=True):
                    states.setdefault(node.key, {}).update(state)
        return states

    def states_up_to(self, node: Node) -> dict[int, State]:
        states: dict[int, State] = {}
        for each in [*self.nodes_before(node), node]:
            if state := self.state_of(each):
                states.setdefault(each.key, {}).update(state)
            if (watch := self._watches.get(each.stage)) and not isinstance(each, Wrapper):
                if watch.unrecorded and (name := self.needs_replay(watch)):
                    raise CannotSeek(f"{name} changes as the pipeline runs")
                # Once every stage has ended, they all hold the same values.
                if node is not self.output and (reason := self._change_in_two(watch)):
                    raise CannotSeek(reason)
        return states

    def load_states(self, states: Mapping[int, State]) -> None:
        for key, state in states.items():
            for node in self._by_key.get(key, ()):
                self.load_state(node, state, is_idle=True)

    def change_in(self, stage: Stage) -> str | None:
        for watch in filter(None, map(self._watches.get, (stage, *self._tables.get(stage, ())))):
            watch.look()
            if reason := self._change_in_two(watch):
                raise CannotSeek(reason)
            # The calls of a thread pool are in no fixed order, so no value belongs to a position.
            is_pool = isinstance(self._inner[stage], ThreadPoolMap) and watch.changed
            path = watch.changed[0] if is_pool else watch.unrecorded
            if path and not self.is_trusted(watch):
                return f"{watch.name(path)} changes as the pipeline runs"
        return None

    def remembers(self, stage: Stage) -> bool:
        return stage in self._watches and bool(self._watches[stage].moved)

    def may_carry(self, stages: Iterable[Stage]) -> bool:
        for stage in stages:
            if isinstance(stage.pipe, OwnIteration) and stage.pipe.counts_items:
                return True
            if watch := self.memory.watches.get(stage):
                watch.look()
                if self.carries(watch) or watch.may_change_late:
                    return True
        return False

    def carries(self, watch: Watch) -> bool:
        """Whether reading the stage has left something that its next pass would notice."""
        pipe, declared = watch.stage.pipe, self.declared.get(watch.stage)
        # A declared state may lie where no look reaches, or happen to be as it began at each look.
        if declared and not (isinstance(pipe, EpochAware) or assigned_by_each_pass(pipe.__class__).first):
            with contextlib.suppress(CannotSeek):
                return not declared.is_empty()
        return watch.has_carried and not (self.is_trusted(watch) and not watch.moved)

    def needs_replay(self, watch: Watch) -> str | None:
        """The name of something that the stage leaves for the next epoch, and that no mark holds."""
        if watch.stage in self._watches:
            return None if self.is_trusted(watch) else watch.unrecorded_carried()
        if watch.stage in self.declared and (paths := watch.carried()):
            try:
                self.declared[watch.stage].dump()
            except CannotSeek:
                return watch.name(paths[0])
        return None

    def can_restart(self, watch: Watch, first_states: Mapping[int, State]) -> bool:
        """Whether the stage can be given the state in which the epoch found it."""
        if watch.stage in self.declared:
            return "declared" in first_states.get(watch.stage.key, ())
        return watch.stage not in self._watches or self.is_trusted(watch) or watch.can_restart

    def restart_watched(self) -> None:
        for watch in self._watches.values():
            watch.restart()

    @property
    def can_seek(self) -> bool:
        """Whether every stage has a position, as far as is known before the epoch is read."""
        return (
            self.output.seeks
            and not any(isinstance(node, Replaying) and node.reason for node in self.all_nodes)
            and not any(self._is_in_two(watch, watch.own_generators()) for watch in self._watches.values())
        )

    def _is_watched(self, stage: Stage) -> bool:
        return stage not in self.declared and not self._inner[stage].declares_all

    def is_trusted(self, watch: Watch) -> bool:
        """Under `resume="seek"` the user says that whatever else a function changes is only a cache."""
        runs_functions = not (watch.stage.spec.opaque and isinstance(watch.stage.pipe, IterDataPipe))
        return self.options.resume == "seek" and runs_functions and not watch.is_cache

    def _change_in_two(self, watch: Watch) -> str | None:
        """Each stage is brought to its position by itself, which is wrong if another uses what it changes."""
        paths = watch.moved if self.is_trusted(watch) else watch.changed
        path = next((each for each in paths if self._is_in_two(watch, [each])), None)
        return path and f"{watch.name(path)} changes as the pipeline runs, and another stage holds it too"

    def _is_in_two(self, watch: Watch, paths: Iterable[str]) -> bool:
        return any(self._holders[place] > 1 for place in watch.places(paths))

    @cached_property
    def _holders(self) -> Counter[object]:
        """How many stages hold each value."""
        return Counter(place for watch in self._watches.values() for place in watch.places(watch.start))

    def _build(self, forms: Mapping[Stage, type[Node] | None], seeks: bool) -> None:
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
                scalars = self.memory.first_scalars.setdefault(id(targets[stage]), scalars_of(targets[stage]))
                self.declared[stage] = Declared(targets[stage], scalars)
            for source in node.inputs:
                source.readers.append(node)
            if form and stage.inputs and not isinstance(stage.inputs[0].pipe, IterDataPipe):
                self._tables[stage] = list(graph.before(stage))
            may_change = any(each in self.memory.watches for each in (stage, *self._tables.get(stage, ())))
            replays = stage in reasons or (may_change and not (stage in targets or node.declares_all))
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
        tap = self.taps[stage] = Tap(inner, check)
        tap.seeks = inner.seeks
        inner.readers.append(tap)
        for source in [] if check.only_for_reader else filter(None, map(self.taps.get, stage.inputs)):
            tap.sampler.inputs.append(source.sampler)
            if tap.sampler.generators and tap.wraps_calls:
                source.reader_generators.append(tap.sampler.generators)
        return tap

    def inner_node(self, stage: Stage) -> Node:
        return self._inner[stage]

    def _open_for_stage(self, stage: Stage) -> Iterator[Any]:
        node = self.inner_node(stage)
        items = self.nodes[stage].open()
        if not isinstance(node, OwnCode):
            return _checked(node, items)
        # A user's stage may close its input or read it in two threads, which only a generator is safe for.
        return items if self.nodes[stage] is node else (item for item in items)


def _checked(node: Node, items: Iterator[Any]) -> Iterator[Any]:
    """Like torch, let only a stage's latest iterator go on."""
    pipe, number = node.pipe, None
    for item in items:
        number = node.pass_number if number is None else number
        yield item
        if pipe._valid_iterator_id != number:
            check_pass(pipe, number)


def _try_form(pipe: Any, form: type[Node]) -> Iterator[Any]:
    graph = build_graph(pipe)
    forms = {**dict.fromkeys(graph.stages), graph.output: form}
    executor = Executor(graph, Options(), forms=forms)
    executor.optimizes = True
    executor.bind()
    try:
        yield from executor.open()
    finally:
        executor.release()
