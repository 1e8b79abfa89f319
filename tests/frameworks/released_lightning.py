"""The Lightning recipe of release 0.1.0, as users pasted it. It has to keep working, so do not edit it."""

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from safeloader import (
    DistributedReadingService,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
)


class ExactResume(L.Callback):
    def __init__(self, loader):
        self.loader = loader

    def on_save_checkpoint(self, trainer, module, checkpoint):
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        trained = batches["current"]["ready"]
        over = batches["is_last_batch"] or trained == trainer.num_training_batches
        for state in loop["state_dict"].get("combined_loader", []):
            state["safeloader"].update(delivered=trained, finished=over)
        # Leave Lightning's counters either inside the epoch or cleanly after it.
        for epochs in loop["epoch_progress"].values():
            ended = epochs["started"] if over else max(epochs["started"] - 1, 0)
            epochs.update(ready=epochs["started"], processed=ended, completed=ended)
        if over:
            batches.update(is_last_batch=False, current=dict.fromkeys(batches["current"], 0))
            batches["total"]["completed"] = batches["total"]["processed"]

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if trainer.state.fn == "fit":
            for state in checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", []):
                self.loader.load_state_dict(state)


def fit(module, train_pipe, val_pipe, folder, devices=1):
    def service():
        workers = MultiProcessingReadingService(2)
        return SequentialReadingService(DistributedReadingService(), workers) if devices > 1 else workers

    with (
        SafeDataLoader2(train_pipe, reading_service=service()) as loader,
        SafeDataLoader2(val_pipe, reading_service=service(), uneven_ranks="keep") as val_loader,
    ):
        loader.seed(0)
        trainer = L.Trainer(
            max_epochs=3,
            val_check_interval=0.5,
            devices=devices,
            strategy="ddp" if devices > 1 else "auto",
            default_root_dir=folder,
            callbacks=[ExactResume(loader), ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)],
        )
        trainer.fit(module, loader, val_loader, ckpt_path="last")
