"""``Transitions``: data as users hold it, links, files, SB3's rollout buffer, and bad input."""

import copy
from dataclasses import fields, replace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_neural_td import NeuralTDCritic, Transitions, collect
from sb3_neural_td.encoding.arrays import named_leaves
from tests.envs import (
    ACTION_SPACES,
    IMAGE,
    LINE,
    OBSERVATION_SPACES,
    PLANE,
    TWO,
    Logged,
    assert_same_state,
    decay,
    one_step,
    pick,
    small_critic,
)

FORMS = {
    "lists": np.ndarray.tolist,
    "tuples of rows": tuple,
    "lists of tuples": lambda x: list(map(tuple, x)) if x.ndim > 1 else list(x),
    "tensors": lambda x: th.tensor(x, requires_grad=x.dtype.kind == "f"),
    "lists of tensors": lambda x: list(th.tensor(x)),
    "float64": lambda x: x.astype(float),
    "columns": lambda x: x.reshape(len(x), -1),
    "whole-number flags": lambda x: x.astype(np.uint8) if x.dtype == bool else x,
    "objects": lambda x: x.astype(object),
    "strided": lambda x: np.asfortranarray(x[::-1])[::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
}


def trained(data, *critic_spaces, method="fit"):
    critic = small_critic(*critic_spaces, max_updates=2000, updates_per_step=5)
    getattr(critic, method)(data)
    return critic


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_data_does_not_matter(form, method):
    plain = decay(10) | {"terminated": np.arange(80) % 7 == 0}
    held = {name: FORMS[form](column) for name, column in plain.items()}
    critic, reference = (trained(Transitions(**given), method=method) for given in (held, plain))
    expected = reference.predict(plain["observations"], plain["actions"])
    np.testing.assert_allclose(critic.predict(held["observations"], held["actions"]), expected, atol=1e-4)


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("name", [*OBSERVATION_SPACES, "blackjack"])
def test_rows_of_observations_equal_batches(name, container):
    env = "Blackjack-v1" if name == "blackjack" else Logged(OBSERVATION_SPACES[name])
    space = OBSERVATION_SPACES.get(name, spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), TWO]))
    data = collect(lambda _: 1, env, 30, seed=0)
    rows = {key: container(pick(getattr(data, key), i) for i in range(30)) for key in ("observations", "next_observations")}
    critic = trained(data, space)
    assert_same_state(trained(replace(data, **rows), space), critic)
    expected = critic.predict(data.observations, data.actions)
    np.testing.assert_array_equal(critic.predict(rows["observations"], data.actions), expected)
    if isinstance(space, spaces.Tuple):
        parts = {key: tuple(getattr(data, key)) for key in rows}
        assert_same_state(trained(replace(data, **parts), space), critic)


def test_a_box_given_as_nested_tuples():
    matrices = np.random.default_rng(0).normal(size=(2, 2, 2))
    nested, space = [tuple(map(tuple, matrix)) for matrix in matrices], OBSERVATION_SPACES["matrix"]
    assert_same_state(*(trained(one_step(given, [1, 2]), space, None) for given in (nested, matrices)))


@pytest.mark.parametrize("n_envs", [1, 3, 64])
def test_successors_are_found_in_both_orders(n_envs):
    columns, n = decay(10, n_envs), 10 * n_envs
    columns["next_observations"] = columns["next_observations"].astype(float)
    np.testing.assert_array_equal(Transitions(**columns).next_steps(), [*range(n_envs, n), *[-1] * n_envs])
    env_major = np.arange(n).reshape(10, n_envs).T.ravel()
    links = Transitions(**{name: column[env_major] for name, column in columns.items()}).next_steps()
    np.testing.assert_array_equal(links, np.where(np.arange(n) % 10 == 9, -1, np.arange(n) + 1))


def test_episodes_with_one_more_observation_than_actions():
    episodes = [np.array([1.0, 2, 3, 4]), np.array([4.0, 5]), np.array([5.0, 6, 7])]
    data = Transitions(
        observations=np.concatenate([episode[:-1] for episode in episodes]),
        next_observations=np.concatenate([episode[1:] for episode in episodes]),
        rewards=np.ones(6),
        terminated=[0, 0, 0, 1, 0, 0],
        truncated=[0, 0, 1, 0, 0, 0],
    )
    np.testing.assert_array_equal(data.next_steps(), [1, 2, -1, -1, 5, -1])
    with pytest.raises(ValueError, match="observations has 9 rows, but rewards has 6"):
        replace(data, observations=np.concatenate(episodes))


@pytest.mark.parametrize(
    ("rows", "links"),
    [
        (np.s_[2:6], [2, 3, -1, -1]),
        (np.s_[::2], [1, 2, -1]),
        (np.arange(6) % 2 == 1, [1, 2, -1]),
        ([4, 0, 2], [-1, 2, -1]),
        (-1, [-1]),
    ],
)
def test_chosen_rows_keep_their_links(rows, links):
    data = Transitions(**decay(3, 2))
    np.testing.assert_array_equal(data[rows].rewards, np.atleast_1d(data.rewards[rows]))
    np.testing.assert_array_equal(data[rows].next_steps(), links)


@pytest.mark.parametrize("space", [PLANE, OBSERVATION_SPACES["nested"], IMAGE], ids=["box", "nested", "image"])
def test_save_and_load(space, tmp_path):
    data = replace(collect(lambda _: 0, Logged(space), 20, seed=0), next_probabilities=np.full((20, 2), 0.5))
    data.save(tmp_path / "new" / "rows")
    loaded = Transitions.load(tmp_path / "new" / "rows")
    for field in fields(data):
        first, second = (dict(named_leaves(getattr(each, field.name))) for each in (data, loaded))
        assert [(key, leaf.dtype) for key, leaf in first.items()] == [(key, leaf.dtype) for key, leaf in second.items()]
        np.testing.assert_equal(first, second)


def test_files_from_savez(tmp_path):
    columns, path = decay(), tmp_path / "rows.npz"
    np.savez_compressed(path, **columns, notes=np.arange(3))
    assert_same_state(trained(Transitions.load(path)), trained(Transitions(**columns)))
    np.savez(path, **spoiled("rewards", np.nan))
    with pytest.raises(ValueError, match=r"^rewards: row 3 holds nan"):
        Transitions.load(path)
    np.savez(path, obs=columns["observations"], rewards=columns["rewards"])
    with pytest.raises(ValueError, match=r"lacks the arrays \['observations', 'next_observations', 'terminated'\]"):
        Transitions.load(path)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (PLANE, spaces.Box(-0.5, 0.5, (2,))),
        (spaces.Discrete(5), TWO),
        (OBSERVATION_SPACES["dict"], ACTION_SPACES["multi-discrete"]),
        (OBSERVATION_SPACES["matrix"], ACTION_SPACES["multi-binary"]),
    ],
)
@pytest.mark.parametrize("flattened", [False, True])
def test_rollout_buffer_against_the_log(observation_space, action_space, n_envs, flattened):
    envs = [Logged(observation_space, action_space) for _ in range(n_envs)]
    kind = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    model = A2C(kind, DummyVecEnv([lambda env=env: env for env in envs]), n_steps=16, gamma=0.9, learning_rate=0, seed=0)
    if not flattened:
        model.train = lambda: None
    data = Transitions.from_rollout_buffer(model.learn(1).rollout_buffer)
    assert len(data) == 15 * n_envs and not data.truncated.any()
    for row in range(len(data)):
        log = envs[row % n_envs].log
        reward, entry = list(log.items())[row // n_envs]
        expected = {name: entry[name] for name in ("observations", "actions")}
        if entry["truncated"] and not entry["terminated"]:
            reward += 0.9 * model.policy.predict_values(model.policy.obs_to_tensor(entry["next_observations"])[0]).item()
        elif not entry["terminated"]:
            expected |= {"next_observations": entry["next_observations"], "next_actions": log[entry["following"]]["actions"]}
        assert data.rewards[row] == pytest.approx(reward, abs=1e-5)
        assert data.terminated[row] == (entry["terminated"] or entry["truncated"])
        for name, value in expected.items():
            for (_, got), (_, leaf) in zip(named_leaves(pick(getattr(data, name), row)), named_leaves(value), strict=True):
                np.testing.assert_allclose(got, leaf, rtol=1e-6)
    assert trained(data, observation_space, action_space).learner.n_updates == 2000


def test_squashed_actions_are_scaled_as_the_env_received_them():
    env = Logged(PLANE, spaces.Box(-2, 10, (1,)))
    model = A2C("MlpPolicy", env, n_steps=40, use_sde=True, policy_kwargs={"squash_output": True}, seed=0).learn(1)
    data = Transitions.from_rollout_buffer(model.rollout_buffer, model.policy)
    np.testing.assert_allclose(data.actions, [entry["actions"] for entry in env.log.values()][:-1], atol=1e-5)
    with pytest.raises(ValueError, match="Pass the policy too"):
        Transitions.from_rollout_buffer(model.rollout_buffer)


def test_other_buffers_are_refused():
    from sb3_contrib import RecurrentPPO

    with pytest.raises(ValueError, match="must be full"):
        Transitions.from_rollout_buffer(RolloutBuffer(4, PLANE, TWO))
    for buffer in (ReplayBuffer(4, PLANE, TWO), RecurrentPPO("MlpLstmPolicy", Logged()).rollout_buffer, PPO):
        with pytest.raises(ValueError, match="must be the RolloutBuffer of a policy that is not recurrent"):
            Transitions.from_rollout_buffer(buffer)


def spoiled(name, value):
    """Ten good rows but for ``value`` in row 3 of one field."""
    columns = decay(10, 1) | {"truncated": np.zeros(10), "successors": np.full(10, -1)}
    rows = columns.get(name, np.full((10, 2), 0.5)).tolist()
    rows[3] = value
    return columns | {name: rows}


BAD_ROWS = [
    *[("rewards", value) for value in (np.nan, np.inf, -1e31, None, "1", 1j, [1, 2])],
    *[(name, value) for name in ("observations", "next_observations") for value in ([0, np.nan], [-np.inf, 0], [0], None)],
    *[(name, value) for name in ("actions", "next_actions") for value in (2, -1, 0.5, np.nan, None)],
    *[(name, value) for name in ("terminated", "truncated") for value in (2, 0.5, np.nan)],
    *[("successors", value) for value in (3, 10, -2, 4.5, 1e25)],
    *[("next_probabilities", value) for value in ([-0.5, 1.5], [0.5, 0.6], [np.nan, 1])],
]
BAD_FIELDS = [
    ({name: [] for name in decay()}, "rewards has no rows"),
    ({"rewards": np.zeros((10, 2))}, "rewards must have one number a row"),
    ({"terminated": False}, "terminated has 1 rows, but rewards has 10"),
    ({"actions": np.zeros(9)}, "actions has 9 rows, but rewards has 10"),
    ({"observations": ()}, "observations has 0 rows"),
    ({"observations": None}, "observations: row 0"),
    ({"next_observations": np.zeros((10, 3))}, "next_observations must have the shape of observations"),
    ({"next_observations": {"x": np.zeros((10, 2))}}, "next_observations must have the shape of observations"),
    (dict.fromkeys(["observations", "next_observations"], np.zeros((10, 3))), r"observations has shape \(10, 3\)"),
    (dict.fromkeys(["observations", "next_observations"], ({"x": 0},) * 9 + ({"y": 0},)), "observations: row 9"),
    (dict.fromkeys(["observations", "next_observations"], ({"x": 0},) * 10), "observations: row 0"),
    ({"actions": np.zeros((10, 2))}, r"actions has shape \(10, 2\)"),
    ({"actions": None}, "needs actions"),
    ({"next_actions": None}, "needs next_actions"),
    ({"next_probabilities": np.full((10, 4), 0.25)}, r"next_probabilities must have shape \(10, 2\)"),
    ({"next_probabilities": np.ones(10)}, "next_probabilities must be an array of shape"),
]


@pytest.fixture
def guarded():
    """A critic in the middle of a stream, which afterwards must go on exactly as a copy that met no error."""
    critic = trained(Transitions(**decay(5)), method="update")
    twin = copy.deepcopy(critic)
    yield critic
    for each in (critic, twin):
        each.update(Transitions(**decay(5, seed=1)))
    assert_same_state(critic, twin)


@pytest.mark.parametrize(
    ("columns", "message"),
    [(spoiled(name, value), rf"\b{name}: row 3 ") for name, value in BAD_ROWS]
    + [(decay(10, 1) | change, message) for change, message in BAD_FIELDS],
)
def test_bad_data_is_named_and_changes_nothing(columns, message, guarded):
    for method in (guarded.fit, guarded.update):
        with pytest.raises(ValueError, match=message):
            method(Transitions(**columns))


@pytest.mark.parametrize("name", ["rewards", "observations", "next_observations"])
def test_arrays_spoiled_after_construction(name, guarded):
    data = Transitions(**decay())
    getattr(data, name)[3] = np.nan
    for method in (guarded.fit, guarded.update):
        with pytest.raises(ValueError, match=f"^{name}: row 3 holds nan"):
            method(data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda critic, data: critic.fit(decay()), "data must be Transitions, got dict"),
        (lambda critic, data: critic.update(data, "max"), "backup must be one of"),
        (lambda critic, data: critic.fit(data, "soft", 0), "temperature must be"),
        (lambda critic, data: critic.predict([0, 0]), "pass actions too"),
        (lambda critic, data: critic(th.zeros(2)), "pass actions too"),
        (lambda critic, data: critic.predict([[0, 0], [0, np.nan]], [0, 0]), "observations: row 1 holds nan"),
        (lambda critic, data: critic.predict([[0, 0], [0, 0]], [0, 2]), "actions: row 1 holds 2"),
        (lambda critic, data: critic.predict([[0, 0], [0, 0]], 0), "actions has 1 rows, but observations has 2"),
        (lambda critic, data: critic.predict([], []), "observations has no rows"),
        (lambda critic, data: critic.advantages(data), "pass policy="),
        (lambda critic, data: critic.advantages(data, 1.5), "gae_lambda must be"),
        (lambda critic, data: small_critic(action_space=None).predict([0, 0], 0), "pass no actions"),
        (lambda critic, data: small_critic(action_space=None).fit(data, "greedy"), "needs a Q critic with Discrete actions"),
        (lambda critic, data: small_critic(action_space=LINE).action_values([0, 0]), "needs a Q critic with Discrete actions"),
        (lambda critic, data: small_critic(gamma=1).fit(data), "gamma = 1 needs episodes that end"),
    ],
)
def test_bad_calls(call, message, guarded):
    with pytest.raises(ValueError, match=message):
        call(guarded, Transitions(**decay()))


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (ACTION_SPACES["box"], [2 + 1e-6, -2], [0, 2.1]),
        (ACTION_SPACES["discrete"], 3, 0),
        (ACTION_SPACES["multi-discrete"], [1, 2], [2, 1]),
        (ACTION_SPACES["multi-binary"], [1, 0], [0, 2]),
        (ACTION_SPACES["multi-binary"], [1, 0], [0, 0.5]),
    ],
)
def test_actions_outside_the_space(space, good, bad):
    with pytest.raises(ValueError, match=r"^actions: row 1 holds .*outside the space"):
        small_critic(LINE, space).fit(one_step([0, 0], [0, 0], [good, bad]))


@pytest.mark.parametrize(
    ("space", "observations", "message"),
    [
        (OBSERVATION_SPACES["dict"], {"room": 0}, r"\['position'\] are missing"),
        (OBSERVATION_SPACES["dict"], {"position": [0, 0], "room": [0, 3]}, r"observations\['room'\]: row 1 holds 3"),
        (OBSERVATION_SPACES["dict"], {"position": [0, 0], "room": [0]}, r"observations\['room'\] has 1 rows"),
        (OBSERVATION_SPACES["tuple"], (0, [0, 0], 0), "observations has 3 parts"),
        (IMAGE, np.full(IMAGE.shape, 0.5), "row 0 holds 0.5, but pixels are whole"),
    ],
)
def test_observations_that_do_not_fit_the_space(space, observations, message):
    with pytest.raises(ValueError, match=message):
        small_critic(space, None).predict(observations)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"gamma": value}, "gamma must be") for value in (1.01, -0.1, np.nan, "0.9", True)],
        *[({name: -1}, f"{name} must be") for name in ("seed", "radius", "step_size", "td_lambda", "window", "max_updates")],
        ({"width": 33}, "width must be even"),
        ({"learning_rate": 0.1}, r"Unknown critic options \['learning_rate'\]"),
        ({"observation_space": spaces.Text(3)}, "Expected a non-empty Box"),
        ({"observation_space": spaces.Dict()}, "Expected a non-empty Box"),
        ({"action_space": OBSERVATION_SPACES["dict"]}, "action_space must be"),
        ({"observation_space": OBSERVATION_SPACES["dict"], "observation_keys": ["rooms"]}, "observation_keys must be"),
        ({"observation_space": spaces.Discrete(10**12)}, "the limit is 65,536"),
        ({"observation_space": spaces.Discrete(60_000), "width": 4096}, "the limit is 67,108,864"),
    ],
)
def test_bad_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        NeuralTDCritic(**{"observation_space": PLANE} | arguments)


def test_too_large_a_window_is_refused():
    with pytest.raises(ValueError, match="the limit is 2,147,483,648"):
        small_critic(window=2**26).update(Transitions(**decay()))
