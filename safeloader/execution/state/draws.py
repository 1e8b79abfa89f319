"""The states of the global random generators as bytes, which are cheap to compare and to save."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

States = dict[str, bytes]
_WORDS = struct.Struct("625I")
_NUMPY_TAIL = struct.Struct("qqd")
_HEADER = object.__basicsize__  # It holds the reference count, which changes all the time.
_last_read: dict[Callable[[Any], bytes], tuple[bytes, bytes]] = {}


def current() -> States:
    python = vars(random)["_inst"]
    gauss = b"" if python.gauss_next is None else struct.pack("d", python.gauss_next)
    states = {
        "random": _read_if_moved(_python_words, python) + gauss,
        "torch": tensor_bytes(torch.default_generator.get_state()),
    }
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    if numpy and (state := _read_if_moved(_numpy_state, numpy, numpy._bit_generator)):
        states["numpy"] = state
    if torch.cuda.is_initialized():
        states["cuda"] = tensor_bytes(torch.cuda.get_rng_state())
    return states


def _python_words(generator: random.Random) -> bytes:
    return _WORDS.pack(*generator.getstate()[1])


def _numpy_state(generator: Any) -> bytes:
    state = generator.get_state()
    return state[1].tobytes() + _NUMPY_TAIL.pack(*state[2:]) if isinstance(state, tuple) else b""


def _read_if_moved(read: Callable[[Any], bytes], *objects: Any) -> bytes:
    """Asking a generator for its 624 words takes fifty times as long as comparing its memory."""
    memory = _memory_of(objects)
    last_memory, state = _last_read.get(read, (None, b""))
    if memory != last_memory:
        state = read(objects[0])
        # The words have to lie in the objects themselves, and no other thread may have drawn meanwhile.
        if len(memory) >= _WORDS.size and memory == _memory_of(objects):
            _last_read[read] = memory, state
    return state


def _memory_of(objects: tuple[object, ...]) -> bytes:
    return b"".join(
        [ctypes.string_at(id(each) + _HEADER, type(each).__basicsize__ - _HEADER) for each in objects]
    )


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
