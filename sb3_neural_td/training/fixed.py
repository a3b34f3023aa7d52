"""Training on fixed data until the values have converged."""

import math
from statistics import fmean

import numpy as np

from sb3_neural_td.core.learner import FLAT, Learner, Report, rms, units_of
from sb3_neural_td.core.problem import Problem
from sb3_neural_td.training.samples import Samples

#: Rows on which convergence and errors are measured
N_PROBES = 4096
#: ``radius_growth`` does not shrink the ball below this
SMALLEST_RADIUS = 40.0
#: Convergence is tested after these rounds, against the checkpoint with half the work
CHECKPOINTS = (20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640, 896)
MAX_ROUNDS = 224
#: In that test, the noise in the returns counts for this many times their spread
NOISE_WEIGHT = 25
#: The value scale grows once the network's outputs, at so many rows, have this root mean square
N_SCALE_PROBES = 512
LARGEST_OUTPUT = 2
#: Values have diverged if the bound holds them back by this share of its range
HELD_BACK = 0.25
#: Values are constant if their spread is below this share of the returns'
CONSTANT = 0.02


class Fit:
    """
    Train from the initial weights until doubling the work no longer moves the values.

    Each round renews the λ-returns and trains on random rows. Its targets come from the previous round's average, which is
    recent enough for values to propagate. The result averages those averages.

    :param samples: If given, each round renews and trains on fresh samples, and ``problem`` needs no inputs
    """

    def __init__(self, learner: Learner, problem: Problem, samples: Samples | None = None) -> None:
        self.learner = learner
        self.options = learner.options
        self.network = learner.network
        self.problem = problem
        self.samples = samples
        self.n_rows = len(problem.rewards)
        full_round = self.network.round_size(self.n_rows)
        self.limit = self.options.max_updates or full_round * MAX_ROUNDS
        self.round_size = min(full_round, math.ceil(self.limit / CHECKPOINTS[0]))

        learner.start(problem, np.arange(self.n_rows))
        self.first_scale = learner.units.scale
        self.result = self.network.average.clone()
        #: The table that holds the rows ``probes``
        self.probed = samples.draw(learner.rng(), N_PROBES)[0] if samples else problem
        n_probed = len(self.probed.rewards)
        self.probes = np.sort(learner.rng().choice(n_probed, min(n_probed, N_PROBES), replace=False))
        self.renewed = np.arange(n_probed) if self._has_traces(self.probed) else self.probes
        #: The probes' values at each checkpoint
        self.history: dict[int, np.ndarray] = {}
        self.bound_fractions: list[float] = []

    def run(self) -> Report:
        learner = self.learner
        settled = False
        self.network.radius = self._radius()
        try:
            while learner.n_updates < self.limit and not settled:
                settled = self._round()
        finally:
            self.network.average.copy_(self.result)
            self.network.radius = self.options.radius
        errors = learner.errors(self.probed, self.probes, learner.one_step_targets(self.probed, self.probes))
        converged = settled and not self._diverged() and not self._constant()
        return Report(learner.n_updates, *errors, self.network.distance(), fmean(self.bound_fractions), converged)

    def _radius(self) -> float:
        """Few rows need a small ball, or their noise is learned by heart."""
        if not self.options.radius_growth:
            return self.options.radius
        return min(self.options.radius, max(SMALLEST_RADIUS, self.options.radius_growth * self.n_rows**0.5))

    def _has_traces(self, problem: Problem) -> bool:
        return bool(self.options.td_lambda > 0 and problem.successors.max() >= 0)

    def _round(self) -> bool:
        """Train for one round; return whether the values have settled."""
        learner = self.learner
        if self.problem.maximises:
            self._follow_values()
        else:
            self._grow_scale()
        size = min(self.round_size, self.limit - learner.n_updates)
        self.bound_fractions.append(self._train_on_samples(self.samples, size) if self.samples else self._train(size))
        n_rounds = len(self.bound_fractions)
        self.result.lerp_(self.network.average, 1 / (1 + self.options.averaging * (n_rounds - 1)))
        at_checkpoint = n_rounds in CHECKPOINTS
        if not self.samples or at_checkpoint or learner.n_updates >= self.limit:
            learner.compute_returns(self.probed, self.renewed, self.options.td_lambda)
        return at_checkpoint and self._settled(n_rounds)

    def _train(self, size: int) -> float:
        order = self.learner.rng().integers(self.n_rows, size=size, dtype=np.int32)
        rows = np.arange(self.n_rows)
        if self.problem.maximises:  # the preferred actions are renewed only where they are needed
            rows = np.flatnonzero(np.bincount(order))
            self.learner.compute_returns(self.problem, rows, self.options.td_lambda)
        self.learner.set_targets(self.problem, rows)
        return self.learner.learn(self.problem, order, self.round_size)

    def _train_on_samples(self, samples: Samples, size: int) -> float:
        learner = self.learner
        end = learner.n_updates + size
        bound_fractions = []
        while learner.n_updates < end:
            left = end - learner.n_updates
            rng = learner.rng()
            sample, places = samples.draw(rng, left + left // 16)  # a few to spare, so that one sample is enough
            rows = np.arange(len(places))
            early = learner.n_updates < min(self.n_rows, self.limit // 4)
            if early and not sample.maximises:  # the observed returns are a good start
                sample.returns = self.problem.returns[places]
            elif sample.maximises or self._has_traces(sample):
                learner.compute_returns(sample, rows, self.options.td_lambda)
            learner.set_targets(sample, rows)
            # Little data is gone through several times.
            n_updates = left if len(rows) == self.n_rows else min(left, len(rows))
            bound_fractions.append(learner.learn(sample, np.resize(rng.permutation(rows), n_updates), self.round_size))
        return fmean(bound_fractions)

    def _follow_values(self) -> None:
        """
        The best policy's values can lie far from the observed returns, so the shift moves with them.

        A scale that spanned the whole way would make the ball too wide to keep the maximum from seeking out noise.
        """
        learner = self.learner
        values = learner.values(self.probed.inputs, self.probes)
        old = learner.units
        new = units_of(values)
        new = new._replace(scale=max(new.scale, self.first_scale))
        if rms(values - old.shift) > LARGEST_OUTPUT * old.scale or new.scale < old.scale / LARGEST_OUTPUT:
            n_updates = learner.n_updates
            learner.change_units(self.probed.inputs.take(self.probes), values, new, inputs_moved=False)
            learner.work.fill_(n_updates)  # the refit is not part of any round
            self.result.copy_(self.network.average)

    def _grow_scale(self) -> None:
        """Without successors the first scale is only the rewards' spread. Follow the values as they outgrow it."""
        n = len(self.probed.rewards)
        spread = rms(self.network.outputs(self.probed.inputs, np.arange(0, n, 1 + n // N_SCALE_PROBES)))
        if spread <= LARGEST_OUTPUT:
            return
        units = self.learner.units
        largest = np.ptp(self.problem.rewards) / max(1 - self.problem.discounts.max(), 1 / self.n_rows)
        if spread * units.scale < largest:  # beyond that the values are diverging, and the ball must hold them
            self.network.multiply_output(1 / spread, self.result)
            self.learner.set_units(units._replace(scale=units.scale * spread))

    def _settled(self, n_rounds: int) -> bool:
        """Whether the last doubling moved the values by little, next to their spread and to the noise in the returns."""
        values = self.learner.units.values(self.network.outputs_with(self.result, self.probed.inputs, self.probes))
        self.history[n_rounds] = values
        if n_rounds // 2 not in self.history:
            return False
        noise = rms(self.probed.returns[self.probes] - values)
        allowed = self.options.tolerance * (self.learner.units.scale + NOISE_WEIGHT * noise)
        return rms(values - self.history[n_rounds // 2]) < allowed

    def _diverged(self) -> bool:
        """Whether the values have stopped only because the bound holds them."""
        free, bounded = (self.learner.one_step_targets(self.probed, self.probes, bounded) for bounded in (False, True))
        low, high = self.learner.limits(self.problem)
        held_each_step = np.abs(free - bounded).mean()
        return bool(high - low < math.inf and held_each_step > HELD_BACK * (high - low) * (1 - self.problem.discounts.max()))

    def _constant(self) -> bool:
        """Whether the values are all alike, although neither the returns nor the inputs are."""
        inputs = self.probed.inputs
        one_input = not inputs.images and all((table[self.probes] == table[0]).all() for table in inputs[:2])
        returns = self.probed.returns[self.probes]
        if one_input or returns.std() <= FLAT * self.learner.units.scale:
            return False
        return bool(self.learner.values(inputs, self.probes).std() < CONSTANT * returns.std())
