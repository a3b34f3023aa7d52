"""The critic's methods, on every kind of space and network."""

import random
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_neural_td import NeuralTDCritic, Transitions, collect
from sb3_neural_td.core import learner
from sb3_neural_td.encoding.arrays import as_tree, tree_map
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
    relative_error,
    small_critic,
)

PAIRS = [(name, "discrete") for name in OBSERVATION_SPACES] + [("dict", name) for name in list(ACTION_SPACES)[1:]]


def samples(space, n=400):
    """Samples as a list of rows, and a number for each that depends on all of its entries."""
    space.seed(0)
    rows = [space.sample() for _ in range(n)]
    flat = np.array([spaces.flatten(space, row) for row in rows], float)
    signal = flat @ np.linspace(1, 3, flat.shape[1])
    return rows, signal / signal.std()


@pytest.mark.learning
@pytest.mark.parametrize(("observed", "acted"), PAIRS)
def test_every_space_is_learned_and_saved(observed, acted, tmp_path):
    observation_space, action_space = OBSERVATION_SPACES[observed], ACTION_SPACES[acted]
    (observations, first), (actions, second) = samples(observation_space), samples(action_space)
    actions, second = actions[::-1], second[::-1]
    data, critic = one_step(observations, first + second, actions), small_critic(observation_space, action_space)
    critic.fit(data)
    values = critic.predict(observations, actions)
    assert values.shape == (400,) and relative_error(values, data.rewards) < 0.1
    np.testing.assert_allclose(critic.predict(observations[7], actions[7]), values[7:8], atol=1e-5)
    tensors = tree_map(th.as_tensor, (data.observations, data.actions))
    np.testing.assert_allclose(critic(*tensors), values, atol=1e-4)
    critic.save(tmp_path / "critic.pt")
    loaded = NeuralTDCritic.load(tmp_path / "critic.pt")
    assert (loaded.observation_space, loaded.action_space) == (observation_space, action_space)
    np.testing.assert_array_equal(loaded.predict(observations, actions), values)
    streamed = small_critic(observation_space, action_space)
    for at in range(0, 400, 100):
        streamed.update(data[at : at + 100])
    assert relative_error(streamed.predict(observations, actions), data.rewards) < 0.15


@pytest.mark.parametrize("options", [{"width": 130}, {"depth": 2}, {"network": "torch", "depth": 2}])
@pytest.mark.parametrize("space", [PLANE, spaces.MultiDiscrete([3, 4])])
def test_action_values_are_predict_for_each_action(space, options):
    (observations, signal), actions = samples(space), 1 + np.arange(400) % 3
    critic = small_critic(space, ACTION_SPACES["discrete"], **options)
    critic.fit(one_step(observations, signal * actions, actions))
    expected = np.stack([critic.predict(observations, [action] * 400) for action in (1, 2, 3)], axis=1)
    np.testing.assert_allclose(critic.action_values(observations), expected, atol=1e-5)
    assert critic.action_values(observations[0]).shape == (1, 3)


@pytest.mark.learning
def test_chosen_keys_are_all_that_the_critic_reads():
    space = spaces.Dict(seen=LINE, hidden=LINE)
    observations = as_tree(samples(space)[0], "", 400)
    critic = small_critic(space, TWO, observation_keys=["seen"])
    data = one_step(observations, observations["seen"], np.zeros(400))
    critic.fit(data)
    values = critic.predict({"seen": observations["seen"]}, data.actions)
    assert relative_error(values, data.rewards) < 0.05
    np.testing.assert_array_equal(critic.predict(observations, data.actions), values)
    # The policy still gets the other keys.
    advantages = critic.advantages(data, policy=lambda observation: int(observation["hidden"][0] > 2))
    np.testing.assert_allclose(advantages, data.rewards - values, atol=1e-6)


def smooth_critic(**options):
    """Q(s, a) = 100 + 3 s[0] - 2 s[1] + 5 a, with its inputs as tensors."""
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(50, 4, (2000, 2)), rng.uniform(-1, 1, (2000, 1))
    critic = small_critic(PLANE, LINE, **{"max_updates": 100_000} | options)
    critic.fit(one_step(observations, 100 + observations @ [3, -2] + 5 * actions[:, 0], actions))
    return critic, th.tensor(observations), th.tensor(actions)


@pytest.mark.learning
@pytest.mark.parametrize("options", [{}, {"width": 100}, {"depth": 2}, {"network": "torch"}])
def test_forward_has_the_gradients_of_predict(options):
    critic, observations, actions = smooth_critic(**options)
    inputs = th.cat([observations, 0.9 * actions], 1).requires_grad_()
    (gradients,) = th.autograd.grad(critic(inputs[:, :2], inputs[:, 2:]).sum(), inputs)
    np.testing.assert_allclose(gradients.mean(0), [3, -2, 5], rtol=0.1)
    for i, shift in enumerate(1e-3 * np.eye(3)):
        above, below = (critic.predict(x[:, :2], x[:, 2:]) for x in (inputs.detach().numpy() + s for s in (shift, -shift)))
        assert np.median(np.abs((above - below) / 2e-3 - gradients[:, i].numpy())) < 0.01
    assert not list(critic.parameters())


def test_long_batches_are_split_without_a_trace(monkeypatch):
    critic, observations, actions = smooth_critic()
    expected = np.tile(critic.predict(observations, actions), 30)
    observations, actions = observations.repeat(30, 1), actions.repeat(30, 1)
    np.testing.assert_allclose(critic.predict(observations, actions), expected, rtol=1e-6)
    np.testing.assert_allclose(critic(observations, actions), expected, rtol=1e-6)
    whole, split = small_critic(), small_critic()
    whole.fit(Transitions(**decay()))
    monkeypatch.setattr(learner, "CHUNK", 37)
    split.fit(Transitions(**decay()))
    assert_same_state(whole, split)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("exporter", "depth"), [("torch", 1), ("torch", 2), ("onnx", 1), ("traced onnx", 1)])
def test_export_with_a_dynamic_batch(exporter, depth, tmp_path):
    data, critic, path = Transitions(**decay()), small_critic(depth=depth).eval(), str(tmp_path / "critic.onnx")
    critic.fit(data)
    inputs = {"observations": data.observations, "actions": data.actions}
    example = tuple(th.as_tensor(column[:5]) for column in inputs.values())
    if exporter == "traced onnx":
        axes = {name: {0: "n"} for name in inputs}
        th.onnx.export(critic, example, path, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
    else:
        program = th.export.export(critic, example, dynamic_shapes=[{0: th.export.Dim("n")}] * 2)
    if exporter == "onnx":
        th.onnx.export(program, f=path, dynamo=True, verbose=False)
    if exporter == "torch":
        values = program.module()(*map(th.as_tensor, inputs.values()))
    else:
        (values,) = onnxruntime.InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(values, critic.predict(*inputs.values()), atol=1e-4)


def pictures(n=240):
    """Noise with a bright column, and that column's place."""
    rng = np.random.default_rng(0)
    images, places = rng.integers(40, size=(n, *IMAGE.shape), dtype=np.uint8), rng.integers(10, size=n)
    images[np.arange(n), :, places] = 255
    return images, places


class Linear(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=8):
        super().__init__(observation_space, features_dim)
        self.layer = nn.Linear(int(np.prod(observation_space.shape)), features_dim)

    def forward(self, observations):
        return self.layer(observations.flatten(1))


@pytest.mark.learning
@pytest.mark.parametrize(
    "extractor", [{}, {"features_extractor_class": Linear, "features_extractor_kwargs": {"features_dim": 16}}]
)
def test_image_critic(extractor, tmp_path):
    (images, places), path = pictures(), tmp_path / "critic.pt"
    critic = small_critic(IMAGE, None, max_updates=8000, **extractor)
    critic.fit(one_step(images, places))
    values = critic.predict(images)
    assert relative_error(values, places) < 0.2
    np.testing.assert_allclose(critic(th.as_tensor(images)), values, atol=1e-4)
    np.testing.assert_allclose(critic.predict(images[3].astype(float)), values[3:4], atol=1e-4)
    critic.save(path)
    np.testing.assert_array_equal(NeuralTDCritic.load(path, **extractor).predict(images), values)
    for wrong in ({}, {"features_extractor_class": Linear}) if extractor else ():
        with pytest.raises(ValueError, match="pass features_extractor_class=Linear and the same features_extractor_kwargs"):
            NeuralTDCritic.load(path, **wrong)


@pytest.mark.parametrize("method", ["fit", "update"])
def test_the_units_of_float_images_do_not_matter(method):
    (images, places), values = pictures(64), []
    for pixels in (images, images / 255, images * 100.0):  # under VecNormalize the space is float, and raw pixels are uint8
        critic = small_critic(spaces.Box(-10, 10, IMAGE.shape), None, max_updates=640)
        getattr(critic, method)(one_step(pixels, places))
        values += [critic.predict(pixels), critic(th.as_tensor(pixels).float()).numpy()]
    assert values[0].std() > 0.01
    np.testing.assert_allclose(values, [values[0]] * 6, atol=0.02)


@pytest.mark.learning
def test_float_images_that_grow_brighter_get_a_new_scale():
    (images, places), critic = pictures(64), small_critic(spaces.Box(0, 255, IMAGE.shape), None, updates_per_step=20)
    for pixels in (0.0 * images, *[1.0 * images] * 4):
        critic.update(one_step(pixels, places))
    assert relative_error(critic.predict(images), places) < 0.6


def test_an_extractor_of_dicts_is_refused():
    with pytest.raises(ValueError, match="reads one image"):
        NeuralTDCritic(spaces.Dict(image=IMAGE), features_extractor_class=CombinedExtractor)


def test_a_channel_first_critic_takes_the_images_of_the_env():
    images, places = pictures(64)
    critic = small_critic(spaces.Box(0, 255, (3, 12, 10), np.uint8), None, max_updates=640)
    critic.fit(one_step(images, places))
    values = critic.predict(images.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(critic.predict(images), values, atol=1e-4)
    np.testing.assert_allclose(critic(th.as_tensor(images)), values, atol=1e-4)


@pytest.mark.learning
@pytest.mark.parametrize("method", ["fit", "update"])
def test_images_bootstrap_from_the_right_frame(method):
    # A picture leads to the same one marked "last", where either action pays the column's place and action 1 pays 4 more.
    images, places = pictures(40)
    marked = images.copy()
    marked[:, :3] = 128
    last, actions = np.repeat([0, 1, 1], 40), np.repeat([0, 0, 1], 40)
    data = Transitions(
        observations={"camera": np.concatenate([images, marked, marked]), "clock": last},
        actions=actions,
        rewards=last * (np.tile(places, 3) + 4 * actions),
        next_observations={"camera": np.concatenate([marked, images, images]), "clock": np.ones(120)},
        terminated=last,
    )
    options = {"features_extractor_class": Linear, "step_size": 0.003, "updates_per_step": 60, "window": 150}
    critic = small_critic(spaces.Dict(camera=IMAGE, clock=TWO), TWO, **options)
    for _ in range(1 if method == "fit" else 3):
        getattr(critic, method)(data, "greedy")
    truth = data.rewards + (1 - last) * 0.9 * (np.tile(places, 3) + 4)
    assert relative_error(critic.predict(data.observations, actions), truth) < 0.15
    assert method == "fit" or critic.stream.window.stores[0].dtype == np.uint8


def plain_gae(data, values, next_values, n_envs, gamma, gae_lambda):
    advantages = np.zeros(len(data) + n_envs)
    for row in reversed(range(len(data))):
        error = data.rewards[row] + gamma * next_values[row] * (not data.terminated[row]) - values[row]
        goes_on = not (data.terminated[row] or data.truncated[row])
        advantages[row] = error + gamma * gae_lambda * goes_on * advantages[row + n_envs]
    return advantages[: len(data)]


@pytest.mark.parametrize("gae_lambda", [0.0, 0.8, 1.0])
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("action_space", [None, TWO])
def test_advantages_equal_a_plain_loop(action_space, n_envs, gae_lambda):
    def policy(observation):
        return int(observation[0] > 0)

    data = collect(policy, SyncVectorEnv([Logged] * n_envs, autoreset_mode="SameStep"), 90, seed=0)
    critic = small_critic(action_space=action_space)
    critic.fit(data)
    values = [critic.predict(s, action_space and s[:, 0] > 0) for s in (data.observations, data.next_observations)]
    expected = plain_gae(data, *values, n_envs, 0.9, gae_lambda)
    for given in (data, replace(data, successors=None)):
        np.testing.assert_allclose(critic.advantages(given, gae_lambda, policy), expected, atol=1e-5)


@pytest.mark.parametrize("method", ["fit", "update"])
@pytest.mark.parametrize("kind", ["wide", "deep", "image"])
def test_the_seed_alone_decides_the_result(kind, method):
    images, places = pictures(64)
    space, data = (IMAGE, one_step(images, places, places % 2)) if kind == "image" else (PLANE, Transitions(**decay()))

    def train(seed):
        critic = small_critic(space, seed=seed, depth=1 + (kind == "deep"), max_updates=300)
        getattr(critic, method)(data)
        return critic.predict(data.observations, data.actions)

    def global_state():
        return random.getstate(), np.random.get_state(), th.get_rng_state().numpy()

    before, first = global_state(), train(1)
    assert not np.allclose(train(2), first) and not np.allclose(train(None), train(None))
    np.testing.assert_equal(global_state(), before)
    random.random(), np.random.random(), th.rand(1)
    np.testing.assert_array_equal(train(1), first)


def test_fit_forgets_what_came_before():
    data, fresh, used = Transitions(**decay()), small_critic(), small_critic()
    used.update(Transitions(**decay(seed=1) | {"rewards": np.arange(400)}))
    for critic in (fresh, used):
        critic.fit(data)
        critic.update(data[:40])
    assert_same_state(fresh, used)


@pytest.mark.projection
def test_report_describes_the_fit():
    data, critic = Transitions(**decay()), small_critic(radius=0.5)
    report = critic.fit(data)
    targets = data.rewards + 0.9 * critic.predict(data.next_observations, data.next_actions)
    errors = targets - critic.predict(data.observations, data.actions)
    assert report.td_error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert report.n_updates == 20_000 and report.converged is False
    assert 0.25 < report.distance <= 0.5 and report.bound_fraction > 0.9
    assert critic.update(data).td_error == pytest.approx(report.td_error, rel=1e-4)


@pytest.mark.parametrize("method", ["fit", "update"])
def test_one_row_is_enough(method):
    critic = small_critic()
    getattr(critic, method)(one_step([[0.5, 0.5]], [7.0], [1]))
    assert critic.predict([0.5, 0.5], 1) == pytest.approx(7)
