"""What holds for all data."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_neural_td import NeuralTDCritic, Transitions, collect
from tests.envs import ACTION_SPACES, OBSERVATION_SPACES, Logged, assert_matches_log, assert_same_state, decay, small_critic
from tests.test_collect import KINDS, make

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
seeds, methods = st.integers(0, 2**64 - 1), st.sampled_from(["fit", "update"])
observation_spaces, action_spaces = (st.sampled_from(list(each.values())) for each in (OBSERVATION_SPACES, ACTION_SPACES))
offsets = st.floats(-1000, 1000)


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


@quick
@given(methods, st.sampled_from([0, 0.9]), powers(-6, 8), offsets, st.tuples(powers(-8, 8), powers(-8, 8)), offsets)
def test_units_do_not_matter(method, td_lambda, gain, bonus, stretch, shift):
    def values(gain, bonus, stretch, shift):
        columns = decay(40)
        columns["rewards"] = gain * (columns["rewards"] + bonus)
        for name in ("observations", "next_observations"):
            columns[name] = (columns[name].astype(float) + shift) * stretch
        data, critic = Transitions(**columns), small_critic(td_lambda=td_lambda, max_updates=6000, updates_per_step=20)
        for batch in [data] if method == "fit" else [data[:160], data[160:]]:
            getattr(critic, method)(batch)
        return critic.predict(data.observations, data.actions) / gain - bonus / (1 - 0.9)

    # Rounding can flip a gate, after which the two runs differ a little.
    plain = values(1, 0, 1, 0)
    assert np.sqrt(np.mean((values(gain, bonus, stretch, shift) - plain) ** 2)) < 0.02 * plain.std()


@quick
@given(st.sampled_from(KINDS), st.integers(1, 4), st.integers(1, 6), st.floats(0, 1), st.integers(1, 60), st.booleans(), seeds)
def test_collectors_agree_with_the_log(kind, n_envs, limit, ending, n_steps, reuse, seed):
    env, envs = make(kind, n_envs, limit=limit, ending=ending, reuse=reuse)
    data = collect(lambda _: np.random.randint(2), env, n_steps, seed=seed)
    assert len(data) == n_steps
    assert_matches_log(data, envs)


@quick
@given(observation_spaces, action_spaces, st.booleans(), methods, st.floats(0, 0.999), st.sampled_from([1, 2]), seeds)
def test_save_and_load_change_nothing(observation_space, action_space, with_actions, method, gamma, depth, seed):
    env = Logged(observation_space, action_space)
    data = collect(lambda _: env.action_space.sample(), env, 20, seed=seed)
    critic = small_critic(observation_space, action_space if with_actions else None, gamma, seed, depth=depth, max_updates=10)
    getattr(critic, method)(data)
    with tempfile.TemporaryDirectory() as folder:
        critic.save(Path(folder, "critic"))
        data.save(Path(folder, "data"))
        loaded, rows = NeuralTDCritic.load(Path(folder, "critic")), Transitions.load(Path(folder, "data"))
    assert (loaded.options, loaded.gamma) == (critic.options, gamma)
    actions = data.actions if with_actions else None
    np.testing.assert_array_equal(loaded.predict(rows.observations, actions), critic.predict(data.observations, actions))
    assert loaded.fit(rows) == critic.fit(data)
    assert_same_state(loaded, critic)
