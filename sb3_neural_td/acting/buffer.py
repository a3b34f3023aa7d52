"""The on-policy buffer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from sb3_neural_td.acting.normalization import Info
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.data.envs import Env, describe_env
from sb3_neural_td.data.transitions import Transitions, keep_equal, renumbered
from sb3_neural_td.encoding.arrays import (
    as_array,
    as_column,
    as_flags,
    check_finite,
    concatenate,
    leaves,
    n_rows,
    take,
    tree_map,
)
from sb3_neural_td.encoding.spaces import is_image, read

#: Steps that are joined into one set of arrays. The arrays of a single step cost far more memory than their numbers.
BLOCK = 256
#: The lengths of what ``step`` returns
SB3_STEP = 4
GYMNASIUM_STEP = 5

#: Batches under the field names of ``Transitions``
type Record = dict[str, Any]


class SarsaBuffer:
    """
    Turns the steps of an env into exact (s, a, r, s', a') rows, across episode ends and time limits.

    :param env: The Gymnasium env, vector env or SB3 ``VecEnv`` that you step. Only its spaces and reset mode are read.
    :param policy: Draws a' where the env never got one: at a time limit, and after the last step. Without it
        ``next_actions`` is None, which is enough for a V critic.
    """

    def __init__(self, env: Env, policy: object = None) -> None:
        self.observation_space, self.action_space, self.n_envs, self.mode = describe_env(env)
        if policy is not None and not isinstance(policy, BatchPolicy):
            policy = BatchPolicy(policy, self.observation_space, self.action_space)
        self.policy: BatchPolicy | None = policy
        #: ``(steps, envs)`` which steps before the last ``get`` became rows. An env that resets on its next step skips one.
        self.kept = np.zeros((0, self.n_envs), bool)
        self._step_length = SB3_STEP if isinstance(env, VecEnv) else GYMNASIUM_STEP
        self._resetting = np.zeros(self.n_envs, bool)
        self._blocks: list[Record] = []
        self._steps: list[Record] = []
        self._n_rows = 0

    def __len__(self) -> int:
        return self._n_rows

    def _batch(self, space: gym.Space, data: object, name: str) -> Any:
        is_box = type(space) is gym.spaces.Box
        if is_box and type(data) is np.ndarray and data.dtype == space.dtype and data.shape[1:] == space.shape:
            check_finite(data, name)  # nothing else can be wrong with the usual batch
            return self._one_each(data, name)
        return self._one_each(read(space, data, name), name)

    def _one_each[T](self, batch: T, name: str) -> T:
        if n_rows(batch) != self.n_envs:
            raise ValueError(f"{name} has {n_rows(batch)} rows, but there are {self.n_envs} envs")
        return batch

    def add(self, observations: object, actions: object, step: tuple) -> Record:
        """
        Record one step of all the envs.

        :param observations: The raw observations from before the step, ``(envs, ...)``, or one for a single env
        :param actions: What the env was given, in its units, ``(envs, ...)``, or one for a single env
        :param step: All that ``env.step(actions)`` returned
        :return: What was recorded, under the field names of ``Transitions``, with one row for each env. Its entry ``"kept"``
            is False for an env whose step was only an automatic reset, and is left out of the data.
        """
        record = self._read_outcome(step)
        record["observations"] = self._batch(self.observation_space, observations, "observations")
        record["actions"] = self._batch(self.action_space, actions, "actions")
        if any(map(np.shares_memory, leaves(record["observations"]), leaves(record["next_observations"]), strict=True)):
            raise ValueError(
                "observations is the step's own array. Pass those from before it, copied if the env reuses its array"
            )
        record = {name: tree_map(np.array, field) for name, field in record.items()}
        record["kept"] = ~self._resetting
        done = record["terminated"] | record["truncated"]
        if self.mode == AutoresetMode.SAME_STEP:
            for i in done.nonzero()[0].tolist():
                put_final_observation(self.observation_space, record, i, _final_observation(step, i), env=i)
        elif self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done & record["kept"]
        self._append(record)
        return record

    def _append(self, record: Record) -> None:
        if len(self._steps) == BLOCK:
            self._blocks.append(concatenate(self._steps))
            self._steps = []
        self._steps.append(record)
        self._n_rows += int(np.count_nonzero(record["kept"]))

    def extend(self, record: Record) -> None:
        """Take the rows of whole steps as they are, by the field names of ``Transitions``. ``get`` checks them."""
        self._append(record | {"kept": np.ones(len(record["rewards"]), bool)})

    def _read_outcome(self, step: tuple) -> Record:
        if not isinstance(step, tuple | list) or len(step) != self._step_length:
            raise ValueError(f"step must be the whole tuple that env.step returned, with {self._step_length} entries")
        rewards = self._one_each(as_column(step[1], "the env's rewards"), "rewards")
        terminated = self._one_each(as_flags(step[2], "terminated"), "terminated")
        if len(step) == GYMNASIUM_STEP:
            truncated = self._one_each(as_flags(step[3], "truncated"), "truncated")
        else:
            truncated = np.zeros(self.n_envs, bool)
            for i in terminated.nonzero()[0].tolist():
                truncated[i] = hit_time_limit(info_of(step[3], i))
            terminated = terminated & ~truncated
        next_observations = self._batch(self.observation_space, step[0], "the env's observations")
        return {"rewards": rewards, "terminated": terminated, "truncated": truncated, "next_observations": next_observations}

    def reset(self) -> None:
        """Forget the recorded steps, and any reset that an env still had to make. Call it when you reset a vector env."""
        self._resetting = np.zeros(self.n_envs, bool)
        self._empty()

    def _empty(self) -> None:
        self._blocks = []
        self._steps = []
        self._n_rows = 0

    def get(self) -> Transitions:
        """Return the rows recorded since the last call, step by step and env by env within a step, and empty the buffer."""
        if not self._n_rows:
            raise ValueError("The buffer has no rows: call add first")
        self._blocks = [concatenate(self._blocks + self._steps)]
        self._steps = []
        fields = dict(self._blocks[0])
        kept = fields.pop("kept")
        masks = fields.pop("next_masks", None)
        following = np.arange(len(kept)) + self.n_envs
        following[fields["terminated"] | fields["truncated"] | (following >= len(kept))] = -1
        if self.policy is not None:
            # Where the caller reset the env in mid-episode, the following action belongs to another state.
            following = keep_equal(following, fields["next_observations"], fields["observations"])
            next_actions = fields["actions"][np.where(following < 0, np.arange(len(kept)), following)]
            missing = np.flatnonzero(kept & (following < 0) & ~fields["terminated"])
            if len(missing):
                drawn = self.policy(take(fields["next_observations"], missing), take(masks, missing))
                next_actions = next_actions.astype(np.result_type(next_actions, drawn), copy=False)
                next_actions[missing] = drawn
            fields["next_actions"] = next_actions
        fields["successors"] = renumbered(following, kept)
        data = Transitions(**fields if kept.all() else take(fields, kept))
        self.kept = kept.reshape(-1, self.n_envs)
        self._empty()
        return data


def info_of(infos: Sequence[Info], i: int) -> Info:
    """Some ``VecEnv``s give no infos at all."""
    return infos[i] if len(infos) else {}


def hit_time_limit(info: Info) -> bool:
    """Whether an episode that a ``VecEnv`` reports as done was cut, and did not terminate."""
    return bool(info.get("TimeLimit.truncated", False))


def _final_observation(step: tuple, i: int) -> object:
    if len(step) == SB3_STEP:
        return info_of(step[3], i).get("terminal_observation")
    return step[4]["final_obs"][i] if "final_obs" in step[4] else None


def put_final_observation(space: gym.Space, record: Record, row: int, final: object, env: int) -> None:
    """
    Replace the s' of a row, which is the first observation of the next episode.

    SB3 runs without a final observation, and never reads that of an episode that terminated. So the observation
    before stands in for one that is missing, or that a wrapper has left in another form where it has no value.
    """
    replacement = take(record["observations"], np.s_[row : row + 1])
    if final is not None:
        try:
            replacement = read(space, _shaped(space, final), f"the final observation of env {env}")
        except ValueError:
            if not record["terminated"][row]:
                raise
    for batch, part in zip(leaves(record["next_observations"]), leaves(replacement), strict=True):
        batch[row] = part[0]


def _shaped(space: gym.Space, observation: Any) -> object:
    """An observation as a vector env would have stored it: in its space's shape, and whole if the space is."""
    if isinstance(space, gym.spaces.Dict) and isinstance(observation, Mapping):
        return {key: _shaped(space[key], part) for key, part in observation.items() if key in space.spaces}
    if not isinstance(space, gym.spaces.Box) or isinstance(observation, Mapping):
        return observation
    array = as_array(observation, "the final observation")
    is_loose = array.size == math.prod(space.shape) and not (is_image(space) and array.ndim == len(space.shape))
    if is_loose:
        array = array.reshape(space.shape)
    return np.trunc(array) if is_image(space) and space.dtype == np.uint8 and array.dtype.kind == "f" else array
