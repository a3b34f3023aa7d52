"""The steps of one rollout. Keeping a step costs almost nothing, because all are read and checked together."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.buffer import Record, hit_time_limit, info_of, put_final_observation
from sb3_neural_td.acting.normalization import Info, Observations
from sb3_neural_td.encoding.arrays import concatenate, n_rows
from sb3_neural_td.encoding.spaces import read


class End(NamedTuple):
    """The last step of an episode."""

    row: int
    truncated: bool
    final_observation: object


class StepLog:
    """The steps of an SB3 ``VecEnv``. It keeps the arrays that it is given, so nobody may change them afterwards."""

    def __init__(self, observation_space: spaces.Space, n_envs: int) -> None:
        self.observation_space = observation_space
        self.n_envs = n_envs
        self.before: list[Observations] = []
        self.actions: list[np.ndarray] = []
        self.after: list[Observations] = []
        #: For each step, what its rewards were divided by
        self.reward_scales: list[float] = []
        self.ends: list[End] = []

    def __len__(self) -> int:
        return len(self.actions)

    def add(self, before: Observations, actions: np.ndarray, after: Observations, reward_scale: float) -> None:
        self.before.append(before)
        self.actions.append(actions)
        self.after.append(after)
        self.reward_scales.append(reward_scale)

    def end_episodes(self, dones: np.ndarray, infos: list[Info]) -> list[int]:
        """Note the episodes that the latest step has ended. Return the envs that a time limit has cut."""
        first_row = (len(self) - 1) * self.n_envs
        cut = []
        for i in np.flatnonzero(dones).tolist():
            info = info_of(infos, i)
            self.ends.append(End(first_row + i, hit_time_limit(info), info.get("terminal_observation")))
            if hit_time_limit(info):
                cut.append(i)
        return cut

    def rows(self, rewards: np.ndarray) -> Record:
        """:param rewards: (steps, envs) as the algorithm saw them"""
        observations = read(self.observation_space, concatenate(self.before), "observations")
        n = n_rows(observations)
        if n != rewards.size:
            raise ValueError(f"The rollout buffer has {rewards.size} rows for {n} steps: the critic needs one for each")
        record = {
            "observations": observations,
            "actions": np.concatenate(self.actions),
            "rewards": (rewards * np.array(self.reward_scales)[:, None]).ravel(),
            "next_observations": read(self.observation_space, concatenate(self.after), "the env's observations"),
            "terminated": np.zeros(n, bool),
            "truncated": np.zeros(n, bool),
        }
        for end in self.ends:
            record["truncated" if end.truncated else "terminated"][end.row] = True
            put_final_observation(self.observation_space, record, end.row, end.final_observation, env=end.row % self.n_envs)
        return record
