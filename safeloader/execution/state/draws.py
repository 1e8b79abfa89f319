"""The states of the global random generators as bytes, which are cheap to compare and to save."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
import zlib
from collections.abc import Mapping

import torch

States = dict[str, bytes]
_WORDS = struct.Struct("625I")
_NUMPY_TAIL = struct.Struct("qqd")


def current() -> States:
    _, words, gauss = random.getstate()
    states = {
        "random": _WORDS.pack(*words) + (b"" if gauss is None else struct.pack("d", gauss)),
        "torch": tensor_bytes(torch.default_generator.get_state()),
    }
    if (numpy := sys.modules.get("numpy.random")) and isinstance(state := numpy.get_state(), tuple):
        states["numpy"] = state[1].tobytes() + _NUMPY_TAIL.pack(*state[2:])
    if torch.cuda.is_initialized():
        states["cuda"] = tensor_bytes(torch.cuda.get_rng_state())
    return states


def restore(states: Mapping[str, bytes]) -> None:
    for name, data in states.items():
        if name == "random":
            gauss = struct.unpack("d", data[2500:])[0] if data[2500:] else None
            random.setstate((3, _WORDS.unpack_from(data), gauss))
        elif name == "numpy":
            import numpy

            key = numpy.frombuffer(data[: -_NUMPY_TAIL.size], numpy.uint32)
            place, has_gauss, gauss = _NUMPY_TAIL.unpack(data[-_NUMPY_TAIL.size :])
            numpy.random.set_state(("MT19937", key, place, has_gauss, gauss))
        elif name == "torch":
            torch.default_generator.set_state(byte_tensor(data))
        elif torch.cuda.is_initialized():
            torch.cuda.set_rng_state(byte_tensor(data))


def digests(states: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(data) for name, data in states.items()}


def changed(states: States, since: States) -> States:
    return {name: data for name, data in states.items() if data != since.get(name)}


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
