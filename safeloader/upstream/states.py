"""The keys and the wrapping of a state that upstream's loader writes."""

from __future__ import annotations

from typing import Any

from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

from torchdata.dataloader2 import dataloader2

PIPE_KEY: str = dataloader2.SERIALIZED_DATAPIPE_KEY_NAME
SERVICE_KEY: str = dataloader2.READING_SERVICE_STATE_KEY_NAME
RANDOMNESS_KEY: str = dataloader2.RANDOMNESS_STATE_KEY_NAME


def unwrapped(pipe: Any) -> Any:
    """Upstream pickles a pipe inside a wrapper."""
    return vars(pipe)["_datapipe"] if isinstance(pipe, _DataPipeSerializationWrapper) else pipe
