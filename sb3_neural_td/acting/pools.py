"""A pool of copies of an env that are stepped side by side, and the one that is made of plain envs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor

from sb3_neural_td.acting.batches import allocate, put
from sb3_neural_td.acting.seeding import derive
from sb3_neural_td.acting.wrappers import get_each, set_each
from sb3_neural_td.data.envs import Env, describe_env
from sb3_neural_td.encoding.arrays import Tree, as_column, take, tree_map

type Info = Mapping[str, Any]

NO_MASKS = "The policy takes action masks, but the env has no action_masks method"


class Step(NamedTuple):
    """
    What one step did, with a row for each env that made it.

    :param observations: The true s', also at the end of an episode
    :param over: Whether the episode is over. A lost life terminates, while the episode that ``Monitor`` scores goes on.
    :param masks: The action masks at s', if the pool reads masks. One that the env never shows repeats that at s.
    :param infos: Gives the info of a row
    """

    envs: np.ndarray
    observations: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    over: np.ndarray
    masks: np.ndarray | None
    infos: Callable[[int], Info]


class Pool(ABC):
    """Copies of an env. One that is ``fresh`` can ``begin`` an episode, and is then stepped until that is over."""

    #: Whether a copy can stand still while others are stepped
    can_idle: bool
    observations: Tree

    def __init__(self, env: Env, n_envs: int, seed: int | None) -> None:
        self.observation_space, self.action_space = describe_env(env)[:2]
        self.n_envs = n_envs
        self.seed = seed
        self.time_limit = declared_time_limit(env)
        self.fresh = np.ones(n_envs, bool)
        self.is_monitored = bool(get_each(env, Monitor, "needs_reset"))
        self._has_lives = bool(get_each(env, EpisodicLifeEnv, "was_real_done"))
        self._lengths = np.zeros(n_envs, int)

    @property
    def n_made(self) -> int:
        """The copies that exist so far."""
        return self.n_envs

    @abstractmethod
    def begin(self, env: int) -> int:
        """Begin an episode in a fresh copy. Return a key that is the same for any policy that is given the same seed."""

    @abstractmethod
    def abandon(self, envs: np.ndarray) -> None:
        """Give up the episodes of these copies, and make them fresh if that can be done without the others."""

    @abstractmethod
    def refresh(self) -> None:
        """Give up every episode, and make all the copies fresh."""

    @abstractmethod
    def draw_starts(self) -> None:
        """Put a new first observation in the first row of ``observations``, or in all if no copy can stand still."""

    @abstractmethod
    def stepping(self, wanted: np.ndarray) -> np.ndarray:
        """The copies that need an action if those in the mask ``wanted`` are to be stepped."""

    @abstractmethod
    def step(self, envs: np.ndarray, actions: np.ndarray, masks: np.ndarray | None) -> Step:
        """
        Step what ``stepping`` gave.

        :param masks: Those under which the actions were chosen, if any
        """

    @abstractmethod
    def action_masks(self, envs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def render(self) -> None: ...

    def _seed_for(self, key: int) -> int | None:
        return None if self.seed is None else derive(self.seed, key)

    def _end_game(self, env: Env) -> None:
        """With lives left, ``EpisodicLifeEnv`` would ignore the next reset."""
        if self._has_lives:
            set_each(env, "was_real_done", [True] * getattr(env, "num_envs", 1))

    def _may_go_on(self, terminated: bool, info: Info) -> bool:
        return self.is_monitored and terminated and "episode" not in info

    def _goes_on(self, env: int, monitored_rewards: list[float]) -> bool:
        """Whether ``Monitor`` is still counting this episode, after the reset that followed a termination."""
        return len(monitored_rewards) >= self._lengths[env]


class Copies(Pool):
    """
    Plain envs, each reset with the seed of its episode and stepped only while that episode is wanted.

    :param envs: The copies so far
    :param make: Makes another when it is first needed, up to ``n_envs``
    """

    can_idle = True

    def __init__(self, envs: list[gym.Env], make: Callable[[], gym.Env], n_envs: int, seed: int | None) -> None:
        super().__init__(envs[0], n_envs, seed)
        self.envs = envs
        self.make = make
        self.observations = allocate(self.observation_space, n_envs)
        self._n_begun = 0

    @property
    def n_made(self) -> int:
        return len(self.envs)

    def begin(self, env: int) -> int:
        while env >= len(self.envs):
            self.envs.append(self.make())
        key = self._n_begun
        self._n_begun += 1
        self._end_game(self.envs[env])
        observation = self.envs[env].reset(seed=self._seed_for(key))[0]
        for row in [env] if key else range(self.n_envs):  # copies that never start still show a policy something valid
            put(self.observations, row, observation)
        self.fresh[env] = False
        self._lengths[env] = 0
        return key

    def abandon(self, envs: np.ndarray) -> None:
        self.fresh[envs] = True

    def refresh(self) -> None:
        self.fresh[:] = True

    def draw_starts(self) -> None:
        self._end_game(self.envs[0])
        put(self.observations, 0, self.envs[0].reset()[0])

    def stepping(self, wanted: np.ndarray) -> np.ndarray:
        return wanted.nonzero()[0]

    def step(self, envs: np.ndarray, actions: np.ndarray, masks: np.ndarray | None) -> Step:
        following = allocate(self.observation_space, len(envs))
        outcomes = []
        for row, env in enumerate(envs.tolist()):
            observation, *outcome = self.envs[env].step(actions[row].copy())
            put(following, row, observation)
            outcomes.append(outcome)
        rewards, terminations, truncations, infos = zip(*outcomes, strict=True)
        terminated = np.array([*map(bool, terminations)])
        truncated = np.array([*map(bool, truncations)])
        over = terminated | truncated
        next_masks = None if masks is None else self.action_masks(envs)
        self._lengths[envs] += 1
        ended = over.nonzero()[0].tolist()
        if ended:  # a policy need not know what to do in a final state
            write_rows(self.observations, envs[~over], take(following, ~over))
        else:
            write_rows(self.observations, envs, following)
        for row in ended:
            if self._may_go_on(terminated[row], infos[row]):
                over[row] = not self._next_life(envs[row])
            self.fresh[envs[row]] = over[row]
        return Step(envs, following, as_rewards(rewards), terminated, truncated, over, next_masks, infos.__getitem__)

    def _next_life(self, env: int) -> bool:
        put(self.observations, env, self.envs[env].reset()[0])
        return self._goes_on(env, self.envs[env].get_wrapper_attr("rewards"))

    def action_masks(self, envs: np.ndarray) -> np.ndarray:
        if not self.envs[0].has_wrapper_attr("action_masks"):
            raise ValueError(NO_MASKS)
        return np.stack([self.envs[env].get_wrapper_attr("action_masks")() for env in envs])

    def render(self) -> None:
        self.envs[0].render()


def declared_time_limit(env: Env) -> int | None:
    """The most steps of an episode, if the env has a ``TimeLimit``."""
    return next(iter(get_each(env, TimeLimit, "_max_episode_steps")), None)


def write_rows(batch: Tree, rows: np.ndarray, values: Tree) -> None:
    tree_map(lambda array, part: array.__setitem__(rows, part), batch, values)


def as_rewards(rewards: object) -> np.ndarray:
    return as_column(rewards, "the env's rewards").astype(np.float64)
