"""Values stay within what the rewards can sum to, a maximum does not inflate them, and outliers are forgotten."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_neural_td import NeuralTDCritic, Transitions
from tests.envs import LINE, PLANE, decay, decay_values, one_step, relative_error, small_critic


def stream(critic, data, size=200, *backup):
    for at in range(0, len(data), size):
        critic.update(data[at : at + size], *backup)


@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize("backup", ["greedy", "soft"])
def test_a_maximum_over_equal_actions_does_not_inflate_the_values(backup, method):
    # Ten actions pay the same noisy reward of mean 1, so each is worth 10, or with its entropy 10 + 9 T log 10.
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (8001, 2)), rng.integers(10, size=8000)
    rewards = rng.normal(1, 0.5, 8000)
    data = Transitions(
        observations=states[:-1], actions=actions, rewards=rewards, next_observations=states[1:], terminated=0 * actions
    )
    critic = small_critic(PLANE, spaces.Discrete(10), max_updates=300_000)
    if method == "fit":
        critic.fit(data, backup, 0.1)
    else:
        stream(critic, data, 200, backup, 0.1)
    truth = 10 + (backup == "soft") * 0.9 * np.log(10)
    assert critic.action_values(states).mean() == pytest.approx(truth, abs=1)


def runaway(n=400):
    """Every row leads further out, to where there is no data. No value exceeds 100."""
    x = np.random.default_rng(0).uniform(-1, 1, (n, 1))
    zeros = np.zeros(n)
    return Transitions(
        observations=x,
        actions=np.arange(n) % 2,
        rewards=x[:, 0],
        next_observations=1.5 * np.sign(x),
        next_actions=zeros,
        terminated=zeros,
    )


@pytest.mark.learning
@pytest.mark.parametrize("backup", ["policy", "greedy"])
def test_a_stream_that_diverges_stays_near_the_bound(backup):
    data, critic = runaway(), small_critic(LINE, gamma=0.99, fourier_features=0, window=400)
    for _ in range(15):
        critic.update(data, backup)
    assert 50 < np.abs(critic.predict(data.observations, data.actions)).max() < (101 if backup == "greedy" else 151)


@pytest.mark.learning
def test_a_diverged_fit_has_not_converged():
    critic = small_critic(LINE, gamma=0.99, fourier_features=0, tolerance=0.03, max_updates=3_000_000)
    report = critic.fit(runaway(), "greedy")
    assert 90 < critic.action_values(0.9).max() < 101
    assert report.n_updates < 3_000_000 and report.converged is False


def test_a_constant_fit_has_not_converged():
    x = np.linspace(-1, 1, 500)
    critic = small_critic(LINE, None, step_size=1e-9, max_updates=2_000_000)
    report = critic.fit(one_step(x, x))
    assert report.n_updates < 2_000_000 and report.converged is False
    assert small_critic(LINE, None, max_updates=2_000_000).fit(one_step(0 * x, x)).converged  # one state has one value


@pytest.mark.learning
@pytest.mark.parametrize("row", [10, 1500])
@pytest.mark.parametrize("size", [1e4, -1e20])
def test_an_outlying_reward_is_forgotten_once_it_leaves_the_window(size, row):
    fields = decay(400)
    fields["rewards"][row] = size
    data, critic = Transitions(**fields)[: row + 1400], small_critic(window=1000)
    stream(critic, data)
    assert relative_error(critic.predict(data.observations, data.actions), decay_values(data.observations, data.actions)) < 0.6
    assert critic.value_scale < 5 and max(np.abs(critic.reward_range)) < 5


@pytest.mark.learning
def test_a_stream_values_a_rare_large_reward_at_its_mean():
    rng = np.random.default_rng(0)
    states = np.arange(12_000) % 2
    rewards = rng.normal(0, 0.1, 12_000) + 1000 * (np.arange(12_000) % 400 == 399)
    critic = NeuralTDCritic(spaces.Discrete(2), seed=0, width=64)
    stream(critic, one_step(states, rewards))
    assert critic.predict([0, 1]) == pytest.approx([0, 5], abs=1.2)


@pytest.mark.learning
def test_the_window_is_not_used_with_scales_copied_from_another_critic():
    x = np.linspace(-1, 1, 400)
    critic, other = small_critic(LINE, None), small_critic(LINE, None)
    critic.update(one_step(x, -x))
    other.update(one_step(x + 100, x))
    for own, theirs in zip(critic.buffers(), other.buffers(), strict=True):
        own.copy_(theirs)
    critic.update(one_step(x[::8] + 100, x[::8]))
    assert relative_error(critic.predict(x + 100), x) < 0.1
