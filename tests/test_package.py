"""The package as a whole: what importing it does, its layers, and files saved by earlier releases."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_neural_td
from sb3_neural_td import DQN, PPO, NeuralTDCritic
from tests.toys import PICTURE, steady

PACKAGE, FIXTURES = Path(sb3_neural_td.__file__).parent, Path(__file__).parent / "fixtures"
LAYERS = {
    "defaults": -1,
    "extras": 0,
    "signatures": 0,
    "core": 0,
    "encoding": 1,
    "storage": 1.5,
    "data": 2,
    "acting": 3,
    "training": 3,
    "advantages": 3.5,
    "critic": 4,
    "paper": 4,
    "trainer": 5,
    "algorithms": 6,
    "evaluation": 7,
    "contrib": 7,
    "cli": 8,
}

IMPORT = """
import pickle, random, sys
import numpy as np, stable_baselines3 as sb3, torch as th
def state():
    classes = [base for name in ("A2C", "DQN", "PPO", "SAC", "TD3") for base in getattr(sb3, name).__mro__]
    generators = pickle.dumps((random.getstate(), np.random.get_state(), th.get_rng_state().numpy()))
    return generators, [repr(vars(cls)) for cls in classes], th.get_num_threads()
before, loaded = state(), set(sys.modules)
import sb3_neural_td
assert state() == before
assert not {"matplotlib", "minari", "sb3_contrib", "ray", "joblib"} & (set(sys.modules) - loaded)
sys.modules["sb3_contrib"] = None
import sb3_neural_td.contrib
"""


def test_importing_changes_nothing_and_a_missing_extra_is_named():
    errors = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True).stderr
    assert "sb3_neural_td[contrib]" in errors.splitlines()[-1]


def test_it_runs_with_no_writable_cache():
    script = (
        "from sb3_neural_td import *; x = [[1]]; print(paper.neural_td(x, [0], x, x, [1], gamma=0, radius=9, step_size=1))"
    )
    no_cache = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    output = subprocess.run([sys.executable, "-c", script], env=os.environ | no_cache, check=True, capture_output=True).stdout
    assert output.strip() == b"[[0.5]]"  # the mean of W(0) = 1 and W(1) = 0


def test_imports_point_down():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        for top, *rest in (module.split(".") for module in modules if layer != "__init__"):
            assert top != "sb3_neural_td" or (rest and (rest[0] == layer or LAYERS[rest[0]] < LAYERS[layer])), path
            assert layer != "core" or top not in ("gymnasium", "stable_baselines3"), path


def test_files_of_format_1_predict_as_they_did():
    expected = json.loads((FIXTURES / "format_1.json").read_text())
    critic, model = NeuralTDCritic.load(FIXTURES / "format_1_critic.pt"), PPO.load(FIXTURES / "format_1_model.zip")
    observations = th.tensor(expected["observations"])
    assert critic.action_values(observations).ravel() == pytest.approx(expected["critic"], rel=1e-4)
    assert model.critic.predict(observations) == pytest.approx(expected["model_critic"], rel=1e-4)
    assert model.policy.predict_values(observations).detach().ravel() == pytest.approx(expected["model_values"], rel=1e-4)


def test_a_dqn_of_format_1_gets_a_twin_and_learns_on():
    expected = json.loads((FIXTURES / "format_1.json").read_text())
    model = DQN.load(FIXTURES / "format_1_dqn.zip", gym.make("CartPole-v1"))
    before = [critic.action_values(expected["observations"]).ravel() for critic in model.policy.critics]
    assert before == [pytest.approx(expected["dqn"], rel=1e-4)] * 2
    model.learning_starts = model.num_timesteps + 500
    assert (
        model.learn(1000, reset_num_timesteps=False).critic.action_values(expected["observations"]).mean() > before[0].mean()
    )
    assert sb3_neural_td.evaluate(FIXTURES / "format_1_dqn.zip", "CartPole-v1", n_steps=500, seed=0).value > 5


def test_a_model_of_format_1_on_images_gets_a_value_head_and_learns_on():
    path, image = FIXTURES / "format_1_images.zip", np.arange(0, 256, 4, dtype=np.uint8).reshape(1, 8, 8)
    model, saved = PPO.load(path, steady(4, observation_space=PICTURE)), load_from_zip_file(path)[1]
    assert model.critic.predict(image) == pytest.approx(-7.04545, rel=1e-4)
    assert model.predict(image, deterministic=True)[0] == pytest.approx(0.00613878, rel=1e-4)
    actor = [weights for name, weights in model.policy.named_parameters() if "value_net" not in name]
    for weights, moments in zip(actor, saved["policy.optimizer"]["state"].values(), strict=True):
        assert th.equal(model.policy.optimizer.state[weights]["exp_avg"], moments["exp_avg"])
    head = model.policy.value_net.weight.clone()
    assert not th.equal(model.learn(128).policy.value_net.weight, head)


def test_files_of_format_2_predict_as_they_did():
    expected = json.loads((FIXTURES / "format_2.json").read_text())
    for critic, values in zip(DQN.load(FIXTURES / "format_2_dqn.zip").policy.critics, expected["dqn"], strict=True):
        assert critic.action_values(expected["observations"]).ravel() == pytest.approx(values, rel=1e-4)
    critic = NeuralTDCritic.load(FIXTURES / "format_2_images.pt")
    assert critic.predict(th.arange(192.0).reshape(3, 1, 8, 8)) == pytest.approx(expected["images"], abs=1e-4)


def test_files_of_format_3_predict_as_they_did():
    expected = json.loads((FIXTURES / "format_3.json").read_text())
    sac, dqn, ppo = (
        getattr(sb3_neural_td, name).load(FIXTURES / f"format_3_{name.lower()}.zip") for name in ("SAC", "DQN", "PPO")
    )
    actions = sac.predict(np.float32(expected["pendulum"]), deterministic=True)[0]
    assert actions.ravel() == pytest.approx(expected["sac_actions"], rel=1e-4)
    assert sac.critic.predict(expected["pendulum"], expected["torques"]) == pytest.approx(expected["sac"], rel=1e-4)
    for critic in (dqn.critic, NeuralTDCritic.load(FIXTURES / "format_3_critic.pt")):
        assert critic.action_values(expected["cartpole"]).ravel() == pytest.approx(expected["dqn"], rel=1e-4)
    assert ppo.critic.predict(expected["cartpole"]) == pytest.approx(expected["ppo"], rel=1e-4)


def test_files_of_format_4_predict_as_they_did():
    expected = json.loads((FIXTURES / "format_4.json").read_text())
    observations = np.float32(expected["pendulum"])
    models = {name: getattr(sb3_neural_td, name.upper()).load(FIXTURES / f"format_4_{name}.zip") for name in ("ppo", "sac")}
    for name, actions in (("ppo", None), ("sac", expected["torques"])):
        chosen = models[name].predict(observations, deterministic=True)[0]
        assert chosen.ravel() == pytest.approx(expected[f"{name}_actions"], abs=1e-5)
        assert models[name].critic.predict(observations, actions) == pytest.approx(expected[name], rel=1e-4)
    assert models["ppo"].chooses_gae_lambda
    critic = NeuralTDCritic.load(FIXTURES / "format_4_critic.pt")
    assert critic.predict(expected["far"]) == pytest.approx(expected["critic"], abs=1e-4)
