"""The on-policy buffer."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.data.transitions import Transitions, keep_equal
from sb3_neural_td.encoding.arrays import as_column, as_flags, concatenate, leaves, n_rows, take, tree_map
from sb3_neural_td.encoding.spaces import read

#: Steps that are joined into one set of arrays. The arrays of a single step cost far more memory than their numbers.
BLOCK = 256


def describe_env(env: Any) -> tuple[gym.Space, gym.Space, int, AutoresetMode]:
    """The spaces of one env, the number of envs, and when they reset."""
    if isinstance(env, VecEnv):
        return env.observation_space, env.action_space, env.num_envs, AutoresetMode.SAME_STEP
    if isinstance(env, VectorEnv):
        # Vector envs of one class can share their metadata, so the attribute is the safer source.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        return env.single_observation_space, env.single_action_space, env.num_envs, AutoresetMode(mode)
    if isinstance(env, gym.Env):
        return env.observation_space, env.action_space, 1, AutoresetMode.DISABLED
    raise ValueError(f"env must be a Gymnasium env, a Gymnasium vector env or an SB3 VecEnv, got {type(env).__name__}")


class SarsaBuffer:
    """
    Turns the steps of an env into exact (s, a, r, s', a') rows, across episode ends and time limits.

    :param env: The Gymnasium env, vector env or SB3 ``VecEnv`` that you step. Only its spaces and reset mode are read.
    :param policy: Draws a' where the env never got one: at a time limit, and after the last step. Without it
        ``next_actions`` is None, which is enough for a V critic.
    """

    def __init__(self, env: Any, policy: Any = None) -> None:
        self.observation_space, self.action_space, self.n_envs, self.mode = describe_env(env)
        ready = policy is None or isinstance(policy, BatchPolicy)
        self.policy = policy if ready else BatchPolicy(policy, self.observation_space, self.action_space)
        #: Which of the (steps, envs) given before the last ``get`` became rows. An env that resets on its next step skips one.
        self.kept = np.zeros((0, self.n_envs), bool)
        self._blocks: list[dict[str, Any]] = []
        self._steps: list[dict[str, Any]] = []
        self._resetting = np.zeros(self.n_envs, bool)
        self._n_rows, self._step_length = 0, 4 if isinstance(env, VecEnv) else 5

    def __len__(self) -> int:
        return self._n_rows

    def _batch(self, space: gym.Space, data: Any, name: str) -> Any:
        return self._one_each(read(space, data, name), name)

    def _one_each(self, batch: Any, name: str) -> Any:
        if n_rows(batch) != self.n_envs:
            raise ValueError(f"{name} has {n_rows(batch)} rows, but there are {self.n_envs} envs")
        return batch

    def add(self, observations: Any, actions: Any, step: tuple) -> dict[str, Any]:
        """
        Record one step of all the envs.

        :param observations: What the policy saw
        :param actions: What the env was given
        :param step: All that ``env.step(actions)`` returned
        :return: What was recorded, by the field names of ``Transitions``, and ``kept``
        """
        record = self._read_outcome(step)
        record["observations"] = self._batch(self.observation_space, observations, "observations")
        record["actions"] = self._batch(self.action_space, actions, "actions")
        if any(map(np.shares_memory, leaves(record["observations"]), leaves(record["next_observations"]))):
            raise ValueError(
                "observations is the step's own array. Pass those from before it, copied if the env reuses its array"
            )
        record = tree_map(np.array, record)
        record["kept"], done = ~self._resetting, record["terminated"] | record["truncated"]
        if self.mode == AutoresetMode.SAME_STEP:
            for i in np.flatnonzero(done):
                final = step[3][i]["terminal_observation"] if len(step) == 4 else step[4]["final_obs"][i]
                final = read(self.observation_space, final, f"the final observation of env {i}")
                tree_map(lambda batch, row, i=i: batch.__setitem__(i, row[0]), record["next_observations"], final)
        elif self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done & record["kept"]
        if len(self._steps) == BLOCK:
            self._blocks, self._steps = [*self._blocks, concatenate(self._steps)], []
        self._steps.append(record)
        self._n_rows += int(record["kept"].sum())
        return record

    def _read_outcome(self, step: Any) -> dict[str, Any]:
        if not isinstance(step, tuple | list) or len(step) != self._step_length:
            raise ValueError(f"step must be the whole tuple that env.step returned, with {self._step_length} entries")
        rewards, terminated = as_column(step[1], "the env's rewards"), as_flags(step[2], "terminated")
        if len(step) == 5:
            truncated = as_flags(step[3], "truncated")
        else:
            truncated = terminated & [bool(info.get("TimeLimit.truncated")) for info in step[3]]
            terminated = terminated & ~truncated
        columns = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        outcome = {name: self._one_each(column, name) for name, column in columns.items()}
        return outcome | {"next_observations": self._batch(self.observation_space, step[0], "the env's observations")}

    def reset(self) -> None:
        """Forget the recorded steps, and any reset that an env still had to make. Call it when you reset a vector env."""
        self._blocks, self._steps, self._n_rows, self._resetting = [], [], 0, np.zeros(self.n_envs, bool)

    def get(self) -> Transitions:
        """Return the rows recorded since the last call, step by step and env by env within a step, and empty the buffer."""
        if not self._n_rows:
            raise ValueError("The buffer has no rows: call add first")
        self._blocks, self._steps = [concatenate(self._blocks + self._steps)], []
        fields = dict(self._blocks[0])
        kept, masks = fields.pop("kept"), fields.pop("next_masks", None)
        following = np.arange(len(kept)) + self.n_envs
        following[fields["terminated"] | fields["truncated"] | (following >= len(kept))] = -1
        if self.policy is not None:
            # Where the caller reset the env in mid-episode, the following action belongs to another state.
            following = keep_equal(following, fields["next_observations"], fields["observations"])
            next_actions = fields["actions"][np.where(following < 0, np.arange(len(kept)), following)]
            if len(missing := np.flatnonzero(kept & (following < 0) & ~fields["terminated"])):
                drawn = self.policy(take(fields["next_observations"], missing), take(masks, missing))
                next_actions = next_actions.astype(np.result_type(next_actions, drawn), copy=False)
                next_actions[missing] = drawn
            fields["next_actions"] = next_actions
        fields["successors"] = np.where(following < 0, -1, np.cumsum(kept)[following] - 1)
        data = Transitions(**fields if kept.all() else take(fields, kept))
        self.kept, self._blocks, self._n_rows = kept.reshape(-1, self.n_envs), [], 0
        return data
