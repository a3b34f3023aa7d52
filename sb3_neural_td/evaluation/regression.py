"""A compiled network that predicts numbers with their spread, and the chances of events."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from sb3_neural_td.core import dense

HIDDEN = (128, 128)
BATCH = 128
STEP_SIZE = 4e-3
MOMENTA = (0.9, 0.99)
#: The weights are averaged over about this share of the steps, and tried on held-out rows so many times
AVERAGED = 0.03
N_CHECKS = 10
N_CHECKED = 4000
#: The log of a spread, in units of the target's own
LOG_SPREADS = (-6.0, 2.0)
#: The weight of the spreads and of the events in the loss, beside the means
SPREAD_WEIGHT = 0.1
EVENT_WEIGHT = 4.0
#: Errors beyond so many spreads pull no harder on the spread
LARGEST_SURPRISE = 10.0


class Examples(NamedTuple):
    """
    All float32, with a row for each example. Inputs and numbers are standardised, and events are 0 or 1.

    :param known: For each number and then each event, 1 where it was observed
    """

    inputs: np.ndarray
    numbers: np.ndarray
    events: np.ndarray
    known: np.ndarray

    def take(self, rows: np.ndarray) -> Examples:
        return Examples(*(array[rows] for array in self))


class Prediction(NamedTuple):
    means: np.ndarray
    spreads: np.ndarray
    chances: np.ndarray


class Regression:
    """Its outputs are the numbers' means, the logs of their spreads, and the events' logits."""

    def __init__(self, examples: Examples, rng: np.random.Generator) -> None:
        self.n_numbers = examples.numbers.shape[1]
        n_events = examples.events.shape[1]
        self.sizes = np.array([examples.inputs.shape[1], *HIDDEN, 2 * self.n_numbers + n_events])
        layers = [rng.uniform(-1, 1, (n + 1) * m) / n**0.5 for n, m in pairwise(self.sizes)]
        layers[-1][:] = 0
        rates = examples.events.mean(0, dtype=np.float64).clip(1e-9, 1 - 1e-9)
        layers[-1][len(layers[-1]) - n_events :] = np.log(rates / (1 - rates))
        self.weights = np.concatenate(layers).astype(np.float32)

    def predict(self, inputs: np.ndarray, weights: np.ndarray | None = None) -> Prediction:
        outputs = dense.outputs(self.weights if weights is None else weights, self.sizes, dense.NORMALISED_RELU, inputs)
        n = self.n_numbers
        return Prediction(outputs[:, :n], np.exp(outputs[:, n : 2 * n].clip(*LOG_SPREADS)), expit(outputs[:, 2 * n :]))

    def fit(self, training: Examples, held_out: Examples, n_updates: int, rng: np.random.Generator) -> None:
        """Adam with a step that falls to 0. The averaged weights that do best on ``held_out`` are kept."""
        n_steps = max(n_updates // BATCH // N_CHECKS, 1) * N_CHECKS
        held_out = held_out.take(rng.permutation(len(held_out.inputs))[:N_CHECKED])
        live = self.weights.copy()
        average = self.weights.copy()
        gradient, means, squares = np.zeros((3, len(live)), np.float32)
        least_loss = np.inf
        for step in range(1, n_steps + 1):
            batch = training.take(rng.integers(len(training.inputs), size=BATCH))
            dense.weight_gradient(gradient, live, self.sizes, dense.NORMALISED_RELU, batch.inputs, self._slopes(batch, live))
            step_size = STEP_SIZE * (1 - (step - 1) / n_steps)
            dense.adam(live, gradient, means, squares, float(step), step_size, *MOMENTA, dense.ADAM_EPSILON)
            average += np.float32(1 / (1 + AVERAGED * step)) * (live - average)
            if step % (n_steps // N_CHECKS) == 0:
                loss = self._loss(held_out, average)
                if loss <= least_loss:
                    least_loss = loss
                    self.weights = average.copy()

    def _slopes(self, batch: Examples, weights: np.ndarray) -> np.ndarray:
        """
        Of the Gaussian likelihood, with each row's pull on the mean times its spread (β-NLL, Seitzer et al. 2022), so that
        rows that are hard to predict are not given up. The events have the slopes of the cross-entropy.
        """
        found = self.predict(batch.inputs, weights)
        known = batch.known[:, : self.n_numbers]
        surprises = known * (found.means - batch.numbers) / found.spreads
        of_spreads = SPREAD_WEIGHT * (known - np.minimum(surprises**2, LARGEST_SURPRISE**2))
        of_spreads *= (found.spreads > 1.001 * np.exp(LOG_SPREADS[0])) | (of_spreads < 0)
        of_events = EVENT_WEIGHT * batch.known[:, self.n_numbers :] * (found.chances - batch.events)
        return np.hstack([surprises, of_spreads, of_events]) / BATCH

    def _loss(self, examples: Examples, weights: np.ndarray) -> float:
        """The sum over the outputs of the log of their mean squared error."""
        found = self.predict(examples.inputs, weights)
        errors = examples.known * np.hstack([found.means - examples.numbers, found.chances - examples.events])
        return float(np.log(np.mean(errors**2, axis=0) + np.exp(2 * LOG_SPREADS[0])) @ examples.known.mean(0))
