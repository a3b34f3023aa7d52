"""``update``: the window, its links, and scales that follow the stream."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_neural_td import NeuralTDCritic, Transitions
from sb3_neural_td.training import stream
from tests.envs import LINE, assert_same_state, decay, decay_values, one_step, relative_error, small_critic

GRID = np.linspace(-0.9, 0.9, 50)


def batches(fields, size):
    n = len(fields["rewards"])
    return [Transitions(**{name: column[at : at + size] for name, column in fields.items()}) for at in range(0, n, size)]


def feed(critic, function, n_batches, size=100, shift=0.0):
    """Stream one-step episodes whose rewards are ``function`` of a number in [-1, 1], seen with a shift."""
    for x in np.random.default_rng(critic.learner.n_updates).uniform(-1, 1, (n_batches, size)):
        report = critic.update(one_step(x + shift, function(x)))
    return report


@pytest.mark.learning
@pytest.mark.parametrize(
    ("size", "options"),
    [(8, {}), (40, {}), (2000, {}), (200, {"td_lambda": 0}), (200, {"depth": 2}), (200, {"network": "torch", "depth": 2})],
)
def test_a_stream_converges(size, options):
    fields, critic = decay(1000), small_critic(**options)
    for batch in batches(fields, size):
        report = critic.update(batch)
    assert report.n_updates == size * critic.options.updates_per_step and report.converged is None
    inputs = fields["observations"], fields["actions"]
    assert relative_error(critic.predict(*inputs), decay_values(*inputs)) < 0.3


@pytest.mark.parametrize("size", [8, 24, 40])
def test_the_window_holds_the_latest_rows_linked_across_batches(size):
    fields, critic = decay(60), small_critic(window=100, updates_per_step=1)
    for batch in batches(fields, size):
        critic.update(batch)
    held = critic.stream.window
    order = held.oldest_first()
    np.testing.assert_array_equal(held.problem.rewards[order], fields["rewards"][-100:])
    np.testing.assert_array_equal(held.problem.successors[order], [*order[8:], *[-1] * 8])
    for rows, prefix in ((order, ""), (held.problem.next_rows[order, 0], "next_")):
        expected = critic.predict(fields[prefix + "observations"][-100:], fields[prefix + "actions"][-100:])
        np.testing.assert_allclose(critic.learner.values(held.problem.inputs, rows), expected, atol=1e-5)


@pytest.mark.parametrize("change", [{"truncated": np.ones(8)}, {"terminated": np.ones(8)}, "action", "state"])
def test_no_link_where_the_next_batch_does_not_continue(change):
    first, second = ({name: column[at : at + 8] for name, column in decay(2).items()} for at in (0, 8))
    others = {"action": {"next_actions": 1 - first["next_actions"]}, "state": {"next_observations": first["observations"]}}
    critic = small_critic()
    critic.update(Transitions(**first | (others[change] if isinstance(change, str) else change)))
    critic.update(Transitions(**second))
    assert (critic.stream.window.problem.successors == -1).all()


@pytest.mark.learning
def test_rows_that_left_the_window_are_forgotten():
    critic = small_critic(LINE, None, window=300)
    feed(critic, np.sin, 10)
    feed(critic, lambda x: -np.sin(x), 25)
    assert relative_error(critic.predict(GRID), -np.sin(GRID)) < 0.05


@pytest.mark.learning
def test_first_rewards_all_zero():
    critic = small_critic(LINE, None, window=500)
    feed(critic, np.zeros_like, 5)
    np.testing.assert_array_equal(critic.predict(GRID), 0)
    assert feed(critic, lambda x: 1000 * x, 25).explained_variance > 0.99
    assert relative_error(critic.predict(GRID), 1000 * GRID) < 0.05


@pytest.mark.learning
@pytest.mark.parametrize("factors", [(1, 10, 1e3, 1e6), (1e3, 30, 1)])
def test_values_that_change_by_orders_of_magnitude(factors):
    critic = NeuralTDCritic(LINE, seed=0, window=500)
    for factor in factors:
        feed(critic, lambda x, factor=factor: factor * (3 + np.sin(2 * x)), 40)
        assert relative_error(critic.predict(GRID) / factor, 3 + np.sin(2 * GRID)) < 0.1


@pytest.mark.learning
def test_inputs_that_drift():
    critic = small_critic(LINE, None, window=500)
    for shift in (0, 5, 1000):
        feed(critic, np.square, 30, shift=shift)
        assert relative_error(critic.predict(GRID + shift), GRID**2) < 0.1


@pytest.mark.parametrize(("stretch", "gain", "offset"), [(1, 5, 0), (1, 1, 3), (1, 0.1, 0), (3, 1, 0), (3, 5, 3)])
def test_a_change_of_scale_keeps_the_predictions(stretch, gain, offset):
    critic = small_critic(LINE, None, window=1000)
    feed(critic, lambda x: np.sin(2 * x), 20)
    x = np.random.default_rng(0).uniform(-stretch, stretch, (1000, 1))
    before = critic.predict(x)
    assert critic.scales.follow([x], gain * before + offset, 1000)
    assert relative_error(critic.predict(x), before) < 0.1


@pytest.mark.learning
def test_an_input_that_starts_constant_is_used_once_it_varies():
    critic = small_critic(LINE, None, window=500)
    critic.update(one_step(np.zeros(200, int), np.zeros(200)))  # whole numbers, which must not round the later ones
    feed(critic, lambda x: x, 20)
    assert relative_error(critic.predict(GRID), GRID) < 0.05


@pytest.mark.learning
def test_update_after_loading_starts_from_what_was_learned(tmp_path):
    critic = small_critic(LINE, None)
    critic.fit(one_step(GRID.repeat(20), GRID.repeat(20) ** 2))
    critic.save(tmp_path / "critic.pt")
    loaded = NeuralTDCritic.load(tmp_path / "critic.pt")
    assert loaded.update(one_step(GRID[:3], GRID[:3] ** 2)).td_error < 0.02
    assert relative_error(loaded.predict(GRID), GRID**2) < 0.1


def test_a_huge_batch_is_learned_as_consecutive_ones(monkeypatch):
    monkeypatch.setattr(stream, "MAX_GROWTH", 0)
    fields, whole, pieces = decay(), small_critic(window=100), small_critic(window=100)
    report = whole.update(Transitions(**fields))
    reports = [pieces.update(batch) for batch in batches(fields, 100)]
    assert_same_state(whole, pieces)
    assert whole.stream.window.capacity <= 125 and report.n_updates == 400 * 50
    assert report.td_error == pytest.approx(np.sqrt(np.mean([each.td_error**2 for each in reports])))


@pytest.mark.learning
def test_the_backup_may_change_between_calls():
    critic = small_critic(spaces.Discrete(1), gamma=0.5, updates_per_step=200)
    zeros, actions = np.zeros(100), np.arange(100) % 2
    data = Transitions(
        observations=zeros, actions=actions, rewards=actions, next_observations=zeros, next_actions=zeros, terminated=zeros
    )
    for backup, expected in (("policy", [0, 1]), ("greedy", [1, 2]), ("policy", [0, 1])):
        for _ in range(25):
            critic.update(data, backup)
        np.testing.assert_allclose(critic.action_values(0)[0], expected, atol=0.05)


def test_a_constant_cost_starts_optimistic_and_the_units_follow_it_down():
    observations = np.random.default_rng(0).normal(size=(513, 2))
    data = Transitions(
        observations=observations[:-1], rewards=-np.ones(512), next_observations=observations[1:], terminated=np.zeros(512)
    )
    critic = NeuralTDCritic(spaces.Box(-9, 9, (2,)), gamma=0.9, seed=0)
    critic.update(data)
    assert -10 < critic.predict(observations).mean() < -5  # on its way down from 0
    for _ in range(20):
        critic.update(data)
    assert critic.predict(observations) == pytest.approx(-10, abs=0.1)
