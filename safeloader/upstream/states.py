"""The keys and the wrapping of a state that upstream's loader writes."""

from __future__ import annotations

import io
import pickle
from typing import Any

from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

from torchdata.dataloader2 import dataloader2

PIPE_KEY: str = dataloader2.SERIALIZED_DATAPIPE_KEY_NAME
SERVICE_KEY: str = dataloader2.READING_SERVICE_STATE_KEY_NAME
RANDOMNESS_KEY: str = dataloader2.RANDOMNESS_STATE_KEY_NAME


def loads_with(data: bytes, *classes: type) -> Any:
    """Unpickle data that may name these classes and nothing else, so that it cannot run code."""
    # Subclasses, since a pickle can also set attributes on a class that it names.
    allowed = {(cls.__module__, cls.__name__): type(cls.__name__, (cls,), {}) for cls in classes}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in allowed:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}")
            return allowed[module, name]

    return Unpickler(io.BytesIO(data)).load()


def unwrapped(pipe: Any) -> Any:
    """Upstream pickles a pipe inside a wrapper."""
    return vars(pipe)["_datapipe"] if isinstance(pipe, _DataPipeSerializationWrapper) else pipe
