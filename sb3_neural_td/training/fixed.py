"""Training on fixed data until the values have converged."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch as th

from sb3_neural_td.core.learner import Learner, Report, rms
from sb3_neural_td.core.problem import Problem

#: Rows on which convergence and errors are measured
N_PROBES = 4096
#: ``radius_growth`` does not shrink the ball below this
SMALLEST_RADIUS = 40.0
#: Convergence is tested after these rounds, against the checkpoint with half the work
CHECKPOINTS = (20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640, 896)
MAX_ROUNDS = 224

#: Gives a random sample of about so many transitions, or of fewer, and their places in the data
Draw: TypeAlias = Callable[[np.random.Generator, int], tuple[Problem, np.ndarray]]


class Fit:
    """
    Train from the initial weights until doubling the work no longer moves the values.

    Each round renews the λ-returns and trains on random rows. Its targets come from the previous round's average, which is
    recent enough for values to propagate. The result averages those averages.

    :param draw: If given, each round renews and trains on fresh samples, and ``problem`` needs no inputs
    """

    def __init__(self, learner: Learner, problem: Problem, draw: Draw | None = None) -> None:
        self.learner, self.options, self.network = learner, learner.options, learner.network
        self.problem, self.draw, n = problem, draw, len(problem.rewards)
        size = max(2**15, min(n, 2**17), n // 4)
        if self.options.batch_size:
            size = max(8 * self.options.batch_size, size // (64 if problem.inputs.images else 8))
        self.limit = self.options.max_updates or size * MAX_ROUNDS
        self.size = min(size, -(-self.limit // CHECKPOINTS[0]))

        learner.start(problem, np.arange(n))
        self.result = self.network.average.clone()
        #: The table that holds the rows ``probes``
        self.probed = draw(learner.rng(), N_PROBES)[0] if draw else problem
        n_probed = len(self.probed.rewards)
        self.probes = np.sort(learner.rng().choice(n_probed, min(n_probed, N_PROBES), replace=False))
        self.history: dict[int, np.ndarray] = {}

    def run(self) -> Report:
        learner, options, network = self.learner, self.options, self.network
        chained = options.td_lambda > 0 and self.probed.successors.max() >= 0
        renewed, bound, converged = np.arange(len(self.probed.rewards)) if chained else self.probes, [], False
        if options.radius_growth:  # few rows need a small ball, or their noise is learned by heart
            network.radius = min(
                options.radius, max(SMALLEST_RADIUS, options.radius_growth * len(self.problem.rewards) ** 0.5)
            )
        try:
            while learner.n_updates < self.limit and not converged:
                self._grow_scale()
                size = min(self.size, self.limit - learner.n_updates)
                bound.append(self._train_on_samples(self.draw, size) if self.draw else self._train(size))
                self.result.lerp_(network.average, 1 / (1 + options.averaging * (len(bound) - 1)))
                if not self.draw or len(bound) in CHECKPOINTS or learner.n_updates >= self.limit:
                    learner.compute_returns(self.probed, renewed, options.td_lambda)
                converged = len(bound) in CHECKPOINTS and self._settled(len(bound))
        finally:
            network.average.copy_(self.result)
            network.radius = options.radius
        errors = learner.errors(self.probed, self.probes, learner.back_up(self.probed, self.probes)[0])
        return Report(learner.n_updates, *errors, network.distance(), float(np.mean(bound)), converged)

    def _train(self, size: int) -> float:
        learner, n = self.learner, len(self.problem.rewards)
        learner.set_targets(self.problem, np.arange(n))
        return learner.learn(self.problem, learner.rng().integers(n, size=size, dtype=np.int32), self.size)

    def _train_on_samples(self, draw: Draw, size: int) -> float:
        learner, bound, end = self.learner, [], self.learner.n_updates + size
        while left := end - learner.n_updates:
            rng = learner.rng()
            sample, places = draw(rng, left + left // 16)  # a few to spare, so that one sample is enough
            rows = np.arange(len(places))
            if learner.n_updates < min(len(self.problem.rewards), self.limit // 4):  # the observed returns are a good start
                sample.returns = self.problem.returns[places]
            elif self.options.td_lambda > 0 and sample.successors.max() >= 0:
                learner.compute_returns(sample, rows, self.options.td_lambda)
            learner.set_targets(sample, rows)
            # Little data is gone through several times.
            order = np.resize(rng.permutation(rows), left if len(rows) == len(self.problem.rewards) else min(left, len(rows)))
            bound.append(learner.learn(sample, order, self.size))
        return float(np.mean(bound))

    def _grow_scale(self) -> None:
        """Without successors the first scale is only the rewards' spread. Follow the values as they outgrow it."""
        problem, n = self.problem, len(self.probed.rewards)
        spread = rms(self.network.outputs(self.probed.inputs, np.arange(0, n, 1 + n // 512)))
        if spread <= 2:
            return
        largest = np.ptp(problem.rewards) / max(1 - problem.discounts.max(), 1 / len(problem.rewards))
        if spread * self.learner.scale < largest:  # beyond that the values are diverging, and the ball must hold them
            self.network.multiply_output(1 / spread, self.result)
            self.learner.scale *= spread

    def _settled(self, n_rounds: int) -> bool:
        """Whether the last doubling moved the values by little, next to their spread and to the noise in the returns."""
        values = self.history[n_rounds] = self._values_with(self.result)
        allowed = self.options.tolerance * (self.learner.scale + 25 * rms(self.probed.returns[self.probes] - values))
        return n_rounds // 2 in self.history and rms(values - self.history[n_rounds // 2]) < allowed

    def _values_with(self, weights: th.Tensor) -> np.ndarray:
        kept, self.network.average = self.network.average, weights
        try:
            return self.learner.values(self.probed.inputs, self.probes)
        finally:
            self.network.average = kept
