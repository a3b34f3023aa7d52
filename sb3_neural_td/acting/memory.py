"""
What a policy keeps between its calls, found by following its attributes, its closure and the globals that it names.

Episodes run side by side, so a controller that remembers its last observation needs a memory for each of them. And a
seed must reach the generators that a policy keeps for itself.
"""

import functools
import io
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from sb3_neural_td.data.envs import ENVS

#: Packages whose objects change (caches, loggers, modes) without changing what a policy does
LIBRARIES = sys.stdlib_module_names | {
    *("numpy", "scipy", "pandas", "sklearn", "torch", "jax", "jaxlib", "flax", "numba", "onnxruntime", "tqdm"),
    *("gymnasium", "stable_baselines3", "sb3_contrib", "sbx", "sb3_neural_td"),
}
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, th.Generator, gym.Space)
#: The nearest objects that are followed, and the nearest places that are watched
MAX_OBJECTS = 5000
MAX_PLACES = 256
#: A container or an array with more entries is taken to be a constant table
MAX_ITEMS = 10_000
MAX_NUMBERS = 2**16
#: Tensors of these types are read through a NumPy view, which is faster than a copy
SHARED_WITH_NUMPY = (th.float32, th.float64, th.int64, th.bool)

type Contents = list[Any] | bytes


@dataclass(eq=False)
class Place:
    """
    Somewhere that a policy can write to.

    :param initial: What it held at first
    :param latest: What the policy last left there
    :param is_shared: Whether something else writes there, such as the env. It is then left alone.
    """

    holder: object
    read: Callable[[], Contents]
    write: Callable[[Any], object]
    initial: Contents
    latest: Contents
    is_shared: bool = False

    def has_changed(self) -> bool:
        now = self.read()
        if isinstance(now, bytes):
            return now != self.latest
        return len(now) != len(self.latest) or not all(map(operator.is_, now, self.latest, strict=True))


class Memory:
    """The state of a policy, as it is when this object is made."""

    def __init__(self, policy: object) -> None:
        reached = list(_reach(policy))
        own = [item for item, is_own in reached if is_own]
        self.generators = [item for item, _ in reached if isinstance(item, GENERATORS)]
        #: Whether the policy can look into an env, and so may know more than its observation
        self.sees_env = any(isinstance(item, ENVS) for item in own)
        #: Whether it holds an iterator, whose state can be neither watched nor copied
        self.is_sealed = any(isinstance(item, Iterator) and not isinstance(item, io.IOBase) for item in own)
        #: The places that the policy has written to, and the others
        self.written: list[Place] = []
        self._unwritten = [place for place in map(_place, own) if place is not None][:MAX_PLACES]

    def discover(self) -> bool:
        """Whether the policy has written to a new place since the last call."""
        found = [place for place in self._unwritten if not place.is_shared and place.has_changed()]
        if found:
            self.written += found
            self._unwritten = [place for place in self._unwritten if place not in found]
        return bool(found)

    def release_shared(self) -> None:
        """Before the policy's turn: what has changed since its last one is not its memory, but a view of the world."""
        for place in (*self.written, *self._unwritten):
            if not place.is_shared and place.has_changed():
                place.is_shared = True
                self.sees_env = True

    def save(self) -> list[Contents]:
        for place in self.written:
            place.latest = place.read()
        return [place.latest for place in self.written]

    def load(self, saved: list[Contents]) -> None:
        """Go back to what ``save`` gave. Places discovered since then go back to the start, so ``[]`` forgets all."""
        for index, place in enumerate(self.written):
            if not place.is_shared:
                place.write(saved[index] if index < len(saved) else place.initial)

    def appended(self, saved: list[Contents]) -> Iterator[tuple[list[object], list[object]]]:
        """Each list that has grown since ``load(saved)``, and its new items."""
        for index, place in enumerate(self.written):
            if isinstance(place.holder, list) and not place.is_shared:
                before = saved[index] if index < len(saved) else place.initial
                yield place.holder, place.holder[len(before) :]

    def forget(self) -> None:
        """Leave the policy as it was found."""
        self.discover()
        self.load([])


@dataclass(frozen=True)
class _Globals:
    """The globals that a function names."""

    namespace: dict[str, object]
    names: tuple[str, ...]


def _reach(policy: object) -> Iterator[tuple[object, bool]]:
    """Each object that the policy holds, nearest first, and whether the way to it passes through no library's object."""
    queue = deque([(policy, True)])
    seen = {id(policy): policy}
    while queue:
        item, is_own = queue.popleft()
        yield item, is_own
        for part in _parts(item):
            if len(seen) < MAX_OBJECTS and id(part) not in seen and not isinstance(part, int | float | str | None):
                seen[id(part)] = part
                queue.append((part, is_own and not _is_library(item)))


def _is_library(item: object) -> bool:
    if isinstance(item, (BaseAlgorithm, BasePolicy, *ENVS)):
        return True
    plain = dict | list | tuple | set | deque | SimpleNamespace | functools.partial | MethodType | CellType | _Globals
    if isinstance(item, plain):
        return False
    module = item.__module__ if isinstance(item, FunctionType | type) else type(item).__module__
    return str(module).partition(".")[0] in LIBRARIES


def _parts(item: Any) -> Iterable[object]:
    if isinstance(item, (ModuleType, np.ndarray, th.Tensor, *GENERATORS)):
        return ()
    if isinstance(item, ENVS):
        return [getattr(item, name, None) for name in ("action_space", "single_action_space")]
    if isinstance(item, dict | list | tuple | set | deque):
        return () if len(item) > MAX_ITEMS else list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, CellType | _Globals):
        return _accessors(item)[0]()  # type: ignore[index]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, FunctionType | type):
        return () if _is_library(item) else _definition_parts(item)
    slots = [getattr(item, name, None) for name in _slots(item)]
    return [getattr(item, "__dict__", None), *slots, type(item)]


def _definition_parts(item: FunctionType | type) -> list[object]:
    if isinstance(item, type):
        return [*(part for name, part in vars(item).items() if name == "__call__" or name[:2] != "__"), *item.__bases__]
    named = _Globals(item.__globals__, tuple(name for name in _names(item.__code__) if name in item.__globals__))
    return [*(item.__closure__ or ()), named, vars(item), item.__defaults__, item.__kwdefaults__]


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _slots(item: object) -> list[str]:
    if _is_library(item):
        return []
    return [name for cls in type(item).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]


def _place(item: object) -> Place | None:
    accessors = _accessors(item)
    if accessors is None:
        return None
    read, write = accessors
    contents = read()
    return Place(item, read, write, contents, contents)


def _accessors(item: Any) -> tuple[Callable[[], Contents], Callable[[Any], object]] | None:
    """How to read all that ``item`` holds and how to write it back, if a policy can change it."""
    if isinstance(item, th.Tensor):
        return _tensor_accessors(item)
    if isinstance(item, np.ndarray):
        if not item.flags.writeable or item.dtype.hasobject or not 0 < item.size <= MAX_NUMBERS:
            return None
        return item.tobytes, lambda saved: np.copyto(item, np.frombuffer(saved, item.dtype).reshape(item.shape))
    if isinstance(item, dict | list | set | deque):
        if len(item) > MAX_ITEMS:
            return None
        return (lambda: [*item, *item.values()] if isinstance(item, dict) else [*item]), functools.partial(_refill, item)
    if isinstance(item, _Globals):
        return (lambda: [item.namespace[name] for name in item.names]), functools.partial(_rebind, item.namespace, item.names)
    if isinstance(item, type) and not _is_library(item):
        return _attributes(item, [name for name, part in vars(item).items() if isinstance(part, int | float | None)])
    return _attributes(item, ["cell_contents"] if isinstance(item, CellType) else _slots(item))


def _tensor_accessors(tensor: th.Tensor) -> tuple[Callable[[], Contents], Callable[[Any], object]] | None:
    """For any type of number, on any device."""
    if tensor.layout != th.strided or tensor.is_meta or tensor.is_quantized or not 0 < tensor.numel() <= MAX_NUMBERS:
        return None
    if tensor.is_cpu and tensor.dtype in SHARED_WITH_NUMPY:
        return _accessors(tensor.detach().numpy())

    def read() -> Contents:
        copy = th.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return copy.view(-1).view(th.uint8).numpy().tobytes()

    def write(saved: bytes) -> None:
        with th.inference_mode():  # the only mode in which every tensor can be written
            tensor.copy_(th.frombuffer(bytearray(saved), dtype=tensor.dtype).view(tensor.shape))

    return read, write


def _attributes(owner: object, names: list[str]) -> tuple[Callable[[], Contents], Callable[[Any], object]] | None:
    def read() -> Contents:
        if isinstance(owner, CellType) and owner == CellType():  # its variable has no value yet
            return [None]
        return [getattr(owner, name, None) for name in names]

    def write(saved: list[object]) -> None:
        for name, value in zip(names, saved, strict=True):
            setattr(owner, name, value)

    return (read, write) if names else None


def _refill(container: Any, saved: list[object]) -> None:
    container.clear()
    if isinstance(container, Mapping):
        half = len(saved) // 2
        _rebind(container, saved[:half], saved[half:])
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _rebind(namespace: Any, keys: Iterable[object], values: list[object]) -> None:
    for key, value in zip(keys, values, strict=True):
        namespace[key] = value
