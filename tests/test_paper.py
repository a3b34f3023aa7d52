"""The paper's algorithms against plain loops and exact tables, and its theorems in small."""

import numpy as np
import pytest
import torch as th
from scipy.optimize import minimize
from scipy.special import logsumexp

from benchmarks.tabular import TAXI, Table
from examples import reproduce_paper
from sb3_neural_td import paper
from sb3_neural_td.core.network import WideNetwork
from sb3_neural_td.core.problem import Inputs, Problem
from sb3_neural_td.paper import algorithms
from tests.test_kernel import assert_same_move, plain_td


def on_sphere(rng, *shape):
    x = rng.normal(size=shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def draw(n=300, width=33, d=4, candidates=()):
    rng = np.random.default_rng(0)
    w0, b = paper.initialize(width, d, seed=1)
    return {"x": on_sphere(rng, n, d), "r": rng.normal(1, 1, n), "next_x": on_sphere(rng, n, *candidates, d), "w0": w0, "b": b}


def plain(data, **settings):
    return plain_td(**data | {"next_x": data["next_x"].reshape(len(data["x"]), -1, data["x"].shape[1])}, **settings)


SETTINGS = {"gamma": 0.9, "radius": 1.0, "step_size": 0.3}


@pytest.mark.averaging
@pytest.mark.parametrize("radius", [0.5, 1000, np.inf])
@pytest.mark.parametrize(("width", "d"), [(1, 3), (7, 1), (64, 4), (129, 8), (1001, 17)])
def test_algorithm_1(width, d, radius):
    data, settings = draw(width=width, d=d), SETTINGS | {"radius": radius}
    data["b"][0] = 1  # a lone neuron with a minus sign would switch off before it reached the ball's edge
    expected, _, ratios = plain(data, **settings)
    assert (ratios.max() > 1) == (radius < 1)
    assert_same_move(paper.neural_td(**data, **settings), expected, data["w0"])


def test_inputs_need_not_be_on_the_sphere():
    data, settings = draw(), {"gamma": 0.9, "radius": 0.5, "step_size": 1e-5}
    data |= {"x": 100 * data["x"], "next_x": 100 * data["next_x"]}
    assert_same_move(paper.neural_td(**data, **settings), plain(data, **settings)[0], data["w0"])


@pytest.mark.parametrize("stretch", [7, 2**14])
def test_terminal_rows_and_a_given_order(stretch, monkeypatch):
    monkeypatch.setattr(algorithms, "STRETCH", stretch)
    data, rng = draw(n=20), np.random.default_rng(2)
    settings = SETTINGS | {"gamma": rng.choice([0, 0.9], 20), "order": rng.integers(20, size=200)}
    assert_same_move(paper.neural_td(**data, **settings), plain(data, **settings)[0], data["w0"])


def test_the_average_still_moves_after_millions_of_updates():
    """One weight, set to each reward in turn by a step of 1. A float32 running mean would stay at 1."""
    order = np.repeat([0, 1], 2**21)
    w = paper.neural_td([[1], [1]], [1, 1.02], [[1], [1]], [[1]], [1], gamma=0, radius=1, step_size=1, order=order)
    assert w.item() == pytest.approx(1.01, abs=1e-6)


@pytest.mark.parametrize("radius", [0.5, 1000])
@pytest.mark.parametrize("beta", [np.inf, 0.5, 20])
def test_q_learning(beta, radius):
    data, settings = draw(candidates=(3,)), SETTINGS | {"radius": radius}
    soft = {"backup": lambda scores, row: logsumexp(beta * scores) / beta} if beta < np.inf else {}
    assert_same_move(paper.neural_q_learning(**data, **settings, beta=beta), plain(data, **settings, **soft)[0], data["w0"])


def test_the_drive_from_new_york_to_atlanta():
    """The model says 1000 minutes. Washington is reached in 300, and from there it says 600: the TD error is 100."""
    (new_york, washington), w0 = np.eye(2), np.array([[1000.0, 600.0]])
    average = paper.neural_td([new_york], [300], [washington], w0, [1], gamma=1, radius=np.inf, step_size=0.1)
    live = 2 * average - w0
    assert live == pytest.approx(w0 - 0.1 * 100 * new_york)
    assert paper.network([new_york, washington], average, [1]) == pytest.approx([995, 600])


def outcomes(table, states):
    """A row for each equally likely outcome of each pair: its index, reward, discount and the next state's pairs."""
    model, (_, k), place = table.env.unwrapped.P, table.shape, {state: i for i, state in enumerate(states)}
    listed = [(place[s] * k + a, *outcome) for s in states for a in range(k) for outcome in model[s][a]]
    rows = [(pair, r, table.gamma * (not end), 0 if end else place[s] * k) for pair, _, s, r, end in listed]
    pairs, rewards, discounts, firsts = map(np.array, zip(*rows, strict=True))
    return pairs, rewards, discounts, firsts[:, None] + np.arange(k)


@pytest.mark.parametrize("temperature", [0.0, 0.05])
def test_q_learning_meets_value_iteration_on_frozen_lake(temperature):
    table, x = Table("FrozenLake-v1", gamma=0.9), np.eye(64)
    pairs, r, gamma, next_pairs = outcomes(table, range(16))
    (w0, b), order = paper.initialize(64, 64, seed=0), np.random.default_rng(0).integers(len(r), size=600_000)
    settings = {"gamma": gamma, "radius": 100, "step_size": 0.04, "beta": 1 / temperature if temperature else np.inf}
    for rows in np.split(order, [100_000]):  # the second run starts where the first ended, so its average has no warm-up
        w0 = paper.neural_q_learning(x[pairs], r, x[next_pairs], w0, b, **settings, order=rows)
    exact = table.optimal_q(temperature).ravel()
    assert np.abs(paper.network(x, w0, b) - exact).max() < 0.02 < 0.05 * exact.max()


def table_weights(d, scale):
    """With one-hot inputs each pair has neurons of its own. These start at Q = 0, too far from their kinks to switch off."""
    return np.full((2, d), scale), np.array([1.0, -1.0])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_q_learning_meets_value_iteration_on_taxi(temperature):
    """The destination never changes, so the 125 states that share one are a problem of their own."""
    table, states, x = Table(TAXI, gamma=0.9), range(0, 500, 4), np.eye(750, dtype=np.float32)
    pairs, r, gamma, next_pairs = outcomes(table, states)
    w0, b = table_weights(750, 100.0)
    settings = {"gamma": gamma, "radius": 1000, "step_size": 1.0, "beta": 1 / temperature if temperature else np.inf}
    for n_sweeps in (30, 15, 15, 5):
        w0 = paper.neural_q_learning(x[pairs], r, x[next_pairs], w0, b, **settings, order=np.tile(np.arange(750), n_sweeps))
    assert paper.network(x, w0, b) == pytest.approx(table.optimal_q(temperature)[states].ravel(), abs=0.05)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_kernel_meets_value_iteration_on_all_of_taxi(temperature):
    table = Table(TAXI)
    _, r, gamma, next_pairs = outcomes(table, range(500))
    inputs, rows = Inputs(np.ones((3000, 1), np.float32), np.arange(3000, dtype=np.int32)[:, None]), np.arange(3000)
    problem = Problem(inputs, r, gamma, next_pairs.astype(np.int32), np.zeros((3000, 0), np.float32), np.full(3000, -1))
    problem.targets[:], problem.live_discounts[:] = r, gamma
    w0, b = table_weights(3000, 200.0)
    net = WideNetwork(th.tensor(w0.T), th.tensor(b), step_size=1.0, radius=1e5, period=3000)
    net.run(problem, np.tile(rows, 800), 1 / temperature if temperature else np.inf, rates=np.full(800, 0.5))
    assert net.outputs(inputs, rows) == pytest.approx(table.optimal_q(temperature).ravel(), abs=0.01)


def chain(n=12, d=3, gamma=0.8, going_on=1.0):
    rng = np.random.default_rng(3)
    return paper.FiniteProblem(on_sphere(rng, n, d), rng.normal(1, 1, n), going_on * rng.dirichlet(np.full(n, 0.3), n), gamma)


def gradients(x, w, b):
    """(n, m d), by autograd."""
    x, w, b = map(th.tensor, (x, w, b))
    return th.autograd.functional.jacobian(lambda w: (x @ w.T).relu() @ b / len(b) ** 0.5, w).flatten(1).numpy()


def test_initial_weights_and_step_sizes():
    w0, b = paper.initialize(20_000, 5, seed=0)
    assert np.cov(w0.T) == pytest.approx(np.eye(5) / 5, abs=0.01)
    assert set(b) == {-1, 1} and abs(b.mean()) < 0.03 and abs(w0.mean()) < 0.01
    assert np.array_equal(w0, paper.initialize(20_000, 5, seed=0)[0])
    assert paper.population_step_size(0.6) == paper.stochastic_step_size(0.6, 100) == 0.05
    assert paper.stochastic_step_size(0.6, 10_000) == 0.01


def test_the_linearized_network_is_the_first_order_expansion():
    x, (w0, b), (w, _) = chain().x, paper.initialize(9, 3, seed=0), paper.initialize(9, 3, seed=1)
    expected = paper.network(x, w0, b) + gradients(x, w0, b) @ (w - w0).ravel()
    assert paper.linearized_network(x, w, w0, b) == pytest.approx(expected)
    assert paper.network([[3, 4]], [[1, 1], [-1, 0], [0, 1], [1, 0]], [1, 1, -1, 1]) == pytest.approx([(7 + 0 - 4 + 3) / 2])


@pytest.mark.averaging
@pytest.mark.parametrize("radius", [0.3, 1000])
def test_the_population_update(radius):
    problem, (w0, b) = chain(going_on=0.9), paper.initialize(9, 3, seed=0)
    iterates = [w := w0]
    for _ in range(20):
        q = paper.network(problem.x, w, b)
        delta = q - problem.r - 0.8 * problem.transitions @ q
        w = w - 0.5 * ((problem.distribution * delta) @ gradients(problem.x, w, b)).reshape(w.shape)
        iterates.append(w := w0 + (w - w0) * min(1, radius / np.linalg.norm(w - w0)))
    actual = paper.population_td(problem, w0, b, radius=radius, step_size=0.5, n_updates=20)
    assert actual == pytest.approx(np.mean(iterates, axis=0), abs=1e-10)


def test_a_finite_problem_worked_by_hand():
    problem = paper.FiniteProblem(np.eye(2), [1, 0], [[0.5, 0.5], [1, 0]], gamma=0.5)
    assert problem.distribution == pytest.approx([2 / 3, 1 / 3])
    assert problem.true_values() == pytest.approx([1.6, 0.8])  # q0 = 1 + (q0 + q1) / 4 and q1 = q0 / 2
    assert problem.msbe([4, 0]) == pytest.approx(2 / 3 * (4 - 2) ** 2 + 1 / 3 * (0 - 2) ** 2)
    episodic = paper.FiniteProblem(np.eye(2), [300, 600], [[0, 1], [0, 0]], gamma=1)
    assert episodic.true_values() == pytest.approx([900, 600])
    assert episodic.distribution == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize("radius", [0.5, 3, np.inf])
@pytest.mark.parametrize("width", [2, 40])
def test_the_fixed_point_is_where_linear_td_stops(width, radius):
    """Its mean semigradient is 0, or points straight at the centre from the ball's edge."""
    problem, (w0, b) = chain(), paper.initialize(width, 3, seed=0)
    w, features = problem.fixed_point(w0, b, radius=radius), gradients(problem.x, w0, b)
    q, offset = features @ w.ravel(), (w - w0).ravel()
    push = features.T @ (problem.distribution * (problem.r + 0.8 * problem.transitions @ q - q))
    if radius < np.inf:
        assert np.linalg.norm(offset) == pytest.approx(radius)
        assert push / np.linalg.norm(push) == pytest.approx(offset / radius, abs=1e-8)
    else:
        assert push == pytest.approx(0, abs=1e-9)
    assert problem.mspbe(q, w0, b, radius=radius) < 1e-15
    assert (problem.msbe(q) < 1e-15) == (width == 40 and radius == np.inf)  # only that class holds the true values


def test_the_projection_and_mspbe_against_a_general_optimizer():
    problem, (w0, b) = chain(), paper.initialize(5, 3, seed=0)
    features, q = gradients(problem.x, w0, b), np.linspace(-1, 2, 12)
    target, ball = problem.r + 0.8 * problem.transitions @ q, {"type": "ineq", "fun": lambda v: 1 - v @ v}

    def loss(offset):
        return problem.distribution @ (features @ (w0.ravel() + offset) - target) ** 2

    nearest = features @ (w0.ravel() + minimize(loss, np.zeros(15), constraints=ball, tol=1e-12).x)
    assert problem.project(target, w0, b, radius=1) == pytest.approx(nearest, abs=1e-4)
    assert problem.mspbe(q, w0, b, radius=1) == pytest.approx(problem.distribution @ (q - nearest) ** 2, rel=1e-4)


def test_fixed_points_of_degenerate_problems():
    w0, b = paper.initialize(30, 2, seed=0)
    unvisited = paper.FiniteProblem(np.eye(2), [5, 1], [[0, 1], [0, 1]], gamma=0.5)
    assert paper.linearized_network([[0, 1]], unvisited.fixed_point(w0, b, radius=100), w0, b) == pytest.approx([2])
    no_gradient = paper.FiniteProblem(np.zeros((1, 2)), [1], [[1]], gamma=0.5)
    assert no_gradient.fixed_point(w0, b, radius=1) == pytest.approx(w0)
    endless = paper.FiniteProblem([[1, 0]], [1], [[1]], gamma=1)
    assert np.linalg.norm(endless.fixed_point(w0, b, radius=3) - w0) == pytest.approx(3)
    with pytest.raises(ValueError, match="every episode ends"):
        endless.true_values()


def test_the_theorems_in_small(tmp_path, capsys):
    population, stochastic, linearization, radius, sampling, bellman = reproduce_paper.main(
        ["--quick", "--out", str(tmp_path)]
    )
    assert (tmp_path / "theorems.png").read_bytes().startswith(b"\x89PNG")
    assert f"slope {stochastic.slope('width 256'):5.2f}" in capsys.readouterr().out
    # The bounds are so loose that untrained weights would meet them, so the rates are the real test.
    for panel, rate in ((population, -1), (stochastic, -0.5)):
        assert np.all(panel.curves["width 256"] < panel.curves["bound"])
        assert panel.slope("width 256", slice(-2, None)) < rate
    assert linearization.slope("trained weights") < -0.5
    assert sampling.slope("Markov") < -0.5 and sampling.curves["Markov"][-1] > sampling.curves["independent"][-1]
    assert bellman.slope("MSPBE") < -0.5 and bellman.slope("MSBE") > -0.1
    best, fixed, bound = (radius.curves[name] for name in ("best in the ball", "fixed point", "bound on the fixed point"))
    assert np.all(best < fixed) and np.all(fixed < bound) and np.all(np.diff(best) < 0)


@pytest.mark.parametrize("markov", [False, True])
def test_both_samplers_draw_from_the_stationary_moves(markov):
    problem, moves = reproduce_paper.PROBLEM, reproduce_paper.sample(100_000, seed=0, markov=markov)
    expected = problem.distribution[:, None] * problem.transitions
    assert np.bincount(moves, minlength=expected.size) / len(moves) == pytest.approx(expected.ravel(), abs=0.004)
    assert np.array_equal(reproduce_paper.DESTINATIONS[moves[:-1]], reproduce_paper.SOURCES[moves[1:]]) == markov


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.tolist(),
        lambda array: th.tensor(array, requires_grad=True),
        lambda array: list(th.tensor(array)),
        lambda array: array.reshape(len(array), -1),
        np.asfortranarray,
        lambda array: np.broadcast_to(array[::-1].copy()[::-1], array.shape),
    ],
    ids=["lists", "tensors", "lists of tensors", "columns", "column-major", "read-only and reversed"],
)
def test_any_container_gives_the_same_result(convert):
    data = draw(n=20) | {"gamma": np.linspace(0, 1, 20), "order": np.arange(20.0)}
    before = {name: array.copy() for name, array in data.items()}
    expected = paper.neural_td(**SETTINGS | data)
    assert expected.shape == (33, 4) and all(np.array_equal(data[name], before[name]) for name in data)
    assert np.array_equal(paper.neural_td(**SETTINGS | {name: convert(array) for name, array in data.items()}), expected)


def spoiled(array, value):
    array = np.array(array, dtype=float)
    array[3] = value
    return array


GOOD = draw(n=5, width=6)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [(name, spoiled(array, bad), f"{name}: row 3") for name, array in GOOD.items() for bad in (np.nan, np.inf)]
    + [
        ("x", np.zeros((0, 4)), "x has no rows"),
        ("x", [], "x has no rows"),
        ("x", np.zeros(5), r"x must have shape \(n, d\)"),
        ("x", np.zeros((5, 0)), "x must have shape"),
        ("x", [[1, 2], [1]], "x: row 1"),
        ("x", 1e29 * GOOD["x"], "the weights overflowed"),
        ("r", np.zeros(4), r"r must have shape \(5,\), got \(4,\)"),
        ("r", np.zeros((5, 2)), "r must have one number a row"),
        ("r", list("abcde"), "r: row 0"),
        ("next_x", np.zeros((5, 3)), r"next_x must have shape \(5, 4\)"),
        ("next_x", None, "next_x"),
        ("w0", GOOD["w0"].T, r"w0 must have shape \(m, 4\)"),
        ("b", np.ones(5), "b must have shape"),
        ("b", spoiled(GOOD["b"], 0), "b: row 3"),
        ("gamma", 1.1, "gamma must be"),
        ("gamma", np.nan, "gamma must be"),
        ("gamma", [0.9] * 4, "gamma must have shape"),
        ("gamma", spoiled(np.ones(5), -0.1), "gamma: row 3"),
        ("radius", 0, "radius must be"),
        ("radius", np.nan, "radius must be"),
        ("step_size", -1, "step_size must be"),
        ("order", [], "order has no rows"),
        ("order", [True] * 5, "order must hold row numbers"),
        *[("order", spoiled(np.zeros(5), bad), "order: row 3") for bad in (-1, 5, 0.5)],
    ],
)
def test_bad_input_is_named(name, value, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        paper.neural_td(**GOOD | SETTINGS | {name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paper.neural_q_learning(**GOOD, **SETTINGS), r"next_x must have shape \(5, K, 4\)"),
        (lambda: paper.neural_q_learning(**draw(candidates=(2,)), **SETTINGS, beta=0), "beta must be"),
        (
            lambda: paper.population_td(chain(), GOOD["w0"], GOOD["b"], radius=1, step_size=1, n_updates=1),
            "w0 must have shape",
        ),
        (lambda: paper.population_td(chain(d=4), GOOD["w0"], GOOD["b"], radius=1, step_size=1, n_updates=0), "n_updates"),
        (
            lambda: paper.population_td(chain(d=4), GOOD["w0"], GOOD["b"], radius=np.inf, step_size=1e6, n_updates=50),
            "the weights",
        ),
        (lambda: paper.population_step_size(1), "gamma must be below 1"),
        (lambda: paper.initialize(0, 3), "width must be"),
        (lambda: paper.linearized_network(GOOD["x"], GOOD["w0"][1:], GOOD["w0"], GOOD["b"]), "w must have shape"),
        (lambda: paper.FiniteProblem(np.eye(2), [0, 0], [[1, 0], [1, 1]], 0.9), "transitions: row 1"),
        (lambda: paper.FiniteProblem(np.eye(2), [0, 0], [[1, 0], [-1, 1]], 0.9), "transitions: row 1"),
        (lambda: paper.FiniteProblem(np.eye(2), [0, 0], np.eye(2), 0.9, [0.5, 0.6]), "distribution must add up to 1"),
        (lambda: chain().msbe([1, 2]), "q must have shape"),
    ],
)
def test_the_other_functions_check_their_input(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call()
