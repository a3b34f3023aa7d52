"""``evaluate`` from logged data, and the readers of logs."""

from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.evaluation_tasks import Linear, Regulator, table_value
from benchmarks.tabular import Table, TablePolicy
from sb3_neural_td import Transitions, collect
from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.evaluation import evaluate
from sb3_neural_td.evaluation.starts import find_starts, linked

QUICK = {"seed": 0, "critic_kwargs": {"max_updates": 5000, "width": 64}}
LOGGER = Linear((0.5, 1.0), 1.0)


def coin(observation):
    return np.random.randint(2)


@pytest.fixture(scope="module")
def logs():
    return collect(LOGGER, Regulator(), 6400, seed=0)


@pytest.fixture(scope="module")
def lake():
    table = Table("FrozenLake-v1")
    return table, collect(TablePolicy(table.epsilon_greedy(0.6)), "FrozenLake-v1", 20_000, seed=0)


def test_the_value_is_the_evaluated_policys_and_has_no_time_limit(logs):
    result = evaluate(Linear(), data=logs, gamma=0.95, seed=0, starts=np.random.default_rng(0).normal(size=(4000, 2)))
    assert result.interval[0] < Linear().value(0.95, 2000) < result.interval[1]
    assert result.interval[0] > LOGGER.value(0.95, 2000)
    assert result.monte_carlo is None and "no time limit" in str(result)


def test_a_table_is_solved_with_and_without_a_time_limit(lake):
    table, data = lake
    chances = table.epsilon_greedy(0.1)
    for horizon in (20, None):
        result = evaluate(TablePolicy(chances), data=data, horizon=horizon, seed=0)
        truth = table_value(table, chances, horizon or 3000)
        assert result.interval[0] < truth < result.interval[1] and np.ptp(result.interval) < 0.5 * truth
    assert result.critic.action_values([14])[0] == pytest.approx(table.q(chances)[14], abs=0.15)


def test_a_rare_large_reward_is_valued_at_its_mean():
    zeros = np.zeros(1000, int)
    data = Transitions(
        observations=zeros,
        actions=zeros,
        rewards=100.0 * (np.arange(1000) % 10 == 0),
        next_observations=zeros,
        terminated=zeros + 1,
    )
    result = evaluate(lambda observation: 0, data=data, seed=0)
    assert result.value == pytest.approx(10) and result.q(0, 0) == pytest.approx([10], abs=1.5)
    assert result.estimate.standard_error == pytest.approx(30 / 1000**0.5, rel=0.02)


def test_poor_coverage_withholds_the_interval(logs):
    always_down = collect(lambda observation: 1, "FrozenLake-v1", 1000, seed=0)
    always_left = collect(lambda observation: 0, "CartPole-v1", 1000, seed=0)
    for policy, data in ((lambda observation: 2, always_down), (coin, always_left), (Linear((-0.5, 0.0)), logs)):
        result = evaluate(policy, data=data, **QUICK)
        assert result.interval is None and "extrapolation" in str(result) and result.to_dict()["interval"] is None


def test_shuffled_rows_need_their_starts_unless_they_remember_them(lake):
    table, data = lake
    policy = TablePolicy(table.epsilon_greedy(0.0))
    shuffled = data[np.random.default_rng(0).permutation(len(data))]
    bare = replace(shuffled, successors=None, midway=None)
    with pytest.raises(ValueError, match="starts="):
        evaluate(policy, data=bare, **QUICK)
    values = [evaluate(policy, data=bare, starts=0, **QUICK).value, evaluate(policy, data=shuffled, **QUICK).value]
    assert values == pytest.approx([evaluate(policy, data=data, **QUICK).value] * 2)


def test_files_and_mistakes(logs, tmp_path):
    logs.save(tmp_path / "logs.npz")
    assert evaluate(Linear(), data=tmp_path / "logs.npz", **QUICK).value == evaluate(Linear(), data=logs, **QUICK).value
    (tmp_path / "junk.pkl").write_text("junk")
    empty = ReplayBuffer(5, spaces.Discrete(2), spaces.Discrete(2))
    mistakes = {
        "no actions": replace(logs, actions=None),
        "damaged": tmp_path / "junk.pkl",
        "must be Transitions": [1],
        "empty": empty,
    }
    for message, data in mistakes.items():
        with pytest.raises(ValueError, match=message):
            evaluate(Linear(), data=data)
    with pytest.raises(ValueError, match="observations has shape"):
        evaluate(DQN("MlpPolicy", "CartPole-v1", buffer_size=1), data=logs)


class Recorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **kwargs):
        self.last, info = super().reset(**kwargs)
        return self.last, info

    def step(self, action):
        step = super().step(action)
        self.rows.append(np.hstack([self.last, action, *step[:4]]))
        self.last = step[0]
        return step


@pytest.mark.parametrize("size", [1000, 44])
def test_a_replay_buffer_gives_what_the_envs_saw(size, tmp_path):
    """Pendulum's actions are stored scaled. The smaller buffer wraps around, in mid-episode."""
    env = VecNormalize(make_vec_env(lambda: Recorder(gym.make("Pendulum-v1", max_episode_steps=7)), 2))
    model = SAC("MlpPolicy", env, buffer_size=size, learning_starts=1000, policy_kwargs={"net_arch": [8]}).learn(64)
    model.save_replay_buffer(tmp_path / "buffer")
    logs = read_logs(tmp_path / "buffer")
    data, seen = logs.transitions, np.stack(env.get_attr("rows"), axis=1).reshape(64, -1)[-size:]
    columns = [data.observations, data.actions, data.next_observations, data.rewards, data.terminated, data.truncated]
    assert np.column_stack(columns) == pytest.approx(seen, abs=1e-5)
    assert list(find_starts(linked(data), False).rows) == [
        row - 64 + len(seen) for row in range(64 - len(seen), 64) if row // 2 % 7 == 0
    ]
    raw = replace(data, actions=seen[:, 3:4], successors=None)
    results = [evaluate(model, data=source, **QUICK) for source in (model.replay_buffer, raw)]
    assert results[0].q(seen[:5, :3], seen[:5, 3]) == pytest.approx(results[1].q(seen[:5, :3], seen[:5, 3]), rel=1e-3)


def test_replay_buffers_with_shared_memory_and_with_dicts():
    env = Recorder(gym.make("CartPole-v1"))
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = DQN("MlpPolicy", env, buffer_size=50, learning_starts=1000, seed=0, **options).learn(80)
    data, seen = read_logs(model.replay_buffer).transitions, np.array(env.rows[-49:])
    assert data.observations == pytest.approx(seen[:, :4]) and np.array_equal(data.terminated, seen[:, 10])
    assert data.next_observations[~data.terminated] == pytest.approx(seen[~data.terminated, 5:9])
    assert "does not record time limits" in str(evaluate(model, data=model.replay_buffer, **QUICK))

    model = DQN("MultiInputPolicy", SimpleMultiObsEnv(channel_last=True), buffer_size=50, learning_starts=1000).learn(40)
    result = evaluate(model, data=model.replay_buffer, seed=0, critic_kwargs={"observation_keys": ["vec"], "max_updates": 100})
    assert np.array_equal(result.data.observations["vec"], model.replay_buffer.observations["vec"][:40, 0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("FrozenLake-v1", desc=["SFG", "HFF"], is_slippery=False, max_episode_steps=3))
    for actions in ([2, 2], [1], [0, 2, 0]):
        env.reset(seed=0)
        for action in actions:
            env.step(action)
    dataset = env.create_dataset("lake/three-v0")
    data = read_logs(dataset).transitions
    assert data.observations.tolist() == [0, 1, 0, 0, 0, 1] and data.next_observations.tolist() == [1, 2, 3, 0, 1, 0]
    assert data.terminated.tolist() == [0, 1, 1, 0, 0, 0] and data.truncated.tolist() == [0, 0, 0, 0, 0, 1]
    assert data.next_steps().tolist() == [1, -1, -1, 4, 5, -1]
    assert evaluate(lambda observation: 2, data="lake/three-v0", gamma=0.9, **QUICK).value == pytest.approx(0.9)


def test_a_diverging_critic_is_restrained_and_reported():
    """Each s' is twice its s, and bootstrapping from there feeds on itself. No return of these rewards can exceed 10."""
    s = np.random.default_rng(0).uniform(-1, 1, (500, 1))
    data = Transitions(observations=s, actions=0 * s, rewards=s, next_observations=2 * s, terminated=0 * s)
    result = evaluate(
        lambda observation: [0.0], data=data, gamma=0.9, starts=[0.5], seed=0, critic_kwargs={"max_updates": 50_000}
    )
    assert result.interval is None and "extrapolation" in str(result)
    assert abs(result.value) <= 10 and result.critic.options.radius == 15


def test_logs_that_never_show_a_reward_say_so():
    """The policy keeps to the top row, and never reaches the goal."""
    result = evaluate(lambda observation: 3, data=collect(lambda observation: 3, "FrozenLake-v1", 4000, seed=0), **QUICK)
    assert result.value == pytest.approx(0, abs=1e-9) and "never happened" in str(result)
