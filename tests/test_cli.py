"""The ``sb3-neural-td`` command."""

import json
import zipfile

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_neural_td import NeuralTDCritic, collect
from sb3_neural_td.cli import main
from sb3_neural_td.evaluation import evaluate


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model = A2C("MlpPolicy", env, gamma=0.9, seed=0)
    model.save(folder / "early.zip")
    model.learn(50).save(folder / "late.zip")
    env.save(folder / "statistics.pkl")
    collect(model, "CartPole-v1", 1000, seed=0).save(folder / "logs.npz")
    (folder / "junk.zip").write_text("junk")
    zipfile.ZipFile(folder / "empty.zip", "w").close()
    return folder


@pytest.fixture(autouse=True)
def in_folder(files, monkeypatch):
    monkeypatch.chdir(files)


def test_evaluate_prints_and_writes_what_the_function_returns(files, capsys):
    command = "evaluate late.zip --env CartPole-v1 --n-steps 5e2 --seed 1 --deterministic --vec-normalize statistics.pkl"
    assert main(f"{command} --json --plots plots --inputs 2 3 --save-critic critic.pt".split()) == 0
    expected = evaluate("late.zip", "CartPole-v1", n_steps=500, deterministic=True, seed=1, vec_normalize="statistics.pkl")
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(expected.to_dict()))
    first = expected.data[:1]
    assert NeuralTDCritic.load("critic.pt").predict(first.observations, first.actions) == pytest.approx(
        expected.value, rel=0.2
    )
    assert {file.name for file in (files / "plots").iterdir()} == {"convergence.png", "returns.png", "values.png"}


def test_env_kwargs_and_wrappers(capsys):
    """Three steps pay 0 each under Sutton and Barto's reward, and 2 once the wrapper has clipped that."""
    stacked = VecFrameStack(make_vec_env("CartPole-v1"), 2)
    A2C("MlpPolicy", stacked).save("stacked.zip")
    command = (
        "evaluate stacked.zip --env CartPole-v1 --n-episodes 9 --json --env-kwargs max_episode_steps:3 "
        "sutton_barto_reward=true --wrapper gymnasium.wrappers.ClipReward min_reward=2 "
        "--wrapper stable_baselines3.common.vec_env.VecFrameStack n_stack=2"
    )
    assert main(command.split()) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["episode_return"]["value"], result["episode_length"]["value"], result["n_episodes"]) == (6, 3, 9)
    assert main(command.replace("min_reward=2", "max_reward=0.5").split()) == 0
    assert json.loads(capsys.readouterr().out)["episode_return"]["value"] == 0


def test_compare_from_logs(files, capsys):
    assert main("compare early.zip late --data logs.npz --vec-normalize statistics.pkl --plots ranks --seed 0".split()) == 0
    output = capsys.readouterr().out
    assert {line.split()[0] for line in output.splitlines()[1:3]} == {"early.zip", "late"}
    assert "gamma = 0.9," in output and "1,000 logged steps" in output and (files / "ranks" / "ranking.png").exists()


@pytest.mark.parametrize(
    "command, words",
    [
        ("evaluate missing.zip --env CartPole-v1", "no model file missing.zip"),
        ("evaluate junk.zip --env CartPole-v1", "not a zip from an SB3 model"),
        ("evaluate empty.zip --env CartPole-v1", "not a zip from an SB3 model"),
        ("evaluate late.zip --env Nope-v0", "MODULE:ID"),
        ("evaluate late.zip --env no_such_module:Nope-v0", "no_such_module"),
        ("evaluate late.zip --env Pendulum-v1 --no-vec-normalize", "observation space"),
        ("evaluate late.zip --env CartPole-v1", "statistics are missing"),
        ("evaluate early.zip --env CartPole-v1 --env-kwargs wind=3", "wind"),
        ("evaluate early.zip --env CartPole-v1 --env-kwargs wind", "NAME=VALUE"),
        ("evaluate early.zip --env CartPole-v1 --wrapper TimeLimit", "full name of a class"),
        ("evaluate early.zip --data logs.npz --env-kwargs a=1", "go with --env"),
        ("evaluate late.zip --env CartPole-v1 --gamma 2", "gamma must be"),
        ("evaluate late.zip --env CartPole-v1 --vec-normalize junk.zip", "not a saved VecNormalize"),
        ("evaluate late.zip --data statistics.pkl", "got VecNormalize"),
        ("evaluate late.zip --data missing.npz", "no data file"),
        ("compare early.zip late.zip --env CartPole-v1", "Policy 'late.zip'"),
        ("compare late.zip late.zip --env CartPole-v1", "twice"),
        ("evaluate late.zip", "--env --data is required"),
        ("", "required"),
    ],
)
def test_a_mistake_gets_one_line(command, words, capsys):
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    output = capsys.readouterr()
    assert status != 0 and output.out == "" and len(output.err.splitlines()) == 1 and words in output.err
