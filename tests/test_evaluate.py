"""``evaluate`` with an env, against values known in closed form."""

import json
import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.evaluation_tasks import Linear, Regulator, table_value
from benchmarks.tabular import Table, TablePolicy
from sb3_neural_td.evaluation import evaluate
from sb3_neural_td.evaluation.episodes import MIN_PATIENCE
from sb3_neural_td.evaluation.statistics import Estimate, control_coefficients, difference_interval

QUICK = {"critic_kwargs": {"max_updates": 5000, "width": 64}}


class Clock(gym.Env):
    """Pays 1 a step, plus the action. Each episode's length is drawn from ``lengths``; 0 never ends."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, lengths=(0,), truncates=False):
        self.lengths, self.truncates = lengths, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice(self.lengths)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return (
            np.zeros(1, np.float32),
            1.0 + action,
            self.left == 0 and not self.truncates,
            self.left == 0 and self.truncates,
            {},
        )


def idle(observation):
    return 0


def contains(interval, value, slack=0.5):
    """Within the interval made half as wide again, so that no test hangs on a 1-in-20 event."""
    low, high = interval
    return low - slack * (high - low) / 2 <= value <= high + slack * (high - low) / 2


@pytest.fixture(scope="module")
def regulator():
    return evaluate(Linear(), Regulator(), gamma=0.95, n_steps=8000, seed=0)


def test_the_value_is_right_and_far_tighter_than_monte_carlo(regulator):
    truth = Linear().value(0.95, Regulator.LIMIT)
    assert contains(regulator.interval, truth) and contains(regulator.monte_carlo_interval, truth)
    assert np.ptp(regulator.interval) < 0.6 * np.ptp(regulator.monte_carlo_interval)
    assert regulator.monte_carlo == regulator.returns.mean()
    assert 7000 < regulator.n_steps < 9000


def test_the_summary_puts_the_monte_carlo_mean_under_the_value_that_it_belongs_to():
    class Costly(Regulator):
        def step(self, action):
            return *super().step(action)[:4], {"cost": np.ones(self.num_envs), "_cost": np.ones(self.num_envs, bool)}

    lines = str(evaluate(Linear(), Costly(), n_episodes=10, use_critic=True, metrics=["cost"], seed=0, **QUICK)).splitlines()
    assert [line.split("  ")[0] for line in lines[2:5]] == ["Discounted value", "Its Monte Carlo mean", "cost"]


def test_held_out_predictions_follow_the_returns(regulator):
    predicted, observed = regulator.held_out
    assert np.corrcoef(predicted, observed)[0, 1] > 0.8
    assert np.mean(predicted) == pytest.approx(np.mean(observed), rel=0.1)


def test_the_summary_says_what_the_number_means(regulator):
    for words in ("gamma = 0.95", "deterministic = False", f"{regulator.n_steps:,} steps", "raw reward units", "Monte Carlo"):
        assert words in str(regulator)
    assert str(regulator).startswith("Episode return")
    assert json.loads(json.dumps(regulator.to_dict()))["interval"] == list(regulator.interval)


def test_the_luck_of_the_actions_is_removed():
    """The return is a sum of coin tosses, all of which the critic can account for."""
    env = SyncVectorEnv([lambda: Clock((10,), truncates=True)] * 8)
    result = evaluate(lambda observation: np.random.randint(2), env, gamma=0.5, n_steps=3000, seed=0)
    assert contains(result.interval, 1.5 * (1 - 0.5**10) / 0.5)
    assert np.ptp(result.interval) < 0.4 * np.ptp(result.monte_carlo_interval)


def test_the_luck_of_several_continuous_actions_is_removed():
    class Sums(Clock):
        action_space = spaces.Box(-1, 1, (2,))

        def step(self, action):
            return super().step(action[0] - 2 * action[1])

    result = evaluate(lambda _: np.random.uniform(-1, 1, 2), lambda: Sums((10,), True), gamma=0.5, n_steps=2000, seed=0)
    assert contains(result.interval, 2 * (1 - 0.5**10))
    assert np.ptp(result.interval) < 0.5 * np.ptp(result.monte_carlo_interval)


def test_a_useless_critic_costs_no_accuracy():
    result = evaluate(Linear(), Regulator(), gamma=0.95, n_steps=8000, seed=1, critic_kwargs={"max_updates": 20})
    assert contains(result.interval, Linear().value(0.95, Regulator.LIMIT))
    assert np.ptp(result.interval) < 1.05 * np.ptp(result.monte_carlo_interval)


def test_the_value_stops_at_the_time_limit_and_v_looks_past_it():
    result = evaluate(idle, Clock((10,), truncates=True), n_steps=300, seed=0, **QUICK)
    assert result.value == pytest.approx((1 - 0.99**10) / 0.01) == result.monte_carlo
    assert result.v([0.0]) == pytest.approx([100], rel=0.01)
    assert "same return" in str(result) and "nan" not in str(result)


def test_an_env_that_never_ends():
    result = evaluate(idle, Clock(), gamma=0.9, n_steps=500, seed=0, **QUICK)
    assert result.value == pytest.approx(10, rel=1e-5) and contains(result.interval, 10, slack=0)
    assert result.episode_return is None and "did not end" in str(result)
    assert result.n_episodes == 6 and result.n_steps == pytest.approx(MIN_PATIENCE + 500, abs=100)


def test_undiscounted_returns():
    assert evaluate(idle, Clock((7,), truncates=True), gamma=1, n_steps=100, **QUICK).value == pytest.approx(7)
    with pytest.raises(ValueError, match="has not ended"):
        evaluate(Linear(), type("Endless", (Regulator,), {"LIMIT": -1})(10), gamma=1, n_steps=10)


def test_long_episodes_count_as_much_as_short_ones():
    """Half last 1 step and half 50. Of those that finish within the budget, all would be short."""
    result = evaluate(idle, SyncVectorEnv([lambda: Clock((1, 50))] * 100), gamma=1, n_steps=2000, seed=0, **QUICK)
    assert result.monte_carlo == pytest.approx(25.5, abs=7) and contains(result.interval, 25.5)


@pytest.mark.parametrize("kind", ["one", "VecEnv", *AutoresetMode])
def test_every_kind_of_env_gives_whole_episodes(kind):
    makers = [lambda: Clock((2, 5))] * 3
    env = (
        makers[0]()
        if kind == "one"
        else DummyVecEnv(makers)
        if kind == "VecEnv"
        else SyncVectorEnv(makers, autoreset_mode=kind)
    )
    result = evaluate(idle, env, gamma=0.5, n_steps=100, seed=0, **QUICK)
    assert set(result.returns) == {1.5, 1.9375}


def test_a_table_with_its_time_limit():
    table = Table("FrozenLake-v1")
    chances = table.epsilon_greedy(0.1)
    result = evaluate(TablePolicy(chances), "FrozenLake-v1", n_steps=40_000, seed=0)
    assert contains(result.interval, table_value(table, chances, 100))
    states = [0, 4, 8, 9, 13, 14]
    assert result.v(states) == pytest.approx(np.sum(chances * table.q(chances), axis=1)[states], abs=0.06)


def test_exploration_teaches_q_the_other_action_and_leaves_the_value_alone():
    options = {"gamma": 0.5, "n_steps": 600, "seed": 0}
    plain, explored = (evaluate(idle, Clock((20,), True), exploration=rate, **options) for rate in (0, 0.5))
    assert plain.coverage == pytest.approx(0.5, abs=0.05) and explored.coverage == 1
    assert explored.value == pytest.approx(2, rel=1e-3)
    assert explored.q([[0], [0]], [0, 1]) == pytest.approx([2, 3], abs=0.05)


class Screens(gym.Env):
    """One step, which pays 1 if the bright half of the screenshot is the top."""

    observation_space, action_space = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(2)

    @staticmethod
    def screen(top):
        image = np.zeros((16, 16, 3), np.uint8)
        image[np.s_[:8] if top else np.s_[8:]] = 200
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.top = self.np_random.random() < 0.5
        return self.screen(self.top), {}

    def step(self, action):
        return self.screen(self.top), float(self.top), True, False, {}


def test_screenshots_online_and_from_logs():
    options = {"seed": 0, "critic_kwargs": {"max_updates": 4000}}
    result = evaluate(idle, Screens(), n_steps=200, **options)
    assert contains(result.interval, 0.5) and result.n_episodes == 200
    assert result.v([Screens.screen(True), Screens.screen(False)]) == pytest.approx([1, 0], abs=0.15)
    assert evaluate(idle, data=result.data, **options).value == pytest.approx(result.data.rewards.mean(), abs=0.01)
    assert evaluate(lambda observation: 1, data=result.data, **options).interval is None


def test_a_seed_fixes_the_result_and_global_random_state_is_left_alone():
    def state():
        return random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2], th.get_rng_state().tolist()

    before = state()
    results = [
        evaluate(lambda observation: random.randrange(2), "CartPole-v1", n_steps=400, seed=s, **QUICK) for s in (3, 3, None)
    ]
    results[0].v(np.zeros(4))
    assert results[0].to_dict() == results[1].to_dict() and results[0].value != results[2].value
    assert state() == before


def test_progress_is_shown_on_request_or_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sb3_neural_td.evaluation.estimator.PATIENCE", 0)
    for is_terminal, asked, shown in ((False, None, False), (False, True, True), (True, None, True), (True, False, False)):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        evaluate(idle, Clock((5,)), n_steps=20, progress_bar=asked)
        assert ("Collecting" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"env": None}, "either env or data"),
        ({"data": "logs.npz"}, "not both"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"n_steps": 0}, "n_steps must be"),
        ({"exploration": 2}, "exploration must be"),
        ({"policy": 3}, "policy must have"),
        ({"policy": lambda observation: 7}, "outside the space"),
        ({"env": 3}, "env must be"),
        ({"starts": [0]}, "go with data"),
        ({"critic_kwargs": {"wdith": 8}}, "Unknown critic options"),
        ({"vec_normalize": 3}, "vec_normalize must be"),
        ({"n_episodes": 0}, "n_episodes must be"),
        ({"precision": -1}, "precision must be"),
        ({"precision": {"speed": 1}}, "precision names 'speed'"),
        ({"metrics": ["cots"]}, r"metrics names \['cots'\]"),
        ({"metrics": [3]}, "metrics must be"),
        ({"n_episodes": 5, "exploration": 0.1}, "cannot go with n_episodes"),
        ({"env": Clock((2,)), "n_envs": 4}, "needs an env id"),
        ({"env": None, "data": "logs.npz", "n_episodes": 5}, "n_episodes needs an env"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"policy": idle, "env": "CartPole-v1", "n_steps": 100} | arguments)


def test_coefficients_equal_a_regression_without_the_episode():
    rng = np.random.default_rng(0)
    controls = rng.normal(size=(40, 2)) * [1, 100]
    returns = 5 + controls @ [2, -0.03] + 0.01 * rng.normal(size=40)
    returns[7] += 50
    expected = np.linalg.lstsq(np.c_[np.delete(controls, 7, 0), np.ones(39)], np.delete(returns, 7), rcond=None)[0][:2]
    assert control_coefficients(returns, controls)[7] == pytest.approx(expected, rel=1e-3)


def test_intervals_cover_skewed_returns_and_their_differences():
    rng = np.random.default_rng(0)
    estimates = [Estimate(samples, keys=np.arange(30) + 30 * i) for i, samples in enumerate(rng.exponential(size=(2000, 30)))]
    assert 0.94 < np.mean([contains(estimate.interval(), 1, slack=0) for estimate in estimates]) < 0.98
    pairs = zip(estimates[::2], estimates[1::2], strict=True)
    assert 0.94 < np.mean([contains(difference_interval(a, b), 0, slack=0) for a, b in pairs]) < 0.99


def test_importing_loads_no_optional_or_heavy_module():
    script = (
        "import sys, stable_baselines3, numba; before = set(sys.modules); import sb3_neural_td.cli;"
        "print({'matplotlib', 'minari', 'sb3_contrib', 'scipy.stats', 'joblib'} & (set(sys.modules) - before))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip() == "set()"
