"""A saved model opens by every route and predicts the same, whatever today's defaults build."""

import copy
import io
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_neural_td import DQN, PPO, SAC, TD3, NeuralTDCallback, NeuralTDPolicy, defaults
from sb3_neural_td.storage.models import rebuild_policy
from tests.test_drop_in import TwoGroups
from tests.toys import guess, same

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "format_2_models.json").read_text())
ALGORITHMS = {"ppo": PPO, "sac": SAC, "td3": TD3}
SMALL = {"buffer_size": 100}


def change_defaults(monkeypatch):
    """Another network for every critic. The default actor of SAC and TD3 already differs from that of format 2."""
    rule = defaults.Rule({"network": "torch", "width": 6, "fourier_features": 0, "radius": 7})
    monkeypatch.setattr(defaults, "DEFAULTS", (*defaults.DEFAULTS, rule))


def by_load(algorithm, path):
    return algorithm.load(path).policy


def by_rebuilding(algorithm, path):
    data, parameters, _ = load_from_zip_file(path)
    return rebuild_policy(data, parameters["policy"])


def by_set_parameters(algorithm, path):
    data = load_from_zip_file(path)[0]
    env = "CartPole-v1" if isinstance(data["action_space"], gym.spaces.Discrete) else "Pendulum-v1"
    model = algorithm("MlpPolicy", env, policy_kwargs=data["policy_kwargs"], **({} if algorithm is PPO else SMALL))
    model.set_parameters(path)
    assert model.critic is model.policy.critic
    return model.policy


def by_saving_again(algorithm, path):
    model = algorithm.load(path)
    again = io.BytesIO()
    model.save(again)
    return algorithm.load(again).policy


routes = pytest.mark.parametrize("route", [by_load, by_rebuilding, by_set_parameters, by_saving_again])


def assert_predicts(policy, name):
    observations = np.float32(EXPECTED["observations"])
    actions = None if name == "ppo" else EXPECTED["actions"]
    assert policy.predict(observations, deterministic=True)[0].ravel() == pytest.approx(EXPECTED[name]["actions"], abs=1e-5)
    for critic, expected in zip(policy.critics, EXPECTED[name]["critics"], strict=True):
        assert critic.predict(observations, actions) == pytest.approx(expected, rel=1e-4)
        assert (critic.gamma, critic.options.radius) == (0.99, 400)
    if name == "ppo":
        values = policy.predict_values(th.as_tensor(observations)).detach().ravel()
        assert values == pytest.approx(EXPECTED[name]["values"], rel=1e-4)


@routes
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_zip_of_format_2_predicts_as_it_did(name, route, monkeypatch):
    change_defaults(monkeypatch)
    assert_predicts(route(ALGORITHMS[name], FIXTURES / f"format_2_{name}.zip"), name)


@routes
@pytest.mark.parametrize("version", [1, 2])
def test_an_older_dqn_gets_its_two_critics(version, route, monkeypatch):
    change_defaults(monkeypatch)
    expected = json.loads((FIXTURES / f"format_{version}.json").read_text())
    policy = route(DQN, FIXTURES / f"format_{version}_dqn.zip")
    scores = [critic.action_values(expected["observations"]).ravel() for critic in policy.critics]
    assert np.array(scores) == pytest.approx(np.broadcast_to(expected["dqn"], (2, len(scores[0]))), rel=1e-4)
    assert policy.q_net(th.tensor(expected["observations"])).detach().ravel() == pytest.approx(scores[0], rel=1e-4)


def test_older_policy_files_and_the_callback_route(monkeypatch):
    change_defaults(monkeypatch)
    assert_predicts(NeuralTDPolicy.load(FIXTURES / "format_2_ppo_policy.pt"), "ppo")
    assert_predicts(TD3.policy_aliases["MlpPolicy"].load(FIXTURES / "format_2_td3_policy.pt"), "td3")
    assert_predicts(sb3.PPO.load(FIXTURES / "format_2_ppo.zip").policy, "ppo")
    image = np.arange(0, 256, 4, dtype=np.uint8).reshape(1, 8, 8)
    assert sb3.PPO.load(FIXTURES / "format_1_images.zip").policy.critic.predict(image) == pytest.approx(-7.04545, rel=1e-4)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_older_model_learns_on(name, monkeypatch):
    change_defaults(monkeypatch)
    model = ALGORITHMS[name].load(FIXTURES / f"format_2_{name}.zip", gym.make("Pendulum-v1"))
    before = copy.deepcopy(model.policy.state_dict())
    model.learning_starts = model.num_timesteps
    n_updates = model.critic.n_updates
    model.learn(20, reset_num_timesteps=False)
    assert model.critic.n_updates > n_updates
    assert not any(th.equal(before[name], weights) for name, weights in model.policy.named_parameters() if "net" in name)


def test_an_older_zip_opens_with_a_policy_that_builds_its_own_optimizer():
    policy = PPO.load(FIXTURES / "format_2_ppo.zip", custom_objects={"policy_class": TwoGroups}).policy
    assert type(policy.optimizer) is th.optim.Adagrad and "lr_decay" in policy.optimizer.param_groups[0]
    assert_predicts(policy, "ppo")


@routes
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_default_is_no_part_of_todays_format(algorithm, route, tmp_path, monkeypatch):
    settings = {"n_steps": 64} if algorithm is PPO else SMALL | {"learning_starts": 60, "policy_kwargs": {"net_arch": [8]}}
    model = algorithm("MlpPolicy", "Pendulum-v1", seed=0, **settings).learn(64)
    model.save(tmp_path / "model.zip")
    change_defaults(monkeypatch)
    policy = route(algorithm, tmp_path / "model.zip")
    assert policy.critic.options == model.critic.options
    assert same(policy.state_dict(), model.policy.state_dict())


def test_the_callback_route_and_policy_files_keep_their_options(tmp_path, monkeypatch):
    model = sb3.A2C(NeuralTDPolicy, guess(), gamma=0.5, seed=0).learn(100, NeuralTDCallback())
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    change_defaults(monkeypatch)
    for policy in (sb3.A2C.load(tmp_path / "model").policy, NeuralTDPolicy.load(tmp_path / "policy")):
        assert policy.critic.predict([110]) == model.policy.critic.predict([110]) != 0
        assert policy.critic.gamma == 0.5


def test_only_a_new_model_takes_the_default_actor(tmp_path, monkeypatch):
    stock = sb3.SAC("MlpPolicy", "Pendulum-v1", **SMALL)
    stock.save(tmp_path / "stock")
    with monkeypatch.context() as patch:
        patch.setattr(SAC, "_default_policy_kwargs", lambda _: {"net_arch": [5]})
        new = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"n_critics": 1}, **SMALL)
        new.save(tmp_path / "new")
        assert new.actor.net_arch == [5] and "net_arch" not in new.policy_kwargs
        assert SAC.load(tmp_path / "stock").actor.net_arch == [256, 256]
        given = dict(new.policy_kwargs)
        critic = copy.deepcopy(new.critic.state_dict())
        new.set_parameters(tmp_path / "stock")
        assert same(new.actor.state_dict(), stock.actor.state_dict()) and same(new.critic.state_dict(), critic)
    assert SAC.load(tmp_path / "new", policy_kwargs=given).actor.net_arch == [5]
    assert by_rebuilding(SAC, tmp_path / "new.zip").actor.net_arch == [5]


def test_a_running_model_takes_older_parameters_and_newer_ones_again():
    narrow = {"critic_kwargs": {"width": 16}}
    model = SAC("MlpPolicy", "Pendulum-v1", learning_starts=20, policy_kwargs=narrow, seed=0, **SMALL).learn(30)
    newer = copy.deepcopy(model.get_parameters())
    model.set_parameters(FIXTURES / "format_2_sac.zip")
    assert_predicts(model.policy, "sac")
    before = model.critic.predict(EXPECTED["observations"], EXPECTED["actions"])
    model.learn(10, reset_num_timesteps=False)
    assert (model.critic.predict(EXPECTED["observations"], EXPECTED["actions"]) != before).all()
    model.set_parameters(newer)
    assert same(model.policy.state_dict(), newer["policy"])


def test_options_given_at_loading_win_and_a_misfit_changes_nothing(tmp_path):
    model = PPO("MlpPolicy", guess(), n_steps=16, seed=0).learn(64)
    model.save(tmp_path / "model")
    options = PPO.load(tmp_path / "model", custom_objects={"policy_kwargs": {"critic_kwargs": {"radius": 9}}}).critic.options
    assert (options.radius, options.radius_growth) == (9, 0)
    narrow = PPO("MlpPolicy", guess(), n_steps=16, policy_kwargs={"critic_kwargs": {"width": 8, "radius": 9}}).learn(64)
    before = copy.deepcopy(model.policy.state_dict())
    parameters = narrow.get_parameters()
    del parameters["policy"][next(name for name in parameters["policy"] if name.startswith("critic."))]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.set_parameters({"policy": parameters["policy"]}, exact_match=False)
    assert same(model.policy.state_dict(), before)


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_any_one_entry_can_be_set_alone_and_all_take_arithmetic(algorithm):
    env = sb3.common.vec_env.VecNormalize(guess(action_space=gym.spaces.Discrete(3)) if algorithm is DQN else guess())
    settings = {"n_steps": 16} if algorithm is PPO else SMALL | {"learning_starts": 56}
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, seed=0, **settings).learn(64)
    expected = copy.deepcopy(model.policy.state_dict())
    assert all(entry.is_floating_point() and entry.numel() for entry in expected.values())
    for name in [name for name in expected if "twins" not in name]:
        expected[name] = expected[name] + 1
        model.set_parameters({"policy": {name: expected[name]}}, exact_match=False)
        assert same(model.policy.state_dict(), expected), name
    model.policy.load_state_dict({name: 0.5 * entry + 0.1 * th.randn_like(entry) for name, entry in expected.items()})
