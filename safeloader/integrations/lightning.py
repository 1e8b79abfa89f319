"""Exact resumes under PyTorch Lightning.

Lightning saves a loader's state in every checkpoint. But it counts batches that were read and not trained on,
loads the state only in some cases, and begins to read before the script's hooks have run. The callback mends
each checkpoint as it is written, and takes over the loading and the first `iter()`.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils._pytree import tree_leaves

from safeloader.errors import ConfigError, StateError, warn_user
from safeloader.integrations.position import (
    KEY,
    LoaderState,
    ranks_of,
    resumed_length,
    why_inexact_evaluation,
)
from safeloader.loader import SafeDataLoader2

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    try:
        import lightning.pytorch as pl
    except ImportError:
        import pytorch_lightning as pl

__all__ = ["ExactResume"]

_NOTES = "lightning"  # The key, in each loader's state, of what the callback knew of the epoch.
_NOT_UNDERSTOOD = (AttributeError, KeyError, TypeError)


class ExactResume(pl.Callback):  # type: ignore[misc]
    """Makes `trainer.fit(ckpt_path=...)` go on with the batch after the last one that was trained on.

    Every `Trainer` gets this callback by itself. It finds each `SafeDataLoader2` among the training loaders,
    so its arguments are ignored, and it does nothing if there is none. It also checks that an evaluation
    counts each sample once.
    """

    def __init__(self, *loaders: object) -> None:
        self._tracked: list[_Tracked] = []
        self._unstarted = False  # The loaders were set up, and their first epoch has not begun.
        self._cycled: list[bool] = []  # From the checkpoint.
        self._length: int | None = None  # Of an epoch that was resumed on other ranks.
        self._usual: tuple[Any, Any] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or self not in trainer.callbacks:
            return
        # One such callback is enough, and it has the last word on a checkpoint.
        trainer.callbacks = [*(each for each in trainer.callbacks if not isinstance(each, ExactResume)), self]
        self._tracked, self._unstarted, self._length, self._usual = [], False, None, None
        # Lightning has no public hooks at these three points.
        loop = trainer.fit_loop
        loop.setup_data = partial(self._set_up_data, trainer)
        loop._load_combined_loader_states = partial(self._track, trainer)
        loop.epoch_loop.on_run_start = partial(self._begin_epoch, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        if any(isinstance(each, SafeDataLoader2) for each in _flattened(trainer)):
            self._track(trainer)  # The data was set up before this callback was.
            for tracked in self._tracked if _reads_ahead(trainer) else ():
                tracked.restore(tracked.state_before(1))
        self._mute(False)
        if not self._tracked:
            return
        states = _ours(_loaded_states(trainer))
        if not states:
            if trainer.ckpt_path and trainer.global_step:
                warn_user("The checkpoint has no state of a SafeDataLoader2, so the data starts afresh.")
            return
        if len(states) != len(self._tracked):
            raise StateError(
                f"The checkpoint has states for {len(states)} SafeDataLoader2 loaders, and this run trains "
                f"on {len(self._tracked)}. Pass the same training loaders."
            )
        notes = states[0].get(_NOTES, {})
        if notes.get("over"):  # The script may seed the next epoch in `on_train_epoch_start`.
            self._restore(trainer, reloads=notes.get("reloads", False))
        elif notes:
            self._resize_epoch(trainer, notes)
        if "set_up_in" in notes and not notes["reloads"]:
            loop._last_train_dl_reload_epoch = notes["set_up_in"]

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._usual:
            (trainer.fit_loop.max_batches, trainer.val_check_batch), self._usual = self._usual, None

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's own sampler is not exact on several ranks either, so a training run goes on.
        _check_evaluation(trainer.val_dataloaders, raises=trainer.state.fn != "fit")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _check_evaluation(trainer.test_dataloaders, raises=True)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _check_evaluation(trainer.predict_dataloaders, raises=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._tracked or trainer.state.fn not in ("fit", None):
            return
        try:
            self._mend(trainer, checkpoint["loops"]["fit_loop"])
        except _NOT_UNDERSTOOD as error:  # The weights are still worth saving.
            warn_user(f"{_not_understood(error)} A resume from this one may not be exact.")

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if trainer.state.fn != "fit" or loop is None:
            return
        try:
            _upgrade(loop, checkpoint.get(KEY))
        except _NOT_UNDERSTOOD as error:
            raise StateError(_not_understood(error)) from error

    def _set_up_data(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        for tracked in self._tracked:  # A reload calls `iter()` on a loader before it is tracked again.
            tracked.announce_epoch()
        try:
            type(loop).setup_data(loop)
        finally:
            self._mute(False)

    def _track(self, trainer: Any) -> None:
        """Lightning has its training loaders, and is about to read from them before any hook has run."""
        loop = trainer.fit_loop
        loaders = [each.loader if isinstance(each, _Tracked) else each for each in _flattened(trainer)]
        loaders = [_Tracked(each, trainer) if isinstance(each, SafeDataLoader2) else each for each in loaders]
        self._tracked = [each for each in loaders if isinstance(each, _Tracked)]
        self._unstarted = bool(self._tracked)
        if self._tracked:
            loop._combined_loader.flattened = loaders
            self._mute(True)
        else:
            type(loop)._load_combined_loader_states(loop)

    def _mute(self, muted: bool) -> None:
        for tracked in self._tracked:
            tracked.muted = muted

    def _begin_epoch(self, trainer: Any, fetcher: Any) -> None:
        """The epoch's hooks have run. Lightning calls `iter()` here, except in the first epoch of a `fit`."""
        epoch_loop, first = trainer.fit_loop.epoch_loop, self._unstarted
        self._mute(first)
        type(epoch_loop).on_run_start(epoch_loop, fetcher)
        self._mute(False)
        if first:
            self._restore(trainer)
            iter(fetcher)
            fetcher.fetched += epoch_loop.batch_progress.current.ready
            cycled = _cycled(trainer)
            for index, had_ended in enumerate(self._cycled[: len(cycled)]):
                cycled[index] |= had_ended
        self._unstarted, self._cycled = False, []
        self._length = trainer.fit_loop.max_batches if self._usual else None
        if self._usual:
            fetcher.length = self._length

    def _restore(self, trainer: Any, *, reloads: bool = False) -> None:
        """Load the checkpoint's states. `reloads` says that the unbroken run asked for its loaders here."""
        loop, states = trainer.fit_loop, _ours(_loaded_states(trainer))
        if not states:
            return
        type(loop)._load_combined_loader_states(loop)  # For loaders of other kinds.
        loop._combined_loader_states_to_load = []
        if not reloads:
            for tracked, state in zip(self._tracked, states, strict=True):
                tracked.restore(state)
            return
        # A loader goes on from its state only if the script keeps it, which asking again shows.
        again = loop._data_source.dataloader()
        kept = tree_leaves(getattr(again, "flattened", again))
        for tracked, state in zip(self._tracked, states, strict=True):
            if any(each is tracked or each is tracked.loader for each in kept):
                with contextlib.suppress(StateError):  # The script keeps another loader for this epoch.
                    tracked.restore(state)

    def _resize_epoch(self, trainer: Any, notes: Mapping[str, Any]) -> None:
        """On another number of ranks, the rest of the epoch has another number of steps."""
        self._cycled = notes["cycled"]
        loop, limit = trainer.fit_loop, trainer.limit_train_batches
        if notes["length"] is None or loop.max_batches == float("inf"):
            return
        ranks = max(tracked.ranks for tracked in self._tracked)
        length = resumed_length(notes["trained"], notes["length"], notes["ranks"], ranks)
        if isinstance(limit, int):
            length = limit if notes["length"] == limit else min(length, limit)
        if length != loop.max_batches:
            self._usual = loop.max_batches, trainer.val_check_batch
            if trainer.val_check_batch == loop.max_batches:
                trainer.val_check_batch = max(length, 1)
            loop.max_batches = length

    def _mend(self, trainer: Any, saved: dict[str, Any]) -> None:
        """Put the loaders' states and Lightning's counters just after the last optimizer step."""
        loop = trainer.fit_loop
        if _ours(_loaded_states(trainer)):  # Nothing has been read since the resume.
            saved["state_dict"]["combined_loader"] = _loaded_states(trainer)
            return
        states = _ours(saved["state_dict"]["combined_loader"])
        if len(states) != len(self._tracked):
            raise KeyError("combined_loader")
        batches = saved["epoch_loop.batch_progress"] = loop.epoch_loop.batch_progress.state_dict()
        fetched, done = batches["current"]["ready"], batches["current"]["processed"]
        length = trainer.num_training_batches if self._length is None else self._length
        over = self._unstarted or (fetched == done and (batches["is_last_batch"] or done == length))
        # Gradients are not saved, so batches that only added to them have to come again.
        trained = done if over else done - done % trainer.accumulate_grad_batches
        _settle_counters(saved, over=over, repeated=done - trained)

        set_up_in, period = loop._last_train_dl_reload_epoch, trainer.reload_dataloaders_every_n_epochs
        notes = {
            "over": over,
            "trained": trained,
            "length": None if length == float("inf") else int(length),
            "ranks": max(tracked.ranks for tracked in self._tracked),
            "cycled": list(_cycled(trainer)),
            "set_up_in": set_up_in,
            "reloads": over and 0 < period <= loop.epoch_progress.current.started - set_up_in,
        }
        for tracked, state in zip(self._tracked, states, strict=True):
            state.update(tracked.state_before(0 if over else fetched - trained + _reads_ahead(trainer)))
            if not self._unstarted:
                state[KEY]["finished"] = over
            state[_NOTES] = notes


class _Tracked(LoaderState):
    """What Lightning reads in the place of a training loader. It can give the state of a few reads ago."""

    sampler = None  # The epoch is passed on in `__iter__`, since Lightning may iterate before it says it.

    def __init__(self, loader: SafeDataLoader2[Any], trainer: Any) -> None:
        super().__init__(loader)
        self.ranks = ranks_of(loader)
        self.muted = False  # While Lightning makes an iterator that will be replaced.
        self._trainer = trainer
        self._overfit_seed = (self.state_dict()[KEY]["seed"] or 0) if trainer.overfit_batches else None
        self.empty_reads = 0  # Since the loader ran out.
        self._earlier_passes: list[dict[str, Any]] = []  # Their last states, for a loader that is cycled.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.muted:
            return iter(())
        if self.empty_reads:
            recent = self._earlier_passes[-self._trainer.accumulate_grad_batches :]
            self._earlier_passes, self.empty_reads = [*recent, self.state_dict()], 0
        if self._overfit_seed is not None:
            self.loader.seed(self._overfit_seed)
        self.announce_epoch()
        return _Reading(self, iter(self.loader))

    def announce_epoch(self) -> None:
        self.loader.sampler.set_epoch(self._trainer.current_epoch if self._overfit_seed is None else 0)

    def state_dict(self, include_datapipe: bool = False) -> dict[str, Any]:
        return self.loader.state_dict(include_datapipe)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Lightning calls this for some checkpoints only, so the callback calls `restore` for all."""

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._overfit_seed is None or not state[KEY]["finished"]:
            self.loader.load_state_dict({key: value for key, value in state.items() if key != _NOTES})

    def state_before(self, reads: int) -> dict[str, Any]:
        items = max(reads - self.empty_reads, 0)
        state, earlier = self.state_dict(), list(self._earlier_passes)
        while items > state[KEY]["delivered"] and earlier:
            items -= state[KEY]["delivered"]
            state = copy.deepcopy(earlier.pop())
        state[KEY]["delivered"] = max(state[KEY]["delivered"] - items, 0)
        return state


class _Reading:
    """Not a generator, because Lightning may read on after the end, and those reads count."""

    def __init__(self, tracked: _Tracked, items: Iterator[Any]) -> None:
        self._tracked, self._items = tracked, items

    def __iter__(self) -> _Reading:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._items)
        except StopIteration:
            self._tracked.empty_reads += 1
            raise


def _check_evaluation(loaders: Any, *, raises: bool) -> None:
    for loader in tree_leaves(getattr(loaders, "flattened", loaders)):
        if isinstance(loader, SafeDataLoader2) and (why := why_inexact_evaluation(loader)):
            if raises:
                raise ConfigError(why)
            warn_user(why)


def _settle_counters(loop: dict[str, Any], *, over: bool, repeated: int = 0) -> None:
    """Leave a checkpoint's counters inside an epoch or cleanly after it, `repeated` batches back."""
    for counts in loop["epoch_progress"].values():
        ended = counts["started"] if over else max(counts["started"] - 1, 0)
        counts.update(ready=counts["started"], processed=ended, completed=ended)
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"] = False
    if over:
        batches["current"] = dict.fromkeys(batches["current"], 0)
        batches["total"]["completed"] = batches["total"]["processed"]
    elif repeated:
        for scope in ("current", "total"):
            batches[scope] = dict.fromkeys(batches[scope], batches[scope]["processed"] - repeated)


def _upgrade(loop: dict[str, Any], notes: Mapping[str, Any] | None) -> None:
    """Mend a checkpoint that has its notes at the top, as 0.2.0 wrote them, or that no callback has seen."""
    states = _ours(loop["state_dict"].get("combined_loader", []))
    if not states or _NOTES in states[0]:
        return
    batches = loop["epoch_loop.batch_progress"]
    trained = batches["current"]["processed"]
    if batches["is_last_batch"] and batches["current"]["ready"] == trained:
        _settle_counters(loop, over=True)
        notes = {"over": True}
        for state in states:
            state[KEY]["finished"] = True
    elif notes is None and len(states) == 1 and states[0][KEY]["delivered"] == trained + 1:
        states[0][KEY]["delivered"] = trained  # Lightning had read one batch ahead.
    states[0][_NOTES] = notes or {}


def _ours(states: list[Any]) -> list[dict[str, Any]]:
    return [each for each in states if isinstance(each, dict) and KEY in each]


def _loaded_states(trainer: Any) -> list[Any]:
    """The states that a checkpoint has brought and that no loader has been given yet."""
    return getattr(trainer.fit_loop, "_combined_loader_states_to_load", [])


def _flattened(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _reads_ahead(trainer: Any) -> bool:
    """Without a length, Lightning reads one batch ahead to learn which is the last."""
    reads_itself = "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
    return trainer.num_training_batches == float("inf") and not reads_itself


def _cycled(trainer: Any) -> list[bool]:
    """Which of several loaders have run out and begun again in this epoch. It ends when all have."""
    return getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", [])


def _not_understood(error: Exception) -> str:
    return (
        f"ExactResume does not understand the checkpoint of Lightning {pl.__version__} "
        f"({type(error).__name__}: {error}). It is tested with Lightning 2.6."
    )
