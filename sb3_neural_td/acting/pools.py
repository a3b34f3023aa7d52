"""Every kind of env, as a pool of copies that are stepped side by side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_neural_td.acting.batches import allocate, copy_of, put
from sb3_neural_td.acting.buffer import Env, describe_env
from sb3_neural_td.acting.seeding import derive
from sb3_neural_td.acting.wrappers import get_each, set_each
from sb3_neural_td.encoding.arrays import Tree, as_column, as_flags, take, tree_map

Info: TypeAlias = Mapping[str, Any]

NO_MASKS = "The policy takes action masks, but the env has no action_masks method"
#: Room for the episodes of one copy of a vector env among the keys
KEYS_EACH = 2**24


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
        return np.flatnonzero(wanted)

    def step(self, envs: np.ndarray, actions: np.ndarray, masks: np.ndarray | None) -> Step:
        following = allocate(self.observation_space, len(envs))
        outcomes = []
        for row, env in enumerate(envs.tolist()):
            observation, *outcome = self.envs[env].step(actions[row].copy())
            put(following, row, observation)
            outcomes.append(outcome)
        rewards, terminations, truncations, infos = zip(*outcomes, strict=True)
        terminated = as_flags(terminations, "terminated")
        truncated = as_flags(truncations, "truncated")
        over = terminated | truncated
        next_masks = None if masks is None else self.action_masks(envs)
        self._lengths[envs] += 1
        _write(self.observations, envs[~over], take(following, ~over))
        for row in np.flatnonzero(over):
            if self._may_go_on(terminated[row], infos[row]):
                over[row] = not self._next_life(envs[row])
        self.fresh[envs[over]] = True
        return Step(envs, following, _as_rewards(rewards), terminated, truncated, over, next_masks, infos.__getitem__)

    def _next_life(self, env: int) -> bool:
        put(self.observations, env, self.envs[env].reset()[0])
        return self._goes_on(env, self.envs[env].get_wrapper_attr("rewards"))

    def action_masks(self, envs: np.ndarray) -> np.ndarray:
        if not self.envs[0].has_wrapper_attr("action_masks"):
            raise ValueError(NO_MASKS)
        return np.stack([self.envs[env].get_wrapper_attr("action_masks")() for env in envs])

    def render(self) -> None:
        self.envs[0].render()


class Lockstep(Pool):
    """A vector env, whose copies are all stepped at once and reset themselves."""

    can_idle = False

    def __init__(self, env: VecEnv | VectorEnv, seed: int | None) -> None:
        super().__init__(env, env.num_envs, seed)
        self.env: Any = env
        self.mode = describe_env(env)[3]
        self._n_waves = 0
        self.refresh()

    def refresh(self) -> None:
        seed = self._seed_for(self._n_waves)
        self._end_game(self.env)
        if not isinstance(self.env, VecEnv):
            observations = self.env.reset(seed=seed)[0]
        else:
            if seed is not None:
                self.env.seed(seed)
            observations = self.env.reset()
        self.observations = copy_of(self.observation_space, observations)
        self._keys = (self._n_waves * self.n_envs + np.arange(self.n_envs)) * KEYS_EACH
        self._n_waves += 1
        self.fresh[:] = True
        self._lengths[:] = 0
        #: The copies whose next step is only a reset, and those of them that then begin an episode
        self._resetting = np.zeros(self.n_envs, bool)
        self._finished = np.zeros(self.n_envs, bool)

    def begin(self, env: int) -> int:
        self.fresh[env] = False
        return int(self._keys[env])

    def abandon(self, envs: np.ndarray) -> None:
        return

    def draw_starts(self) -> None:
        self.refresh()

    def stepping(self, wanted: np.ndarray) -> np.ndarray:
        return np.flatnonzero(~self._resetting)

    def step(self, envs: np.ndarray, actions: np.ndarray, masks: np.ndarray | None) -> Step:
        if len(envs) == self.n_envs:
            self._actions = actions.copy()
        else:
            self._actions[envs] = actions
        outcome = self._step_env()
        shown = copy_of(self.observation_space, outcome[0])
        terminated, truncated, infos = self._read_ends(outcome)
        done = (terminated | truncated) & ~self._resetting
        following = self._final_observations(shown, done, terminated, infos)
        rewards = _as_rewards(outcome[1])
        self._lengths[envs] += 1
        next_masks = None if masks is None else self._final_masks(envs, masks, done)
        self._reset_done(shown, done)
        over = self._find_over(done, terminated, infos)
        self._keys += over
        self._lengths[over] = 0
        self._find_fresh(over)
        if self._resetting.all():
            self._reset_all()
        rows = np.s_[:] if len(envs) == self.n_envs else envs
        ends = (terminated[rows], truncated[rows], over[rows])
        return Step(envs, take(following, rows), rewards[rows], *ends, next_masks, lambda row: infos(envs[row]))

    def _step_env(self) -> tuple[Any, ...]:
        outcome = self.env.step(self._actions.copy())
        going_on = np.flatnonzero(self._resetting & ~self._finished)  # they were taken to have lost only a life
        if len(going_on) and len(self._going_on(going_on)) < len(going_on):
            raise ValueError("A wrapper outside Monitor ends episodes that Monitor never scores: put Monitor outside it")
        return outcome

    def _going_on(self, envs: Sequence[int] | np.ndarray) -> list[int]:
        """Those of these copies whose episode goes on."""
        monitored = get_each(self.env, Monitor, "rewards")
        return [env for env in envs if self._goes_on(env, monitored[env])]

    def _read_ends(self, outcome: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray, Callable[[int], Info]]:
        if not isinstance(self.env, VecEnv):
            return as_flags(outcome[2], "terminated"), as_flags(outcome[3], "truncated"), lambda env: _row(outcome[4], env)
        done = as_flags(outcome[2], "dones")
        infos = list(outcome[3]) or [{}] * self.n_envs
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        return done & ~truncated, truncated, infos.__getitem__

    def _final_observations(self, shown: Tree, done: np.ndarray, terminated: np.ndarray, infos: Callable[[int], Info]) -> Tree:
        """``shown``, with the true s' of each copy that has been reset. SB3 runs without one, and then s stands in."""
        following = tree_map(np.array, shown)
        if self.mode == AutoresetMode.SAME_STEP:
            for env in np.flatnonzero(done):
                final = infos(env).get("terminal_observation", infos(env).get("final_obs"))
                put(following, env, take(self.observations, env))
                # A wrapper may have left it in another form, which does no harm where it has no value.
                with suppress(ValueError) if terminated[env] else nullcontext():
                    if final is not None:
                        put(following, env, final)
        return following

    def _final_masks(self, envs: np.ndarray, before: np.ndarray, done: np.ndarray) -> np.ndarray:
        masks = self.action_masks(envs)
        if self.mode == AutoresetMode.SAME_STEP:
            masks[done] = before[done]
        return masks

    def _reset_done(self, shown: Tree, done: np.ndarray) -> None:
        if self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
            _write(shown, done, take(self.observations, done))  # a policy need not know what to do in a final state
        elif self.mode == AutoresetMode.DISABLED and done.any():
            shown = copy_of(self.observation_space, self.env.reset(options={"reset_mask": done.copy()})[0])
        self.observations = shown

    def _find_over(self, done: np.ndarray, terminated: np.ndarray, infos: Callable[[int], Info]) -> np.ndarray:
        over = done.copy()
        unsure = [env for env in np.flatnonzero(done) if self._may_go_on(terminated[env], infos(env))]
        if unsure:
            over[self._going_on(unsure)] = False
        return over

    def _find_fresh(self, over: np.ndarray) -> None:
        if self.mode == AutoresetMode.NEXT_STEP:
            self.fresh = self._finished
            self._finished = over
        else:
            self.fresh = over.copy()

    def _reset_all(self) -> None:
        """Make the step that only resets, since no copy needs an action."""
        self.observations = copy_of(self.observation_space, self._step_env()[0])
        self._resetting = np.zeros(self.n_envs, bool)
        self._find_fresh(np.zeros(self.n_envs, bool))

    def action_masks(self, envs: np.ndarray) -> np.ndarray:
        try:
            call = self.env.env_method if isinstance(self.env, VecEnv) else self.env.unwrapped.call
            return np.stack(call("action_masks"))[envs]
        except AttributeError as error:
            raise ValueError(NO_MASKS) from error

    def render(self) -> None:
        self.env.render()


def declared_time_limit(env: Env) -> int | None:
    """The most steps of an episode, if the env has a ``TimeLimit``."""
    return next(iter(get_each(env, TimeLimit, "_max_episode_steps")), None)


def _write(batch: Tree, rows: np.ndarray, values: Tree) -> None:
    tree_map(lambda array, part: array.__setitem__(rows, part), batch, values)


def _as_rewards(rewards: Any) -> np.ndarray:
    return as_column(rewards, "the env's rewards").astype(np.float64)


def _row(infos: Info, env: int) -> Info:
    """One copy's info from a Gymnasium vector env, which gives a dict of arrays with a mask for each key, or a list."""
    if not isinstance(infos, Mapping):
        return infos[env]
    found = {}
    for key, values in infos.items():
        mask = infos.get(f"_{key}")
        if mask is not None and not mask[env]:
            continue
        if isinstance(values, Mapping):
            found[key] = _row(values, env)
        elif not str(key).startswith("_") and np.ndim(values):
            found[key] = values[env]
    if "final_info" in found:  # the rest belongs to the reset
        return {"final_obs": found.get("final_obs"), **found["final_info"]}
    return found
