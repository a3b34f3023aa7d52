"""Inputs that the values do not depend on are left out, and no others."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_neural_td import NeuralTDCritic, Transitions
from tests.envs import TWO, one_step, relative_error


def drifting(rng, n, n_inputs, memory):
    """Series of variance 1 that keep this share of their last value."""
    series = rng.normal(size=(n + 1, n_inputs))
    for t in range(n):
        series[t + 1] = memory * series[t] + (1 - memory**2) ** 0.5 * series[t + 1]
    return series


def chain(observations, rewards):
    n = len(observations) - 1
    return Transitions(
        observations=observations[:-1], rewards=rewards[:n], next_observations=observations[1:], terminated=np.zeros(n)
    )


def learned(data, method, action_space=None, gamma=0.9):
    space = spaces.Box(-np.inf, np.inf, data.observations.shape[1:])
    critic = NeuralTDCritic(space, action_space, gamma, seed=0, width=64, max_updates=200_000, updates_per_step=20)
    if method == "fit":
        critic.fit(data)
    for at in range(0, len(data), 512) if method == "update" else ():
        critic.update(data[at : at + 512])
    return critic


@pytest.mark.learning
@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize(("kind", "memory"), [("square", 0), ("product", 0), ("linear", 0.8)])
def test_values_beside_fifty_irrelevant_inputs(kind, memory, method):
    rng = np.random.default_rng(1)
    x, y = drifting(rng, 12_288, 2, 0.6).T
    rewards, values = {
        "linear": (x, x / (1 - 0.9 * 0.6)),
        "square": (x**2 - 1, (x**2 - 1) / (1 - 0.9 * 0.36)),
        "product": (x * y, x * y / (1 - 0.9 * 0.36)),
    }[kind]
    observations = np.c_[x, y, drifting(rng, 12_288, 50, memory)]
    beside, alone = (learned(chain(seen, rewards), method) for seen in (observations, observations[:, :2]))
    observations[:, 2:] = rng.normal(size=(len(x), 50))
    errors = [relative_error(beside.predict(observations), values), relative_error(alone.predict(observations[:, :2]), values)]
    assert errors[0] < min(1.25 * errors[1], 0.5)


@pytest.mark.learning
def test_an_input_that_acts_only_through_others_is_read():
    observations = np.random.default_rng(0).normal(size=(4001, 20))
    for i in (2, 1, 0):  # a conveyor belt, whose end pays
        observations[1:, i] = observations[:-1, i + 1]
    critic = learned(chain(observations, observations[:, 0]), "fit")
    assert relative_error(critic.predict(observations), observations[:, :4] @ 0.9 ** np.arange(4)) < 0.15


@pytest.mark.learning
@pytest.mark.parametrize("kind", ["with the action", "parity", "many weak ones", "fast wave"])
def test_a_dependence_that_is_hard_to_see_is_not_lost(kind):
    rng = np.random.default_rng(0)
    x, actions = rng.uniform(-1, 1, (5000, 12)), rng.integers(2, size=5000)
    x[:, 1:4] = np.sign(x[:, 1:4]) if kind == "parity" else x[:, 1:4]
    hidden = {
        "with the action": x[:, 1] * (2 * actions - 1),
        "parity": x[:, 1:4].prod(1),
        "many weak ones": 0.1 * x[:, 1:].sum(1),
        "fast wave": np.sin(6 * x[:, 1]),
    }[kind]
    critic = learned(one_step(x[:4000], (x[:, 0] + hidden)[:4000], actions[:4000]), "fit", TWO)
    assert relative_error(critic.predict(x[4000:], actions[4000:]) - x[4000:, 0], hidden[4000:]) < 0.7


@pytest.mark.learning
def test_an_input_that_begins_to_matter_is_read_again():
    x = np.random.default_rng(0).normal(size=(14_336, 12))
    critic = learned(one_step(x, x[:, 0] + x[:, 1] * (np.arange(len(x)) > 4096)), "update")
    assert relative_error(critic.predict(x), x[:, 0] + x[:, 1]) < 0.1
