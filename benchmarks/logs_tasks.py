"""Training runs whose checkpoints and buffers are evaluated from logs, and the checkpoints' true values."""

import json
import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import CheckpointCallback

import benchmarks.custom_tasks  # noqa: F401 (it registers Inventory-v0)
from benchmarks.tasks import GAMMA
from sb3_neural_td import DQN, SAC, evaluate

RUNS = Path(os.environ.get("LOGS_RUNS", Path(tempfile.gettempdir(), "sb3_neural_td_logs")))
N_CHECKPOINTS = 10
#: Stands for no time limit: the steps after it have 0.2% of the weight
ENDLESS = 600


@dataclass(frozen=True)
class Run:
    """
    One run of this package's DQN or SAC.

    :param n_episodes: Of each checkpoint, for its true value
    :param against_fqe: The checkpoints for which the baseline, which is slow, is fitted too
    """

    env_id: str
    algorithm: type
    n_steps: int
    n_episodes: int
    is_held_out: bool
    against_fqe: tuple[int, ...] = (9,)
    seed: int = 0

    @property
    def folder(self) -> Path:
        return RUNS / f"{self.env_id}-{self.seed}"

    def buffer(self) -> Path:
        """The run's replay buffer. The first call trains."""
        path = self.folder / "buffer.pkl"
        if not path.exists():
            model = self.algorithm("MlpPolicy", self.env_id, buffer_size=self.n_steps + 1, seed=self.seed)
            model.learn(self.n_steps, CheckpointCallback(self.n_steps // N_CHECKPOINTS, str(self.folder)))
            model.save_replay_buffer(path)
        return path

    def checkpoints(self) -> list:
        self.buffer()
        steps = self.n_steps // N_CHECKPOINTS * np.arange(1, N_CHECKPOINTS + 1)
        return [self.algorithm.load(self.folder / f"rl_model_{step}_steps.zip") for step in steps]

    def truth(self) -> dict:
        """The deterministic checkpoints' "values" with their standard "errors", and the "starts" of their episodes."""
        path = self.folder / "truth.json"
        if not path.exists():
            results = [true_value(model, self.env_id, self.n_episodes, deterministic=True) for model in self.checkpoints()]
            data = results[0].data
            found = {
                "values": [result.value for result in results],
                "errors": [result.estimate.standard_error for result in results],
                "starts": data.observations[results[0].episodes.times == 0].tolist(),
            }
            path.write_text(json.dumps(found))
        return {name: np.array(numbers) for name, numbers in json.loads(path.read_text()).items()}


def true_value(policy, env_id: str, n_episodes: int, deterministic: bool = False, wrapper=lambda env: env):
    make = partial(gym.make, env_id, max_episode_steps=ENDLESS)
    options = {"n_episodes": n_episodes, "use_critic": False, "progress_bar": False}
    return evaluate(policy, lambda: wrapper(make()), GAMMA, deterministic=deterministic, seed=1, **options)


TASKS = {
    run.env_id: run
    for run in (
        Run("CartPole-v1", DQN, 20_000, 64, is_held_out=False, against_fqe=(4, 9)),
        Run("Pendulum-v1", SAC, 6_000, 32, is_held_out=False, against_fqe=(4, 9)),
        Run("Hopper-v5", SAC, 20_000, 24, is_held_out=False),
        Run("Inventory-v0", DQN, 20_000, 64, is_held_out=True),
        Run("LunarLander-v3", DQN, 30_000, 256, is_held_out=True),
        Run("HalfCheetah-v5", SAC, 20_000, 16, is_held_out=True),
    )
}
