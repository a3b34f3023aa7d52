"""Run a policy in an env, many copies at a time."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_neural_td.acting.buffer import SarsaBuffer, describe_env
from sb3_neural_td.acting.normalization import raw_units, trained_normalizer
from sb3_neural_td.acting.policies import BatchPolicy, seeded
from sb3_neural_td.core.options import checked, count
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import tree_map
from sb3_neural_td.encoding.spaces import read

MAX_ENVS = 64


class Runner:
    """A policy and a batch of envs, stepped together into a ``SarsaBuffer``. ``running`` makes one."""

    def __init__(self, policy: BatchPolicy, env: Any) -> None:
        self.policy, self.env, self.buffer = policy, env, SarsaBuffer(env, policy)
        self.observations: Any = None
        self.masks: np.ndarray | None = None

    def _observe(self, observations: Any) -> None:
        self.observations = tree_map(np.array, observations)  # the env may reuse its arrays
        if self.policy.uses_masks:
            try:
                call = self.env.env_method if isinstance(self.env, VecEnv) else self.env.unwrapped.call
                self.masks = np.stack(call("action_masks"))
            except AttributeError as error:
                raise ValueError("The policy takes action masks, but the env has no action_masks method") from error

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode in every env."""
        if isinstance(self.env, VecEnv):
            if seed is not None:
                self.env.seed(seed)
            observations = self.env.reset()
        else:
            observations = self.env.reset(seed=seed)[0]
        self._begin(observations)
        self.buffer.reset()

    def _begin(self, observations: Any) -> None:
        self._observe(read(self.buffer.observation_space, observations, "the env's first observations"))

    def step(self, actions: np.ndarray | None = None) -> dict[str, Any]:
        """Step every env, by default with the policy's actions; return what ``SarsaBuffer.add`` recorded."""
        actions = self.policy(self.observations, self.masks) if actions is None else actions
        step, masks = self.env.step(actions), self.masks
        record = self.buffer.add(self.observations, actions, step)
        done = record["terminated"] | record["truncated"]
        self._observe(step[0])
        if masks is not None and self.masks is not None:
            # An env that resets at once never shows the mask of a final observation. The one before stands in for it.
            hidden = done & (self.buffer.mode == AutoresetMode.SAME_STEP)
            record["next_masks"] = np.where(hidden.reshape(-1, *[1] * (masks.ndim - 1)), masks, self.masks)
        if self.buffer.mode == AutoresetMode.NEXT_STEP and done.any():
            # The next action is ignored there, and a policy need not know what to do in a final state.
            tree_map(lambda now, before: now.__setitem__(done, before[done]), self.observations, record["observations"])
        if self.buffer.mode == AutoresetMode.DISABLED and done.any():
            self._begin(self.env.reset(options={"reset_mask": done})[0])
        return record


class _KeepFinalObservation(gym.Wrapper):
    """Vector envs that reset at once do not copy the final observation, so an env that reuses its array would lose it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info


@contextmanager
def running(
    policy: Any, env: Any, n_steps: int, deterministic: bool, seed: int | None, n_envs: int | None = None
) -> Iterator[Runner]:
    """A reset ``Runner`` for about ``n_steps`` steps; leaving undoes all that it changed. Arguments as for ``collect``."""
    seed = None if seed is None else checked("seed", seed)
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(closing(_make(env, n_steps, n_envs)))
        elif n_envs not in (None, describe_env(env)[2]):
            raise ValueError(f"n_envs={n_envs} needs an env id; an env object is used as it is")
        elif isinstance(env, gym.Env):
            view = gym.Wrapper(env)
            view.metadata, view.close = dict(env.metadata), lambda: None  # type: ignore[method-assign]
            env = SyncVectorEnv([lambda: view], autoreset_mode=AutoresetMode.DISABLED)
        observation_space, action_space, _, mode = describe_env(env)
        env, normalizer = stack.enter_context(raw_units(env, trained_normalizer(policy)))
        copies = getattr(env.unwrapped, "envs", [])
        stack.enter_context(seeded(seed, policy, env, *copies[:1]))
        if mode == AutoresetMode.SAME_STEP:
            stack.callback(copies.__setitem__, np.s_[:], list(copies))
            copies[:] = map(_KeepFinalObservation, copies)
        actor = BatchPolicy(
            policy, observation_space, action_space, deterministic, normalizer.normalize_obs if normalizer else None
        )
        runner = Runner(actor, env)
        # Env i gets seed + i. Spreading the seeds keeps runs with neighbouring ones from sharing episodes.
        runner.reset(None if seed is None else int(np.random.default_rng(seed).integers(2**31)))
        yield runner


def _make(env_id: str, n_steps: int, n_envs: int | None) -> gym.vector.VectorEnv:
    if n_envs is None:  # as many as leave each env two whole episodes, so that late states are seen too
        with closing(gym.make(env_id)) as probe:
            length = (probe.spec and probe.spec.max_episode_steps) or 1000
        n_envs = int(np.clip(n_steps // (2 * length), 1, MAX_ENVS))
    return gym.make_vec(env_id, count("n_envs", n_envs))


def collect(
    policy: Any, env: Any, n_steps: int, deterministic: bool = False, seed: int | None = None, n_envs: int | None = None
) -> Transitions:
    """
    Reset the env, run the policy, and return exactly ``n_steps`` transitions in the env's raw units.

    :param policy: Anything with SB3's batched ``predict``, or a function of one observation
    :param env: An id (the fastest, because many copies run at once), a Gymnasium env or vector env, or an SB3 ``VecEnv``.
        ``VecNormalize`` is frozen and applied to what the policy sees.
    :param seed: Seeds the env and, for the length of the call, the global generators that the policy draws from
    :param n_envs: How many copies to make of an id
    """
    n_steps = count("n_steps", n_steps)
    with running(policy, env, n_steps, deterministic, seed, n_envs) as runner:
        while len(runner.buffer) < n_steps:
            runner.step()
        return runner.buffer.get()[:n_steps]
