"""Seeing through ``VecNormalize``: critics and results are always in the env's raw units."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize


def find_normalizer(env: Any) -> VecNormalize | None:
    """The ``VecNormalize`` among the wrappers of ``env``, if there is one."""
    found = []
    while isinstance(env, VecEnvWrapper):
        found += [env] if isinstance(env, VecNormalize) else []
        env = env.venv
    if len(found) > 1:
        raise ValueError("The env is wrapped in VecNormalize twice, so its observations are normalised twice: remove one")
    return found[0] if found else None


def trained_normalizer(policy: Any) -> VecNormalize | None:
    """The ``VecNormalize`` under which an SB3 model was trained, and which it needs to read raw observations."""
    return getattr(policy, "get_vec_normalize_env", lambda: None)()


def can_undo(normalizer: VecNormalize | None, env: Any) -> bool:
    """Whether the observations of ``env`` are the normaliser's own, not stacked or reshaped by a wrapper around it."""
    if normalizer is None or not normalizer.norm_obs:
        return False
    inner, outer = normalizer.observation_space, env.observation_space
    if isinstance(inner, spaces.Dict) and isinstance(outer, spaces.Dict):  # SB3 may transpose the images among the other keys
        return all(inner[key] == outer.spaces.get(key) for key in normalizer.norm_obs_keys or ())
    return inner == outer


@contextmanager
def raw_units(env: Any) -> Iterator[VecNormalize | None]:
    """
    Freeze the env's ``VecNormalize`` and let raw rewards and observations through.

    :return: A frozen copy whose ``normalize_obs`` gives what the policy expects, or None if the env already gives that
    """
    normalizer = find_normalizer(env)
    if normalizer is None:
        yield None
        return
    frozen = copy.copy(normalizer) if can_undo(normalizer, env) else None
    kept = {name: getattr(normalizer, name) for name in ("training", "norm_reward", "norm_obs")}
    try:
        vars(normalizer).update(training=False, norm_reward=False, norm_obs=normalizer.norm_obs and frozen is None)
        yield frozen
    finally:
        vars(normalizer).update(kept)
