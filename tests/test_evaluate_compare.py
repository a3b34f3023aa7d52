"""``compare``, the plots and the example."""

import io
import json
import re
import runpy
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.evaluation_tasks import Linear, Regulator
from benchmarks.tabular import CLIFF
from sb3_neural_td import collect
from sb3_neural_td.evaluation import compare, evaluate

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
