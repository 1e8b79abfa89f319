"""Exact resumes under PyTorch Lightning."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from safeloader.errors import StateError, warn_user
from safeloader.integrations.position import KEY, LoaderState, ranks_of, resumed_length
from safeloader.loader import SafeDataLoader2

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    try:
        import lightning.pytorch as pl
    except ImportError:
        import pytorch_lightning as pl

__all__ = ["ExactResume"]

_NOT_UNDERSTOOD = (AttributeError, KeyError, TypeError)


class ExactResume(pl.Callback):  # type: ignore[misc]
    """Makes `trainer.fit(ckpt_path=...)` go on with the batch after the last one that was trained on.

        trainer = Trainer(callbacks=[ExactResume()])

    It serves every `SafeDataLoader2` among the training loaders, and finds them itself. Passing them, as
    to the callback that this one replaces, is allowed and changes nothing.
    """

    def __init__(self, *loaders: object) -> None:
        self._tracked: list[_Tracked] = []
        self._states: deque[Mapping[str, Any]] = deque()  # For loaders that Lightning has yet to ask for.
        self._saved: Mapping[str, Any] = {}  # What this callback added to the loaded checkpoint.
        self._loaded_epoch: int | None = None  # Until Lightning has restored its own counters.
        self._reads_ahead = False
        self._length: int | None = None  # Of an epoch that was resumed on other ranks.
        self._usual: tuple[Any, Any] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._tracked, self._saved, self._loaded_epoch = [], {}, None
        self._states.clear()
        strategy = trainer.strategy
        inner = getattr(strategy.process_dataloader, "inner", strategy.process_dataloader)
        strategy.process_dataloader = _Processor(inner, self, trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if isinstance(vars(trainer.strategy).get("process_dataloader"), _Processor):
            trainer.strategy.process_dataloader = trainer.strategy.process_dataloader.inner

    def track(self, trainer: Any, loader: SafeDataLoader2[Any]) -> _Tracked:
        """Lightning is about to read `loader` for training."""
        if any(each.was_iterated for each in self._tracked):  # It is reloading its loaders.
            self._tracked = []
        tracked = _Tracked(loader, lambda: self._epoch(trainer), repeats=trainer.overfit_batches > 0)
        self._tracked.append(tracked)
        if self._states:
            tracked.restore(self._states.popleft())
        return tracked

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        saved, self._saved, self._loaded_epoch = self._saved, {}, None
        if self._states:
            raise StateError(
                f"The checkpoint has states for {len(self._tracked) + len(self._states)} SafeDataLoader2 "
                f"loaders, and this run trains on {len(self._tracked)}. Pass the same training loaders."
            )
        if not self._tracked:
            warn_user("ExactResume has nothing to do: none of the training loaders is a SafeDataLoader2.")
            return
        try:
            self._note_reading_ahead(trainer)
            if saved and not saved["over"]:
                self._continue_epoch(trainer, saved)
        except _NOT_UNDERSTOOD as error:
            raise StateError(_not_understood("training loop", error)) from error

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._note_reading_ahead(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._length = None

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._usual:
            (trainer.fit_loop.max_batches, trainer.val_check_batch), self._usual = self._usual, None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        try:
            self._complete(trainer, checkpoint)
        except _NOT_UNDERSTOOD as error:  # The weights are still worth saving.
            warn_user(f"{_not_understood('checkpoint', error)} A resume from this one may not be exact.")

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        try:
            loop = checkpoint["loops"]["fit_loop"]
            self._states = deque(_states_in(loop))
            self._loaded_epoch = loop["epoch_progress"]["current"]["processed"]
            has_trained = loop["epoch_loop.batch_progress"]["total"]["processed"] > 0
        except _NOT_UNDERSTOOD as error:
            raise StateError(_not_understood("checkpoint", error)) from error
        self._saved = checkpoint.get(KEY, {})
        if has_trained and not self._states:
            warn_user(
                "The checkpoint has no state of a SafeDataLoader2, so the data starts from its beginning."
            )
        if self._saved.get("over") and trainer.reload_dataloaders_every_n_epochs:
            warn_user(
                "With reload_dataloaders_every_n_epochs, ExactResume cannot tell whether the next epoch has "
                "a new loader. It continues the saved one, so that epoch's order may differ from an unbroken "
                "run's."
            )
        if self._tracked and self._states:  # The strategy loads checkpoints only after it has set up.
            for tracked in self._tracked[: len(self._states)]:
                tracked.restore(self._states.popleft())
            iter(trainer.fit_loop._data_fetcher)

    def _epoch(self, trainer: Any) -> int:
        return int(trainer.current_epoch) if self._loaded_epoch is None else self._loaded_epoch

    def _note_reading_ahead(self, trainer: Any) -> None:
        """Without a length, Lightning reads one batch ahead to learn which is the last."""
        fetcher = trainer.fit_loop._data_fetcher
        self._reads_ahead = fetcher.length is None and hasattr(fetcher, "batches")

    def _complete(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Make the loaders' positions and Lightning's counters agree, inside an epoch or cleanly after it."""
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        fetched, trained = batches["current"]["ready"], batches["current"]["processed"]
        epochs = [(counts, counts["started"]) for counts in loop["epoch_progress"].values()]
        if not self._tracked or trainer.state.fn not in ("fit", None):
            return
        states = _states_in(loop)
        if len(states) != len(self._tracked):
            raise KeyError("combined_loader")
        length = trainer.num_training_batches if self._length is None else self._length
        over = fetched == trained and (batches["is_last_batch"] or trained == length)
        for tracked, state in zip(self._tracked, states, strict=True):
            tracked.step_back(state, 0 if over else fetched - trained + self._reads_ahead)
            state[KEY]["finished"] = over
        for counts, started in epochs:
            ended = started if over else max(started - 1, 0)
            counts.update(ready=started, processed=ended, completed=ended)
        batches["is_last_batch"] = False
        if over:
            batches["current"] = dict.fromkeys(batches["current"], 0)
            batches["total"]["completed"] = batches["total"]["processed"]
        checkpoint[KEY] = {
            "over": over,
            "trained": trained,
            "length": None if length == float("inf") else int(length),
            "ranks": max(tracked.ranks for tracked in self._tracked),
            "cycled": list(_cycled(trainer)),
        }

    def _continue_epoch(self, trainer: Any, saved: Mapping[str, Any]) -> None:
        cycled = _cycled(trainer)
        for index, had_ended in enumerate(saved["cycled"][: len(cycled)]):
            cycled[index] |= had_ended
        loop, limit = trainer.fit_loop, trainer.limit_train_batches
        if saved["length"] is None or loop.max_batches == float("inf"):
            return
        ranks = max(tracked.ranks for tracked in self._tracked)
        length = resumed_length(saved["trained"], saved["length"], saved["ranks"], ranks)
        if isinstance(limit, int):
            length = limit if saved["length"] == limit else min(length, limit)
        if length != loop.max_batches:
            self._length, self._usual = length, (loop.max_batches, trainer.val_check_batch)
            if trainer.val_check_batch == loop.max_batches:
                trainer.val_check_batch = max(length, 1)
            loop.max_batches = loop._data_fetcher.length = length


class _Processor:
    """The strategy's `process_dataloader`, the one hook between a loader's arrival and its first batch."""

    def __init__(self, inner: Any, callback: ExactResume, trainer: Any) -> None:
        self.inner, self._callback, self._trainer = inner, callback, trainer

    def __call__(self, dataloader: Any) -> Any:
        loader = dataloader.loader if isinstance(dataloader, _Tracked) else dataloader
        if isinstance(loader, SafeDataLoader2) and self._trainer.training:
            dataloader = self._callback.track(self._trainer, loader)
        return self.inner(dataloader)


class _Tracked(LoaderState):
    """What Lightning reads in the place of a training loader. It notes how the last reads ended."""

    sampler = None  # The epoch is passed on in `__iter__`, since Lightning may iterate before it says it.

    def __init__(self, loader: SafeDataLoader2[Any], epoch: Any, *, repeats: bool) -> None:
        super().__init__(loader)
        self.ranks = ranks_of(loader)
        self.was_iterated = False
        self._epoch_of_trainer = epoch
        self._seed = (self.state_dict()[KEY]["seed"] or 0) if repeats else None
        self._restored = False
        self._gave: deque[bool] = deque(maxlen=2)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        if self._gave and not self._gave[-1]:  # A loader that is cycled is read twice for one batch.
            self._gave.pop()
        if self._seed is not None:
            self.loader.seed(self._seed)
        self.loader.sampler.set_epoch(self._epoch_of_trainer() if self._seed is None else 0)
        return _Reading(iter(self.loader), self._gave)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._restored = True
        if self._seed is None or not state[KEY]["finished"]:
            self.loader.load_state_dict(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Lightning calls this for some checkpoints only, so `restore` has been called for all."""
        if not self._restored:
            self.restore(state_dict)

    def step_back(self, state: dict[str, Any], reads: int) -> None:
        untrained = sum(list(self._gave)[-reads:]) if reads else 0
        if untrained > state[KEY]["delivered"]:
            warn_user(
                "This checkpoint is from inside a step. A resume from it misses one batch of a cycled loader."
            )
        state[KEY]["delivered"] = max(state[KEY]["delivered"] - untrained, 0)


class _Reading:
    def __init__(self, items: Iterator[Any], gave: deque[bool]) -> None:
        self._items, self._gave = items, gave

    def __iter__(self) -> _Reading:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._gave.append(False)
            raise
        self._gave.append(True)
        return item


def _states_in(loop: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [each for each in loop["state_dict"].get("combined_loader", []) if KEY in each]


def _cycled(trainer: Any) -> list[bool]:
    """Which of several loaders have run out and begun again in this epoch. It ends when all have."""
    return getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", [])


def _not_understood(what: str, error: Exception) -> str:
    return (
        f"ExactResume does not understand the {what} of Lightning {pl.__version__} "
        f"({type(error).__name__}: {error}). It is tested with Lightning 2.6."
    )
