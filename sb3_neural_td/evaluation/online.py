"""
A policy's value from its own episodes, with the critic as a control variate.

From each discounted return G, subtract multiples of

    Σ γ^t (Q(s_t, a_t) - V(s_t))    the luck of the actions drawn, and
    V(s_0) - E V(s_0)               the luck of the start.

Both have mean zero for any Q that was not fitted on that episode, since V is Q's expectation under the policy. A poor
critic therefore costs precision, never correctness.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_neural_td.acting.collect import Runner, running
from sb3_neural_td.acting.normalization import find_normalizer
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.core.problem import lambda_returns
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.encoding.arrays import n_rows, take
from sb3_neural_td.evaluation.agent import Agent, expectation, is_random
from sb3_neural_td.evaluation.episodes import Episodes, explore, join, random_action, run_episodes, sample_starts, seeded_copy
from sb3_neural_td.evaluation.features import Features, Support
from sb3_neural_td.evaluation.result import Evaluation, HeldOut, Settings, progress
from sb3_neural_td.evaluation.slopes import has_slopes, linear_advantages
from sb3_neural_td.evaluation.statistics import MIN_FOR_CONTROLS, Estimate, control_coefficients

N_FOLDS = 4
#: The work of each fold's critic, for each of its rows
UPDATES_PER_ROW = 30
#: Its rows at most. More would add little precision, and each fold holds a copy of them.
MAX_ROWS = 2**20
#: Fresh actions drawn for V, on average for each row, and at most
MEAN_DRAWS, MAX_DRAWS = 6, 64
#: Resets are added until their noise is about this share of the variance, or they number a quarter of the steps
RESET_SHARE = 0.1
#: Rows on which coverage is measured, and that are kept for plots
N_SAMPLE = 2000


def evaluate_online(agent: Agent, env: Any, n_steps: int, exploration: float, settings: Settings) -> Evaluation:
    if agent.normalizer_given and find_normalizer(env) is not None:
        raise ValueError("The env has a VecNormalize and vec_normalize was given too, which would normalise twice: drop one")
    with running(agent, env, n_steps, settings.deterministic, settings.seed) as runner:
        actor = runner.policy
        agent.check_spaces(actor.observation_space, actor.action_space, "env")
        settings.make_critic(actor)  # refuse bad options before the long part
        with progress(settings.progress_bar, "Collecting", n_steps, "step") as bar:
            parts = [explore(runner, -(-n_steps // 2), exploration, settings.seed, bar)] if exploration else []
            episodes = join([*parts, run_episodes(runner, n_steps // 2 if exploration else n_steps, settings.gamma, bar)])
        if settings.gamma == 1:  # past the time limit, an undiscounted value may be infinite
            episodes = replace(
                episodes, data=replace(episodes.data, terminated=episodes.data.terminated | episodes.data.truncated)
            )
        fit = _CrossFit(episodes, actor, settings)
        estimate = fit.estimate(runner)
        coverage = _action_coverage(fit.critics[0], episodes, settings.seed)
    return Evaluation(
        estimate=estimate,
        returns=fit.returns,
        held_out=fit.held_out(),
        coverage=coverage,
        notes=_notes(fit.returns, settings.gamma),
        data=episodes.data,
        actor=actor,
        settings=settings,
    )


@dataclass
class _CrossFit:
    """Each episode's return and controls, from a critic that was fitted on the other episodes."""

    episodes: Episodes
    actor: BatchPolicy
    settings: Settings

    def __post_init__(self) -> None:
        episodes, data = self.episodes, self.episodes.data
        self.counted, self.discounts = episodes.numbers >= 0, self.settings.gamma**episodes.times
        self.returns = self._totals(data.rewards)
        self.random = is_random(self.actor, data.observations, episodes.masks)
        self.n_folds = 2 if self.settings.make_critic(self.actor).encoder.images else N_FOLDS
        self.folds = np.where(self.counted, episodes.numbers % self.n_folds, -1).astype(np.int8)
        # The noise of V(s_t) enters with weight γ^t, so that is how the draws are shared out.
        shares = self.discounts / self.discounts[self.counted].mean()
        self.n_draws = np.ceil(MEAN_DRAWS * shares).clip(1, MAX_DRAWS if self.random else 1).astype(np.int8)
        self.links = np.where(self.counted[data.successors], data.successors, -1)
        #: Q(s, a) and V(s); and γ Q(s', a') where an episode stops without terminating
        self.q, self.v, self.beyond = np.zeros((3, len(data)))
        with progress(self.settings.progress_bar, "Fitting", self.n_folds, "critic") as bar:
            self.critics = [self._fit(fold, bar) for fold in range(self.n_folds)]

    def _fit(self, fold: int, bar: Any) -> NeuralTDCritic:
        data, rows = self.episodes.data, np.flatnonzero(self.folds == fold)
        training = data[np.flatnonzero(self.folds != fold)[:MAX_ROWS]]
        critic = self.settings.make_critic(self.actor, fold + 1, UPDATES_PER_ROW * len(training))
        critic.fit(training)
        observations = take(data.observations, rows)
        self.q[rows] = critic.predict(observations, data.actions[rows])
        self.v[rows] = expectation(
            critic.predict, self.actor, observations, self.n_draws[rows], take(self.episodes.masks, rows)
        )
        if len(last := rows[(self.links[rows] < 0) & ~data.terminated[rows]]):
            self.beyond[last] = self.settings.gamma * critic.predict(
                take(data.next_observations, last), data.next_actions[last]
            )
        bar.update()
        return critic

    def _totals(self, terms: np.ndarray) -> np.ndarray:
        """Σ γ^t term_t for each episode."""
        return np.bincount(self.episodes.numbers[self.counted], (self.discounts * terms)[self.counted])

    def _luck(self) -> np.ndarray:
        """The controls for the actions drawn, a column for each estimate of the advantage."""
        data, advantages = self.episodes.data, [self.q - self.v]
        if self.random and has_slopes(self.critics[0]):
            n_draws = np.where(self.counted, self.n_draws, 1)
            means = expectation(lambda _, actions: actions, self.actor, data.observations, n_draws)
            advantages.append(linear_advantages(self.critics, data, means, self.folds, self.discounts, self.settings.seed))
        return np.column_stack([self._totals(advantage) for advantage in advantages])

    def estimate(self, runner: Runner) -> Estimate:
        # The critic completes an episode that was cut for its negligible rewards, but not one that met its time limit.
        tails, first = self._totals(self.beyond * ~self.episodes.data.truncated), self.episodes.times == 0
        returns, starts, folds = self.returns + tails, self._totals(self.v * first), np.arange(len(tails)) % self.n_folds
        luck = self._luck()
        n_resets, bias = self._count_resets(returns, luck, starts), abs(float(tails.mean()))
        fresh = np.zeros((self.n_folds, 2))
        if n_resets:
            observations, masks = sample_starts(runner, n_resets)
            n_draws = int(np.clip(len(self.q) // n_rows(observations), 4, MAX_DRAWS)) if self.random else 1
            fresh = np.stack(
                [expectation(critic.predict, self.actor, observations, n_draws, masks) for critic in self.critics]
            )
        controls = np.column_stack([luck, (starts - fresh.mean(1)[folds]) * bool(n_resets)])
        coefficients = control_coefficients(returns, controls)
        reset_noise = np.var(np.bincount(folds, coefficients[:, -1]) / len(folds) @ fresh, ddof=1) / fresh.shape[1]
        return Estimate(returns - np.sum(coefficients * controls, axis=1), float(reset_noise), bias)

    def _count_resets(self, returns: np.ndarray, luck: np.ndarray, starts: np.ndarray) -> int:
        """How many fresh starts E V(s_0) needs, given the variance that the start explains and the variance that is left."""
        controls = np.column_stack([luck, starts - starts.mean()])
        removed = control_coefficients(returns, controls) * controls
        explained, left = np.var(removed[:, -1]), np.var(returns - removed.sum(1))
        most = len(self.q) // 4
        if explained <= 0.02 * left or most < 2 * len(returns):  # too little to gain, or too few resets to gain it
            return 0
        return int(np.clip(len(returns) * explained / (RESET_SHARE * left + 1e-300), 2 * len(returns), most))

    def held_out(self) -> HeldOut:
        """Q against the return that followed. Q looks past a time limit, so there the return is completed with it."""
        n, observed = len(self.q), np.zeros(len(self.q))
        rewards, discounts = self.episodes.data.rewards + self.beyond, np.full(n, self.settings.gamma)
        lambda_returns(observed, np.arange(n), rewards, np.zeros(n), discounts, self.links, 1.0)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self.counted))[:N_SAMPLE]
        return HeldOut(self.q[rows], observed[rows])


def _action_coverage(critic: NeuralTDCritic, episodes: Episodes, seed: int) -> float:
    """The share of uniformly random actions, at the states visited, that the data covers."""
    data, space = episodes.data, seeded_copy(critic.action_space, seed)  # type: ignore[arg-type]
    rows = np.random.default_rng(seed).integers(len(data), size=N_SAMPLE)
    actions = np.array([random_action(space, take(episodes.masks, row)) for row in rows])
    support = Support(Features(critic, data.observations, data.actions, seed), data.observations, data.actions)
    return float(support.covers(take(data.observations, rows), actions).mean())


def _notes(returns: np.ndarray, gamma: float) -> tuple[str, ...]:
    n, notes = len(returns), []
    if np.ptp(returns) == 0:
        notes.append(f"All {n} episodes had the same return. The interval cannot show an outcome rarer than about 3 in {n}.")
    elif n < 3 * MIN_FOR_CONTROLS:
        notes.append(f"The interval rests on only {n} episodes, and may be too narrow: raise n_steps.")
    if gamma == 1:
        notes.append("With gamma = 1, v and q end at the time limit but do not see the time left.")
    return tuple(notes)
