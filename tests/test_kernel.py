"""The compiled kernel against a plain float64 loop, on every path through it."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from sb3_neural_td.core import kernel, network
from sb3_neural_td.core.minibatch import TorchNetwork
from sb3_neural_td.core.network import WideNetwork
from sb3_neural_td.core.problem import Inputs, Problem

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds, widths, sizes = st.integers(0, 2**32), st.integers(1, 140), st.integers(1, 9)


def plain_td(x, r, next_x, w0, b, gamma, radius, step_size, backup=lambda scores, row: scores.max(), order=None, period=1):
    """
    Algorithm 1 as printed, sharing no code with the library. ``next_x`` is (n, K, d).

    Returns W̄, the last W, and ‖W - W(0)‖ / B before each projection.
    """

    def q(x, w):
        return np.maximum(x @ w.T, 0) @ b / np.sqrt(len(b))

    order, gamma = range(len(x)) if order is None else order, np.broadcast_to(gamma, len(x))
    w, iterates, ratios = w0, [w0], []
    for t, i in enumerate(order, start=1):
        delta = q(x[i], w) - r[i] - gamma[i] * backup(q(next_x[i], w), i)
        w = w - step_size * delta * np.outer(b * (w @ x[i] > 0), x[i]) / np.sqrt(len(b))
        if t % period == 0 or t == len(order):
            ratios.append(np.linalg.norm(w - w0) / radius)
            w = w0 + (w - w0) / max(ratios[-1], 1)
            iterates.append(w)
    return np.mean(iterates, axis=0), w, np.array(ratios)


def assert_same_move(actual, expected, w0, tolerance=2e-4):
    """Compare what was learned, not the initial weights that both sides share. The last term is float32's rounding."""
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected - w0) + 1e-6 * np.linalg.norm(w0)


@dataclass
class Case:
    """Random transitions with ``n_dense`` real inputs, then a one-hot code for each size in ``codes``."""

    width: int = 70
    n_dense: int = 5
    codes: tuple[int, ...] = ()
    n_candidates: int = 1
    n_updates: int = 200
    seed: int = 0

    def __post_init__(self):
        rng, n, k = np.random.default_rng(self.seed), 40, self.n_candidates
        values = rng.normal(size=(2 * n, self.n_dense + len(self.codes)))
        values = (values / np.linalg.norm(values, axis=1, keepdims=True) * rng.uniform(0.5, 1, (2 * n, 1))).astype(np.float32)
        starts = self.n_dense + np.cumsum((0, *self.codes))
        columns = rng.integers(starts[:-1], starts[1:], size=(2 * n, len(self.codes))).astype(np.int32)
        self.x = np.zeros((2 * n, starts[-1]))
        self.x[:, : self.n_dense] = values[:, : self.n_dense]
        np.put_along_axis(self.x, columns, values[:, self.n_dense :], axis=1)
        rewards, discounts = rng.normal(1, 1, n), rng.choice([0, 0.5, 0.9], n)
        next_rows, no_chances = rng.integers(2 * n, size=(n, k), dtype=np.int32), np.zeros((n, 0), np.float32)
        self.problem = Problem(Inputs(values, columns), rewards, discounts, next_rows, no_chances, np.full(n, -1))
        self.problem.targets[:], self.problem.live_discounts[:] = rewards, discounts
        self.order = rng.integers(n, size=self.n_updates)
        self.w0 = rng.normal(size=(self.width, starts[-1])).astype(np.float32).astype(float)
        self.b = rng.choice([-1.0, 1.0], self.width)

    def wide(self, radius, step_size=0.5, period=1):
        return WideNetwork(th.tensor(self.w0.T), th.tensor(self.b), step_size, radius, period)

    def train(self, net, beta=np.inf, largest=np.inf):
        """W̄ and the share of projections that bound."""
        rates = 1 / (np.arange(-(-self.n_updates // net.period)) + 2)
        share = net.run(self.problem, self.order, beta, rates, largest)
        return net.matrix().numpy().T, share

    def check(self, radius, period=1, beta=np.inf, **plain):
        problem, n = self.problem, len(self.problem.rewards)
        data = (self.x[:n], problem.rewards, self.x[problem.next_rows], self.w0, self.b, problem.discounts)
        expected, live, ratios = plain_td(*data, radius, 0.5, order=self.order, period=period, **plain)
        actual, share = self.train(net := self.wide(radius, period=period), beta)
        assert_same_move(actual, expected, self.w0)
        assert np.mean(ratios > 1 + 1e-5) <= share <= np.mean(ratios > 1 - 1e-5)  # on the edge, rounding decides
        assert (share > 0) == (radius < 10)
        net.average.copy_(net.live)
        assert_same_move(net.matrix().numpy().T, live, self.w0)


both_balls = pytest.mark.parametrize("radius", [0.7, 100])


@pytest.mark.averaging
@both_balls
@pytest.mark.parametrize(("width", "d"), [(3, 2), (63, 1), (64, 4), (65, 7), (257, 20)])
def test_dense_inputs(width, d, radius):
    Case(width, d).check(radius)


@pytest.mark.averaging
@both_balls
@pytest.mark.parametrize("period", [2, 7, 64, 1000])
def test_longer_periods(period, radius):
    Case().check(radius, period)


@both_balls
@pytest.mark.parametrize("period", [1, 16])
@pytest.mark.parametrize(("n_dense", "codes"), [(0, (6,)), (0, (3, 4)), (3, (2, 5))])
def test_one_hot_columns_equal_dense_inputs(n_dense, codes, period, radius):
    case = Case(n_dense=n_dense, codes=codes)
    case.check(radius, period)
    sparse, _ = case.train(case.wide(radius, period=period))
    case.problem.inputs = Inputs(case.x.astype(np.float32), np.zeros((len(case.x), 0), np.int32))
    assert_same_move(sparse, case.train(case.wide(radius, period=period))[0], case.w0)


@both_balls
@pytest.mark.parametrize("codes", [(), (4,)])
@pytest.mark.parametrize("period", [1, 8])
def test_greedy_soft_and_expected_backups(period, codes, radius):
    case = Case(n_candidates=3, codes=codes)
    case.check(radius, period)
    case.check(radius, period, beta=2.0, backup=lambda scores, row: logsumexp(2 * scores) / 2)
    chances = case.problem.probabilities = np.random.default_rng(1).dirichlet(np.ones(3), 40).astype(np.float32)
    case.check(radius, period, backup=lambda scores, row: chances[row] @ scores)


def test_the_soft_maximum_does_not_overflow():
    scores, no_chances = np.array([[1e4, 1e4, -1e4], [-1e4, -2e4, -3e4]]), np.zeros((2, 0), np.float32)
    assert kernel.backups(scores, no_chances, 10.0) == pytest.approx([1e4 + np.log(2) / 10, -1e4], abs=1e-9)


@pytest.mark.parametrize("period", [1, 7])
def test_work_split_over_several_calls(period, monkeypatch):
    monkeypatch.setattr(network, "WORK_PER_CALL", 70 * 8 * 15)
    Case().check(0.7, period)


@pytest.mark.parametrize("codes", [(), (3, 4)])
def test_outputs(codes):
    case, rows = Case(codes=codes), np.array([5, 0, 79, 5])
    w, _ = case.train(net := case.wide(100))
    expected = np.maximum(case.x[rows] @ w.T, 0) @ case.b / np.sqrt(case.width)
    assert net.outputs(case.problem.inputs, rows) == pytest.approx(expected, abs=1e-5)
    assert net(Inputs(*map(th.tensor, case.problem.inputs[:2]))).numpy()[rows] == pytest.approx(expected, abs=1e-5)


def assert_inside(net):
    for weights in (net.live, net.average):
        for offset in net.balls(weights - net.initial):
            assert offset.norm() <= net.radius * (1 + 1e-4) + 1e-6 * net.initial.norm()


@pytest.mark.projection
@seeded
@given(seeds, widths, sizes, st.sampled_from([(), (3,)]), st.sampled_from([1, 1, 5, 64]), st.floats(-2, 2), st.floats(-2, 5))
def test_the_kernel_never_leaves_the_ball(seed, width, d, codes, period, log_radius, log_step):
    case = Case(width, d, codes, n_updates=130, seed=seed)
    case.train(net := case.wide(10**log_radius, 10**log_step, period), largest=0.0)
    assert_inside(net)


@pytest.mark.projection
@seeded
@given(seeds, st.integers(1, 20), st.integers(1, 3), st.booleans(), st.floats(-2, 2), st.floats(-2, 5))
def test_mini_batches_never_leave_the_balls(seed, width, depth, adaptive, log_radius, log_step):
    case, generator = Case(width, n_updates=24, seed=seed), th.Generator().manual_seed(seed)
    layers = [th.tensor(case.w0.T).float()] + [th.randn(width, width, generator=generator) for _ in range(depth - 1)]
    net = TorchNetwork(layers, th.tensor(case.b).float(), 10**log_step, 10**log_radius, batch_size=8, adaptive=adaptive)
    net.learn(case.problem, case.order, horizon=8)
    assert_inside(net)


@seeded
@given(seeds, widths, sizes, st.sampled_from([(), (3,)]), st.integers(1, 3), st.floats(0.1, 5))
def test_the_kernel_is_the_mini_batch_update_with_one_row(seed, width, d, codes, k, radius):
    case = Case(width, d, codes, k, n_updates=12, seed=seed)
    deep = TorchNetwork([th.tensor(case.w0.T).float()], th.tensor(case.b).float(), 0.5, radius, adaptive=False)
    for t in range(case.n_updates):
        deep.step(case.problem, case.order[t : t + 1], 1 / (t + 2))
    assert_same_move(case.train(case.wide(radius))[0], deep.balls(deep.average)[0].numpy().T, case.w0)


if os.environ.get("NUMBA_BOUNDSCHECK") == "1":

    @pytest.mark.parametrize("field", ["order", "next_rows", "columns"])
    def test_an_index_out_of_range_raises(field):
        """A wrong column is only ever seen by the vector loads and stores, so this shows that they are checked too."""
        case = Case(codes=(3,))
        {"order": case.order, "next_rows": case.problem.next_rows, "columns": case.problem.inputs.columns}[field][:] = 100
        with pytest.raises(IndexError):
            case.train(case.wide(1.0))

else:

    def test_this_file_again_with_bounds_checks(tmp_path):
        """Numba's cache does not tell checked code from unchecked, so the run gets a cache of its own."""
        checks = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", __file__]
        result = subprocess.run(command, env=os.environ | checks | {"PYTEST_ADDOPTS": ""}, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "test_an_index_out_of_range_raises[columns] PASSED" in result.stdout
