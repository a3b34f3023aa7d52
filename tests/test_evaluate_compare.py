"""``compare``, the plots and the example."""

import io
import json
import re
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import joblib
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from benchmarks.evaluation_tasks import Linear, Regulator
from benchmarks.tabular import CLIFF
from sb3_neural_td import collect
from sb3_neural_td.evaluation import compare, evaluate
from tests.test_evaluate import contains

ROOT = Path(__file__).parent.parent
QUICK = {"seed": 0, "critic_kwargs": {"max_updates": 5000, "width": 64}}
POLICIES = {r"$\noisy$": Linear(noise=1.0), "steady": Linear(noise=0.3), "middling": Linear(noise=0.7)}
matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def online():
    return compare(POLICIES, Regulator(), gamma=0.95, n_steps=8000, seed=0, critic_kwargs={"max_updates": 100_000})


def gap(horizon):
    return POLICIES["middling"].value(0.95, horizon) - POLICIES["steady"].value(0.95, horizon)


def test_ranking_in_an_env(online):
    assert online.ranking == ["steady", "middling", r"$\noisy$"] and online.best == "steady"
    value, (low, high) = online.difference("middling", "steady")
    assert low < gap(Regulator.LIMIT) < high < 0 and value == online["middling"].value - online["steady"].value
    assert online.difference("steady", "middling").interval == pytest.approx((-high, -low))
    assert json.loads(json.dumps(online.to_dict()))["ranking"][1]["minus_best"]["value"] == value
    assert str(online).splitlines()[1].startswith("steady")


def test_differences_from_logs_are_paired():
    logs = collect(Linear(noise=1.0), Regulator(), 6400, seed=0)
    result = compare([POLICIES["middling"], POLICIES["steady"], Linear((-0.5, 0))], data=logs, gamma=0.95, seed=0)
    low, high = result.difference(0, 1).interval
    assert low < gap(2000) < high < 0 and high - low < np.ptp(result[0].interval)
    assert result.difference(2, 1).interval is None and "Note on 2" in str(result)


def test_processes_give_the_same_result_and_send_back_working_critics(tmp_path):
    model = A2C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), verbose=1, gamma=0.9).learn(10)
    A2C("MlpPolicy", "CartPole-v1", gamma=0.9).save(path := tmp_path / "model.zip")
    one, two = (compare([model, path, lambda s: int(s[3] > 0)], "CartPole-v1", n_steps=300, n_jobs=n, **QUICK) for n in (1, 2))
    assert list(two.results) == [0, str(path), 2] and two[2].gamma == 0.9
    assert one.to_dict() == two.to_dict()
    assert one[0].v(np.zeros(4)) == pytest.approx(two[0].v(np.zeros(4)))


class Lottery(gym.Env):
    """One step pays a large draw that the seed fixes, plus the action and a little noise that depends on it."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = 100 * self.np_random.normal()
        return 0, {}

    def step(self, action):
        return 0, self.luck + action + self.np_random.normal(size=100)[action], True, False, {"cost": -action}


def always(action):
    return lambda observation: action


@pytest.mark.parametrize("env", [Lottery, Lottery(), VecMonitor(DummyVecEnv([Lottery] * 4))])
def test_the_same_seeds_show_a_gap_that_is_small_beside_the_luck(env):
    result = compare([always(0), always(1)], env, n_episodes=60, seed=0, metrics=["cost"])
    gap = result.difference(1, 0).interval
    assert result.best == 1 and contains(gap, 1) and np.ptp(gap) < 1 and np.ptp(result[0].episode_return.interval) > 30
    assert result.difference(1, 0, "cost").value == -1


def test_the_figure_that_ranks():
    """A reward of 1 at once, or of 2 a step later."""
    env = gym.make("FrozenLake-v1", desc=["GSFG"], is_slippery=False)
    env = gym.wrappers.TransformReward(env, lambda reward, inner=env: reward * (1 + (inner.unwrapped.s == 3)))
    policies = {"near": always(0), "far": always(2)}
    assert compare(policies, env, n_episodes=4).best == "far"
    assert compare(policies, env, n_episodes=4, gamma=0.1).best == "near"
    assert compare(policies, env, n_episodes=4, gamma=0.1, by="episode_return").best == "far"
    assert compare([always(0), always(9)], Lottery, n_episodes=4, metrics=["cost"], by="cost").best == 0
    with pytest.raises(ValueError, match="by names 'speed'"):
        compare(policies, env, by="speed")


@pytest.mark.parametrize("drop_losers", [False, True])
def test_the_lowest_can_rank_first(drop_losers):
    policies = [always(action) for action in (50, 0, 20, 10)]
    result = compare(policies, Lottery, n_episodes=40, lowest_first=True, drop_losers=drop_losers, seed=0)
    assert result.ranking[:2] == [1, 3] and result.contenders == [1] and result.best == 1
    assert set(result.dropped) == ({0, 2} if drop_losers else set())
    assert result.to_dict()["lowest_first"] and "lowest first" in str(result)


def test_mistakes_of_a_newcomer_are_named():
    with pytest.raises(TypeError, match=r"compare\(\) got an unexpected keyword argument 'n_eval_episodes'"):
        compare([always(0)], Lottery, n_eval_episodes=5)
    with pytest.raises(TypeError, match=r"not \(mean, std\)"):
        _mean, _std = evaluate(always(0), Lottery, n_episodes=5)
    models = {"fits": A2C("MlpPolicy", "CartPole-v1"), "other": A2C("MlpPolicy", "Acrobot-v1")}
    with pytest.raises(ValueError, match=r"Policy 'other': .*observation space"):
        compare(models, "CartPole-v1", n_episodes=4)


@pytest.mark.parametrize("budget", ["n_steps", "n_episodes"])
def test_clear_losers_leave_their_steps_to_the_close_ones(budget):
    actions = [0, 10, 20, 50, 30, 51]
    result = compare([always(action) for action in actions], Lottery, drop_losers=True, seed=0, **{budget: 40})
    counts = [result[place].n_episodes for place in range(6)]
    assert result.ranking[:2] == [5, 3]
    assert set(result.dropped) == {0, 1, 2, 4} and max(result.dropped.values()) < 10 and "dropped" in str(result)
    assert counts[3] == counts[5] > 100 and 230 < sum(counts) <= 240
    gap = result.difference(5, 3).interval
    assert contains(gap, 1) and np.ptp(gap) < 0.7 and len(result[5].data) == counts[5]
    assert contains(result.difference(0, 5).interval, -51)


def test_threads_give_the_same_result():
    policies = [Linear(noise=1.0), Linear(noise=0.3), Linear(noise=0.7)]
    options = {"n_episodes": 64, "seed": 0, "use_critic": False}
    alone = compare(policies, Regulator(), **options)
    with joblib.parallel_config(backend="threading"):
        assert compare(policies, Regulator(), n_jobs=3, **options).to_dict() == alone.to_dict()


def test_mistakes():
    models = [A2C("MlpPolicy", "CartPole-v1", gamma=gamma) for gamma in (0.9, 0.99)]
    for policies, message in (
        (models, "different discounts"),
        ([], "empty"),
        ("a.zip", "list or a dict"),
        (["a", "a"], "twice"),
    ):
        with pytest.raises(ValueError, match=message):
            compare(policies, "CartPole-v1")
    with pytest.raises(ValueError, match="one for each"):
        compare(models, "CartPole-v1", vec_normalize=[None])


def test_plots_show_the_results_own_numbers(online):
    result = online["steady"]
    assert np.array_equal(result.plot_returns().axes[0].collections[0].get_offsets(), np.transpose(result.held_out))
    ends = [line.get_ydata()[-1] for line in result.plot_convergence().axes[0].lines]
    assert ends == pytest.approx([result.value, result.monte_carlo])
    assert [line.get_xdata()[0] for line in online.plot().axes[0].lines] == [online[name].value for name in online.ranking]
    with pytest.raises(ValueError, match="inputs must be"):
        result.plot_values((0, 2))


def test_users_text_is_not_read_as_maths(online):
    for figure in (online.plot(), online["steady"].plot_values(labels=(r"$\bad{$", "y"))):
        figure.savefig(picture := io.BytesIO(), format="svg")
        assert re.search(rb"\$\\(noisy|bad\{)\$", picture.getvalue())


def test_a_metrics_name_is_not_read_as_maths():
    name = r"$\bad{$"

    class Odd(Lottery):
        def step(self, action):
            return 0, 0.0, True, False, {name: self.luck}

    result = compare([always(0)], Odd, n_episodes=5, metrics=[name], by=name)
    for figure in (result.plot(), result[0].plot_convergence(figure=name)):
        figure.savefig(picture := io.BytesIO(), format="svg")
        assert name.encode() in picture.getvalue()


def test_the_map_of_a_grid_world():
    """The policy walks up, along the cliff and down, so V is minus the steps left."""
    result = evaluate(lambda s: 0 if s == 36 else 2 if s == 35 else 1, CLIFF, gamma=1, n_steps=200, seed=0)
    cells = result.plot_values(grid=(4, 12)).axes[0].collections[0].get_array().reshape(4, 12)
    assert np.asarray(cells[2]) == pytest.approx(np.arange(-12, 0), abs=0.1) and cells.mask[:2].all()
    with pytest.raises(ValueError, match="48 cells"):
        result.plot_values(grid=(4, 4))


def test_a_missing_extra_is_named(online, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"sb3_neural_td\[plot\]"):
        online.plot()


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--train-steps", "500", "--n-steps", "500", "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "evaluate_agent.py"), run_name="__main__")
    assert "500 logged steps" in capsys.readouterr().out and len(list(tmp_path.glob("*.png"))) == 3
