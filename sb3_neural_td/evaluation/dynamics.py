"""
A model of s', r and termination, learned from logs once for all policies.

A linear fit comes first, and networks learn what it leaves. Each network is blind to a share of the episodes, so every row
has an error that is held out. Those errors, rescaled to the predicted spread, are the model's noise.
"""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.batches import chunks
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import concatenate
from sb3_neural_td.evaluation.columns import Columns
from sb3_neural_td.evaluation.estimator import Settings, progress
from sb3_neural_td.evaluation.history import N_LAGS, Traces, recent_steps
from sb3_neural_td.evaluation.regression import Examples, Prediction, Regression

N_MEMBERS = 4
#: Each member's updates: for each row, at least and at most
UPDATES_PER_ROW = 60
UPDATE_LIMITS = (300_000, 1_200_000)
RIDGE = 1e-6
#: Standardised inputs are clipped here
LARGEST_INPUT = 10.0
#: The members' variance as a share of their squared error: below the first it is all noise, and above the second none of it
DISAGREEMENT_LIMITS = (0.1, 0.3)
#: That is measured on so many rows, none of which counts for more than so many spreads
N_PROBES = 5000
OUTLIER = 3.0
#: Rows that are held in float64 at once
PIECE = 4096


class Step(NamedTuple):
    """
    What follows some (s, a).

    :param states: s', if the episode goes on
    :param rewards: Likewise
    :param ends: The chance that it terminates
    :param final_rewards: The reward if it does
    """

    states: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    final_rewards: np.ndarray

    @property
    def mean_rewards(self) -> np.ndarray:
        return self.rewards + self.ends * (self.final_rewards - self.rewards)


def _standardising(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and the inverse of its spread, or 0 if it never varies."""
    varies = np.ptp(matrix, axis=0) > 0
    return matrix.mean(0), np.divide(1, matrix.std(0), out=np.zeros(matrix.shape[1]), where=varies)


def _least_squares(inputs: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The coefficients, with the constant's last, from the rows where ``counts`` is true."""
    gram = RIDGE * np.eye(inputs.shape[1] + 1)
    moments = np.zeros((len(gram), targets.shape[1]))
    for rows in chunks(inputs, PIECE):
        design = np.column_stack([inputs[rows], np.ones(len(inputs[rows]))])[counts[rows]]
        gram += design.T @ design
        moments += design.T @ targets[rows][counts[rows]]
    return np.linalg.solve(gram, moments)


class Dynamics:
    """
    :param folds: For each row, the member that must not see it
    :param settings: The critic's ``max_updates`` bounds each member's work too
    :param with_history: Whether the last steps are inputs too
    """

    def __init__(
        self,
        data: Transitions,
        both_spaces: tuple[spaces.Space, spaces.Space],
        folds: np.ndarray,
        settings: Settings,
        with_history: bool = False,
    ) -> None:
        self.observations = Columns(both_spaces[0], concatenate([data.observations, data.next_observations]))
        self.actions = Columns(both_spaces[1], data.actions)
        self.folds = folds
        self.n_lags = N_LAGS if with_history else 0
        self.reward_range = (data.rewards.min(), data.rewards.max())
        self.can_end = bool(data.terminated.any())
        #: The logged s, a and s' as columns
        self.states = self.observations.encode(data.observations)
        self.choices = self.actions.encode(data.actions)
        self.next_states = self.observations.encode(data.next_observations)
        self.history = recent_steps(self._changes, data.next_steps(), self.n_lags, np.arange(len(data)))
        self.examples = self._make_examples(data)
        self.members = self._fit_members(settings)
        self.held_out = self._predict(self.examples.inputs, folds)
        self.noise = self._find_noise(np.flatnonzero(~data.terminated))

    def _changes(self, rows: np.ndarray) -> np.ndarray:
        """s' - s and a."""
        return np.hstack([self.next_states[rows] - self.states[rows], self.choices[rows]])

    def _find_noise(self, rows: np.ndarray) -> np.ndarray:
        """
        The held-out errors in units of their spread, in the columns where they are the env's own noise.

        Members agree about the mean of something random. Where they differ by nearly as much as they err, the error is
        theirs, and drawing it anew at each step would shake a system that is in truth steady.
        """
        if not len(rows):
            return np.zeros((1, self.n_reals))
        reals = np.s_[:, : self.n_reals]
        spreads = self.held_out.spreads[reals][rows]
        surprises = self.examples.numbers[reals][rows]
        surprises -= self.held_out.means[reals][rows]
        surprises /= spreads
        probes = np.s_[:: 1 + len(rows) // N_PROBES]
        means = [member.predict(self.examples.inputs[rows[probes]]).means[reals] for member in self.members]
        disagreements = np.std(means, axis=0, ddof=1) / spreads[probes]
        between, within = (np.minimum(each**2, OUTLIER**2).mean(0) for each in (disagreements, surprises))
        shares = np.interp(between / (within + 1e-30), DISAGREEMENT_LIMITS, (1, 0))
        surprises -= surprises.mean(0)
        surprises *= np.sqrt(shares)
        return surprises

    def _make_examples(self, data: Transitions) -> Examples:
        """The numbers are the changes of the real columns, the reward, and the final reward. The last event is the end."""
        self.input_means, self.input_gains = _standardising(np.hstack([self.states, self.choices, self.history]))
        inputs = self._inputs(self.states, self.choices, self.history)
        is_binary = self.observations.is_binary
        self.n_reals = int(np.sum(~is_binary))
        numbers = np.column_stack([(self.next_states - self.states)[:, ~is_binary], data.rewards, data.rewards])
        events = np.column_stack([(self.next_states == self.observations.high)[:, is_binary], data.terminated])
        goes_on = ~data.terminated
        of_numbers = [*[goes_on] * (self.n_reals + 1), data.terminated]
        known = np.column_stack([*of_numbers, *[goes_on] * is_binary.sum(), np.ones(len(data), bool)])
        self.linear = np.zeros((inputs.shape[1] + 1, numbers.shape[1]))
        if goes_on.any():
            self.linear[:, :-1] = _least_squares(inputs, numbers[:, :-1], goes_on)
        self.linear[-1, -1] = data.rewards[data.terminated].mean() if self.can_end else 0
        is_known = known[:, : numbers.shape[1]]
        for rows in chunks(inputs, PIECE):
            numbers[rows] = is_known[rows] * (numbers[rows] - self._linear_part(inputs[rows]))
        self.scales = np.sqrt(np.einsum("ij,ij->j", numbers, numbers) / is_known.sum(0).clip(1))
        numbers /= self.scales.clip(1e-300)
        return Examples(inputs, *(array.astype(np.float32) for array in (numbers, events, known)))

    def _inputs(self, states: np.ndarray, choices: np.ndarray, history: np.ndarray) -> np.ndarray:
        standard = np.hstack([states, choices, history])
        standard -= self.input_means
        standard *= self.input_gains
        return standard.clip(-LARGEST_INPUT, LARGEST_INPUT, out=standard).astype(np.float32)

    def _linear_part(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.linear[:-1] + self.linear[-1]

    def _fit_members(self, settings: Settings) -> list[Regression]:
        n_updates = int(np.clip(UPDATES_PER_ROW * len(self.folds), *UPDATE_LIMITS))
        n_updates = min(n_updates, int(settings.critic_kwargs.get("max_updates") or n_updates))
        rng = np.random.default_rng(settings.seed)
        members = []
        with progress(settings.progress_bar, "Fitting the model", N_MEMBERS, "network") as bar:
            for fold in range(N_MEMBERS):
                member = Regression(self.examples, rng)
                member.fit(self.examples.take(self.folds != fold), self.examples.take(self.folds == fold), n_updates, rng)
                members.append(member)
                bar.update()
        return members

    def _predict(self, inputs: np.ndarray, members: np.ndarray) -> Prediction:
        outputs = (self.examples.numbers, self.examples.numbers, self.examples.events)
        found = Prediction(*(np.empty((len(inputs), like.shape[1]), np.float32) for like in outputs))
        for number, member in enumerate(self.members):
            rows = np.flatnonzero(members == number)
            for whole, part in zip(found, member.predict(inputs[rows]), strict=True):
                whole[rows] = part
        return found

    def step(
        self, states: np.ndarray, choices: np.ndarray, history: np.ndarray, members: np.ndarray, rng: np.random.Generator
    ) -> Step:
        """Draw s' for each row from the member that is named for it."""
        inputs = self._inputs(states, choices, history)
        found = self._predict(inputs, members)
        numbers = self._linear_part(inputs) + self.scales * found.means
        reals = np.s_[:, : self.n_reals]
        noise = found.spreads[reals] * self.noise[rng.integers(len(self.noise), size=len(states))]
        following = states.copy()
        following[:, ~self.observations.is_binary] += numbers[reals] + self.scales[: self.n_reals] * noise
        if self.observations.is_binary.any():
            self._draw_binary(following, found.chances[:, :-1], rng)
        rewards, final_rewards = numbers[:, -2:].clip(*self.reward_range).T
        return Step(self.observations.settle(following), rewards, found.chances[:, -1] * self.can_end, final_rewards)

    def _draw_binary(self, states: np.ndarray, chances: np.ndarray, rng: np.random.Generator) -> None:
        """Each on its own, except that a one-hot code gets exactly one 1."""
        columns = self.observations
        all_chances = states.copy()
        all_chances[:, columns.is_binary] = chances
        drawn = np.where(rng.random(states.shape) < all_chances, columns.high, columns.low)
        states[:, columns.is_binary] = drawn[:, columns.is_binary]
        for group in columns.groups:
            scores = all_chances[:, group] / rng.exponential(size=states[:, group].shape)
            states[:, group] = scores == scores.max(1, keepdims=True)

    def replay(self, rows: np.ndarray, rng: np.random.Generator) -> Step:
        """What the model makes of logged rows, each by the member that has not seen it."""
        return self.step(self.states[rows], self.choices[rows], self.history[rows], self.folds[rows], rng)

    def traces(self, rewards: np.ndarray) -> Traces:
        """For the test of history."""
        return Traces(
            present=lambda rows: np.hstack([self.states[rows], self.choices[rows]]),
            steps=lambda rows: np.column_stack([self._changes(rows), rewards[rows]]),
            errors=self._errors,
        )

    def _errors(self, rows: np.ndarray) -> np.ndarray:
        """Of the held-out predictions, as a share of how much each outcome varies. They are 0 where it was not observed."""
        examples = self.examples.take(rows)
        misses = examples.numbers - self.held_out.means[rows]
        errors = np.hstack([self.scales * misses, examples.events - self.held_out.chances[rows]])
        outcomes = np.hstack([self._linear_part(examples.inputs) + self.scales * examples.numbers, examples.events])
        counts = examples.known.sum(0).clip(1)
        centred = examples.known * (outcomes - np.sum(examples.known * outcomes, axis=0) / counts)
        spreads = np.sqrt(np.sum(centred**2, axis=0) / counts) + 1e-4 * np.abs(outcomes).max(0) + 1e-30
        spreads[: self.n_reals] += 1e-4 * np.abs(self.states[rows]).max(0)[~self.observations.is_binary]  # rounding
        return examples.known * errors / spreads * centred.any(0)
