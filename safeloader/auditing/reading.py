"""What one rank does in one pass: build the loader, read it, and digest what arrives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from torch.utils.data import DataLoader

from safeloader.auditing import preparation
from safeloader.auditing.batches import splitter_for, unreadable_batches
from safeloader.auditing.digests import digest_of, label_of
from safeloader.auditing.records import MAIN_PROCESS, Delivery, Parallelism, PassConfig, Pipeline
from safeloader.errors import ConfigError
from safeloader.isolation.generators import drawn_since, global_states
from safeloader.loader import SafeDataLoader2
from safeloader.plan.model import build_graph
from safeloader.ranks.lockstep import Lockstep
from safeloader.upstream.api import DATAPIPE_TYPES, WorkerInfo
from safeloader.upstream.operations import provide_worker_info
from safeloader.workers.merge import Merge

_LABELLED = 128  # Samples of each epoch that are described in case they turn out to be examples.
_REPORT_SECONDS = 0.1


class Reader:
    def __init__(self, pipeline: Pipeline, config: PassConfig, rank: int, folder: Path) -> None:
        flow = pipeline.flow
        self._subject, self._plan = pipeline, config
        self._split = splitter_for(flow, flow.output)
        self._limit = -(-config.limit // ranks_in(pipeline, config))
        self._may_be_batch = bool(unreadable_batches(flow))
        self._wanted = set(config.wanted)
        self._random = preparation.chance_may_pick(flow)
        preparation.prepare_pipe(pipeline, config, rank)
        preparation.seed_globals(config, rank)
        if config.as_worker:
            provide_worker_info(WorkerInfo(1, 0), config.seed + config.noise, pipeline.pipe)
        self._loader = self._make_loader(preparation.prepare_service(pipeline, config, rank, folder))

    def parts(self) -> Iterator[tuple[int, Delivery]]:
        """Each epoch's number and its delivery, a part at a time, which shows that the pipeline is alive."""
        for epoch in range(self._plan.epochs):
            items = iter(self._loader)
            reshuffles = self._plan.noise and not self._plan.same_shuffles
            if reshuffles and isinstance(self._loader.datapipe, DATAPIPE_TYPES):
                preparation.reseed_unshared(self._loader.datapipe, self._plan.noise)
            yield from ((epoch, part) for part in self._digested(items))

    def close(self) -> None:
        if isinstance(self._loader, SafeDataLoader2):
            self._loader.shutdown()

    def _make_loader(self, service: Any) -> Any:
        pipeline, config = self._subject, self._plan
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
        uneven: Any = pipeline.uneven_ranks if config.lockstep else "keep"
        loader: SafeDataLoader2[Any] = SafeDataLoader2(
            pipeline.pipe,
            reading_service=service,
            strictness="off",
            share=pipeline.share,
            timeout=pipeline.timeout if has_workers else None,
            uneven_ranks=uneven,
        )
        loader.seed((config.seed + config.shared_noise) % 2**64)
        return loader

    def _digested(self, items: Iterable[Any]) -> Iterator[Delivery]:
        supplier, generators = self._supplier(), global_states()
        part, count, report_at = Delivery(), 0, monotonic() + _REPORT_SECONDS
        for item in items:
            samples = self._split(item)
            if count >= self._limit or (self._plan.wanted and not self._wanted):
                part.limited = True
                break
            for sample in samples:
                self._add(part, sample, describe=count < _LABELLED)
                count += 1
            part.sizes.append(len(samples))
            part.workers.append(supplier())
            if monotonic() > report_at:
                yield part
                part, report_at = Delivery(), monotonic() + _REPORT_SECONDS
        part.random = self._random or drawn_since(generators)
        yield part

    def _add(self, part: Delivery, sample: Any, describe: bool) -> None:
        identity = self._identify(sample)
        digest = digest_of(identity)
        part.digests.append(digest)
        if describe or digest in self._wanted:
            self._wanted.discard(digest)
            with contextlib.suppress(Exception):  # An example is not worth failing for.
                part.labels[digest] = label_of(identity)

    def _identify(self, sample: Any) -> Any:
        try:
            return sample if self._subject.key is None else self._subject.key(sample)
        except Exception as error:
            if self._may_be_batch:  # Then the pipeline is read again, up to where it has samples.
                return sample
            raise ConfigError(
                f"key= raised {type(error).__name__} for the sample {label_of(sample)}. It gets one sample, "
                "as it is before any batch or collate."
            ) from error

    def _supplier(self) -> Callable[[], int]:
        """Tells who made the last item, unless a stage in this process may have mixed the workers' items."""
        output = getattr(self._loader, "datapipe", None)
        if isinstance(output, DATAPIPE_TYPES) and not self._plan.lockstep:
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
