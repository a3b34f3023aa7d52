"""A vector env as a pool."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_neural_td.acting.batches import copy_of, put
from sb3_neural_td.acting.pools import NO_MASKS, Info, Pool, Step, as_rewards, write_rows
from sb3_neural_td.acting.wrappers import get_each
from sb3_neural_td.data.envs import describe_env
from sb3_neural_td.encoding.arrays import Tree, as_flags, take, tree_map

#: Room for the episodes of one copy among the keys
KEYS_EACH = 2**24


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
        rewards = as_rewards(outcome[1])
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
            for env in np.flatnonzero(done).tolist():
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
            write_rows(shown, done, take(self.observations, done))  # a policy need not know what to do in a final state
        elif self.mode == AutoresetMode.DISABLED and done.any():
            shown = copy_of(self.observation_space, self.env.reset(options={"reset_mask": done.copy()})[0])
        self.observations = shown

    def _find_over(self, done: np.ndarray, terminated: np.ndarray, infos: Callable[[int], Info]) -> np.ndarray:
        over = done.copy()
        unsure = [env for env in np.flatnonzero(done).tolist() if self._may_go_on(terminated[env], infos(env))]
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
