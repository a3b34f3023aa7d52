"""Reaching the Gymnasium wrappers of each copy of an env, also where the copies live in other processes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv

from sb3_neural_td.data.envs import Env

#: Statistics, and a function that replaces them
type Holder = tuple[list[RunningMeanStd], Callable[[list[RunningMeanStd]], None]]


def get_each(env: Env, wrapper: type[gym.Wrapper], name: str) -> list[Any]:
    """This attribute of each copy, or an empty list if the copies lack the wrapper that has it."""
    if isinstance(env, VecEnv):
        return env.get_attr(name) if any(env.env_is_wrapped(wrapper)) else []
    if isinstance(env, gym.Env):
        return [env.get_wrapper_attr(name)] if is_wrapped(env, wrapper) else []
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return [found for each in inner.envs for found in get_each(each, wrapper, name)]
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        return list(inner.call("get_wrapper_attr", name))
    return []


def set_each(env: Env, name: str, values: Sequence[object]) -> None:
    """Set what ``get_each`` has found."""
    if not values:
        return
    if isinstance(env, VecEnv):
        for index, value in enumerate(values):
            env.env_method("set_wrapper_attr", name, value, indices=index)
    elif isinstance(env, gym.Env):
        env.set_wrapper_attr(name, values[0])
    else:
        env.unwrapped.set_attr(name, values)  # type: ignore[attr-defined]


class _Frozen(RunningMeanStd):
    """Statistics that stay as they are. The wrappers' own switch has one name for both, so it reaches only the outer one."""

    def __init__(self, moments: RunningMeanStd) -> None:
        vars(self).update(copy.deepcopy(vars(moments)))

    def update(self, x: np.ndarray) -> None:
        return


def observation_moments(env: Env) -> list[RunningMeanStd]:
    """The statistics of Gymnasium's ``NormalizeObservation``, if the env or its copies have that wrapper."""
    return [moments for found, _ in _holders(env, NormalizeObservation, "obs_rms") for moments in found]


def freeze(env: Env, stack: ExitStack, trained: RunningMeanStd | None) -> None:
    """
    Freeze Gymnasium's normalising wrappers until ``stack`` closes.

    :param trained: The statistics of the observations in training, which stand in for the env's own
    """
    for wrapper, name, lent in ((NormalizeObservation, "obs_rms", trained), (NormalizeReward, "return_rms", None)):
        for found, replace in _holders(env, wrapper, name):
            stack.callback(replace, found)
            replace([_Frozen(lent or moments) for moments in found])


def _holders(env: Env, wrapper: type[gym.Wrapper], name: str) -> list[Holder]:
    """The statistics of this name in the copies and in each vector wrapper, and a function that replaces them."""
    holders: list[Holder] = []
    if isinstance(env, VecEnv):
        env = env.unwrapped  # VecNormalize has an obs_rms too
    while isinstance(env, VectorWrapper):
        if name in vars(env):
            holders.append(([getattr(env, name)], lambda values, owner=env: setattr(owner, name, values[0])))  # type: ignore[misc]
        env = env.env
    return [*holders, (get_each(env, wrapper, name), lambda values: set_each(env, name, values))]
