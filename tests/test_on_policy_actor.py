"""The actor of PPO and A2C: its standardised inputs, its compiled epochs, and the settings where the script is silent."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neural_td import A2C, PPO, contrib
from sb3_neural_td.algorithms import ppo
from sb3_neural_td.algorithms.epochs import Epochs
from sb3_neural_td.algorithms.input_scales import InputScales, first_layer
from tests.toys import PICTURE, UNIT, Guess, guess, steady

THREE = spaces.Discrete(3)
STATES = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
SHOWN = 100 + 20 * STATES


def actor(model):
    return {name: weights.detach().clone() for name, weights in model.policy.named_parameters() if "value" not in name}


def means(model, observations=SHOWN):
    with th.no_grad():
        return model.policy.get_distribution(th.as_tensor(observations)).distribution.mean.numpy()


def in_units(factor, offset):
    def make():
        return gym.wrappers.TransformObservation(
            Guess(), lambda obs: np.float32((obs - 100) / 20 * factor + offset), spaces.Box(-np.inf, np.inf, (1,))
        )

    return make_vec_env(make, 4, seed=0)


@pytest.mark.parametrize("algorithm", [PPO, A2C, contrib.TRPO])
@pytest.mark.parametrize(("factor", "offset"), [(1e-4, 0), (300, 1e4)])
def test_the_actor_learns_in_any_units(algorithm, factor, offset):
    given = {"n_steps": 64} if algorithm is contrib.TRPO else {}
    model = algorithm("MlpPolicy", in_units(factor, offset), seed=0, **given).learn(3000)
    actions = model.predict(np.float32(STATES * factor + offset), deterministic=True)[0]
    assert np.abs(actions - STATES).mean() < 0.2  # a constant action has 0.56


@pytest.mark.parametrize("net_arch", [[], [32]])
def test_a_linear_actor_and_one_with_a_prior_are_sized_too(net_arch):
    model = PPO("MlpPolicy", guess(), learning_rate=3e-3, seed=0, policy_kwargs={"net_arch": net_arch})
    model.policy.action_net.bias.data[0] = 0.1
    assert np.abs(model.learn(2000).predict(SHOWN, deterministic=True)[0] - STATES).mean() < 0.2


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_rounding_noise_is_not_magnified(wrap):
    model = PPO("MlpPolicy", wrap(in_units(1e-9, 0)), seed=0).learn(1024)
    assert model.policy.mlp_extractor.policy_net[0].weight.abs().max() < 1


def test_the_weights_alone_are_the_whole_actor():
    model = PPO("MlpPolicy", guess(), seed=0).learn(2000)
    stock = sb3.PPO("MlpPolicy", guess())
    stock.policy.load_state_dict(actor(model), strict=False)
    exported = th.nn.Sequential(model.policy.mlp_extractor.policy_net, model.policy.action_net)
    assert np.abs(means(model) - STATES).mean() < 0.2
    np.testing.assert_array_equal(means(stock), means(model))
    np.testing.assert_allclose(exported(th.as_tensor(SHOWN)).detach(), means(model), atol=1e-6)


def test_new_statistics_leave_the_ratios_at_one():
    model = PPO("MlpPolicy", guess(), n_steps=64, batch_size=256, n_epochs=1, learning_rate=0.01, seed=0).learn(256)
    for _ in range(4):
        model.learn(256, reset_num_timesteps=False)
        assert model.logger.name_to_value["train/approx_kl"] < 1e-9


@pytest.mark.parametrize("source", ["file", "parameters", "cloning"])
def test_an_actor_from_elsewhere_changes_only_by_training(source, tmp_path):
    stock = sb3.PPO("MlpPolicy", guess(), n_steps=64, seed=0, policy_kwargs={"ortho_init": False})
    stock.learn(256).save(tmp_path / "stock")
    model = PPO("MlpPolicy", guess(), n_steps=64, learning_rate=1e-12, seed=0)
    if source == "file":
        model = PPO.load(tmp_path / "stock", guess(), learning_rate=1e-12)
    elif source == "parameters":
        model.set_parameters({"policy": stock.policy.state_dict()}, exact_match=False)
    else:
        model.policy.action_net.weight.data *= 100
    before = means(model)
    np.testing.assert_allclose(means(model.learn(512)), before, atol=1e-4)


def test_an_input_that_widens_does_not_saturate_the_layer():
    policy = PPO("MlpPolicy", steady(observation_space=spaces.Box(-1, 1, (3,))), seed=0).policy
    layer, scales, rng = first_layer(policy), InputScales(policy, is_random=True), np.random.default_rng(0)
    for spreads in ([1, 1e-4, 0], [1, 10, 1e4]):
        features = np.float32(rng.standard_normal((512, 3)) * spreads)
        features[0, 0] = -9999  # a glitch does not set the scale
        with scales.applied(layer, scales.follow(policy, layer, features)):
            pass
    sizes = layer.weight.detach().square().mean(0).sqrt().numpy() * spreads
    assert 0.1 < sizes[0] < 0.3 and sizes[1] < 1.5 and sizes[2] == 0


@pytest.mark.parametrize(
    ("space", "given"),
    [
        (THREE, {"ent_coef": 0.05, "batch_size": 100}),
        (spaces.Box(-1, 1, (2,)), {"ent_coef": 0.05, "clip_range": 0.05, "policy_kwargs": {"activation_fn": th.nn.ReLU}}),
        (UNIT, {"normalize_advantage": False, "max_grad_norm": 100, "policy_kwargs": {"optimizer_class": th.optim.SGD}}),
        (UNIT, {"target_kl": 0.002, "clip_range_vf": None}),
    ],
)
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
def test_the_compiled_epochs_take_sb3s_steps_and_log_its_figures(space, given, monkeypatch):
    def train():
        model = PPO("MlpPolicy", guess(action_space=space), n_steps=64, n_epochs=3, learning_rate=1e-3, seed=0, **given)
        return model.learn(256), {name: x for name, x in model.logger.name_to_value.items() if name.startswith("train/")}

    calls, run = [], Epochs.run
    monkeypatch.setattr(Epochs, "run", lambda self: calls.append(run(self)))
    compiled, compiled_log = train()
    monkeypatch.setattr(ppo, "plain_layers", lambda _: None)
    plain, plain_log = train()
    assert len(calls) == 1
    assert compiled_log == pytest.approx(plain_log, rel=2e-3, abs=1e-5)
    th.testing.assert_close(actor(compiled), actor(plain), atol=2e-4, rtol=1e-3)
    th.testing.assert_close(compiled.policy.action_net.weight.grad, plain.policy.action_net.weight.grad, atol=1e-3, rtol=1e-2)


def test_hooks_and_other_classes_train_still_run():
    calls = []

    class Theirs(sb3.PPO):
        def train(self):
            calls.append("train")
            super().train()

    class Both(PPO, Theirs):
        pass

    Both("MlpPolicy", guess(), n_steps=16, n_epochs=1).learn(64)
    model = PPO("MlpPolicy", guess(), n_steps=16, n_epochs=1)
    model.policy.action_net.weight.register_hook(lambda _: calls.append("hook"))
    model.learn(64)
    assert calls == ["train", "hook"]


@pytest.mark.parametrize(
    ("n_envs", "given", "n_steps"),
    [(1, {}, 512), (8, {}, 64), (3, {}, 192), (32, {}, 64), (1, {"batch_size": 512}, 2048), (1, {"n_steps": 2048}, 2048)],
)
def test_ppos_rollout_is_short_only_where_the_script_is_silent(n_envs, given, n_steps):
    model = PPO("MlpPolicy", steady(n_envs), **given)
    assert model.n_steps == model.rollout_buffer.buffer_size == n_steps


class Lengths(BaseCallback):
    """Keep how many steps of each env each rollout took, and check that the buffer holds just those."""

    def __init__(self):
        super().__init__()
        self.found = []

    def _on_rollout_start(self):
        self.found.append(0)

    def _on_step(self):
        self.found[-1] += 1
        return True

    def _on_rollout_end(self):
        assert len(self.model.rollout_buffer.advantages) == self.model.n_steps == self.found[-1]


def lengths(model, n_steps):
    model.learn(n_steps, callback := Lengths())
    return callback.found


def test_the_rollout_grows_to_stocks_across_calls_and_files(monkeypatch, tmp_path):
    monkeypatch.setattr(ppo, "ROLLOUTS_PER_LENGTH", 2)
    model = PPO("MlpPolicy", Guess(), n_epochs=1)
    assert lengths(model, 1) + lengths(model, 513) == [512, 512, 1024]
    model.save(tmp_path / "model")
    assert lengths(PPO.load(tmp_path / "model", Guess()), 6000) == [1024, 2048, 2048, 2048]


def test_a_rollout_that_the_script_sets_does_not_grow(monkeypatch, tmp_path):
    monkeypatch.setattr(ppo, "ROLLOUTS_PER_LENGTH", 1)
    PPO("MlpPolicy", Guess(), n_epochs=1).save(tmp_path / "model")
    given = PPO("MlpPolicy", Guess(), n_steps=512, n_epochs=1)
    assert lengths(given, 1024) == lengths(PPO.load(tmp_path / "model", Guess(), n_steps=512), 1024) == [512, 512]


def test_the_clip_range_starts_wide_only_for_a_random_actor_and_a_silent_script(tmp_path):
    def clip_range(model):
        return model.learn(1, reset_num_timesteps=False).logger.name_to_value["train/clip_range"]

    model = PPO("MlpPolicy", steady(), n_epochs=1)
    assert clip_range(model) == pytest.approx(0.2 + 0.4 * np.exp(-512 / 30_000))
    assert clip_range(model) == pytest.approx(0.2 + 0.4 * np.exp(-1024 / 30_000))
    model.save(tmp_path / "model")
    assert clip_range(PPO.load(tmp_path / "model", steady())) == clip_range(model) > 0.5
    assert clip_range(PPO.load(tmp_path / "model", steady(), clip_range=0.2)) == 0.2
    copied = PPO("MlpPolicy", steady(), n_epochs=1)
    copied.set_parameters(model.get_parameters())
    assert clip_range(copied) == 0.2
    assert clip_range(PPO("MlpPolicy", steady(), n_epochs=1, clip_range=0.2)) == 0.2
    model.clip_range = lambda _: 0.1
    assert clip_range(model) == 0.1


def test_other_defaults_yield_to_the_script_and_to_files(tmp_path):
    def settings(model):
        return model.n_steps, model.learning_rate, model.normalize_advantage, round(model.policy.log_std.exp().item(), 2)

    class Own(ActorCriticPolicy):
        pass

    stock = (5, 7e-4, False, 1)
    sb3.A2C("MlpPolicy", steady()).save(tmp_path / "stock")
    A2C("MlpPolicy", steady()).save(tmp_path / "ours")
    assert settings(A2C.load(tmp_path / "ours", steady(4))) == (64, 1.5e-3, True, 0.55)
    assert settings(A2C.load(tmp_path / "stock")) == stock
    assert settings(A2C("MlpPolicy", steady(), 7e-4, policy_kwargs={"log_std_init": 0})) == stock
    assert settings(A2C(Own, steady())) == stock
    assert settings(A2C("MlpPolicy", steady(observation_space=PICTURE))) == stock
    assert settings(A2C("MlpPolicy", steady(), use_sde=False, normalize_advantage=False))[2] is False
