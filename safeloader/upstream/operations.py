"""Upstream's splitting, sharding and seeding, run on a graph walk that the caller supplies."""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import graph_settings
from torch.utils.data._utils import worker as torch_worker

from safeloader.upstream.api import CacheTimeout, DataPipe, SeedGenerator, Shuffle, WorkerInfo, iter_pipes

from torchdata.dataloader2 import graph
from torchdata.dataloader2.utils import dispatch, worker

# Run upstream's own functions with some of their global names bound to something else.
#
# This is how the loader delegates to upstream and still swaps its graph walk and its channel, with no
# patch that another loader in the process could see.

_LENDERS = ("torchdata.dataloader2.", "torch.utils.data.graph_settings")


class Overlay:
    """A module, or any object, with some attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def is_borrowable(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(
        _LENDERS
    )


class Borrower:
    def __init__(self, **replacements: object) -> None:
        self._replacements = replacements
        self._namespaces: dict[str, dict[str, Any]] = {}

    def also(self, **replacements: object) -> Borrower:
        return Borrower(**{**self._replacements, **replacements})

    def __call__(self, function: Any) -> Callable[..., Any]:
        """`function`, where it and the upstream functions that it calls see the replacements."""
        if not is_borrowable(function):
            return function  # type: ignore[no-any-return]
        borrowed = FunctionType(
            function.__code__,
            self._namespace(function.__globals__),
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        borrowed.__kwdefaults__ = function.__kwdefaults__
        return borrowed

    def _namespace(self, original: dict[str, Any]) -> dict[str, Any]:
        module = original["__name__"]
        if module not in self._namespaces:
            namespace = self._namespaces[module] = dict(original)
            for name, value in list(namespace.items()):
                namespace[name] = self._replacements[name] if name in self._replacements else self(value)
        return self._namespaces[module]


# The nested form that upstream passes around: {id(pipe): (pipe, the same for its inputs)}.
Nested = dict[int, tuple[Any, "Nested"]]

_NO_QUEUE = Overlay(None, cancel_join_thread=lambda: None)


class Operations:
    """Upstream's functions on a graph, bound to `traverse` in place of torch's `traverse_dps`."""

    def __init__(
        self, traverse: Callable[[DataPipe], Nested], mixed_stages: Callable[[DataPipe], dict[int, int]]
    ) -> None:
        self._traverse, self._mixed_stages = traverse, mixed_stages
        plain = Borrower(traverse_dps=traverse)
        # These two follow every path, which takes exponential time unless repeats are cut off.
        replace = plain(graph.replace_dp)
        shard = Borrower(traverse_dps=lambda pipe: _without_repeats(traverse(pipe)))
        settings = Overlay(
            graph_settings,
            apply_sharding=shard(graph_settings.apply_sharding),
            apply_shuffle_settings=plain(graph_settings.apply_shuffle_settings),
        )
        self.replace: Callable[..., Nested] = lambda nested, old, new: replace(
            _without_repeats(nested), old, new
        )
        self._borrower = plain.also(
            replace_dp=self.replace,
            set_graph_random_seed=self.seed_graph,
            torch=Overlay(
                torch, utils=Overlay(torch.utils, data=Overlay(torch.utils.data, graph_settings=settings))
            ),
        )
        self._binding = threading.Lock()
        self.find_dispatch_point = self.borrow(dispatch.find_lca_round_robin_sharding_dp)
        self._reset = self.borrow(worker.process_reset_fn)

    def borrow(self, function: Any, **replacements: object) -> Callable[..., Any]:
        if replacements:
            return self._borrower.also(**replacements)(function)
        with self._binding:
            return self._borrower(function)

    def adapt(self, adapter: Any, pipe: DataPipe) -> Any:
        if type(adapter).__call__ in (Shuffle.__call__, CacheTimeout.__call__):
            return self.borrow(type(adapter).__call__)(adapter, pipe)
        return adapter(pipe)

    def shard_for_worker(self, pipe: DataPipe, info: WorkerInfo, feed: DataPipe | None) -> Any:
        """Apply the worker's share, and put `feed` in the place of the branch that the dispatcher runs."""
        queue = None if feed is None else _NO_QUEUE
        shard = self.borrow(worker.process_init_fn, communication=_reading_from(feed))
        return shard(pipe, info, dispatching_req_queue=queue, dispatching_res_queue=queue)

    def seed_process(self, pipe: DataPipe, info: WorkerInfo, seeds: SeedGenerator, *, shared: bool) -> None:
        """Seed the global generators and the stages; `shared` ones come out alike on every rank."""
        self._reset(pipe, info, seeds, shared)

    def seed_graph(self, pipe: DataPipe, seeds: SeedGenerator) -> DataPipe:
        """Give the stages the seeds that `set_graph_random_seed` would, in linear time.

        Upstream lists everything before each sharder anew, although it seeds each stage only once.
        The sources of a `mix` get seeds that follow from their names, so that a new one changes no other.
        """
        whole, keys = self._traverse(pipe), self._mixed_stages(pipe)
        bases = {True: seeds.generate_shared_seed(), False: seeds.generate_seed()} if keys else {}
        listed: set[int] = set()

        def seed(nested: Nested, shared: bool) -> None:
            for each in _breadth_first(nested, listed):
                is_named = id(each) in keys and hasattr(type(each), "set_seed")
                own = SeedGenerator(bases[shared] ^ keys[id(each)]) if is_named else seeds
                graph.set_datapipes_seed([each], own, shared)

        for key, entry in _depth_first(whole):
            if type(entry[0]) is iter_pipes.ShardingFilter:
                seed({key: entry}, shared=True)
        seed(whole, shared=False)
        return pipe

    def take_over_process(self) -> None:
        """In a worker of ours: give `apply_sharding` and the like, as hooks call them, our walk too."""
        vars(graph_settings)["traverse_dps"] = self._traverse
        # `torch.manual_seed` formats the whole stack for each kind of device: half of an epoch's start.
        for device in "cuda", "xpu", "mtia":
            if "traceback" in (names := vars(getattr(torch, device, self))):
                names["traceback"] = Overlay(traceback, format_stack=list)


def launching(
    operations: Operations, worker: Callable[..., Any], dispatcher: Callable[..., Any], merge: DataPipe
) -> dict[str, object]:
    """The replacements under which `MultiProcessingReadingService.initialize` starts our processes.

    `worker` and `dispatcher` take a context, a pipe, a `WorkerInfo` and a reset function.
    """

    def one(
        context: Any, pipe: DataPipe, *, worker_info: WorkerInfo, custom_reset_fn: Any, **_: object
    ) -> Any:
        return worker(context, pipe, worker_info, custom_reset_fn), _NO_QUEUE, _NO_QUEUE

    def many(
        context: Any, pipes: list[DataPipe], *, worker_info: WorkerInfo, custom_reset_fn: Any, **_: object
    ) -> Any:
        queues = [_NO_QUEUE] * len(pipes)
        return dispatcher(context, pipes[0], worker_info, custom_reset_fn), queues, queues

    def dispatch_point(nested: Nested) -> _Dealt | None:
        pipe = operations.find_dispatch_point(nested)
        return None if pipe is None else _Dealt(pipe)

    def replace(nested: Nested, old: Any, new: DataPipe) -> Nested:
        return operations.replace(nested, old.pipe if isinstance(old, _Dealt) else old, new)

    eventloop = Overlay(None, CreateProcessForDataPipeline=one, CreateProcessForMultipleDataPipelines=many)
    return {
        "communication": _reading_from(merge, eventloop=eventloop),
        "attach_wrapper": lambda pipe: pipe,
        "find_lca_round_robin_sharding_dp": dispatch_point,
        "replace_dp": replace,
    }


class _Dealt:
    """The dispatched branch. Our dispatcher deals its items itself, so it needs no demux of fixed size."""

    def __init__(self, pipe: DataPipe) -> None:
        self.pipe = pipe

    def round_robin_demux(self, num_instances: int) -> list[DataPipe]:
        return [self.pipe] * num_instances


def _reading_from(stage: object, **more: object) -> Overlay:
    return Overlay(
        None,
        protocol=Overlay(None, IterDataPipeQueueProtocolClient=lambda requests, responses: None),
        iter=Overlay(None, QueueWrapper=lambda client: None, _IterateQueueDataPipes=lambda wrappers: stage),
        **more,
    )


def provide_worker_info(info: WorkerInfo, seed: int, dataset: DataPipe) -> None:
    """Make `torch.utils.data.get_worker_info()` answer in this process."""
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=info.worker_id, num_workers=info.num_workers, seed=seed, dataset=dataset
    )


def swap_worker_info(info: Any) -> Any:
    """Set what `get_worker_info()` returns, and give back what it returned before."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    return before


def _depth_first(nested: Nested) -> Iterator[tuple[int, tuple[Any, Nested]]]:
    seen: set[int] = set()
    pending = list(reversed(nested.items()))
    while pending:
        key, entry = pending.pop()
        if key not in seen:
            seen.add(key)
            yield key, entry
            pending += reversed(entry[1].items())


def _breadth_first(nested: Nested, listed: set[int]) -> list[Any]:
    """The stages that are not in `listed`, which they are added to."""
    found, pending = [], deque([nested])
    while pending:
        for key, (pipe, inputs) in pending.popleft().items():
            if key not in listed:
                listed.add(key)
                found.append(pipe)
                pending.append(inputs)
    return found


def _without_repeats(nested: Nested) -> Nested:
    """The same edges, but each stage's inputs are listed only the first time that it appears.

    They are listed once more behind a sharder, so that a second sharder on any path is still refused.
    """
    seen: set[tuple[int, bool]] = set()
    result: Nested = {}
    pending = [(nested, result, False)]
    while pending:
        level, target, sharded = pending.pop()
        for key, (pipe, inputs) in level.items():
            target[key] = (pipe, {})
            if (key, sharded) not in seen:
                seen.add((key, sharded))
                pending.append((inputs, target[key][1], sharded or hasattr(type(pipe), "apply_sharding")))
    return result
