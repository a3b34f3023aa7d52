"""``fit`` on data that is encoded a sample at a time."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from sb3_neural_td import Transitions
from sb3_neural_td.training import samples
from tests.envs import decay, decay_values, one_step, relative_error, small_critic


def test_samples_are_fair_and_keep_their_links():
    data, critic, rng = Transitions(**decay(100)), small_critic(), np.random.default_rng(0)
    source, counts = samples.Samples(critic._check(data, "policy", 1.0), critic.encoder), np.zeros(len(data))
    for _ in range(300):
        sample, places = source.draw(rng, len(data) // 2)
        counts[places] += 1
        linked = sample.successors >= 0
        assert linked.mean() > 0.8 and (places[sample.successors[linked]] == places[linked] + 8).all()
    following = critic.encoder.encode([data.next_observations[places], data.next_actions[places]])
    np.testing.assert_allclose(sample.inputs.values[sample.next_rows[:, 0]], following.values, atol=1e-6)
    assert counts / 300 == pytest.approx(0.5, abs=0.12)  # the first steps of episodes too


@pytest.mark.learning
@pytest.mark.parametrize("kind", ["linked", "shuffled", "greedy"])
def test_samples_are_as_accurate_as_the_whole_table(kind, monkeypatch):
    data, critic = Transitions(**decay(2000)), small_critic(max_updates=400_000)
    data = data[np.random.default_rng(0).permutation(len(data))] if kind == "shuffled" else data
    truth = decay_values(data.observations, data.actions) + 2.25 * (kind == "greedy")  # 1/4 more a step, from the next on

    def error():
        critic.fit(data, backup="greedy" if kind == "greedy" else "policy")
        return relative_error(critic.predict(data.observations, data.actions), truth)

    whole = error()
    monkeypatch.setattr(samples, "MAX_SAMPLE", 400_000)
    monkeypatch.setattr(samples, "MAX_TABLE", 0)
    assert whole != error() < min(1.5 * whole, 0.2)


@pytest.mark.parametrize("kind", ["many actions", "bytes"])
def test_fit_stays_within_three_times_the_data(kind, monkeypatch):
    monkeypatch.setattr(samples, "MAX_SAMPLE", 2**20)
    rng, n = np.random.default_rng(0), 100_000
    space = spaces.MultiBinary(200) if kind == "bytes" else spaces.Box(0, 1, (40,))
    rows, actions = rng.integers(2, size=(2, n, *space.shape)).astype(space.dtype), rng.integers(12, size=n)
    data = one_step(rows[0], rng.random(n), actions)
    data = Transitions(**vars(data) | {"next_observations": rows[1], "terminated": np.zeros(n)})
    critic, backup = small_critic(space, spaces.Discrete(12), max_updates=2000), "policy" if kind == "bytes" else "greedy"
    critic.fit(data[:100], backup)  # compiles
    tracemalloc.start()
    try:
        critic.fit(data, backup)
        assert tracemalloc.get_traced_memory()[1] < 3 * rows.nbytes
    finally:
        tracemalloc.stop()
