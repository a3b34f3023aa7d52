"""From an id, a factory or an env object to a pool in raw units, and a policy that sees what it saw in training."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_neural_td.acting.agent import FRESH_COUNT, LOST, Agent, is_fresh
from sb3_neural_td.acting.lockstep import Lockstep
from sb3_neural_td.acting.normalization import Normalizer, find_normalizer, raw_units, set_for_now, space_parts, wrappers
from sb3_neural_td.acting.pools import Copies, Pool
from sb3_neural_td.acting.wrappers import freeze, observation_moments
from sb3_neural_td.core.options import count
from sb3_neural_td.data.envs import ENVS, Env, describe_env

#: An id, a function that makes an env, or an env
type EnvSource = str | Callable[[], Env] | Env

FRESH = "The env's {0} has fresh statistics, not those that the model was trained with. {1}"


def is_maker(source: EnvSource) -> bool:
    """Whether copies can be made of it."""
    return isinstance(source, str) or (callable(source) and not isinstance(source, ENVS))


def make_env(source: EnvSource, stack: ExitStack) -> Env:
    """What is made here is closed with ``stack``. The caller's own env stays open."""
    env: Any = source
    if is_maker(source):
        env = gym.make(source) if isinstance(source, str) else env()
    describe_env(env)
    if env is not source:
        stack.callback(env.close)
    return env


def restore_units(env: Env, agent: Agent, stack: ExitStack) -> tuple[Env, Normalizer | None]:
    """
    Until ``stack`` closes, freeze every normaliser of the env and give the policy the statistics of its training.

    :return: The env to step, and what turns its observations into those that the policy expects
    """
    _refuse_lost_statistics(env, agent)
    freeze(env, stack, agent.moments)
    wrapper = find_normalizer(env)
    if agent.statistics is not None and (wrapper is None or not wrapper.norm_obs):
        _normalize_inside(env, agent.statistics, stack)
    return stack.enter_context(raw_units(env, agent.statistics))


def _refuse_lost_statistics(env: Env, agent: Agent) -> None:
    moments = observation_moments(env)
    if agent.moments is not None and not moments:
        raise ValueError("The model was trained under Gymnasium's NormalizeObservation: wrap this env in it too")
    if agent.is_trained and agent.moments is None and any(_has_seen_only_resets(each.count, env) for each in moments):
        raise ValueError(FRESH.format("NormalizeObservation", "Set its obs_rms to that of the training env."))
    wrapper = find_normalizer(env)
    if agent.statistics is not None:
        return
    if wrapper is None and agent.needs_statistics:
        raise ValueError(LOST)
    if wrapper is not None and agent.is_trained and is_fresh(wrapper):
        raise ValueError(FRESH.format("VecNormalize", "Use VecNormalize.load, or pass the saved ones as vec_normalize."))


def _has_seen_only_resets(n_seen: float, env: Env) -> bool:
    return n_seen <= FRESH_COUNT * (env.num_envs if isinstance(env, VectorEnv) else 1) + 0.5


def _normalize_inside(env: Env, statistics: Normalizer, stack: ExitStack) -> None:
    """Where frames were stacked after they were normalised, put a normaliser under the wrapper that stacks them."""
    if not getattr(statistics, "norm_obs", True) or _fits(statistics, describe_env(env)[0]):
        return
    outer = next((wrapper for wrapper in wrappers(env) if _fits(statistics, wrapper.venv.observation_space)), None)
    if outer is not None:
        keys = list(statistics.obs_rms) if isinstance(statistics.obs_rms, dict) else None
        stack.enter_context(set_for_now(outer, venv=VecNormalize(outer.venv, norm_obs_keys=keys)))


def _fits(statistics: Normalizer, space: spaces.Space) -> bool:
    moments: Mapping[Any, RunningMeanStd] = (
        statistics.obs_rms if isinstance(statistics.obs_rms, dict) else {None: statistics.obs_rms}
    )
    parts = space_parts(space)
    return all(key in parts and parts[key].shape == each.mean.shape for key, each in moments.items())


def open_pool(source: EnvSource, env: Env, agent: Agent, n_copies: int, seed: int | None, stack: ExitStack) -> Pool:
    """
    :param env: What ``restore_units`` made of the source
    :param n_copies: How many to make at most, if the source is an id or a factory of plain envs
    """
    if type(env) is DummyVecEnv:  # without wrappers it is no more than a list of envs
        stack.callback(env.reset)
        return Copies(env.envs, _no_more, env.num_envs, seed)
    if isinstance(env, VecEnv | VectorEnv):
        stack.enter_context(_keeping_final_observations(env))
        return Lockstep(env, seed)
    if not is_maker(source) or n_copies == 1:
        return Copies([env], _no_more, 1, seed)
    make = functools.partial(_another, source, agent, stack)
    second = make()
    if second.unwrapped is env.unwrapped:  # the factory hands out one env again and again
        return Copies([env], _no_more, 1, seed)
    return Copies([env, second], make, n_copies, seed)


def check_n_envs(source: EnvSource, env: Env, n_envs: int | None) -> int | None:
    if n_envs is None:
        return None
    if not (is_maker(source) and isinstance(env, gym.Env)) and n_envs != describe_env(env)[2]:
        raise ValueError(f"n_envs={n_envs} needs an env id or a function that makes one env; an env object is used as it is")
    return count("n_envs", n_envs)


def _another(source: EnvSource, agent: Agent, stack: ExitStack) -> Any:
    env = make_env(source, stack)
    freeze(env, stack, agent.moments)
    return env


def _no_more() -> gym.Env:
    raise AssertionError("The pool has all its copies")


class _KeepFinalObservation(gym.Wrapper):
    """Vector envs that reset at once do not copy the final observation, so an env that reuses its array would lose it."""

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


@contextmanager
def _keeping_final_observations(env: VecEnv | VectorEnv) -> Iterator[None]:
    copies = getattr(env.unwrapped, "envs", [])
    originals = list(copies)
    copies[:] = map(_KeepFinalObservation, originals)
    try:
        yield
    finally:
        copies[:] = originals
