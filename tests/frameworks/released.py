"""Recipes of release 0.1.0, as users pasted them. They have to keep working, so do not edit them."""

import contextlib
import os

import torch.distributed.checkpoint as dcp


def train_accelerated(accelerator, model, optimizer, loader, epochs, folder):
    from accelerate.utils import send_to_device

    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(loader)
    if os.path.exists(folder):
        accelerator.load_state(folder)

    position = loader.state_dict(include_datapipe=False)["safeloader"]
    done, last = position["delivered"], len(loader)
    for _ in range(max(position["epoch"], 0), epochs):
        for step, batch in enumerate(loader, done + 1):
            accelerator.sync_gradients = step % accelerator.gradient_accumulation_steps == 0 or step == last
            with contextlib.nullcontext() if accelerator.sync_gradients else accelerator.no_sync(model):
                accelerator.backward(model(send_to_device(batch, accelerator.device)))
            if accelerator.sync_gradients:
                optimizer.step()
                optimizer.zero_grad()
                accelerator.save_state(folder)  # Only after a step: gradients are not saved.
        done = 0


def save(folder, model, loader, key="loader"):
    dcp.save({"model": model, key: loader}, checkpoint_id=folder)


def load(folder, model, loader, key="loader"):
    dcp.load({"model": model, key: loader}, checkpoint_id=folder)
