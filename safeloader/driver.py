"""The life cycle of a loader's run: start it, begin its epochs, and stop it."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from safeloader.errors import ConfigError, SafeLoaderError, warn_user
from safeloader.execution.nodes.control import ALL_EMPTY
from safeloader.execution.reshuffles import DRAWING
from safeloader.execution.skips import Skipped
from safeloader.isolation.copying import isolate
from safeloader.resume import pipes
from safeloader.resume import state as states
from safeloader.resume.position import Position
from safeloader.resume.state import Saved
from safeloader.resume.streams import Streams
from safeloader.runtime.epochs import Epochs
from safeloader.runtime.iterator import SafeIterator
from safeloader.runtime.resharding import Resharding
from safeloader.runtime.run import Run
from safeloader.runtime.stats import EpochTimer, Stats
from safeloader.services import arguments, checks
from safeloader.services.topology import restores_itself
from safeloader.template import Template
from safeloader.upstream.api import DataLoader2


class UnfinishedEpochError(SafeLoaderError, RuntimeError):
    """The script asked for more of an epoch that an error has ended."""


class Driver:
    """Holds a loader's position, and starts and stops the runs that move it.

    Methods take the loader, to read its settings and keep upstream's attributes on it up to date. The driver
    must not hold it: a reference cycle would keep the workers alive after the script has dropped the loader.
    """

    def __init__(self) -> None:
        self.position = Position()
        self._streams: Streams | None = None  # Those of each epoch that the run begins.
        self.epochs: Epochs | Resharding | None = None
        self._template: Template | None = None
        self._own_datapipe: object = None  # Any other `loader.datapipe` was assigned by the script.
        self._loaded: Saved | None = None  # Until its topology has been checked with a process group.
        self._seed_before_load: int | None = None
        self._iterator: weakref.ref[SafeIterator[Any]] | None = None
        self._timer: EpochTimer | None = None
        self._skipped: list[Skipped] = []  # Once the run has stopped.

    @property
    def is_resharding(self) -> bool:
        """Whether an epoch from another topology is being finished, without the loader's own service."""
        return isinstance(self.epochs, Resharding)

    def skipped(self) -> list[Skipped]:
        return self.epochs.skipped() if self.epochs else list(self._skipped)

    def stats(self) -> Stats:
        return self._timer.stats() if self._timer else Stats()

    def template(self, loader: DataLoader2) -> Template:
        """The template of `loader.datapipe`. If the script has assigned another pipe, this stops the run."""
        if loader.datapipe is None:
            raise RuntimeError("This loader has no pipe. Pass a datapipe, or call load_state_dict first.")
        if self._template is not None and loader.datapipe is self._own_datapipe:
            return self._template
        arguments.check_datapipe(loader.datapipe)
        template = Template(loader.datapipe, None, loader._lint, loader._share, loader._options)
        self._stop(loader)
        self.adopt(loader, template)
        return template

    def adopt(self, loader: DataLoader2, template: Template) -> None:
        """Give the loader a fresh working copy of `template`."""
        self._template, loader._lint = template, template.lint
        loader._datapipe_before_reading_service_adapt = template.pipe
        loader.datapipe = self._own_datapipe = template.working_copy()

    def state_dict(self, loader: DataLoader2, include_datapipe: bool) -> dict[str, Any]:
        loaded, service = loader._state_dict, loader.reading_service
        if loaded is not None and (include_datapipe or states.KEY in loaded):
            return states.repeat_state(loaded, include_datapipe)
        template = self.template(loader)
        pipe = pipes.pickle_pipe(template.pipe) if include_datapipe else None
        service_state = service.checkpoint() if restores_itself(service) else None
        with DRAWING:
            if self.epochs:
                self.epochs.save_progress()
            return states.write_state(
                self.position,
                template.setup(self.position.ranks_alike),
                template.contents.saved,
                pipe,
                service_state,
                draws=template.shuffles_in_main_process,
            )

    def load(self, loader: DataLoader2, state_dict: Mapping[str, Any]) -> None:
        """Check the state, and only then stop the run. The next one starts from the saved position."""
        saved = states.read_state(state_dict)
        wants_pipe = loader.datapipe is None
        if not wants_pipe:
            template = self.template(loader)
            if saved.setup:
                template.check_pipeline(saved)
        else:
            adapt = pipes.adaptation_for(saved.setup, loader._adapt)
            pipe = isolate(pipes.unpickle_pipe(saved.pipe)).value
            template = Template(pipe, adapt, loader._lint, loader._share, loader._options)
            template.adapted |= bool(saved.setup and saved.setup.adapted)
        template.check_topology(saved)
        service_state = states.service_state(saved, loader.reading_service, is_trusted=wants_pipe)

        self._stop(loader)
        self.adopt(loader, template)
        self._loaded, self._seed_before_load = saved, self.position.seed
        self.position, self._skipped = saved.position, []
        loader.reading_service_state = service_state
        # Of upstream's state, a loader with its own pipe has taken only the seeds.
        loader._state_dict = copy.deepcopy(dict(state_dict)) if saved.setup or wants_pipe else None

    def iterate(self, loader: DataLoader2) -> SafeIterator[Any]:
        """The loader's one valid iterator. Starts a run and begins an epoch, if either is due."""
        timer = self._timer = EpochTimer()
        self.template(loader)
        self._invalidate_iterator(loader)
        loader._state_dict = None
        epochs = self.epochs if self.epochs and self.epochs.is_usable else self._start(loader)
        if loader._is_paused:
            loader._resume()
        if self.position.needs_epoch:
            self.template(loader).lost_changes.warn()
            epochs = self._begin_epoch(loader, epochs)
        assert self.position.tally is not None
        timer.count_with(self.position.tally)
        items = chain(epochs.read(timer), _after_epoch(timer, self.position, self.template(loader)))
        iterator: SafeIterator[Any] = SafeIterator(loader, items, self.position.tally)
        self._iterator = weakref.ref(iterator)
        return iterator

    def set_epoch(self, loader: DataLoader2, epoch: int) -> None:
        # Lightning also counts on when `max_steps` stops it in mid-epoch, and then expects the rest.
        if self.position.relabel(int(epoch)) and self._delivered_all(loader):
            has_begun = not self.position.needs_epoch
            self.position.leave()
            if self.epochs and has_begun:
                self._begin_epoch(loader, self.epochs)

    def guard_iterator(self) -> None:
        """Make the iterator check, before each item, whether it is paused or invalid."""
        if iterator := self._iterator and self._iterator():
            iterator.guard()

    def shutdown(self, loader: DataLoader2) -> None:
        if self.epochs is None:
            with contextlib.suppress(AttributeError):  # As upstream: a service may not expect this unstarted.
                Run(loader.datapipe, loader.reading_service, loader._options, ()).close()
        self._stop(loader)

    def _start(self, loader: DataLoader2) -> Epochs | Resharding:
        template, service = self.template(loader), loader.reading_service
        checks.check_process_group(service)
        template.check_again_if_group_changed()
        if self._loaded:
            template.check_topology(self._loaded)
            template.take_over(self._loaded, self._seed_before_load)
        if self.epochs:
            self._stop(loader)
            self.adopt(loader, template)
        if not template.runs_as_begun(self.position):
            if self._loaded or self.position.is_resuming:
                return self._start_resharding(loader, template)
            self.position.forget_streams()  # The process group was made again between two epochs.
        self._streams = template.streams()
        topology = template.topology()
        options = replace(loader._options, is_only_stream=topology.workers <= 1 and topology.group_size == 1)
        run = Run(loader.datapipe, service, options, loader._share)
        epochs = self.epochs = Epochs(
            run,
            self.position,
            template.setup(),
            loader._options,
            has_service=service is not None,
            service_restores=loader.reading_service_state is not None and restores_itself(service),
            agree_on_seeds=lambda start: template.agree_on_seeds(run.ranks, start),
        )
        try:
            run.start(loader.reading_service_state)
        except BaseException:
            with contextlib.suppress(Exception):
                self._stop(loader)
            self.adopt(loader, template)  # The services may have changed the graph before they failed.
            raise
        loader._adapted, self._loaded = True, None
        loader.datapipe = self._own_datapipe = run.output
        return epochs

    def _start_resharding(self, loader: DataLoader2, template: Template) -> Resharding:
        template.reshard(self.position)
        self.epochs = Resharding(
            self.position,
            template.setup(),
            template.streams(),
            template.pipe,
            partial(template.working_copy, self.position.streams),
            loader.reading_service,
            loader._options,
            loader._share,
            template.agree_on_seeds,
        )
        self._loaded = None
        return self.epochs

    def _begin_epoch(self, loader: DataLoader2, epochs: Epochs | Resharding) -> Epochs | Resharding:
        self.template(loader).refresh_sources()
        if isinstance(epochs, Resharding):
            if epochs.begin():
                return epochs
            self._stop(loader)
            self.position.forget_streams()
            return self._begin_epoch(loader, self._start(loader))
        with epochs.run.announcing_errors():
            epochs.begin(delivered_all=self._delivered_all(loader))
        loader.datapipe = self._own_datapipe = epochs.run.output
        loader._datapipe_iter = epochs.run.items
        template = self.template(loader)
        drops = self.position.drops_as_saved
        self.position.streams = self._streams and replace(
            self._streams, balanced=self._streams.balanced and not drops
        )
        if (lockstep := epochs.run.lockstep) is not None and loader._options.uneven_ranks == "balance":
            lockstep.uneven = "drop" if drops else "balance"
        if self.position.epoch and self.position.epoch.number:
            template.warn_of_repeated_order()
        return epochs

    def _delivered_all(self, loader: DataLoader2) -> bool:
        position = self.position
        if position.epoch is None or position.epoch.finished:
            return position.epoch is not None
        try:
            length = self.template(loader).length(drops=True) if position.drops_as_saved else len(loader)
            return position.delivered == length
        except TypeError:
            return False

    def _stop(self, loader: DataLoader2) -> None:
        epochs, self.epochs = self.epochs, None
        loader._datapipe_iter, loader._is_paused, loader._adapted = None, False, False
        if epochs:
            self._invalidate_iterator(loader)
            self._skipped = epochs.skipped()
            epochs.close()

    def _invalidate_iterator(self, loader: DataLoader2) -> None:
        loader.valid_iterator_id = 0 if loader.valid_iterator_id is None else loader.valid_iterator_id + 1
        self.guard_iterator()


def _after_epoch(timer: EpochTimer, position: Position, template: Template) -> Iterator[Any]:
    """Raises once, in place of a StopIteration that would pass for the end of the data."""
    if timer.failure:
        raise UnfinishedEpochError(
            f"The earlier {timer.failure} ended this epoch after {position.delivered:,} items, and the rest "
            "has not been delivered. To leave out bad samples and go on, pass max_skipped=n to the loader. "
            "To start a new epoch, call iter(loader)."
        )
    if not position.delivered and template.cycles_for_ever:
        streams = position.streams
        if streams is None or streams.in_step:
            raise ConfigError(ALL_EMPTY)
        warn_user("This rank has no item in this epoch: what comes before cycle() is empty here.")
    yield from ()
