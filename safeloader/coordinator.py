"""The one owner of a loader's epoch and position.

The methods are in the order in which an epoch needs them: how it starts, how it is read, and how its position
is shared, saved and loaded.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import math
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from tqdm import tqdm

from safeloader.checkpoint import state as states
from safeloader.checkpoint.contents import log_changes
from safeloader.checkpoint.position import Epoch, Leader, Position
from safeloader.checkpoint.progress import has_marks
from safeloader.checkpoint.state import Saved, Setup, check_own_state, check_topology
from safeloader.checkpoint.streams import Dealt, Streams
from safeloader.engine.marks import Leaving
from safeloader.engine.nodes.control import ALL_EMPTY
from safeloader.engine.origins import Unwrapper
from safeloader.engine.reading import OTHER_ITEMS
from safeloader.engine.reshuffles import DrawnSeeds, Reshuffles
from safeloader.engine.skips import Skipped
from safeloader.errors import (
    ConfigError,
    RankError,
    StateError,
    UnfinishedEpochError,
    ignoring_failure,
    warn_user,
)
from safeloader.isolation.copying import isolate
from safeloader.ranks.datasets import compare_datasets
from safeloader.ranks.group import Ranks
from safeloader.ranks.parallel import Start
from safeloader.rng import DRAWING, generators_untouched, saved_states
from safeloader.runtime.comparison import FirstItems
from safeloader.runtime.iterator import EpochTimer, SafeIterator, SourceStats, Stats, source_totals
from safeloader.runtime.local import LocalStreams
from safeloader.runtime.run import Run
from safeloader.services import arguments
from safeloader.services.topology import has_process_group, restores_itself
from safeloader.template import Template
from safeloader.upstream.api import DataLoader2
from safeloader.upstream.states import to_numbers

_END = object()


class _Intent(NamedTuple):
    """What each rank tells the others before an epoch is chosen."""

    loaded: bool  # It has loaded a state, and read nothing since.
    resumed: int | None  # The number of the epoch that it is about to resume.
    restored: bool  # Its script has put torch's generator back.
    remembers: bool  # Its stages carry something over to the next epoch.
    repeats: bool  # Its script has given the last epoch's seed again.
    failed: bool  # An error ended its last epoch.


class _Proposal(NamedTuple):
    """What each rank tells the others of the epoch that it has chosen."""

    seeds: list[Any] | None  # Only rank 0 gives any.
    delivered: int
    replayed: int  # The earlier epochs that a resume reads again.
    sequences: int
    digest: str  # Of its pipeline.
    carried: str | None  # Something that the last epoch left there, and that no mark holds.


class Coordinator:
    """Moves the position, and takes this rank's streams to it.

    Methods take the loader, to read its settings and keep upstream's attributes on it up to date. The
    coordinator must not hold it: a reference cycle would keep the workers of a dropped loader alive.
    """

    def __init__(self) -> None:
        self.position = Position()
        self.unwrapper = Unwrapper()
        self.local: LocalStreams | None = None
        self._template: Template | None = None
        self._own_datapipe: object = None  # Any other `loader.datapipe` was assigned by the script.
        self._loaded: Saved | None = None  # Until its topology has been checked with a process group.
        self._seed_before_load: int | None = None
        self._iterator: weakref.ref[SafeIterator[Any]] | None = None
        self._timer: EpochTimer | None = None
        self._skipped: list[Skipped] = []  # Once the streams have stopped.
        self._first_items = FirstItems()  # Of this epoch and the last, under `epoch_length`.
        self._has_warned_of_cut = False
        self._forget_runs()

    def _forget_runs(self) -> None:
        self._is_new = True  # The runs have yet to be given what earlier epochs left.
        self._entered: Epoch | None = None  # The epoch that they are in.
        self._to_skip: float | None = None  # Steps to pass over before the next item.
        self._items: Iterator[Any] | None = None
        self._service_restores = False  # A service of the user's has gone to the saved position by itself.
        self._had_items = self._has_failed = False  # Both of the last epoch.
        self._has_drawn = False  # Passing over items has drawn from the script's generators.
        self._shared_skips = -1  # How many of this rank's skips the others know of.

    # How an epoch starts.

    def iterate(self, loader: DataLoader2) -> SafeIterator[Any]:
        """The loader's one valid iterator. Starts the streams and begins an epoch, if either is due."""
        self._has_failed |= bool(self._timer and self._timer.failure)
        timer = self._timer = EpochTimer()
        template = self.template(loader)
        self._invalidate_iterator(loader)
        loader._state_dict = None
        if not (self.local and self.local.is_usable):
            self._start(loader)
        if loader._is_paused:
            loader._resume()
        if self.position.needs_epoch:
            template.lost_changes.warn()
            self._begin_epoch(loader)
        assert self.position.tally is not None
        timer.count_with(self.position.tally)
        items = chain(timer.read(self._start_reading, self._finish_reading), self._after_epoch(timer))
        iterator: SafeIterator[Any] = SafeIterator(loader, items, self.position.tally)
        self._iterator = weakref.ref(iterator)
        return iterator

    def _start(self, loader: DataLoader2) -> None:
        """Connect to the other ranks. If the user's services make the epoch's streams, start those too."""
        template, service, position = self.template(loader), loader.reading_service, self.position
        arguments.check_process_group(service)
        template.check_again_if_group_changed()
        if self._loaded:
            _fit(self._loaded, template)
            self._take_over(self._loaded, template)
        if self.local:
            self._stop(loader)
            self.adopt(loader, template)
        own = template.streams()
        stays = template.runs_as_begun(position) and not own.is_fixed
        if position.streams and not self._loaded:  # The process group may have been made again.
            _move(position, template)
        options = replace(loader._options, is_only_stream=template.topology().group_size == 1 or own.is_fixed)
        local = self.local = LocalStreams(service, options, loader._share)
        try:
            if stays:
                local.start_own(loader.datapipe, own, loader.reading_service_state)
            else:
                local.connect(template.pipe)
        except BaseException:
            with contextlib.suppress(Exception):
                self._stop(loader)
            self.adopt(loader, template)  # The services may have changed the graph before they failed.
            raise
        self._service_restores = loader.reading_service_state is not None and restores_itself(service)
        loader._adapted, self._loaded = stays, None
        self._show_output(loader)

    def _begin_epoch(self, loader: DataLoader2) -> None:
        self.template(loader).refresh_sources()
        while True:
            with self._local.announcing_errors():
                if self._begin_on_these_runs(loader):
                    break
            self._stop(loader)
            self.adopt(loader, self.template(loader))
            self._start(loader)
        self._show_output(loader)

    def _begin_on_these_runs(self, loader: DataLoader2) -> bool:
        """False if the epoch needs the services to be started again."""
        template, position, local = self.template(loader), self.position, self._local
        position.count_delivered()
        self.save_progress()
        intents = self._agree_on_resuming()
        goes_on = self._goes_on(template, repeats=intents[0].repeats)
        keeps_streams = (position.is_resuming or goes_on) and not local.is_own
        streams = (keeps_streams and position.streams) or template.streams()
        if goes_on:
            position.go_on(template.options.epoch_length or 0)
        if not (local.is_own or streams.is_fixed or position.is_resuming):
            self._forget_streams(template)  # Those of another cluster have finished their epoch.
            return False
        if goes_on and any(each.failed for each in intents):  # New runs go to the position, as in a resume.
            return False
        if not local.is_own:
            self._host(streams, template)
        if goes_on and self._entered and self._entered is position.epoch:
            position.begin(self._entered, position.generator)
            local.begin_window()
        else:
            carried = self._leave_last(streams, delivered_all=self._delivered_all(loader))
            self._enter_next(streams, template, carried)
        return True

    def _agree_on_resuming(self) -> list[_Intent]:
        """Settle with the other ranks whether the loaded position stands."""
        position, epoch = self.position, self.position.epoch
        if position.loaded:
            position.entropy.look()
        own = _Intent(
            loaded=position.loaded,
            resumed=epoch.number if epoch and position.is_resuming else None,
            restored=position.entropy.was_restored,
            remembers=position.remembers,
            repeats=position.repeats_seed,
            failed=self._has_failed,
        )
        intents = [_Intent(*each) for each in self._local.agree(own)]
        self._has_failed, position.remembers = False, any(each.remembers for each in intents)
        if any(each.restored for each in intents):
            position.entropy.give_up()
        if self._is_new and intents[0].loaded:  # `seed(s + rank)` keeps the position if it does on rank 0.
            position.undo_reseeding()
        # A rank that had run out when the states were saved resumes that same epoch, at its end.
        was_early = epoch and epoch.finished and any(epoch.number == each.resumed for each in intents)
        if self._is_new and position.loaded and was_early:
            position.reopen()
        if intents[0].repeats:  # The script wants the same items again.
            self._first_items = FirstItems()
        return intents

    def _goes_on(self, template: Template, *, repeats: bool) -> bool:
        """Whether an endless pipeline goes on where the last epoch stopped."""
        position = self.position
        if position.is_resuming or repeats or not template.goes_on:
            return False
        if not (position.epoch and position.epoch.is_current and position.streams):
            return False
        if not self._local.is_own:
            template.check_move(position.streams, ranks_alike=position.ranks_alike)
        return True

    def _host(self, streams: Streams, template: Template) -> None:
        """Place streams that the user's services would not make on this rank's processes."""
        position = self.position
        if not position.is_resuming and position.streams != streams:
            self._forget_streams(template)
        if self._local.streams is None and compare_datasets(template.pipe, self._local.ranks or Ranks(None)):
            template.refuse_division_by_rank(streams)
        dealt = position.epoch.dealt if position.epoch and position.is_resuming else Dealt()
        if self._local.host(streams, dealt, template):
            self._forget_runs()
            template.warn_of_other_streams(streams, carries_over=position.carries_over)

    def _forget_streams(self, template: Template) -> None:
        """The next epoch has other streams, to which nothing can carry over."""
        if self.position.carries_over and self._is_new:
            template.warn_of_fresh_start(self.position.streams)
        self.position.forget_streams()
        self._entered = None

    def _leave_last(self, streams: Streams, *, delivered_all: bool) -> str | None:
        """Leave the stages as the last epoch's delivered items did. Names something that no mark can hold."""
        position = self.position
        if (last := position.epoch) and not position.is_resuming:
            last.whole = last.finished or delivered_all
        self._had_items = bool(last and not position.is_resuming and last.delivered)
        if self._is_new and not self._service_restores:
            self._catch_up(streams)
        self._is_new = False
        return self._leave(resumes=position.is_resuming)

    def _enter_next(self, streams: Streams, template: Template, carried: str | None) -> None:
        """Agree on the next epoch or the resumed one, seed the streams for it, and compare them."""
        position, local, setup = self.position, self._local, template.setup()
        last, resumes = position.epoch, position.is_resuming
        has_service = template.lint.reading_service is not None or streams.is_fixed
        epoch = position.next_epoch(has_service, template.dealt())
        carried = self._agree_on_epoch(epoch, setup, carried)
        has_other_ranks = not (local.is_own or streams.is_fixed or streams.ranks == setup.world_size)
        if has_other_ranks and not position.ranks_alike:
            raise StateError(
                f"The state was saved in mid-epoch on {streams}, and these ranks cannot take over, because "
                "their pipelines or data differ. Give every rank the same arguments, with the same paths."
            )
        if carried or (position.remembers and setup.may_lack_marks and not resumes):
            position.note_carried(carried or "", needs_replay=bool(carried))
        start = Start(
            seeds=[epoch.generator, epoch.repeat],
            number=epoch.number,
            delivered=epoch.delivered,
            digest=setup.ranks_digest,
            resumed=resumes,
            seeded=epoch.seed is not None,
            has_service=has_service,
        )
        epoch.generator, epoch.repeat = template.agree_on_seeds(local.ranks, start)

        last_comparison = local.comparison
        with generators_untouched() if epoch.dealt.used(epoch.delivered) else contextlib.nullcontext():
            generator = self._enter(epoch, position.progress if resumes else [], is_delivered=True)
        local.reseed_out_of_step(epoch, last, after_break=self._had_items and not (last and last.whole))
        local.compare_streams(last_comparison)

        position.begin(epoch, position.generator if epoch.dealt.has_moved else to_numbers(generator))
        position.streams = streams
        if setup.lockstep and not resumes:  # A state saved before the first item needs every rank's marks.
            remembers = any(each.remembers for each in local.progress(0).values())
            self._take_marks(local.agree(self._own_marks() if remembers else []))
        if epoch.number:
            template.warn_of_repeated_order()

    def _agree_on_epoch(self, epoch: Epoch, setup: Setup, carried: str | None) -> str | None:
        """Give `epoch` rank 0's seeds. Returns something that the last epoch left on any rank."""
        position, follows = self.position, setup.world_size > 1 and setup.rank > 0
        generator = None
        if setup.world_size > 1 and not follows and epoch.seed is None:
            generator = base64.b64encode(zlib.compress(position.entropy.state())).decode()
        own = _Proposal(
            seeds=None if follows else [epoch.generator, epoch.repeat, epoch.seed, generator],
            delivered=epoch.delivered if setup.lockstep else 0,
            replayed=len(position.history),
            sequences=len(epoch.dealt.lengths),
            digest=setup.ranks_digest,
            carried=carried,
        )
        first, *_ = proposals = [_Proposal(*each) for each in self._local.agree(own)]
        assert first.seeds is not None
        epoch.generator, epoch.repeat, seed, generator = first.seeds
        if follows:
            state = zlib.decompress(base64.b64decode(generator)) if generator else None
            position.leader, epoch.seed = Leader(seed, position.seed, state), seed
        position.ranks_alike = all(each.digest == first.digest for each in proposals)
        for rank, theirs in enumerate(proposals):
            if theirs.sequences != first.sequences:
                raise RankError(f"Rank 0 and rank {rank} have different streams. Give them one num_streams.")
            if (theirs.delivered, theirs.replayed) != (first.delivered, first.replayed):
                raise RankError(
                    f"Rank 0 starts this epoch at item {first.delivered} (replaying {first.replayed} epochs) "
                    f"but rank {rank} at item {theirs.delivered} (replaying {theirs.replayed}). Load the "
                    "same state on every rank."
                )
        return next((each.carried for each in proposals if each.carried), None)

    def _catch_up(self, streams: Streams) -> None:
        """Give new runs what earlier epochs left, by reading again those whose marks cannot hold it."""
        position, last = self.position, self.position.epoch
        if last and len(last.dealt.lengths) != streams.sequences:
            position.forget_streams()
        epochs = [each for each in position.history if each.needs_replay or not any(position.progress)]
        if epochs:
            warn_user(
                f"{position.carried or 'A state'} carries over from one epoch to the next, so resuming "
                f"exactly means reading {len(epochs)} earlier epoch{'s' if len(epochs) > 1 else ''} again "
                "first. To resume at once, give that stage or function state_dict() and load_state_dict()."
            )
        with generators_untouched():
            for past in epochs:
                self._enter(past, past.skips, is_delivered=False)
                self._leave(resumes=False)
        if self._has_drawn:
            warn_user(
                "The earlier epochs drew from the main process's global random generators, which no seed of "
                "the loader's brings back. What they carried over may differ, so this epoch may repeat or "
                "lose samples. Give the stage that carries it state_dict() and load_state_dict()."
            )
        was_replayed = last and any(each.number == last.number for each in position.history)
        if last and position.carries_over and not (position.is_resuming or was_replayed):
            self._enter(last, position.progress, is_delivered=False)

    def _enter(self, epoch: Epoch, progress: list[str], *, is_delivered: bool) -> Any:
        """Begin `epoch` in the runs. They go to its position when the first item is asked for."""
        position = self.position

        def new_reshuffles(drawn: DrawnSeeds, derive: bool) -> Reshuffles:
            return Reshuffles(drawn, position.entropy.shuffle_seed, derive=derive)

        self._entered, self._items, self._shared_skips = None, None, -1
        generator = self._local.enter(
            epoch,
            progress,
            new_reshuffles,
            lambda: position.delivered if epoch is position.epoch else 0,
            self if is_delivered else None,
        )
        self._entered, self._to_skip = epoch, epoch.delivered
        if self._service_restores or (is_delivered and not epoch.dealt.used(epoch.delivered)):
            self._to_skip = None
        elif epoch.exhausted and not any(map(has_marks, progress)):
            self._to_skip = math.inf
        return generator

    def _fast_forward(self) -> None:
        """Take the runs to the position of the epoch that they have entered."""
        steps, self._to_skip, epoch = self._to_skip, None, self._entered
        if steps is None or epoch is None:
            return
        with self.position.entropy.fast_forwarding(), _progress_bar(epoch.delivered) as advance:
            before = saved_states()
            found = self._local.skip(steps if steps == math.inf else epoch.delivered, advance)
            if epoch.exhausted:
                self._local.skip(math.inf, advance)
            self._has_drawn |= saved_states() != before
        if found is not None and epoch.finished:  # It was read only for what it leaves to the next.
            warn_user(OTHER_ITEMS)
        elif found is not None:
            raise StateError(
                f"The state was saved after {steps} items of its epoch, but that epoch now has only {found}. "
                "The data has changed, or the pipeline does not repeat itself for the same seed."
            )

    def _leave(self, *, resumes: bool) -> str | None:
        """Leave the epoch that the runs are in. Returns the name of something that no mark can hold."""
        epoch, position, local = self._entered, self.position, self._local
        if epoch is None:
            return None
        affects_next = position.carries_over or any(run.draws_ahead for run in local.runs)
        if not resumes and (affects_next or epoch is not position.epoch):
            self._fast_forward()
        was_read, self._entered, self._to_skip, self._items = self._to_skip is None, None, None, None
        was_dealt = epoch.dealt.ranks > 1 or epoch.dealt.has_moved
        surplus = epoch.whole and was_dealt and epoch.dealt.end is None
        leaving = Leaving(0, epoch.whole, surplus, must_read_on=position.carries_over)
        carried = local.leave(epoch.delivered if was_read else None, leaving)
        return None if resumes else carried

    # How it is read.

    def _start_reading(self) -> Iterator[Any]:
        position, epoch = self.position, self.position.epoch
        assert epoch is not None
        position.read()
        with self._local.announcing_errors():
            self._fast_forward()
        items = self._items = self._items or self._local.items()
        if self._template and self._template.options.track_origins:
            items = map(self.unwrapper, items)
        if (steps := epoch.dealt.steps) is None:
            return items
        items = islice(items, max(steps - position.delivered, 0))
        return items if position.delivered else self._first_items.watch(items)

    def _finish_reading(self) -> None:
        position, epoch, local, template = self.position, self.position.epoch, self._local, self._template
        assert epoch is not None
        assert template is not None
        steps = epoch.dealt.steps
        if steps is not None and position.delivered < steps:
            raise ConfigError(
                f"epoch_length={template.options.epoch_length or steps}, but the pipeline ended after "
                f"{position.delivered} items. Lower epoch_length, or add .cycle() to the pipeline."
            )
        if steps is not None and local.deals:  # The lockstep has not come to its end.
            self.incoming(self._agree_in_step(self.outgoing()))
        if steps is not None and not template.goes_on:
            self._warn_of_same_start(template)
        if self._had_items and not position.delivered:
            warn_user(
                "This epoch is empty, and the last one was not. The loader keeps its copy of the pipeline "
                "between epochs, so a source has to go back to its start when its __iter__ ends."
            )
        position.finish(exhausted=steps is None and not local.deals)
        for run in [] if template.goes_on else local.runs:
            run.end_epoch()

    def _after_epoch(self, timer: EpochTimer) -> Iterator[Any]:
        """Raises once, in place of a StopIteration that would pass for the end of the data."""
        position = self.position
        if timer.failure:
            raise UnfinishedEpochError(
                f"The earlier {timer.failure} ended this epoch after {position.delivered:,} items, and the "
                "rest has not been delivered. To leave out bad samples and go on, pass max_skipped=n to the "
                "loader. To start a new epoch, call iter(loader)."
            )
        if not position.delivered and self._template and self._template.has_empty_cycle():
            if position.streams is None or position.streams.in_step:
                raise ConfigError(ALL_EMPTY)
            warn_user("This rank has no item in this epoch: what comes before cycle() is empty here.")
        yield from ()

    def _agree_in_step(self, content: Any) -> list[Any]:
        """Ranks that read to their own ends meet only as an epoch begins."""
        assert self.position.epoch is not None
        return self._local.agree(content) if self.position.epoch.dealt.ranks > 1 else [content]

    def _warn_of_same_start(self, template: Template) -> None:
        if self._has_warned_of_cut or not all(self._agree_in_step(self._first_items.are_the_same)):
            return
        self._has_warned_of_cut = True
        with ignoring_failure():  # Only a further item shows that the epoch was cut.
            if self._items and next(self._items, _END) is not _END:
                warn_user(
                    f"epoch_length={template.options.epoch_length} cuts the pipeline short, and this epoch "
                    "began with the same samples as the last, so the later ones are never delivered. Shuffle "
                    "before the sharder, or end the pipeline with .cycle(), which goes on in the next epoch."
                )

    # Marks, which the ranks share so that any of them can save the state of all.

    def save_progress(self) -> None:
        """Bring this rank's marks in the position up to date, unless its runs have yet to get there."""
        position, epoch = self.position, self._entered
        if self.local and epoch is not None and epoch is position.epoch and self._to_skip is None:
            epoch.dealt.lengths[:] = self.local.lengths()
            for sequence, progress in self.local.progress(position.delivered).items():
                position.note_progress(sequence, progress.to_text(), progress.remembers)

    def _own_marks(self) -> list[Any]:
        self.save_progress()
        position, sequences = self.position, (each for run in self._local.runs for each in run.sequences)
        return [(each, "".join(position.progress[each : each + 1]), position.remembers) for each in sequences]

    def _take_marks(self, every: list[list[Any]]) -> None:
        for entry in chain.from_iterable(every):
            self.position.note_progress(*entry)

    def urgent(self) -> bool:
        """This and the next two methods are the lockstep's `Shared`."""
        return self._own_skips() != self._shared_skips

    def outgoing(self) -> Any:
        self._shared_skips = self._own_skips()
        return self._own_marks(), self._local.comparison.outgoing(), self._shared_skips

    def incoming(self, contents: list[Any]) -> None:
        marks, samples, skips = map(list, zip(*contents, strict=True))
        self._take_marks(marks)
        if self.position.streams and self.position.streams.is_fixed:  # The budget is that of all streams.
            for run in self._local.runs:
                run.ledger.elsewhere = sum(skips) - self._shared_skips
        self._local.comparison.incoming(samples)

    def _own_skips(self) -> int:
        return sum(len(run.ledger.counted) for run in self._local.runs)

    # What the script asks for between items.

    def skipped(self) -> list[Skipped]:
        if self.local is None:
            return list(self._skipped)
        epoch = self._entered and self.position.epoch
        return self.local.skipped(self.position.delivered, epoch.finished) if epoch else []

    def stats(self) -> Stats:
        self._note_sources()
        known, mixes = self.position.sources, self._template.contents.weights if self._template else {}
        sources = {name: SourceStats(*known.get(name, ())) for names in mixes.values() for name in names}
        return replace(self._timer.stats() if self._timer else Stats(), sources=sources)

    def _note_sources(self) -> None:
        position = self.position
        is_there = self.local and self._entered and self._entered is position.epoch and self._to_skip is None
        if is_there and self._template and self._template.contents.weights:
            position.sources = source_totals(self._local.source_counts(position.delivered))

    def seed(self, loader: DataLoader2, seed: int) -> None:
        if self.position.set_seed(seed):
            loader._state_dict = None

    def rewind(self, loader: DataLoader2) -> None:
        self.position.rewind()
        loader._state_dict = None

    def note_reading(self) -> None:
        """A paused iterator has been asked for an item, so the next `iter()` begins another epoch."""
        if not self.position.needs_epoch:
            self.position.read()

    def set_epoch(self, loader: DataLoader2, epoch: int) -> None:
        # Lightning also counts on when `max_steps` stops it in mid-epoch, and then expects the rest.
        if self.position.relabel(int(epoch)) and self._delivered_all(loader):
            has_begun = not self.position.needs_epoch
            self.position.leave()
            if self.local and has_begun:
                self._begin_epoch(loader)

    def state_dict(self, loader: DataLoader2, include_datapipe: bool) -> dict[str, Any]:
        loaded, service = loader._state_dict, loader.reading_service
        if loaded is not None and (include_datapipe or states.KEY in loaded):
            return states.repeat_state(loaded, include_datapipe)
        template = self.template(loader)
        pipe = states.pickle_pipe(template.pipe) if include_datapipe else None
        service_state = service.checkpoint() if restores_itself(service) else None
        with DRAWING:
            self.position.count_delivered()
            self.save_progress()
            self._note_sources()
            return states.write_state(
                self.position,
                template.setup(self.position.ranks_alike),
                template.contents.saved,
                pipe,
                service_state,
                draws=template.shuffles_in_main_process,
            )

    def load(self, loader: DataLoader2, state_dict: Mapping[str, Any]) -> None:
        """Check the state, and only then stop the streams. The next ones start from the saved position."""
        saved = states.read_state(state_dict)
        wants_pipe = loader.datapipe is None
        if not wants_pipe:
            template = self.template(loader)
            if saved.setup:
                template.check_pipeline(saved)
        else:
            adapt = states.adaptation_for(saved.setup, loader._adapt)
            pipe = isolate(states.unpickle_pipe(saved.pipe)).value
            template = Template(pipe, adapt, loader._lint, loader._share, loader._options)
            template.adapted |= bool(saved.setup and saved.setup.adapted)
        _fit(saved, template)
        service_state = states.service_state(saved, loader.reading_service, is_trusted=wants_pipe)
        _change_weights(saved, template)

        self._stop(loader)
        self.adopt(loader, template)
        self._loaded, self._seed_before_load = saved, self.position.seed
        self.position, self._skipped, self._timer = saved.position, [], None
        loader.reading_service_state = service_state
        # Of upstream's state, a loader with its own pipe has taken only the seeds.
        loader._state_dict = copy.deepcopy(dict(state_dict)) if saved.setup or wants_pipe else None

    def _take_over(self, saved: Saved, template: Template) -> None:
        """Outside the lockstep, another rank's state gives this one its count and seeds, but no marks."""
        setup, position = template.setup(), self.position
        if saved.setup is None or saved.setup.rank == setup.rank or setup.lockstep:
            return
        if position.streams and position.streams.sequences > 1 and saved.setup.lockstep:
            return
        position.forget_marks()
        epoch = position.epoch
        same_seed = epoch and epoch.seed is not None and self._seed_before_load in (None, epoch.seed)
        had_own_order = template.shuffles and not (same_seed or setup.distributed)
        if had_own_order and position.is_resuming and position.delivered:
            template.options.checks.resume_differs(
                f"Rank {setup.rank} resumes in mid-epoch from rank {saved.setup.rank}'s state, with that "
                "rank's seed. If the ranks had different seeds or none, the rest of this epoch may repeat or "
                "miss samples. Give every rank the same loader.seed(), or its own state.",
            )

    # The life cycle.

    def template(self, loader: DataLoader2) -> Template:
        """The template of `loader.datapipe`. If the script has assigned another, this stops the streams."""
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

    @property
    def own_run(self) -> Run | None:
        """The run under the user's services, unless others stand in for them."""
        return self.local.runs[0] if self.local and self.local.is_own and self.local.runs else None

    @property
    def stands_in(self) -> bool:
        """Whether other services run in place of the user's."""
        return self.local is not None and not self.local.is_own

    def guard_iterator(self) -> None:
        """Make the iterator check, before each item, whether it is paused or invalid."""
        if iterator := self._iterator and self._iterator():
            iterator.guard()

    def shutdown(self, loader: DataLoader2) -> None:
        if self.local is None:
            with contextlib.suppress(AttributeError):  # As upstream: a service may not expect this unstarted.
                Run(loader.datapipe, loader.reading_service, loader._options, ()).close()
        self._stop(loader)

    @property
    def _local(self) -> LocalStreams:
        assert self.local is not None
        return self.local

    def _show_output(self, loader: DataLoader2) -> None:
        if run := self.own_run:
            loader.datapipe = self._own_datapipe = run.output
            loader._datapipe_iter = run.items

    def _delivered_all(self, loader: DataLoader2) -> bool:
        position, epoch = self.position, self.position.epoch
        if epoch is None or epoch.finished:
            return epoch is not None
        try:
            return position.delivered == self.template(loader).length(drops=not epoch.dealt.balanced)
        except TypeError:
            return False

    def _stop(self, loader: DataLoader2) -> None:
        loader._datapipe_iter, loader._is_paused, loader._adapted = None, False, False
        if (local := self.local) is None:
            return
        self._invalidate_iterator(loader)
        try:
            self._skipped = self.skipped()
            if not sys.is_finalizing():
                self.save_progress()
                self._note_sources()
        finally:
            self.local = None
            self._forget_runs()
            self.position.stop()
            local.close()

    def _invalidate_iterator(self, loader: DataLoader2) -> None:
        loader.valid_iterator_id = 0 if loader.valid_iterator_id is None else loader.valid_iterator_id + 1
        self.guard_iterator()


def _fit(saved: Saved, template: Template) -> None:
    """Raise a StateError unless this loader can go on from the state. Count its position in our steps."""
    setup, position = template.setup(), saved.position
    group_known = has_process_group() or not setup.distributed
    if saved.setup is None or position.streams is None:
        if position.is_resuming and template.options.num_streams:
            raise StateError(
                "The state does not say which streams its epoch had, so only its own ranks and workers can "
                "finish it. Leave num_streams out until that epoch is over."
            )
        has_service = template.lint.reading_service is not None
        check_topology(saved.setup, position.epoch, setup, has_service=has_service, group_known=group_known)
        return
    if not (group_known and template.runs_as_begun(position)):
        position.ranks_alike = saved.setup.ranks_alike or saved.setup.job_size == 1
    if group_known:
        _move(position, template)
        check_own_state(saved.setup, setup, position)


def _change_weights(saved: Saved, template: Template) -> None:
    """Have each `mix` go on with its present weights, from the saved position."""
    setup, position, epoch = template.setup(), saved.position, saved.position.epoch
    if saved.setup and (saved.setup.rank, saved.setup.world_size) != (setup.rank, setup.world_size):
        position.sources = {}  # This rank's own are known once its streams are at the position.
    if changes := template.contents.changed_shares(saved.weights):
        if epoch and epoch.dealt.used(epoch.delivered) and (template.goes_on or not epoch.finished):
            template.check_change_of_weights(position)
        position.change_weights(saved.weights)
        if not setup.rank:
            log_changes(changes)


def _move(position: Position, template: Template) -> None:
    """Count the position in the steps of this loader's ranks, if they can run its streams."""
    assert position.streams is not None
    stays = template.runs_as_begun(position)
    if not stays and (position.is_resuming or restores_itself(template.lint.reading_service)):
        template.check_move(position.streams, ranks_alike=position.ranks_alike)
    position.deal_to(template.dealt(), has_moved=not stays)


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], object]]:
    if not (sys.stderr and sys.stderr.isatty()):  # Even a disabled bar would start tqdm's monitor thread.
        yield lambda more: None
        return
    with tqdm(total=total, desc="Resuming", unit=" items", delay=1, leave=False) as bar:
        yield bar.update
