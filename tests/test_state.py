"""The critic's options and its state dict."""

import json

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_neural_td import NeuralTDCritic, defaults
from sb3_neural_td.storage.migrations import critic_format, legacy_options
from tests.envs import IMAGE, PLANE, TWO, one_step, small_critic

WIDE = spaces.Box(-1, 1, (70,))


class Normed(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.norm = nn.BatchNorm2d(observation_space.shape[0])
        self.register_buffer("chosen", th.arange(3))

    def forward(self, observations):
        return self.norm(observations).flatten(1)[:, self.chosen]


KINDS = {
    "wide": (PLANE, {}),
    "finite": (spaces.Discrete(5), {}),
    "deep": (PLANE, {"depth": 2}),
    "torch": (PLANE, {"network": "torch", "depth": 2}),
    "image": (IMAGE, {"features_extractor_class": Normed}),
}


def trained(kind, seed):
    space, options = KINDS[kind]
    space.seed(seed)
    rng = np.random.default_rng(seed)
    data = one_step([space.sample() for _ in range(40)], rng.normal(5 * seed, 1 + seed, 40), rng.integers(2, size=40))
    critic = small_critic(space, seed=seed, **options)
    critic.update(data)
    return critic, data


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [lambda a, b: a + 0.1 * th.randn_like(a), lambda a, b: (a + b) / 2, lambda a, b: 0 * a])
def test_arithmetic_on_the_state_leaves_a_critic_that_learns(kind, change):
    (critic, data), (other, _) = trained(kind, 0), trained(kind, 1)
    state = critic.state_dict()
    assert all(tensor.is_floating_point() and tensor.numel() for tensor in state.values())
    assert critic_format(state) == 4 and critic_format(state, "actor.") is None
    th.manual_seed(0)
    critic.load_state_dict({name: change(tensor, other.state_dict()[name]) for name, tensor in state.items()})
    assert np.isfinite(critic.predict(data.observations, data.actions)).all()
    if kind != "image":  # whose extractor may now hold a negative variance
        assert np.isfinite(critic.update(data).distance)


@pytest.mark.parametrize("kind", KINDS)
def test_copying_the_buffers_copies_the_critic(kind):
    (critic, data), (other, _) = trained(kind, 0), trained(kind, 1)
    for own, theirs in zip(other.buffers(), critic.buffers(), strict=True):
        own.copy_(theirs)
    np.testing.assert_array_equal(*(each.predict(data.observations, data.actions) for each in (critic, other)))


@pytest.mark.parametrize("space", [PLANE, WIDE, TWO, IMAGE])
@pytest.mark.parametrize("given", [{}, {"radius": 7}, {"depth": 2}, {"use": "dqn"}])
def test_resolved_options_outlive_a_change_of_defaults(space, given, monkeypatch, tmp_path):
    critic = NeuralTDCritic(space, gamma=0.5, **given)
    critic.save(tmp_path / "critic.pt")
    retuned = defaults.Rule({"width": 2, "radius_growth": 9, "step_size": 0.123, "fourier_features": 3})
    monkeypatch.setattr(defaults, "DEFAULTS", (*defaults.DEFAULTS, retuned))
    assert NeuralTDCritic(space).options.width == 2
    assert NeuralTDCritic(space, **json.loads(json.dumps(critic.options.as_kwargs()))).options == critic.options
    loaded = NeuralTDCritic.load(tmp_path / "critic.pt")
    assert (loaded.options, loaded.gamma) == (critic.options, 0.5)


def test_the_network_is_chosen_or_refused_by_name():
    assert NeuralTDCritic(PLANE).options.network == "wide"
    assert NeuralTDCritic(IMAGE).options.network == "torch"
    assert NeuralTDCritic(PLANE, batch_size=8).options.network != "wide"
    assert NeuralTDCritic(PLANE, network="torch").options.batch_size == 256
    for space, given, message in [
        (PLANE, {"network": "wide", "depth": 2}, "has one layer"),
        (IMAGE, {"network": "wide"}, "Images need"),
        (PLANE, {"network": "narrow"}, "network must be one of"),
        (PLANE, {"use": "ppo2"}, "use must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            NeuralTDCritic(space, **given)


@pytest.mark.parametrize(
    ("space", "given", "use", "expected"),
    [
        (PLANE, {}, "values", {"network": "wide", "step_size": 2, "fourier_features": 16, "radius_growth": 1.25}),
        (WIDE, {"radius": 9}, "td3", {"width": 128, "step_size": 0.5, "updates_per_step": 256, "radius_growth": 0}),
        (TWO, {"depth": 2}, "dqn", {"network": "torch", "td_lambda": 0, "step_size": 1e-3, "updates_per_step": 64}),
        (IMAGE, {}, "a2c", {"network": "torch", "batch_size": 64, "updates_per_step": 4}),
        (spaces.Dict(a=IMAGE, b=PLANE), {"observation_keys": ["b"]}, "sac", {"network": "wide", "step_size": 2}),
    ],
)
def test_the_options_of_earlier_releases(space, given, use, expected):
    assert NeuralTDCritic(space, **legacy_options(given, space, use)).options.as_kwargs().items() >= expected.items()
