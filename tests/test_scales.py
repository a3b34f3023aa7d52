"""Scales come from the data, and no glitch, tail or dtype may set them."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_neural_td import NeuralTDCritic
from sb3_neural_td.encoding.statistics import heavy_tails, robust_moments
from tests.envs import LINE, PLANE, one_step, relative_error, small_critic

both_methods = pytest.mark.parametrize("method", ["fit", "update"])


def train(critic, method, observations, rewards, size=250):
    data = one_step(observations, rewards)
    if method == "fit":
        return critic.fit(data)
    for at in range(0, len(data), size):
        report = critic.update(data[at : at + size])
    return report


def test_clean_data_keeps_its_plain_moments():
    rng = np.random.default_rng(0)
    columns = [rng.normal(5, 2, 4000), rng.exponential(size=4000), rng.random(4000) < 0.002, np.arange(4000), np.ones(4000)]
    sample = np.stack(columns, 1)
    np.testing.assert_array_equal(robust_moments(sample), [sample.mean(0), sample.std(0)])
    assert not heavy_tails(sample).weight.any()


@pytest.mark.parametrize("n", [20, 4000])
def test_a_glitch_moves_no_moment(n):
    rng = np.random.default_rng(0)
    clean = np.stack([rng.normal(5, 2, n), np.arange(n) % 10 == 0], 1)
    moments = robust_moments(np.vstack([clean, [1e6, -1e30]]))
    np.testing.assert_allclose(moments, [clean.mean(0), clean.std(0)])


@pytest.mark.learning
@both_methods
@pytest.mark.parametrize("row", [0, 1500])
def test_one_huge_observation_does_not_blind_the_critic(method, row):
    x = np.random.default_rng(0).normal(size=2000)
    critic = small_critic(LINE, None)
    train(critic, method, np.where(np.arange(2000) == row, 1e6, x), x)
    assert relative_error(critic.predict(x), x) < 0.1


@pytest.mark.learning
@both_methods
@pytest.mark.parametrize("kind", ["log-normal", "missing readings", "rare large values"])
def test_heavy_tails(method, kind):
    rng = np.random.default_rng(0)
    z, rare = rng.normal(size=4000), rng.random(4000) < 0.05
    x, y = {
        "log-normal": (np.exp(3 * z), z),
        "missing readings": (np.where(rare, -9999, z), np.where(rare, 0, z)),
        "rare large values": (np.where(rare, np.sin(z), 1e-6 * z), rare * np.sin(z)),
    }[kind]
    critic = small_critic(LINE, None, max_updates=100_000)
    train(critic, method, x[:3000], y[:3000])
    values = critic.predict(x[3000:])
    assert relative_error(values, y[3000:]) < 0.15
    np.testing.assert_allclose(critic(th.as_tensor(x[3000:, None])), values, atol=1e-4)


@pytest.mark.learning
@both_methods
def test_a_rare_flag_is_read(method):
    x, flag = np.random.default_rng(0).normal(size=4000), np.arange(4000) % 400 == 399
    critic = small_critic(PLANE, None, max_updates=200_000)
    train(critic, method, np.c_[x, flag], x + 5 * flag)
    assert critic.predict([[0, 0], [0, 1]]) == pytest.approx([0, 5], abs=0.5)


@pytest.mark.learning
def test_a_clock_that_never_stops():
    x, clock = np.random.default_rng(0).normal(size=20_000), 1.7e9 + np.arange(20_000.0)
    critic, observations = small_critic(PLANE, None, updates_per_step=10), np.c_[x, clock]
    train(critic, "update", observations[:10_000], np.sin(x[:10_000]))
    for at in range(10_000, 20_000, 500):
        report = train(critic, "update", observations[at : at + 500], np.sin(x[at : at + 500]), size=500)
        assert report.td_error < 0.15  # on rows that are new


@pytest.mark.learning
@both_methods
@pytest.mark.parametrize("kind", ["offset", "board", "glitch", "channels"])
def test_images_in_any_units(method, kind):
    cells = np.random.default_rng(0).integers(3, size=(600, 2, 8, 8), dtype=np.uint8)
    y = cells[:, 0, :4, :4].mean((1, 2))
    images = {"offset": cells + 285.0, "board": cells, "glitch": 1.0 * cells, "channels": cells * [[[1e-3]], [[1e3]]]}[kind]
    if kind == "glitch":
        images[7, 0, 3, 3] = 1e6
    space = spaces.Box(0, 255 if kind == "board" else np.inf, (2, 8, 8), images.dtype)
    critic = NeuralTDCritic(space, seed=0, width=32, max_updates=6400, updates_per_step=13)
    train(critic, method, images[:500], y[:500])
    assert relative_error(critic.predict(images[500:]), y[500:]) < 0.6
