"""
Measure the theorems of Cai et al. (2019) on a small Markov chain, where every expectation is exact.

    python examples/reproduce_paper.py --out out

Saves theorems.png and prints each curve's log-log slope. The bounds are drawn without their terms in σ² and in the
width, whose constants the paper does not give; those terms would only raise them.
"""

import argparse
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch as th
from matplotlib.figure import Figure

from sb3_neural_td import paper

N_PAIRS, N_INPUTS, GAMMA, RADIUS = 32, 8, 0.8, 2.0


@dataclass
class Panel:
    """Curves over the same ``points``, each a mean over seeds. Names that start with "bound" are drawn dashed."""

    title: str
    axis: str
    points: Sequence[float]
    curves: dict[str, np.ndarray]

    def slope(self, name: str, part: slice = slice(None)) -> float:
        return float(np.polyfit(np.log(self.points[part]), np.log(self.curves[name][part]), 1)[0])


def make_problem() -> paper.FiniteProblem:
    """A slow walk round a ring, with a rare jump to anywhere. Inputs are random points of the unit sphere."""
    rng, stay = np.random.default_rng(0), np.eye(N_PAIRS)
    x = rng.normal(size=(N_PAIRS, N_INPUTS))
    transitions = 0.6 * stay + 0.25 * np.roll(stay, 1, axis=1) + 0.1 * np.roll(stay, -1, axis=1) + 0.05 / N_PAIRS
    return paper.FiniteProblem(x / np.linalg.norm(x, axis=1, keepdims=True), rng.normal(size=N_PAIRS), transitions, GAMMA)


PROBLEM = make_problem()
#: Row i * N_PAIRS + j of the training table is the move from pair i to pair j.
SOURCES, DESTINATIONS = np.divmod(np.arange(N_PAIRS**2), N_PAIRS)


def sample(n: int, seed: int, markov: bool) -> np.ndarray:
    """n moves from the stationary distribution: independent ones, or the consecutive steps of one trajectory."""
    rng = np.random.default_rng([seed, n])
    if not markov:
        return rng.choice(N_PAIRS**2, n, p=(PROBLEM.distribution[:, None] * PROBLEM.transitions).ravel())
    edges, first = PROBLEM.transitions.cumsum(axis=1)[:, :-1].tolist(), rng.choice(N_PAIRS, p=PROBLEM.distribution)
    path = np.array(list(accumulate(rng.random(n).tolist(), lambda pair, u: bisect(edges[pair], u), initial=first)))
    return path[:-1] * N_PAIRS + path[1:]


class Run:
    """One draw of the initial weights, with its fixed point Q0(·; W*)."""

    def __init__(self, width: int, seed: int, radius: float = RADIUS) -> None:
        self.seed, self.radius = seed, radius
        self.w0, self.b = paper.initialize(width, N_INPUTS, seed=1 + seed)
        self.target = self.linearized(PROBLEM.fixed_point(self.w0, self.b, radius=radius))

    def population(self, length: int) -> np.ndarray:
        step_size = paper.population_step_size(GAMMA)
        return paper.population_td(PROBLEM, self.w0, self.b, radius=self.radius, step_size=step_size, n_updates=length - 1)

    def stochastic(self, length: int, markov: bool = False) -> np.ndarray:
        table = (PROBLEM.x[SOURCES], PROBLEM.r[SOURCES], PROBLEM.x[DESTINATIONS])
        step_size, order = paper.stochastic_step_size(GAMMA, length), sample(length - 1, self.seed, markov)
        return paper.neural_td(*table, self.w0, self.b, gamma=GAMMA, radius=self.radius, step_size=step_size, order=order)

    def values(self, w: np.ndarray) -> np.ndarray:
        return paper.network(PROBLEM.x, w, self.b)

    def linearized(self, w: np.ndarray) -> np.ndarray:
        return paper.linearized_network(PROBLEM.x, w, self.w0, self.b)

    def error(self, w: np.ndarray) -> float:
        return PROBLEM.mse(self.values(w), self.target)


def population(lengths: Sequence[int], widths: Sequence[int], n_seeds: int) -> tuple[Panel, Panel]:
    """Theorem 4.4, and the Bellman errors of the same runs at the last width."""
    curves = {"bound": 16 * RADIUS**2 / (1 - GAMMA) ** 2 / np.array(lengths)}
    for width in widths:
        runs = [Run(width, seed) for seed in range(n_seeds)]
        results = [[(run, run.values(run.population(length))) for run in runs] for length in lengths]
        curves[f"width {width}"] = np.mean([[PROBLEM.mse(q, run.target) for run, q in row] for row in results], axis=1)
    bellman = {
        "MSBE": np.mean([[PROBLEM.msbe(q) for _, q in row] for row in results], axis=1),
        "MSPBE": np.mean([[PROBLEM.mspbe(q, run.w0, run.b, radius=RADIUS) for run, q in row] for row in results], axis=1),
    }
    return (
        Panel("Theorem 4.4, population: E(Q - Q0(W*))²", "T", lengths, curves),
        Panel(f"Population, width {widths[-1]}: Bellman errors", "T", lengths, bellman),
    )


def stochastic(lengths: Sequence[int], widths: Sequence[int], n_seeds: int) -> tuple[Panel, Panel]:
    """Theorem 4.6, and at the last width the same with Markov samples."""

    def errors(width: int, markov: bool) -> np.ndarray:
        runs = [Run(width, seed) for seed in range(n_seeds)]
        return np.mean([[run.error(run.stochastic(length, markov)) for run in runs] for length in lengths], axis=1)

    curves = {"bound": 16 * RADIUS**2 / (1 - GAMMA) ** 2 / np.sqrt(lengths)}
    curves |= {f"width {width}": errors(width, markov=False) for width in widths}
    sampling = {"independent": curves[f"width {widths[-1]}"], "Markov": errors(widths[-1], markov=True)}
    return (
        Panel("Theorem 4.6, stochastic: E(Q - Q0(W*))²", "T", lengths, curves),
        Panel(f"Sampling, width {widths[-1]}: E(Q - Q0(W*))²", "T", lengths, sampling),
    )


def linearization(widths: Sequence[int], length: int, n_seeds: int) -> Panel:
    """Lemma 5.1, at the weights that a stochastic run returns."""

    def gap(run: Run) -> float:
        w = run.stochastic(length)
        return PROBLEM.mse(run.values(w), run.linearized(w))

    gaps = np.mean([[gap(Run(width, seed)) for seed in range(n_seeds)] for width in widths], axis=1)
    curves = {"bound's rate, B³ / √m": RADIUS**3 / np.sqrt(widths), "trained weights": gaps}
    return Panel("Lemma 5.1: E(Q - Q0)²", "width m", widths, curves)


def approximation(radii: Sequence[float], width: int, length: int, n_seeds: int) -> Panel:
    """Proposition 4.7: root-mean-square distances from the true values."""
    truth = PROBLEM.true_values()

    def distances(run: Run) -> np.ndarray:
        best = PROBLEM.project(truth, run.w0, run.b, radius=run.radius)
        return np.sqrt([PROBLEM.mse(q, truth) for q in (best, run.target, run.values(run.stochastic(length)))])

    best, fixed, trained = np.mean([[distances(Run(width, seed, radius)) for seed in range(n_seeds)] for radius in radii], 1).T
    curves = {"bound on the fixed point": best / (1 - GAMMA), "fixed point": fixed}
    curves |= {"best in the ball": best, f"trained, T = {length:,}": trained}
    return Panel("Proposition 4.7: distance from the true Q", "radius B", radii, curves)


def measure(quick: bool) -> list[Panel]:
    if quick:
        by_population, bellman = population([16, 512, 2048], [256], 1)
        by_sample, sampling = stochastic([2**8, 2**12, 2**16], [256], 3)
        by_width, by_radius = linearization([64, 256, 1024], 2**12, 3), approximation([1, 4, 16], 256, 2**16, 1)
    else:
        by_population, bellman = population([4**k for k in range(1, 8)], [64, 1024], 3)
        by_sample, sampling = stochastic([4**k for k in range(2, 11)], [64, 1024], 5)
        by_width = linearization([4**k for k in range(2, 8)], 2**14, 10)
        by_radius = approximation([1, 2, 4, 8, 16, 24, 32], 1024, 2**20, 2)
    return [by_population, by_sample, by_width, by_radius, sampling, bellman]


def draw(panels: list[Panel], path: Path) -> None:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    figure.suptitle(f"{N_PAIRS} state-action pairs, d = {N_INPUTS}, γ = {GAMMA}, B = {RADIUS:g}, the theorems' step sizes")
    for axes, panel in zip(figure.subplots(2, 3).flat, panels, strict=True):
        for name, curve in panel.curves.items():
            axes.loglog(panel.points, curve, "k--" if name.startswith("bound") else "o-", markersize=4, label=name)
        axes.set(title=panel.title, xlabel=panel.axis)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=80)


def main(argv: Sequence[str] | None = None) -> list[Panel]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for theorems.png")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter runs, for a few seconds in all")
    arguments = parser.parse_args(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    panels = measure(arguments.quick)
    for panel in panels:
        print(f"{panel.title}, against {panel.axis} from {panel.points[0]:,} to {panel.points[-1]:,}")
        for name, curve in panel.curves.items():
            slopes = f"slope {panel.slope(name):5.2f}, over the last three points {panel.slope(name, slice(-3, None)):5.2f}"
            print(f"  {name:26}{slopes}; from {curve[0]:.2g} to {curve[-1]:.2g}")
    draw(panels, path := arguments.out / "theorems.png")
    print(f"Saved {path}")
    return panels


if __name__ == "__main__":
    th.set_num_threads(1)
    main()
