"""Seeding every generator that a policy draws from, for the length of a block."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import gymnasium as gym
import numpy as np
import torch as th

from sb3_neural_td.acting.memory import Memory

#: The global generators belong to all the threads, so seeded blocks take turns.
_TURN = threading.RLock()


def derive(seed: int, *purpose: int) -> int:
    """A seed for one purpose. Neighbouring seeds and purposes give unrelated ones."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0] >> 1)


@contextmanager
def seeded(seed: int | None, *owners: object) -> Iterator[None]:
    """
    Seed the global generators, from which SB3's policies draw, and put them back afterwards.

    :param owners: Policies and envs. The generators and spaces that they hold are seeded too.
    """
    with ExitStack() as stack:
        if seed is not None:
            stack.enter_context(_TURN)
            for index, generator in enumerate(Memory(owners).generators):
                _seed_own(generator, derive(seed, index), stack)
            for owner in owners:
                _seed_jax_keys(getattr(owner, "policy", owner), seed, stack)
            _seed_global(seed, stack)
        yield


def _seed_global(seed: int, stack: ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    uses_gpu = th.cuda.is_initialized()
    stack.enter_context(th.random.fork_rng(devices=range(th.cuda.device_count()) if uses_gpu else []))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if uses_gpu:
        th.manual_seed(seed)
    else:
        th.default_generator.manual_seed(seed)


def _seed_own(generator: object, seed: int, stack: ExitStack) -> None:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        stack.callback(generator.set_state, generator.get_state())
        generator.seed(seed)
    elif isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
    elif isinstance(generator, th.Generator):
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, gym.Space):
        stack.callback(setattr, generator, "_np_random", generator._np_random)
        generator._np_random = np.random.default_rng(seed)


def _seed_jax_keys(network: object, seed: int, stack: ExitStack) -> None:
    """SBX's policies draw from two JAX keys."""
    if not hasattr(network, "noise_key"):
        return
    import jax

    for index, name in enumerate(("key", "noise_key")):
        stack.callback(setattr, network, name, getattr(network, name))
        setattr(network, name, jax.random.PRNGKey(derive(seed, index)))
