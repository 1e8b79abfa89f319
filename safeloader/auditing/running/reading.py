"""What one rank does in one pass: build the loader, read it, and digest what arrives."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from torch.utils.data import DataLoader

from safeloader.auditing.running import preparation, taps
from safeloader.auditing.running.records import MAIN_PROCESS, Delivery, Parallelism, PassConfig, Pipeline
from safeloader.execution.state import draws
from safeloader.isolation.generators import drawn_since, global_states
from safeloader.loader import SafeDataLoader2
from safeloader.plan.model import build_graph
from safeloader.ranks.lockstep import Lockstep
from safeloader.upstream.api import DATAPIPE_TYPES, WorkerInfo
from safeloader.upstream.operations import provide_worker_info
from safeloader.workers.merge import Merge

_REPORT_SECONDS = 0.1


class Reader:
    """Runs in a rank's own process, where it may edit the pipeline."""

    def __init__(self, pipeline: Pipeline, config: PassConfig, rank: int, folder: Path) -> None:
        flow = pipeline.flow
        self._pipeline, self._config, self._tap_folder = pipeline, config, folder / f"taps-{rank}"
        self._limit = -(-config.limit // ranks_in(pipeline, config))
        self._random = preparation.chance_may_pick(flow)
        self._digester = preparation.digester_for(pipeline, config, flow.output)
        preparation.prepare_pipe(pipeline, config, rank, self._tap_folder)
        preparation.seed_globals(config, rank)
        if config.as_worker:
            provide_worker_info(WorkerInfo(1, 0), config.seed + config.noise, pipeline.pipe)
        self._loader = self._make_loader(preparation.prepare_service(pipeline, config, rank, folder))
        if config.states:
            state, generators = pickle.loads(config.states[rank])
            self._loader.load_state_dict(state)
            draws.restore(generators)  # In the main process, that is the script's job.

    def parts(self) -> Iterator[tuple[int, Delivery]]:
        """Each epoch's number and its delivery, a part at a time, which shows that the pipeline is alive."""
        for epoch in range(self._config.epochs):
            taps.start_epoch(self._tap_folder, epoch)
            self._digester.count = 0
            items = iter(self._loader)
            save_at = self._config.save_at if epoch == self._config.epochs - 1 else 0
            reshuffles = self._config.noise and not self._config.same_shuffles
            if reshuffles and isinstance(self._loader.datapipe, DATAPIPE_TYPES):
                preparation.reseed_unshared(self._loader.datapipe, self._config.noise)
            yield from ((epoch, part) for part in self._digested(items, save_at))

    def close(self) -> None:
        if isinstance(self._loader, SafeDataLoader2):
            self._loader.shutdown()

    def _make_loader(self, service: Any) -> Any:
        pipeline, config = self._pipeline, self._config
        if pipeline.classic_workers is not None and config.parallelism is Parallelism.FULL:
            workers = pipeline.classic_workers
            return DataLoader(
                pipeline.pipe,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=workers,
                multiprocessing_context="fork" if workers else None,
            )
        has_workers = pipeline.topology.workers and config.parallelism is not Parallelism.SERIAL
        options = pipeline.options
        loader: SafeDataLoader2[Any] = SafeDataLoader2(
            pipeline.pipe,
            reading_service=service,
            strictness="off",
            share=pipeline.share,
            timeout=pipeline.timeout if has_workers else None,
            uneven_ranks=options.uneven_ranks if config.lockstep else "keep",
            optimize=options.optimize,
            resume=options.resume,
            max_skipped=options.max_skipped * (pipeline.world_size // ranks_in(pipeline, config)),
            retries=options.retries,
        )
        loader.seed((config.seed + config.shared_noise) % 2**64)
        return loader

    def _digested(self, items: Iterable[Any], save_at: int) -> Iterator[Delivery]:
        """With taps, the loader's own items only show how far it has got."""
        supplier, generators, tapped = self._supplier(), global_states(), bool(self._config.taps)
        part, count, report_at = Delivery(), 0, monotonic() + _REPORT_SECONDS
        limited = False
        for item in items:
            if limited := count >= self._limit or bool(self._config.wanted and not self._digester.wanted):
                break
            if tapped:
                count += len(self._digester.split(item))
            else:
                part.add(*self._digester(item), supplier())
                count += part.sizes[-1]
            if count == save_at > 0:
                part.state = pickle.dumps((self._loader.state_dict(include_datapipe=False), draws.current()))
            if monotonic() > report_at:
                yield part
                part, report_at = Delivery(), monotonic() + _REPORT_SECONDS
        part = taps.recorded(self._tap_folder) if tapped else part
        part.limited, part.random = limited, self._random or drawn_since(generators)
        part.skipped = tuple(getattr(self._loader, "skipped", ()))
        yield part

    def _supplier(self) -> Callable[[], int]:
        """Tells who made the last item, unless a stage in this process may have mixed the workers' items."""
        output = getattr(self._loader, "datapipe", None)
        if isinstance(output, DATAPIPE_TYPES) and not self._config.lockstep:
            first, *later = (stage.pipe for stage in build_graph(output).stages)
            if isinstance(first, Merge) and all(
                isinstance(each, Lockstep | preparation.PassThrough) for each in later
            ):
                return first.pool.last_supplier
        return lambda: MAIN_PROCESS


def ranks_in(pipeline: Pipeline, config: PassConfig) -> int:
    return pipeline.world_size if config.parallelism is Parallelism.FULL else 1


def _unchanged(item: Any) -> Any:
    return item
