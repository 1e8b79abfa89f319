"""All that saves, swaps or seeds a random generator.

The global generators have two forms of state. `global_states` gives each library's own objects, which are the
quickest to swap. `saved_states` gives bytes, which marks hold.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib
import json
import os
import random
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")
GlobalStates = dict[str, Any]  # By the generator's name.
SavedStates = dict[str, bytes]

ON_CPU = ("random", "numpy", "torch")
# A prefetching thread may draw a shuffle's seed at any time. It holds this lock until the seed is recorded.
DRAWING = threading.RLock()
os.register_at_fork(before=DRAWING.acquire, after_in_parent=DRAWING.release, after_in_child=DRAWING.release)

_HOMES = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
_WORDS = struct.Struct("625I")  # Python's Mersenne Twister and its place.
_NUMPY_TAIL = struct.Struct("qqd")  # What follows the words of NumPy's: its place and a spare normal number.
_WATCHED_CALLS = 48  # In each pass. Swapping takes too long to go on with for a stage that has not drawn.
_LONGEST_FILL = 1 << 14  # Inputs that a stage may read into a buffer before those calls begin to count.
_END: Any = object()


def global_generators() -> dict[int, tuple[str, str]]:
    """Where each one lives, by its id. NumPy's counts once it is imported, CUDA's once it is initialised."""
    found = {id(generator_at(*home)): home for home in _HOMES if home[0] in sys.modules}
    return found | {id(each): ("cuda", str(index)) for index, each in enumerate(_cuda_generators())}


def generator_at(module: str, name: str) -> Any:
    if module == "cuda":
        torch.cuda.init()  # A stage holds this generator, so it uses CUDA.
        return torch.cuda.default_generators[int(name)]
    return getattr(importlib.import_module(module), name)


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state of its own."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def state_of(generator: Any) -> bytes:
    """The state of any generator, in the form that docs/state-format.md gives."""
    if isinstance(generator, torch.Generator):
        tensor = generator.get_state()
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    if isinstance(generator, random.Random):
        _, words, spare = random.Random.getstate(generator)
        return _WORDS.pack(*words) + (b"" if spare is None else struct.pack("d", spare))
    is_legacy = hasattr(generator, "get_state")
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    if is_legacy and state["bit_generator"] == "MT19937":
        tail = _NUMPY_TAIL.pack(state["state"]["pos"], state["has_gauss"], state["gauss"])
        return bytes(state["state"]["key"].tobytes()) + tail
    return json.dumps(state, default=lambda array: array.tolist()).encode()


def set_state(generator: Any, data: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        spare = struct.unpack("d", data[_WORDS.size :])[0] if data[_WORDS.size :] else None
        random.Random.setstate(generator, (3, _WORDS.unpack_from(data), spare))
    elif not hasattr(generator, "set_state"):
        generator.bit_generator.state = json.loads(data)
    elif data.startswith(b'{"bit_generator"'):
        generator.set_state(json.loads(data))
    else:
        words = sys.modules["numpy"].frombuffer(data[: -_NUMPY_TAIL.size], "uint32")
        generator.set_state(("MT19937", words, *_NUMPY_TAIL.unpack(data[-_NUMPY_TAIL.size :])))


def reseed(generator: Any, seed: str) -> None:
    number = random.Random(seed).getrandbits(32)
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.seed(number)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """The draw that torch's shufflers make."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def saved_states() -> SavedStates:
    """Those of the global generators. CUDA's is that of the current device."""
    names = ["random", "torch"]
    names += ["numpy"] if hasattr(sys.modules.get("numpy.random.mtrand"), "_rand") else []
    names += ["cuda"] if torch.cuda.is_initialized() else []
    return {name: state_of(_global(name)) for name in names}


def load_states(states: Mapping[str, bytes]) -> None:
    for name, data in states.items():
        if name != "cuda" or torch.cuda.is_initialized():
            set_state(_global(name), data)


def changed_states(states: SavedStates, since: SavedStates) -> SavedStates:
    return {name: data for name, data in states.items() if data != since.get(name)}


def checksums(states: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(data) for name, data in states.items()}


def global_states(names: Iterable[str] = (*ON_CPU, "cuda")) -> GlobalStates:
    """NumPy's is left out until it is imported. CUDA has one for each device, once it is initialised."""
    states: GlobalStates = {}
    for name in names:
        if name == "random":
            states[name] = random.getstate()
        elif name == "torch":
            states[name] = torch.default_generator.get_state()
        elif name == "cuda":
            states[name] = [each.get_state() for each in _cuda_generators()]
        elif numpy := sys.modules.get("numpy.random"):
            state = states[name] = numpy.get_state(legacy=False)
            if state["bit_generator"] == "MT19937":  # NumPy loads a list twenty times as fast as an array.
                state["state"]["key"] = state["state"]["key"].tolist()
    return states


def moved_since(before: GlobalStates) -> set[str]:
    """The names of those in `before` whose state has changed."""
    return {name for name, now in global_states(before).items() if _has_moved(name, now, before[name])}


def drawn_since(before: GlobalStates) -> bool:
    """`before` holds all the generators. If NumPy's has been imported since, it may have been drawn from."""
    return bool(moved_since(before)) or ("numpy" not in before and "numpy.random" in sys.modules)


def restore_global_states(states: GlobalStates) -> None:
    for name, state in states.items():
        if name == "random":
            random.setstate(state)
        elif name == "torch":
            torch.default_generator.set_state(state)
        elif name == "numpy":
            sys.modules["numpy.random"].set_state(state)
        else:
            for index, generator in enumerate(_cuda_generators()):
                if state:
                    generator.set_state(state[index])
                else:  # CUDA has been initialised since, at the start of its seed's sequence.
                    generator.set_offset(0)


@contextmanager
def generators_untouched() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        restore_global_states(states)


def seeded_states(seed: str) -> GlobalStates:
    """States for the generators on the CPU that follow from `seed`. The generators are not touched."""
    numbers, numpy = random.Random(seed), sys.modules.get("numpy.random")
    states: GlobalStates = {
        "random": random.Random(numbers.getrandbits(64)).getstate(),
        "torch": torch.Generator().manual_seed(numbers.getrandbits(63)).get_state(),
    }
    if numpy:
        states["numpy"] = numpy.RandomState(numbers.getrandbits(32)).get_state(legacy=False)
    return states


class StageGenerators:
    """The states of the global generators while stages run in the main process, as a worker has its own.

    The script's states are no use to the stages: they differ between tensor-parallel peers.
    """

    def __init__(self, seed: str) -> None:
        self._states = seeded_states(seed)
        self._in_use = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._in_use:
            yield
            return
        scripts = global_states(ON_CPU)  # CUDA's stay the script's.
        try:
            self._in_use = True
            restore_global_states(self._states)
            yield
        finally:
            self._states, self._in_use = global_states(ON_CPU), False
            restore_global_states(scripts)


class SharedGenerators:
    """The states that the generators of Python, NumPy and torch have while one stage's code runs.

    The stream's own states are put back after each call, so all other code draws what it would have drawn.
    """

    def __init__(self) -> None:
        self._pass_seed = self._seed = 0
        self._calls_left = 0
        self._drawn: set[str] = set()  # The generators that the stage has used in this pass.
        self._shared: GlobalStates = {}  # Empty until the first call after a seed.
        self._own: GlobalStates | None = None  # While the shared ones are in use.
        self._thread = 0  # The one that uses them.

    @property
    def is_needed(self) -> bool:
        return bool(self._calls_left or self._drawn)

    @property
    def has_drawn(self) -> bool:
        return bool(self._drawn)

    def begin_pass(self, seed: int) -> None:
        self._pass_seed, self._calls_left, self._drawn = seed, _WATCHED_CALLS, set()
        self.reseed(seed)

    def begin_item(self, number: int) -> None:
        """Make the draws for one input item depend only on its number, so that a resume can start there."""
        if self.is_needed:
            self.reseed(derived_seed(self._pass_seed, number))

    def reseed(self, seed: int) -> None:
        self._seed, self._shared = seed, {}

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._enter()
        try:
            return function(*arguments)
        finally:
            self._leave()

    def inside(self, items: Iterator[T]) -> Iterator[T]:
        """`items`, each of which is made under the shared generators."""
        while self.is_needed:
            if (item := self.call(next, items, _END)) is _END:
                return
            yield item
        yield from items

    def outside(self, items: Iterator[T]) -> Iterator[T]:
        """The stage's input, which is read under the stream's own generators."""
        filled = 0
        while self.is_needed:
            if self._own is None or self._thread != threading.get_ident():
                item = next(items, _END)
            else:
                filled += 1
                has_yielded = self._calls_left < _WATCHED_CALLS - 1  # The first call opened the stage.
                self._leave(counts=has_yielded or filled > _LONGEST_FILL)
                try:
                    item = next(items, _END)
                finally:
                    self._enter()
            if item is _END:
                return
            yield item
        yield from items

    def release(self) -> bool:
        """Stop sharing, from inside a call. True if a generator has been used in that call.

        Such a generator stays as it is, because the stage may have given it a seed.
        """
        own, self._own = self._own or {}, None
        used = moved_since({name: self._shared[name] for name in own})
        restore_global_states({name: own[name] for name in own.keys() - used})
        self._calls_left, self._drawn = 0, set()
        return bool(used)

    def state_dict(self) -> tuple[Any, ...]:
        drawn = sorted(self._drawn)
        states = {name: self._shared[name] for name in drawn if name in self._shared}
        return self._pass_seed, self._seed, self._calls_left, drawn, states

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        self._pass_seed, self._seed, self._calls_left, drawn, states = state
        self._drawn, self._shared = set(drawn), dict(states)

    def _enter(self) -> None:
        if not self.is_needed:
            return
        self._thread = threading.get_ident()
        self._own = global_states(ON_CPU if self._calls_left else self._drawn)
        restore_global_states({name: self._shared[name] for name in self._own if name in self._shared})
        if fresh := self._own.keys() - self._shared.keys():
            for name in fresh:
                _seed_global(name, self._seed)
            self._shared |= global_states(fresh)

    def _leave(self, *, counts: bool = True) -> None:
        own, self._own = self._own, None
        if own is None:
            return
        try:
            if self._calls_left:
                self._calls_left -= counts
                self._drawn |= moved_since({name: self._shared[name] for name in own.keys() - self._drawn})
            self._shared |= global_states(self._drawn)
        finally:
            restore_global_states(own)


def derived_seed(*parts: object) -> int:
    """A seed of 62 bits that depends on all the numbers or strings."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little") >> 2


def _seed_global(name: str, seed: int) -> None:
    if name == "random":
        random.seed(seed)
    elif name == "torch":
        torch.default_generator.manual_seed(seed)
    else:
        sys.modules["numpy.random"].seed(seed % 2**32)


def _global(name: str) -> Any:
    if name == "cuda":
        return _cuda_generators()[torch.cuda.current_device()]
    return generator_at(*_HOMES[ON_CPU.index(name)])


def _has_moved(name: str, now: Any, before: Any) -> bool:
    if name != "cuda":
        return not _same(now, before)
    if before:
        return not all(map(torch.equal, now, before))
    return any(each.get_offset() for each in _cuda_generators())


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    equal = torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _cuda_generators() -> tuple[torch.Generator, ...]:
    """Empty unless the program has initialised CUDA, which would keep forked workers from using it."""
    return tuple(torch.cuda.default_generators) if torch.cuda.is_initialized() else ()
