"""
A model of s', r and termination, learned from logs once for all policies.

A linear fit comes first, and networks learn what it leaves. Each network is blind to a share of the episodes, so every row
has an error that is held out. Those errors, rescaled to the predicted spread, are the model's noise.
"""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import concatenate
from sb3_neural_td.evaluation.columns import Columns
from sb3_neural_td.evaluation.estimator import Settings, progress
from sb3_neural_td.evaluation.history import N_LAGS, recent_steps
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
        self.history = recent_steps(np.hstack([self.next_states - self.states, self.choices]), data.next_steps(), self.n_lags)
        self.examples = self._make_examples(data)
        self.members = self._fit_members(settings)
        self.held_out = self._predict(self.examples.inputs, folds)
        self.noise = self._find_noise(np.flatnonzero(~data.terminated))

    def _find_noise(self, rows: np.ndarray) -> np.ndarray:
        """
        The held-out errors in units of their spread, in the columns where they are the env's own noise.

        Members agree about the mean of something random. Where they differ by nearly as much as they err, the error is
        theirs, and drawing it anew at each step would shake a system that is in truth steady.
        """
        if not len(rows):
            return np.zeros((1, self.n_reals))
        reals = np.s_[:, : self.n_reals]
        spreads = self.held_out.spreads[rows][reals]
        surprises = (self.examples.numbers - self.held_out.means)[rows][reals] / spreads
        probes = np.s_[:: 1 + len(rows) // N_PROBES]
        means = [member.predict(self.examples.inputs[rows[probes]]).means[reals] for member in self.members]
        disagreements = np.std(means, axis=0, ddof=1) / spreads[probes]
        between, within = (np.mean(np.minimum(np.abs(each), OUTLIER) ** 2, axis=0) for each in (disagreements, surprises))
        shares = np.interp(between / (within + 1e-30), DISAGREEMENT_LIMITS, (1, 0))
        return (surprises - surprises.mean(0)) * np.sqrt(shares)

    def _make_examples(self, data: Transitions) -> Examples:
        """The numbers are the changes of the real columns, the reward, and the final reward. The last event is the end."""
        raw = np.hstack([self.states, self.choices, self.history])
        self.input_means = raw.mean(0)
        self.input_gains = np.divide(1, raw.std(0), out=np.zeros(raw.shape[1]), where=np.ptp(raw, axis=0) > 0)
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
            design = np.column_stack([inputs[goes_on], np.ones(goes_on.sum())])
            gram = design.T @ design + RIDGE * np.eye(design.shape[1])
            self.linear[:, :-1] = np.linalg.solve(gram, design.T @ numbers[goes_on, :-1])
        self.linear[-1, -1] = data.rewards[data.terminated].mean() if self.can_end else 0
        is_known = known[:, : numbers.shape[1]]
        rest = is_known * (numbers - self._linear_part(inputs))
        self.scales = np.sqrt(np.sum(rest**2, axis=0) / is_known.sum(0).clip(1))
        rest /= self.scales.clip(1e-300)
        return Examples(inputs, *(array.astype(np.float32) for array in (rest, events, known)))

    def _inputs(self, states: np.ndarray, choices: np.ndarray, history: np.ndarray) -> np.ndarray:
        standard = (np.hstack([states, choices, history]) - self.input_means) * self.input_gains
        return standard.clip(-LARGEST_INPUT, LARGEST_INPUT).astype(np.float32)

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
        order = np.argsort(members, kind="stable")
        batches = np.split(inputs[order], np.searchsorted(members[order], np.arange(1, N_MEMBERS)))
        found = [member.predict(batch) for member, batch in zip(self.members, batches, strict=True)]
        places = np.argsort(order)
        return Prediction(*(np.concatenate(parts)[places] for parts in zip(*found, strict=True)))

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

    def errors(self) -> np.ndarray:
        """Of the held-out predictions, as a share of how much each outcome varies. They are 0 where it was not observed."""
        examples = self.examples
        errors = np.hstack([self.scales * (examples.numbers - self.held_out.means), examples.events - self.held_out.chances])
        outcomes = np.hstack([self._linear_part(examples.inputs) + self.scales * examples.numbers, examples.events])
        counts = examples.known.sum(0).clip(1)
        centred = examples.known * (outcomes - np.sum(examples.known * outcomes, axis=0) / counts)
        spreads = np.sqrt(np.sum(centred**2, axis=0) / counts) + 1e-4 * np.abs(outcomes).max(0) + 1e-30
        spreads[: self.n_reals] += 1e-4 * np.abs(self.states[:, ~self.observations.is_binary]).max(0)  # rounding
        return examples.known * errors / spreads * centred.any(0)
