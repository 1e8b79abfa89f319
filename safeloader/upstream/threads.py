"""The settings that torch keeps for each thread, for a thread that works on another's behalf."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable

import torch


def with_callers_settings(work: Callable[[], None]) -> Callable[[], None]:
    """`work`, to be run in another thread under this one's grad mode, autocast, default device and stream."""
    variables = contextvars.copy_context()
    modes = torch.overrides._get_current_function_mode_stack()  # `torch.device(...)` is one of them.
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        each: torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
    }
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> None:
        with contextlib.ExitStack() as stack:
            if stream is not None:
                torch.cuda.set_stream(stream)  # It sets the device too.
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            for mode in modes:
                torch.overrides._push_mode(mode)
                stack.callback(torch.overrides._pop_mode)
            variables.run(work)

    return run
