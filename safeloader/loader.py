"""SafeDataLoader2, which joins the copy, the lint, the supervised services and the position."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from typing_extensions import Self

from safeloader.isolation.copying import isolate
from safeloader.isolation.generators import generators_untouched
from safeloader.linting import Lint, Report
from safeloader.linting.strictness import Strictness
from safeloader.options import Options, Resume, UnevenRanks
from safeloader.plan.links import searching_once
from safeloader.resume import pipes
from safeloader.resume import state as states
from safeloader.resume.epochs import Epochs
from safeloader.resume.schedule import Schedule
from safeloader.runtime.iterator import SafeIterator
from safeloader.runtime.run import Run
from safeloader.services import arguments, checks
from safeloader.services.groups import checked_group
from safeloader.services.topology import has_process_group, restores_itself, topology_of
from safeloader.template import Template
from safeloader.upstream.api import (
    DataLoader2,
    IterDataPipe,
    MapDataPipe,
    ReadingServiceInterface,
)

T_co = TypeVar("T_co", covariant=True)


class SafeDataLoader2(DataLoader2[T_co]):  # type: ignore[misc]
    """A `DataLoader2` that delivers every sample once, never hangs, and resumes from mid-epoch.

    Args:
        datapipe: The pipeline. The loader runs a deep copy of it. None if a state will bring one.
        datapipe_adapter_fn: An adapter, or several, applied once to that copy.
        reading_service: One of upstream's services or your own. None reads in this process.
        strictness: Which of the lint's findings raise, and which warn.
        rules: A severity, or "off", for rules by name.
        share: Objects that the copy refers to and does not duplicate.
        timeout: Seconds that one `next()` may wait for worker processes.
        max_restarts: Times per epoch that dead workers are replaced.
        uneven_ranks: What happens when ranks have unequal numbers of items.
        optimize: False runs every stage exactly as torch wrote it.
        resume: Whether a resume may skip calls of your functions: "auto", "seek" or "replay".
        process_group: The data-parallel ranks, as a ProcessGroup or a one-dimensional DeviceMesh.
        max_skipped: Bad samples or shards that may be left out, per epoch and rank.
        retries: Further attempts after an I/O error.
        epoch_length: Items per epoch and rank, where the pipeline has no length.
    """

    valid_iterator_id: int | None
    _datapipe_iter: Iterator[T_co] | None
    _template: Template | None = None
    _run: Run | None = None
    _iterator: weakref.ref[SafeIterator[T_co]] | None = None
    _terminated = True  # Until construction has succeeded, there is nothing to shut down.

    @searching_once()
    def __init__(
        self,
        datapipe: IterDataPipe[T_co] | MapDataPipe[T_co] | None,
        datapipe_adapter_fn: Callable[[Any], Any] | Iterable[Callable[[Any], Any]] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        strictness: Strictness = "standard",
        rules: Mapping[str, str] | None = None,
        share: Iterable[object] = (),
        timeout: float | None = None,
        max_restarts: int = 0,
        uneven_ranks: UnevenRanks = "drop",
        optimize: bool = True,
        resume: Resume = "auto",
        process_group: Any = None,
        max_skipped: int = 0,
        retries: int = 0,
        epoch_length: int | None = None,
    ) -> None:
        arguments.check_datapipe(datapipe)
        adapters = arguments.adapters_from(datapipe_adapter_fn)
        checks.check_service(reading_service)
        checks.check_unused(reading_service)
        self._options = Options(
            timeout,
            max_restarts,
            uneven_ranks,
            optimize,
            resume,
            checked_group(process_group),
            max_skipped,
            retries,
            epoch_length,
        )
        arguments.check_options(
            self._options, topology_of(reading_service, group=self._options.process_group)
        )
        self._share = arguments.shared_from(share)

        service = isolate(reading_service, self._share).value
        self._lint = Lint(
            service, strictness=strictness, rules=rules, process_group=self._options.process_group
        )
        self._adapt = partial(arguments.apply_adapters, adapters) if adapters else None
        template = (
            None
            if datapipe is None
            else Template(datapipe, self._adapt, self._lint, self._share, self._options)
        )

        super().__init__(None)  # Given the pipe, upstream would pickle it twice.
        self.datapipe_adapter_fns = adapters or None
        self.reading_service: Any = service
        self._schedule = Schedule()
        self._loaded: states.Saved | None = None  # Until its topology has been checked with a process group.
        self._state_dict: dict[str, Any] | None = None
        self._own_datapipe: object = None
        if template:
            self._adopt(template)

    @property
    def report(self) -> Report:
        """The findings of the last lint."""
        return self._lint.report

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, through which Lightning says which epoch it is about to run."""
        return SimpleNamespace(set_epoch=self._set_epoch)

    @property
    def batch_sampler(self) -> None:
        """Lightning reads this from any evaluation loader that has a `sampler`."""
        return None

    def seed(self, seed: int) -> None:
        """Seed the next epoch and those after it. After a load, the saved seed keeps the position."""
        if self._schedule.set_seed(arguments.check_seed(seed)):
            self._reset_iter, self._state_dict = True, None

    @searching_once()
    def __iter__(self) -> SafeIterator[T_co]:
        if self._terminated:
            raise RuntimeError("Cannot iterate over a loader that has been shut down. Make a new one.")
        self._current_template()
        self._invalidate_iterator()
        self._state_dict = None
        run = self._run if self._run and self._run.is_usable else self._start()
        if self._is_paused:
            self._resume()
        if self._reset_iter:  # Otherwise nothing has been read since the last iter(), so its epoch stands.
            self._begin_epoch(run)
        assert self._schedule.tally is not None
        iterator: SafeIterator[T_co] = SafeIterator(self, self._read(run), self._schedule.tally)
        self._iterator = weakref.ref(iterator)
        return iterator

    def __len__(self) -> int:
        """Exactly how many items this rank gets in a whole epoch; a TypeError if that is not certain."""
        if self.datapipe is None:
            raise TypeError("The loader has no length until it has a pipe.")
        return self._current_template().length()

    def __bool__(self) -> bool:
        return True

    def shutdown(self) -> None:
        """Stop the workers and release everything. Safe to call again."""
        if self._terminated:
            return
        self._terminated = True
        self._schedule.count_delivered()
        if self._run is None:
            with contextlib.suppress(AttributeError):  # As upstream: a service may not expect this unstarted.
                Run(self.datapipe, self.reading_service, self._options, ()).close()
        self._stop()

    def state_dict(self, include_datapipe: bool = True) -> dict[str, Any]:
        """The position and the seeds. Without the pickled pipe it is small, and cheap at every step."""
        if self._state_dict is not None and (include_datapipe or states.KEY in self._state_dict):
            return states.repeat_state(self._state_dict, include_datapipe)
        template = self._current_template()
        if self._run and self._schedule.epoch and self._schedule.epoch.finished:
            self._schedule.note_carried(self._run.carried_by_unfinished_workers())
        return states.write_state(
            self._schedule,
            template.setup(ranks_alike=self._ranks_alike()),
            pipes.pickle_pipe(template.pipe) if include_datapipe else None,
            self.reading_service.checkpoint() if restores_itself(self.reading_service) else None,
            draws=template.shuffles_in_main_process,
        )

    @searching_once()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position. A StateError leaves the loader as it was."""
        saved = states.read_state(state_dict)
        if saved.setup and self.datapipe is not None:
            template = self._current_template()
            states.check_pipeline(saved.setup, template.setup())
        else:
            adapt = pipes.adaptation_for(saved.setup, self._adapt)
            pipe = isolate(pipes.unpickle_pipe(saved.pipe)).value
            template = Template(pipe, adapt, self._lint, self._share, self._options)
            template.adapted |= bool(saved.setup and saved.setup.adapted)
        self._check_topology(saved, template)
        service_state = states.service_state(saved, self.reading_service)

        self._stop()
        self._adopt(template)
        self._schedule, self._loaded, self.reading_service_state = saved.schedule, saved, service_state
        self._state_dict = copy.deepcopy(dict(state_dict))

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        reading_service: ReadingServiceInterface | None = None,
        *,
        strictness: Strictness = "standard",
        rules: Mapping[str, str] | None = None,
        share: Iterable[object] = (),
        timeout: float | None = None,
        max_restarts: int = 0,
        uneven_ranks: UnevenRanks = "drop",
        optimize: bool = True,
        resume: Resume = "auto",
        process_group: Any = None,
        max_skipped: int = 0,
        retries: int = 0,
        epoch_length: int | None = None,
    ) -> Self:
        """A loader over the state's pipe, at its position. This unpickles: use only states that you trust."""
        given = locals()
        # A subclass written for upstream may not take the options that it was not given.
        defaults = SafeDataLoader2.from_state.__kwdefaults__ or {}
        changed: dict[str, Any] = {name: given[name] for name in defaults if given[name] != defaults[name]}
        with generators_untouched():
            loader = cls(None, reading_service=reading_service, **changed)
            loader.load_state_dict(state)
        return loader

    def _restore_checkpoint_beginning_of_epoch(self) -> None:
        self._schedule.rewind()
        self._reset_iter, self._state_dict = True, None

    def _pause(self) -> None:
        if iterator := self._iterator and self._iterator():
            iterator.guard()
        super()._pause()

    def _adopt(self, template: Template) -> None:
        self._template, self._lint = template, template.lint
        self._datapipe_before_reading_service_adapt = template.pipe
        self.datapipe = self._own_datapipe = template.working_copy()

    def _current_template(self) -> Template:
        if self.datapipe is None:
            raise RuntimeError("This loader has no pipe. Pass a datapipe, or call load_state_dict first.")
        if self._template is None or self.datapipe is not self._own_datapipe:  # The script has assigned one.
            arguments.check_datapipe(self.datapipe)
            template = Template(self.datapipe, None, self._lint, self._share, self._options)
            self._stop()
            self._adopt(template)
            return template
        return self._template

    def _start(self) -> Run:
        template = self._current_template()
        checks.check_process_group(self.reading_service)
        template.check_again_if_group_changed()
        if self._loaded:
            self._check_topology(self._loaded, template)
        if self._run:
            self._stop()
            self._adopt(template)
        has_mixtures = template.mark_mixtures(self.datapipe)
        run = self._run = Run(self.datapipe, self.reading_service, self._options, self._share)
        try:
            run.start(self.reading_service_state)
        except BaseException:
            with contextlib.suppress(Exception):
                self._stop()
            self._adopt(template)  # The services may have changed the graph before they failed.
            raise
        setup = template.setup()
        self._epochs = Epochs(
            run,
            has_service=self.reading_service is not None,
            lockstep=setup.lockstep,
            service_restores=self.reading_service_state is not None and restores_itself(self.reading_service),
            has_mixtures=has_mixtures,
            agree_on_seeds=partial(template.agree_on_seeds, run.ranks),
        )
        self._adapted, self._loaded = True, None
        self.datapipe = self._own_datapipe = run.output
        return run

    def _begin_epoch(self, run: Run) -> None:
        assert self._template is not None
        with run.announcing_errors():
            after_break = self._template.has_mixture and self._left_in_mid_epoch()
            self._epochs.begin(self._schedule, self._template.fingerprint.digest, after_break=after_break)
        self.datapipe = self._own_datapipe = run.output
        self._datapipe_iter = run.items
        self._reset_iter = False

    def _read(self, run: Run) -> Iterator[T_co]:
        self._reset_iter = True
        with run.announcing_errors():
            items = self._epochs.read(self._schedule)
        for item in items:  # noqa: UP028 (`yield from` would close the pipe, and may wait for it, on a `break`)
            yield item
        self._epochs.end(self._schedule)

    def _set_epoch(self, epoch: int) -> None:
        # Lightning also counts on when `max_steps` stops it in mid-epoch, and then expects the rest.
        if self._schedule.relabel(int(epoch)) and self._delivered_all():
            if self._run and not self._reset_iter:
                self._epochs.leave(self._schedule)
                self._begin_epoch(self._run)
            self._schedule.resuming = False

    def _left_in_mid_epoch(self) -> bool:
        self._schedule.count_delivered()
        epoch = self._schedule.epoch
        if epoch is None or epoch.finished or self._schedule.resuming:
            return False
        return epoch.delivered > 0 and not self._delivered_all()

    def _delivered_all(self) -> bool:
        try:
            return self._schedule.epoch is not None and self._schedule.epoch.delivered == len(self)
        except TypeError:
            return False

    def _stop(self) -> None:
        run, self._run = self._run, None
        self._datapipe_iter, self._reset_iter, self._is_paused, self._adapted = None, True, False, False
        if run:
            self._invalidate_iterator()
            run.close()

    def _invalidate_iterator(self) -> None:
        self.valid_iterator_id = 0 if self.valid_iterator_id is None else self.valid_iterator_id + 1
        if iterator := self._iterator and self._iterator():
            iterator.guard()

    def _ranks_alike(self) -> bool:
        return self._epochs.ranks_alike if hasattr(self, "_epochs") else True

    def _check_topology(self, saved: states.Saved, template: Template) -> None:
        setup = template.setup()
        group_known = has_process_group() or not setup.distributed
        states.check_topology(
            saved, setup, has_service=self.reading_service is not None, group_known=group_known
        )
