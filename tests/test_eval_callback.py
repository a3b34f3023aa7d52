"""``NeuralTDEvalCallback``."""

import csv
import inspect

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_neural_td
from sb3_neural_td import NeuralTDEvalCallback, evaluate
from tests.test_evaluate_figures import Game
from tests.toys import same


def short(env_id="Pendulum-v1"):
    return Monitor(gym.make(env_id, max_episode_steps=5))


def test_it_takes_the_stock_arguments():
    ours, stock = (list(inspect.signature(cls).parameters.values()) for cls in (NeuralTDEvalCallback, EvalCallback))
    assert [(each.name, each.default) for each in ours[: len(stock)]] == [(each.name, each.default) for each in stock]


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        (sb3.PPO, "Pendulum-v1", {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "use_sde": True}),
        (sb3_neural_td.A2C, "CartPole-v1", {}),
        (sb3.DQN, "CartPole-v1", {"learning_starts": 8, "buffer_size": 100}),
        (sb3.SAC, "Pendulum-v1", {"learning_starts": 24, "buffer_size": 100, "batch_size": 4}),
    ],
)
def test_the_training_is_bit_identical(algorithm, env_id, options, tmp_path):
    def train(callback):
        env = VecNormalize(make_vec_env(lambda: short(env_id)))
        return algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}, **options).learn(32, callback)

    settings = {"eval_freq": 7, "n_trial_episodes": 3, "deterministic": False, "verbose": 0}
    callback = NeuralTDEvalCallback(short(env_id), n_eval_episodes=2, best_model_save_path=str(tmp_path), **settings)
    assert same(train(callback).policy.state_dict(), train(None).policy.state_dict())
    assert callback.evaluations_timesteps[:4] == [7, 14, 21, 28]
    assert evaluate(tmp_path / "best_model.zip", short(env_id), n_episodes=2).episode_length.value == 5


def test_what_is_logged_and_saved(tmp_path):
    model = sb3.A2C("MlpPolicy", Game(), seed=0)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    callback = NeuralTDEvalCallback(Game, eval_freq=5, n_eval_episodes=8, log_path=str(tmp_path), metrics=["cost"], verbose=0)
    model.learn(10, callback)
    with open(tmp_path / "progress.csv") as file:
        row = list(csv.DictReader(file))[-1]
    assert [float(row[f"eval/{key}"]) for key in ("mean_reward", "mean_reward_low", "mean_ep_length", "metrics/cost")] == [
        70,
        70,
        10,
        6,
    ]
    success = callback.last_result.metrics["is_success"]
    assert (float(row["eval/success_rate_low"]), float(row["eval/success_rate_high"])) == pytest.approx(success.interval)
    saved = np.load(tmp_path / "evaluations.npz")
    assert saved["timesteps"].tolist() == [5, 10] and (saved["results"] == 70).all() and (saved["ep_lengths"] == 10).all()
    assert saved["successes"].shape == (2, 8) and saved["intervals"].tolist() == [[70, 70]] * 2
    assert callback.last_mean_reward == callback.best_mean_reward == 70


class Noisy(gym.Env):
    """One step pays the action, and noise that differs for any two actions."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        rng = np.random.default_rng([self.np_random.integers(2**31), int(1e5 * abs(action[0]))])
        return np.zeros(1, np.float32), float(action[0]) + rng.normal(), True, False, {}


class Script(BaseCallback):
    """Sets the model's action: nearly 0 for thirty steps, and then 3."""

    def _on_step(self):
        with th.no_grad():
            self.model.policy.action_net.bias.fill_(3 * (self.n_calls > 30) + 1e-4 * self.n_calls)
        return True


class Notes(BaseCallback):
    def _init_callback(self):
        self.steps = []

    def _on_step(self):
        self.steps.append(self.num_timesteps)
        return True


def test_the_best_model_is_replaced_on_evidence_and_not_on_luck(tmp_path):
    notes = Notes()
    callback = NeuralTDEvalCallback(Noisy, notes, eval_freq=1, best_model_save_path=str(tmp_path), verbose=0)
    sb3.A2C("MlpPolicy", Noisy(), learning_rate=0, n_steps=31, seed=0).learn(31, [Script(), callback])
    records = np.maximum.accumulate(np.mean(callback.evaluations_results, axis=1))
    assert notes.steps == [1, 31] and len(set(records)) > 2  # EvalCallback would have taken each record
    assert sb3.A2C.load(tmp_path / "best_model").predict([0], deterministic=True)[0] == pytest.approx(3, abs=0.01)


def test_stock_callbacks_stop_the_training():
    stop = StopTrainingOnRewardThreshold(2)
    callback = NeuralTDEvalCallback(Noisy, stop, eval_freq=4, verbose=0)
    assert sb3.A2C("MlpPolicy", Noisy(), learning_rate=0, seed=0).learn(100, [Script(), callback]).num_timesteps == 32
