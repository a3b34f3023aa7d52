"""
The estimators for a policy's own episodes: their plain means, and the same with the critic as a control variate.

From each episode's figure, subtract multiples of

    Σ γ^t A(s_t, a_t)    the luck of the actions drawn (with γ = 1 for an undiscounted figure), and
    V(s_0) - E V(s_0)    the luck of the start.

Both have mean zero for any critic that was not fitted on that episode, as long as A has mean zero under the policy. A poor
critic therefore costs precision, never correctness.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import leaves
from sb3_neural_td.evaluation.episodes import Episodes
from sb3_neural_td.evaluation.estimator import VALUE, Findings, Settings, progress
from sb3_neural_td.evaluation.slopes import has_slopes, linear_advantages
from sb3_neural_td.evaluation.statistics import MIN_FOR_CONTROLS, Estimate, Rate, control_coefficients

N_FOLDS = 4
IMAGE_FOLDS = 2
#: The work of each fold's critic, for each of its rows
UPDATES_PER_ROW = 30
#: Its rows at most. More would add little precision, and each fold holds a copy of them.
MAX_ROWS = 2**20
#: Fresh actions drawn for a mean under the policy: for a row of average weight, the fewest, and the most
MEAN_DRAWS = 16
MIN_DRAWS = 8
MAX_DRAWS = 64
#: Images, and a function of one observation, make each draw dear, and get this share of them
DEAR_DRAWS = 0.35
#: Resets are added until their noise is about this share of the variance, or they number this share of the steps
RESET_NOISE = 0.1
MAX_RESETS = 0.25
#: A start that explains less than this share of the variance that is left is not worth any reset
MIN_EXPLAINED = 0.02


def monte_carlo(evidence: Episodes, actor: BatchPolicy, settings: Settings) -> Findings:
    return Findings({figure: evidence.outcomes.mean(figure) for figure in evidence.outcomes.totals})


@dataclass(frozen=True)
class ControlVariates:
    """:param sample_starts: Draws at least so many first observations from the env"""

    sample_starts: Callable[[int], Situations]

    def __call__(self, evidence: Episodes, actor: BatchPolicy, settings: Settings) -> Findings:
        plain = monte_carlo(evidence, actor, settings)
        noisy = {
            figure: estimate
            for figure, estimate in plain.estimates.items()
            if not isinstance(estimate, Rate) and np.ptp(estimate.samples) > 0
        }
        if not noisy or not evidence.is_complete or len(evidence.outcomes) < MIN_FOR_CONTROLS:
            return plain
        if not settings.can_make_critic(actor):
            return plain
        rows = CountedRows.of(evidence)
        is_random = evidence.can_replay and actor.is_random(rows.situations)
        if not is_random and not rows.starts_differ():
            return plain
        fit = CrossFit(rows, actor, settings, is_random)
        luck = {figure: fit.action_luck(discounted=figure == VALUE) for figure in noisy}
        n_resets = max(
            _count_resets(noisy[figure].samples, luck[figure], fit.start_values, len(rows.data)) for figure in noisy
        )
        fresh_values = fit.fresh_values(self.sample_starts(n_resets)) if n_resets else None
        improved = {figure: _subtract_luck(noisy[figure], luck[figure], fit.start_values, fresh_values) for figure in noisy}
        return Findings({**plain.estimates, **improved})


@dataclass(frozen=True)
class CountedRows:
    """The steps of the episodes that count. The fields are those of ``Episodes``."""

    data: Transitions
    situations: Situations
    numbers: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, episodes: Episodes) -> CountedRows:
        counted = episodes.numbers >= 0
        if counted.all():
            return cls(episodes.data, episodes.situations, episodes.numbers, episodes.times)
        return cls(
            episodes.data[counted], episodes.situations.take(counted), episodes.numbers[counted], episodes.times[counted]
        )

    def starts_differ(self) -> bool:
        starts = (leaf[self.times == 0] for leaf in leaves(self.data.observations))
        return any((leaf != leaf[0]).any() for leaf in starts)


class CrossFit:
    """
    Each row's advantage and each episode's V(s_0), from a critic that was fitted on the episodes of the other folds.

    The advantage is Q(s, a) - E Q(s, a) or, for continuous actions, linear in their noise.
    """

    def __init__(self, rows: CountedRows, actor: BatchPolicy, settings: Settings, is_random: bool) -> None:
        self.rows = rows
        self.actor = actor
        self.discounts = settings.gamma**rows.times
        self.reads_images = settings.make_critic(actor, of_actions=False).reads_images
        self.uses_q = is_random and (self.reads_images or not has_slopes(actor.action_space))
        n_folds = IMAGE_FOLDS if self.reads_images else N_FOLDS
        self.folds = (rows.numbers % n_folds).astype(np.int8)
        with progress(settings.progress_bar, "Fitting", n_folds, "critic") as bar:
            self.critics = []
            for fold in range(n_folds):
                self.critics.append(self._fit(fold, settings))
                bar.update()
        self.advantages = None
        if is_random:
            self.advantages = self._q_advantages() if self.uses_q else self._linear_advantages(settings.seed)
        self.start_values = self._start_values()

    def _fit(self, fold: int, settings: Settings) -> NeuralTDCritic:
        chosen = np.flatnonzero(self.folds != fold)[:MAX_ROWS].copy()  # a view would keep all the numbers
        training = self.rows.data[chosen]
        critic = settings.make_critic(self.actor, self.uses_q, fold + 1, UPDATES_PER_ROW * len(training))
        critic.fit(training)
        return critic

    def _count_draws(self) -> np.ndarray:
        """The noise of a mean enters the discounted return with weight γ^t, so that is how the draws are shared out."""
        n_draws = np.clip(MEAN_DRAWS * self.discounts / self.discounts.mean(), MIN_DRAWS, MAX_DRAWS)
        is_dear = self.reads_images or not self.actor.batched
        return np.ceil(n_draws * (DEAR_DRAWS if is_dear else 1)).astype(int)

    def _q_advantages(self) -> np.ndarray:
        n_draws = self._count_draws()
        advantages = np.zeros(len(self.folds))
        for fold, critic in enumerate(self.critics):
            members = np.flatnonzero(self.folds == fold)
            situations = self.rows.situations.take(members)
            taken = critic.predict(situations.observations, self.rows.data.actions[members])
            advantages[members] = taken - self.actor.expectation(critic.predict, situations, n_draws[members])
        return advantages

    def _linear_advantages(self, seed: int) -> np.ndarray:
        means = self.actor.expectation(lambda _, actions: actions, self.rows.situations, self._count_draws())
        return linear_advantages(
            self.critics, self.rows.data, self.rows.data.actions - means, self.folds, self.discounts, seed
        )

    def _v(self, critic: NeuralTDCritic, situations: Situations, n_draws: int) -> np.ndarray:
        if self.uses_q:
            return self.actor.expectation(critic.predict, situations, n_draws)
        return critic.predict(situations.observations)

    def _start_values(self) -> np.ndarray:
        values = np.zeros(self.rows.numbers.max() + 1)
        for fold, critic in enumerate(self.critics):
            firsts = np.flatnonzero((self.rows.times == 0) & (self.folds == fold))
            n_draws = int(np.clip(len(self.folds) // len(values), MIN_DRAWS, MAX_DRAWS))
            values[self.rows.numbers[firsts]] = self._v(critic, self.rows.situations.take(firsts), n_draws)
        return values

    def fresh_values(self, starts: Situations) -> np.ndarray:
        """V of starts that no episode had, (folds, starts)."""
        n_draws = int(np.clip(len(self.folds) // starts.n_rows, MIN_DRAWS, MAX_DRAWS))
        return np.stack([self._v(critic, starts, n_draws) for critic in self.critics])

    def action_luck(self, discounted: bool) -> np.ndarray:
        """Σ γ^t A_t or Σ A_t for each episode, as a column; no column for a policy that draws nothing."""
        if self.advantages is None:
            return np.zeros((len(self.start_values), 0))
        return np.bincount(self.rows.numbers, self.advantages * (self.discounts if discounted else 1))[:, None]


def _count_resets(samples: np.ndarray, luck: np.ndarray, start_values: np.ndarray, n_steps: int) -> int:
    """How many fresh starts E V(s_0) needs, given the variance that the start explains and the variance that is left."""
    controls = np.column_stack([luck, start_values - start_values.mean()])
    removed = control_coefficients(samples, controls) * controls
    explained = np.var(removed[:, -1])
    left = np.var(samples - removed.sum(1))
    fewest = 2 * len(samples)
    most = int(MAX_RESETS * n_steps)
    if explained <= MIN_EXPLAINED * left or most < fewest:
        return 0
    return int(np.clip(len(samples) * explained / (RESET_NOISE * left + 1e-300), fewest, most))


def _subtract_luck(plain: Estimate, luck: np.ndarray, start_values: np.ndarray, fresh_values: np.ndarray | None) -> Estimate:
    """:param fresh_values: From ``CrossFit.fresh_values``; None leaves the luck of the start in"""
    plain = replace(plain, extent=float(np.ptp(plain.samples)))
    if fresh_values is None:
        return replace(plain, samples=plain.samples - np.sum(control_coefficients(plain.samples, luck) * luck, axis=1))
    folds = np.arange(len(start_values)) % len(fresh_values)
    controls = np.column_stack([luck, start_values - fresh_values.mean(1)[folds]])
    coefficients = control_coefficients(plain.samples, controls)
    shares = np.bincount(folds, coefficients[:, -1]) / len(folds)
    reset_noise = np.var(shares @ fresh_values, ddof=1) / fresh_values.shape[1]
    return replace(plain, samples=plain.samples - np.sum(coefficients * controls, axis=1), other_variance=float(reset_noise))
