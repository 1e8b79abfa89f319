"""Hugging Face's `Trainer`, for loaders."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size, gather_object, recursively_apply
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from safeloader.datasets.indexed import Batches, Indices, SamplerIndices
from safeloader.datasets.order import Order
from safeloader.errors import ConfigError, StateError
from safeloader.graph.spec import Role
from safeloader.integrations.position import (
    KEY,
    LoaderState,
    plan_of,
    ranks_of,
    resumed_length,
    why_inexact_evaluation,
)
from safeloader.loader import SafeDataLoader2
from safeloader.sources.pack import Packer
from safeloader.upstream.stages import is_shuffling

__all__ = ["Trainer"]

STATE_FILE = "safeloader.pt"
_EXTENDED = (
    "_init_training_state",
    "_run_epoch",
    "_load_rng_state",
    "_save_rng_state",
    "get_batch_samples",
    "get_resumed_dataloader",
)


@dataclass
class _Progress:
    """Where training is in its epochs."""

    epoch: int = 0
    batches: int = 0  # Taken in this epoch, by each rank.
    length: int | None = None  # Of this epoch.
    steps: int = 0  # Of the optimizer, in the whole run.


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that also takes a `SafeDataLoader2` wherever it takes a dataset.

    The loader's items are the batches: dicts, or lists of samples for the `data_collator`. Each checkpoint
    holds the loader's position, and `resume_from_checkpoint` goes on with the next batch.
    """

    _batches: _Batches | None = None
    _resumed: _Progress | None = None
    _checkpoint: str | None = None
    _restored_rng = False
    _step_began = (-1, 0)  # The optimizer step whose batches were fetched last, and the batches before them.
    _evaluated: _EvaluationBatches | None = None

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, SafeDataLoader2):
            self._batches = None
            return super().get_train_dataloader()
        if missing := [name for name in _EXTENDED if not hasattr(transformers.Trainer, name)]:
            raise ConfigError(
                f"safeloader's Trainer does not understand the training loop of transformers "
                f"{transformers.__version__}, which has no {missing[0]}. It is tested with transformers 5.27."
            )
        packs = any(isinstance(stage.pipe, Packer) for stage in plan_of(self.train_dataset).graph.stages)
        if packs and self.args.use_cache:
            raise ConfigError(
                "With use_cache=True, the documents in a row of pack would attend to each other. Leave it "
                "out of the TrainingArguments."
            )
        return _Batches(self.train_dataset, self.data_collator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        named = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        loader = self.eval_dataset if named is None else named
        if not isinstance(loader, SafeDataLoader2):
            return super().get_eval_dataloader(eval_dataset)
        return _EvaluationBatches(loader, self.data_collator, self.accelerator)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, SafeDataLoader2):
            return super().get_test_dataloader(test_dataset)
        if why := _why_out_of_order(test_dataset, self.accelerator.num_processes):
            raise ConfigError(
                f"predict would not return one row for each sample in the dataset's order, because {why}. "
                "Use from_dataset(dataset, batch_size=n) over a map-style dataset, followed only by map and "
                'collate. On several ranks, add a DistributedReadingService and uneven_ranks="keep".'
            )
        return _EvaluationBatches(test_dataset, self.data_collator, self.accelerator)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        if self.args.batch_eval_metrics:
            raise ConfigError("batch_eval_metrics does not work with a SafeDataLoader2. Turn it off.")
        # Each rank's loss is weighted by its own batch, which may be smaller than the others' or missing.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        self._evaluated, self.gather_function = dataloader, dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self._evaluated, self.gather_function = None, self.accelerator.gather_for_metrics
            self.args.average_tokens_across_devices = averages
        return output._replace(num_samples=dataloader.samples)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        result = super().prediction_step(*arguments, **options)
        if self._evaluated is not None:
            self._evaluated.loss_comes_next = result[0] is not None
        return result

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._checkpoint, self._resumed, self._restored_rng = (
            options.get("resume_from_checkpoint"),
            None,
            False,
        )
        return super()._inner_training_loop(*arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if args.eval_strategy != "no":  # Refuse now, and not after hours of training.
            named = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
            for each in named.values():
                if isinstance(each, SafeDataLoader2):
                    _check_delivers_all(each)
        if not isinstance(dataloader, _Batches):
            return values
        self._batches, self._ranks = dataloader, ranks_of(dataloader.loader)
        self.callback_handler.callbacks = [
            _JitCheckpointAfterStep(each) if type(each) is JITCheckpointCallback else each
            for each in self.callback_handler.callbacks
        ]
        if self._checkpoint is None or args.ignore_data_skip:
            if args.data_seed is not None:
                dataloader.loader.seed(args.data_seed)
            return values
        resumed = self._resumed = self._load_position(self._checkpoint, dataloader.loader)
        epochs, per_epoch, *counts, max_steps = values
        if _length_of(dataloader) is not None:
            # Earlier epochs may have had other lengths, on other ranks, so count from here.
            left = per_epoch
            if resumed.length is not None:
                left = math.ceil((resumed.length - resumed.batches) / args.gradient_accumulation_steps)
            if args.max_steps > 0:
                epochs = resumed.epoch + 1 + math.ceil((max_steps - resumed.steps - left) / per_epoch)
            else:
                max_steps += resumed.steps + left - (resumed.epoch + 1) * per_epoch
        return epochs, per_epoch, *counts, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        guessed = super()._init_training_state(*arguments, **options)
        return (self._resumed.epoch, self._resumed.batches) if self._resumed else guessed

    def _run_epoch(self, **options: Any) -> Any:
        resumed, self._resumed = self._resumed, None
        if self._batches is not None:
            progress = resumed or _Progress(options["epoch"])
            if progress.length is None:
                progress.length = _length_of(self._batches)
            else:
                steps = math.ceil(progress.length / self.args.gradient_accumulation_steps)
                options.update(steps_in_epoch=progress.length, num_update_steps_per_epoch=steps)
            self._batches.progress, self._step_began = progress, (-1, 0)
        return super()._run_epoch(**options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        # The stock loop restores them after it has fetched a batch, whose stages may have drawn from them.
        self._load_rng_state(self._checkpoint)
        self._restored_rng = True
        return dataloader

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if self._batches is not None:
            self._step_began = self.state.global_step, self._batches.progress.batches
        return super().get_batch_samples(*arguments, **options)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._restored_rng:
            super()._load_rng_state(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._batches is None:
            return
        state, progress = LoaderState(self._batches.loader).state_dict(), self._batches.progress
        step, trained = self._step_began
        if step == self.state.global_step and progress.batches > trained:
            # A callback saves inside a step. Gradients are not saved, so its batches have to come again.
            state[KEY]["delivered"] -= progress.batches - trained
            state[KEY]["finished"], progress = False, replace(progress, batches=trained)
        if state[KEY]["finished"] or progress.batches == progress.length or self.control.should_epoch_stop:
            state[KEY]["finished"], progress = True, _Progress(progress.epoch + 1)
        if self.args.should_save:
            saved = {**vars(progress), "steps": self.state.global_step}
            content = {"loader": state, "progress": saved, "ranks": self._ranks}
            torch.save(content, os.path.join(output_dir, STATE_FILE))

    def _load_position(self, folder: str, loader: SafeDataLoader2[Any]) -> _Progress:
        path = os.path.join(folder, STATE_FILE)
        if not os.path.isfile(path):
            raise StateError(
                f"{folder} has no {STATE_FILE}, so the loader's position is unknown: it was saved by another "
                "Trainer, or with save_only_model. To go on with a new epoch, set ignore_data_skip=True."
            )
        content = torch.load(path, weights_only=True)
        loader.load_state_dict(content["loader"])
        progress = _Progress(**content["progress"])
        if progress.length is not None:
            progress.length = resumed_length(progress.batches, progress.length, content["ranks"], self._ranks)
        return progress


class _JitCheckpointAfterStep(JITCheckpointCallback):  # type: ignore[misc]
    """Writes the checkpoint that SIGTERM asks for after a whole optimizer step, the same on every rank."""

    def __init__(self, stock: JITCheckpointCallback) -> None:
        self.trainer, self.jit_manager = stock.trainer, stock.jit_manager

    def on_step_begin(self, *arguments: Any, **options: Any) -> None:
        """The stock callback also saves here and before the optimizer's step, when the step is half done."""

    on_pre_optimizer_step = on_step_begin

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        manager, accelerator = self.jit_manager, self.trainer.accelerator
        requested = torch.tensor([int(manager.is_checkpoint_requested)], device=accelerator.device)
        if accelerator.gather(requested).any():  # The signal reaches each rank at another moment.
            manager.is_checkpoint_requested = True
            super().on_step_end(*arguments, **options)

    on_epoch_end = on_step_end


class _Batches:
    """A loader's items as the model's arguments."""

    def __init__(self, loader: SafeDataLoader2[Any], collator: Any) -> None:
        self.loader = loader
        self.progress = _Progress()
        self._collator = collator

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for item in self.loader:
            batch = self._collator(list(item)) if isinstance(item, list) else item
            if not isinstance(batch, Mapping):
                raise ConfigError(
                    f"The Trainer needs each batch as a dict of the model's arguments, not a "
                    f"{type(batch).__name__}. Make dicts of the samples, and end the pipe with .batch(n)."
                )
            self.progress.batches += 1
            yield batch


class _EvaluationBatches(_Batches):
    """The same for ranks that gather results at each step, though their batches differ in size and number."""

    def __init__(self, loader: SafeDataLoader2[Any], collator: Any, accelerator: Any) -> None:
        _check_delivers_all(loader)
        super().__init__(loader, collator)
        self.samples = 0
        self.loss_comes_next = False
        self._accelerator = accelerator
        self._sizes: list[int] = []  # Of this step's batch on each rank.

    def __iter__(self) -> Iterator[Any]:
        batches, last = super().__iter__(), None
        self.samples = 0
        while True:
            batch = next(batches, None)
            size = torch.tensor([0 if batch is None else _size_of(batch)], device=self._accelerator.device)
            self._sizes = self._accelerator.gather(size).tolist()
            if not any(self._sizes):
                return
            # A rank that has run out keeps step with a batch whose results are thrown away.
            last = last if batch is None else batch
            if not self.samples and not all(self._sizes):
                offered = gather_object([last])
                last = next(each for each in (last, *offered) if each is not None)
            self.samples += sum(self._sizes)
            yield last

    def gather(self, tensors: Any) -> Any:
        if self.loss_comes_next:  # It comes once for each sample of the batch size in the arguments.
            self.loss_comes_next, tensors = False, tensors[:1].repeat(max(self._sizes))
        return recursively_apply(self._gather_rows, tensors)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = max(self._sizes)
        if len(self._sizes) == 1 or not tensor.ndim:
            return self._accelerator.gather(tensor)  # type: ignore[no-any-return]
        padded = tensor.new_zeros(rows, *tensor.shape[1:])
        padded[: len(tensor)] = tensor[:rows]
        parts = self._accelerator.gather(padded).split(rows)
        return torch.cat([part[:size] for part, size in zip(parts, self._sizes, strict=True)])


def _check_delivers_all(loader: SafeDataLoader2[Any]) -> None:
    if why := why_inexact_evaluation(loader):
        raise ConfigError(why)


def _why_out_of_order(loader: SafeDataLoader2[Any], ranks: int) -> str | None:
    """Rows are gathered from each rank in turn, and a rank takes a batch from each of its workers in turn."""
    plan = plan_of(loader)
    topology, sharding = plan.topology, plan.sharding
    for stage in plan.graph.stages:
        if isinstance(stage.pipe, SamplerIndices):
            return "a sampler chooses the order"
        if isinstance(stage.pipe, Packer):
            return "pack puts several samples in one row"
        shuffles = stage.spec.self_seeding and is_shuffling(stage.pipe)
        if shuffles or (isinstance(stage.pipe, Order) and stage.pipe.shuffles):
            return "the pipe shuffles"
    if loader._options.max_skipped:
        return "max_skipped may leave samples out"
    if ranks_of(loader) != ranks:
        return f"the loader does not divide the data among the Trainer's {ranks} ranks"
    if topology.replicas == 1:
        return None

    # The order is kept if whole batches are dealt in that same turn, and each stays one item from there on.
    step = plan.flow.output
    while step.inputs and (step.is_a(Indices, Batches) or (step.role.one_for_one and not step.opaque)):
        step = step.inputs[0]
    if step.role is Role.SHARD and not step.opaque and list(sharding.divides) == [step]:
        turns = [divmod(turn, topology.ranks) for turn in range(topology.replicas)]
        shares = [sharding.shard_of(step, rank, worker) for worker, rank in turns]
        if shares == [(len(turns), turn) for turn in range(len(turns))]:
            return None
    return f"the batches of its {topology.replicas} workers and ranks do not follow on from each other"


def _size_of(batch: Mapping[str, Any]) -> int:
    tensors = [each for each in batch.values() if isinstance(each, torch.Tensor) and each.ndim]
    return int(find_batch_size(tensors or batch))


def _length_of(batches: _Batches) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None
