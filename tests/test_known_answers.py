"""Problems whose values are known in closed form or from the env's table."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.tabular import CLIFF, TAXI, Table, TablePolicy, empirical_q
from sb3_neural_td import NeuralTDCritic, Transitions, collect
from tests.envs import LINE, PLANE, TWO, decay, decay_values, one_step, relative_error, small_critic


def episodes(start, step, n):
    """``n`` episodes, one after another. ``step(state, rng)`` gives (reward, next state, terminated)."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(n):
        rows.append((start, *step(start, rng)))
        while not rows[-1][3]:
            rows.append((rows[-1][2], *step(rows[-1][2], rng)))
    observations, rewards, next_observations, terminated = zip(*rows, strict=True)
    return Transitions(observations=observations, rewards=rewards, next_observations=next_observations, terminated=terminated)


def walk(size, reach):
    """Jump up to ``reach`` either way among states 1 to ``size``. Leaving on the left pays -1, on the right +1."""

    def step(state, rng):
        jump = int(rng.integers(-reach, reach))
        state += jump + (jump >= 0)
        return (state > size) - (state < 1), min(max(state, 0), size + 1), not 1 <= state <= size

    return step


@pytest.mark.learning
@pytest.mark.parametrize("td_lambda", [0.0, 0.9])
def test_boyan_chain(td_lambda):
    def step(state, rng):
        following = max(state - int(rng.integers(1, 3)), 0)
        return -2 if state == 1 else -3, following, following == 0

    critic = NeuralTDCritic(spaces.Discrete(13), gamma=1, seed=0, width=64, td_lambda=td_lambda)
    assert critic.fit(episodes(12, step, 2000)).converged
    np.testing.assert_allclose(critic.predict(np.arange(1, 13)), -2 * np.arange(1, 13), atol=0.3)


@pytest.mark.learning
def test_nineteen_state_walk():
    critic = NeuralTDCritic(spaces.Discrete(21), gamma=1, seed=0)
    critic.fit(episodes(10, walk(19, 1), 1000))
    np.testing.assert_allclose(critic.predict(np.arange(1, 20)), np.arange(1, 20) / 10 - 1, atol=0.06)


@pytest.mark.learning
def test_thousand_state_walk_beats_the_best_ten_groups():
    states = np.arange(1, 1001)
    moves = (np.abs(states[:, None] - states) <= 100) / 200 - np.eye(1000) / 200
    exact = np.linalg.solve(np.eye(1000) - moves, ((states - 900).clip(0) - (101 - states).clip(0)) / 200)
    np.testing.assert_allclose(exact[[0, 249]], [-0.92196, -0.47270], atol=1e-5)
    critic = NeuralTDCritic(spaces.Box(0, 1001, (1,)), gamma=1, seed=0)
    critic.fit(episodes(500, walk(1000, 100), 1500))
    assert np.sqrt(np.mean((critic.predict(states) - exact) ** 2)) < 0.0544


@pytest.mark.projection
@pytest.mark.parametrize("step_size", [2.0, 200.0])
def test_baird_star_stays_inside_the_bound_of_the_ball(step_size):
    # Every state is updated equally often, but the evaluated policy always goes to the last. Linear TD diverges.
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2
    rng = np.random.default_rng(0)
    data = Transitions(
        observations=features[rng.integers(7, size=700)],
        rewards=rng.choice([-1.0, 1.0], 700),  # without noise the values would start at the answer and never move
        next_observations=features[[6] * 700],
        terminated=np.zeros(700),
    )
    critic = small_critic(spaces.Box(0, 2, (8,)), None, 0.99, td_lambda=0, radius=5, step_size=step_size, max_updates=300_000)
    report = critic.fit(data)
    assert 0 < report.distance <= 5.001
    # The network starts at 0 and is 1-Lipschitz in its weights.
    assert np.abs(critic.predict(features) - critic.learner.units.shift).max() <= 5 * critic.value_scale
    assert critic.value_scale <= 2 / (1 - 0.99)
    assert step_size < 100 or report.bound_fraction > 0.5


@pytest.mark.learning
@pytest.mark.parametrize("env_id", ["FrozenLake-v1", TAXI, CLIFF])
def test_q_is_as_good_as_solving_the_empirical_table(env_id):
    table = Table(env_id, 0.95)
    probabilities = table.epsilon_greedy(0.3)
    data = collect(TablePolicy(probabilities), env_id, 20_000, seed=0)
    critic = NeuralTDCritic(table.env.observation_space, table.env.action_space, 0.95, seed=0)
    critic.fit(data)
    visited = data.observations, data.actions
    exact, solved = table.q(probabilities)[visited], empirical_q(data, table.shape, 0.95)[visited]
    assert relative_error(critic.predict(*visited), exact) < 1.5 * relative_error(solved, exact) + 0.01


def whole_table(table):
    """A row for each outcome of each (s, a). The outcomes of these envs are equally likely, so this is the exact model."""
    model = table.env.unwrapped.P
    rows = [(s, a, *outcome[1:]) for s in model for a in model[s] for outcome in model[s][a]]
    names = ("observations", "actions", "next_observations", "rewards", "terminated")
    return Transitions(**dict(zip(names, zip(*rows, strict=True), strict=True)))


@pytest.mark.learning
@pytest.mark.parametrize(
    ("env_id", "backup", "temperature"),
    [("FrozenLake-v1", "greedy", 0), ("FrozenLake-v1", "soft", 0.03), (TAXI, "greedy", 0), (TAXI, "soft", 1.0)],
)
def test_backups_agree_with_value_iteration(env_id, backup, temperature):
    table = Table(env_id, 0.9)
    critic = NeuralTDCritic(table.env.observation_space, table.env.action_space, 0.9, seed=0)
    critic.fit(whole_table(table), backup, temperature or 1.0)
    assert relative_error(critic.action_values(np.arange(table.shape[0])), table.optimal_q(temperature)) < 0.08


@pytest.mark.learning
@pytest.mark.parametrize("backup", ["greedy", "soft"])
def test_backups_on_a_stream(backup):
    table = Table("FrozenLake-v1", 0.9)
    data, critic = whole_table(table), small_critic(spaces.Discrete(16), spaces.Discrete(4), updates_per_step=200)
    for _ in range(15):
        critic.update(data, backup, 0.03)
    assert relative_error(critic.action_values(np.arange(16)), table.optimal_q(0.03 * (backup == "soft"))) < 0.15


@pytest.mark.learning
@pytest.mark.parametrize("given", ["next_actions", "next_probabilities"])
@pytest.mark.parametrize("td_lambda", [0.0, 0.9])
def test_off_policy_backup_uses_the_action_at_the_next_state(given, td_lambda):
    table = Table("FrozenLake-v1", 0.9, is_slippery=False)
    target = table.epsilon_greedy(0.0 if given == "next_actions" else 0.4)
    data = collect(TablePolicy(np.full((16, 4), 0.25)), table.env, 8000, seed=0)
    chances = target[data.next_observations]
    data = replace(data, **{"next_actions": None} | {given: chances.argmax(1) if given == "next_actions" else chances})
    critic = small_critic(spaces.Discrete(16), spaces.Discrete(4), td_lambda=td_lambda, max_updates=600_000)
    critic.fit(data)
    visited = data.observations, data.actions
    assert relative_error(critic.predict(*visited), table.q(target)[visited]) < 0.03


class Steady(gym.Env):
    """Reward 1 for ten steps, which end in a time limit, a termination or both."""

    observation_space, action_space = LINE, TWO

    def __init__(self, terminates, truncates):
        self.terminates, self.truncates = terminates, truncates

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.clock += 1
        # The clock is part of the state only where it ends the task.
        observation, end = np.full(1, self.terminates * self.clock / 10, np.float32), self.clock == 10
        return observation, 1.0, end and self.terminates, end and self.truncates, {}


@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize(("terminates", "truncates", "value"), [(False, True, 100), (True, False, 9.562), (True, True, 9.562)])
def test_only_termination_stops_the_bootstrap(terminates, truncates, value, method):
    critic = small_critic(LINE, None, 0.99, max_updates=200_000, updates_per_step=100)
    getattr(critic, method)(collect(lambda _: 0, Steady(terminates, truncates), 2000))
    assert critic.predict([0.0]) == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize("reward", [0.0, 3.0])
def test_constant_returns_raise_no_alarm(reward, method):
    data, critic = Transitions(**decay() | {"rewards": np.full(400, reward)}), small_critic(max_updates=None)
    report = getattr(critic, method)(data)
    np.testing.assert_allclose(critic.predict(data.observations, data.actions), 10 * reward, atol=1e-4)
    assert report.td_error < 1e-4 and report.explained_variance > 0.99 and report.bound_fraction == 0
    assert report.converged is not False


@pytest.mark.learning
def test_a_rare_large_reward_is_valued_at_its_mean():
    critic = NeuralTDCritic(TWO, seed=0)
    critic.fit(one_step(np.arange(2000) % 2, np.where(np.arange(2000) % 20 == 1, 100, 0)))
    np.testing.assert_allclose(critic.predict([0, 1]), [0, 10], atol=1)  # a Huber loss gives about 0.1


@pytest.mark.learning
@pytest.mark.parametrize("shuffled", [False, True])
def test_linear_system(shuffled):
    rows = np.random.default_rng(0).permutation(20_000) if shuffled else np.s_[:]
    data = Transitions(**{name: column[rows] for name, column in decay(2500).items()})
    assert np.mean(data.next_steps() >= 0) == pytest.approx(1 - shuffled, abs=0.001)
    critic = NeuralTDCritic(PLANE, TWO, 0.9, seed=0, width=64)
    assert critic.fit(data).converged
    assert relative_error(critic.predict(data.observations, data.actions), decay_values(data.observations, data.actions)) < 0.1


@pytest.mark.learning
def test_ten_times_more_training_does_not_drift():
    data, errors = Transitions(**decay(1000)), []
    for max_updates in (400_000, 4_000_000):
        critic = small_critic(action_space=None, max_updates=max_updates, tolerance=0)
        assert critic.fit(data).n_updates == max_updates
        errors.append(relative_error(critic.predict(data.observations), decay_values(data.observations)))
    assert errors[1] < 1.25 * errors[0] < 0.25


@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize("options", [{"step_size": 200}, {"step_size": 200, "td_lambda": 0}, {"step_size": 0.1, "depth": 2}])
def test_a_hundred_times_the_step_size_stays_finite(options, method):
    data, critic = Transitions(**decay()), small_critic(**options)
    for _ in range(1 if method == "fit" else 10):
        report = getattr(critic, method)(data)
    assert report.distance <= critic.options.radius * 1.001
    assert np.abs(critic.predict(data.observations, data.actions)).max() < 1e6


@pytest.mark.learning
@pytest.mark.averaging
@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize("network", ["wide", "deep", "torch"])
def test_the_average_removes_the_noise_of_long_steps(network, method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 4000)
    options = {} if network == "wide" else {"step_size": 0.02, "batch_size": 32, "width": 16, "updates_per_step": 5}
    critic, grid = small_critic(LINE, None, network=network, **options), np.linspace(-1, 1, 50)
    getattr(critic, method)(one_step(x, x + rng.normal(size=4000)))
    assert relative_error(critic.predict(grid), grid) < 0.12


@pytest.mark.learning
@pytest.mark.parametrize("network", ["deep", "torch"])
def test_mini_batches_do_not_spiral_out_on_a_shuffled_cycle(network):
    def ring(states):
        return np.c_[np.cos(states * np.pi / 25), np.sin(states * np.pi / 25)]

    states, critic = (
        np.random.default_rng(0).permutation(50),
        small_critic(action_space=None, gamma=0.99, network=network, depth=2, width=128, max_updates=250_000),
    )
    rewards = 10.0 * (states == 49)
    critic.fit(
        Transitions(observations=ring(states), rewards=rewards, next_observations=ring(states + 1), terminated=rewards < 0)
    )
    assert critic.predict(ring(states)) == pytest.approx(10 * 0.99 ** (49 - states) / (1 - 0.99**50), abs=2.5)
