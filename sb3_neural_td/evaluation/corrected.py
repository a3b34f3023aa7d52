"""
An estimator for logs: the critic's value, corrected by its own TD errors.

For any Q, the true value is E V(s_0) + Σ_t γ^t E δ_t, where δ = r + γ V(s') - Q(s, a) and the expectation follows the
policy. So the critic's bias is a weighted sum of its TD errors on the logs, in which each row counts as often as the policy
would come by it. Adding that sum leaves only the product of two errors, the critic's and the weights'. Its spread between
episodes gives the standard error, with no refits.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import extremes, leaves, n_rows, take
from sb3_neural_td.encoding.encoder import count_numbers
from sb3_neural_td.encoding.spaces import subspaces
from sb3_neural_td.evaluation.estimator import VALUE, Findings, Settings, progress
from sb3_neural_td.evaluation.features import Features
from sb3_neural_td.evaluation.logged import Logged
from sb3_neural_td.evaluation.statistics import Estimate, quantile
from sb3_neural_td.evaluation.weights import N_SAMPLE, Flow, action_ratios

UPDATES_PER_ROW = 80
MIN_UPDATES = 1_500_000
#: The fewest actions drawn at each start
START_DRAWS = 64
#: The interval is withheld below this coverage, or this number of effective episodes
MIN_COVERAGE = 0.9
MIN_EPISODES = 10
#: With fewer logged episodes, the errors of this many blocks of rows are taken as independent
N_BLOCKS = 30
#: Allowed for as remaining bias, except in a table: these shares of the correction and of Q's spread
DOUBT = 0.5
APPROXIMATION = 0.01
#: Off-policy traces are cut within a few steps, and values travel faster by bootstrapping from the live weights
OPTIONS = {"td_lambda": 0.0, "tolerance": 0.003}
#: After a fit has diverged: a smoother network in a small ball, then with these shares of a' taken from the logs
CAUTIOUS = {"fourier_features": 0, "radius": 15}
LOGGED_SHARES = (0.0, 0.1, 0.3, 1.0)
#: A fit has diverged if this share of its values passes what the rewards can sum to, by this share of that sum
MAX_IMPOSSIBLE = 0.02
SLACK = 0.1
#: Rows are repeated in order to weigh them: on average at most so often, and up to so many bytes
MOST_REPEATS = 3
FEWEST_REPEATS = 0.9
MAX_REPEATED = 2**26
#: The weight that a row keeps however unlike the policy its action is
BASE_WEIGHT = 0.1
NO_VARIATION = "The logs show no variation in the outcome. The interval cannot show what never happened in them."


class _Fitted(NamedTuple):
    critic: NeuralTDCritic
    has_diverged: bool


def corrected_critic(evidence: Logged, actor: BatchPolicy, settings: Settings) -> Findings:
    data = evidence.data
    n_starts = n_rows(evidence.starts)
    with progress(settings.progress_bar, "Fitting", 3, "stage") as bar:
        ratios = action_ratios(data, actor, evidence.is_random)
        bar.update()
        critic, has_diverged = _fit(data, ratios, actor, settings)
        bar.update()
        repeated = take(evidence.starts, np.tile(np.arange(n_starts), 1 + N_SAMPLE // n_starts))
        features = Features(critic, data.observations, data.actions, settings.seed)
        flow = Flow(data, features, settings.gamma, evidence.choices, (repeated, actor(repeated)), ratios)
    coverage = flow.coverage(settings.seed)
    n_draws = max(START_DRAWS, N_SAMPLE // n_starts) if evidence.is_random else 1
    start_values = actor.expectation(critic.predict, Situations(evidence.starts), n_draws)
    doubts = _doubts(coverage, flow.effective_episodes(), has_diverged)
    estimate = _estimate(evidence, start_values, *_correction(critic, flow, coverage), settings.gamma)
    is_constant = not doubts and estimate.standard_error <= 1e-9 * (1 + abs(estimate.value))
    return Findings({VALUE: estimate}, doubts, (NO_VARIATION,) if is_constant else (), coverage, critic)


def _fit(data: Transitions, ratios: np.ndarray, actor: BatchPolicy, settings: Settings) -> _Fitted:
    """Off-policy TD can run away. In a small ball it does so less, and on the logger's own actions it does not."""
    critic = _fit_once(data, ratios, actor, replace(settings, critic_kwargs={**OPTIONS, **settings.critic_kwargs}))
    if _is_possible(critic, data):
        return _Fitted(critic, has_diverged=False)
    cautious = replace(settings, critic_kwargs={**OPTIONS, **CAUTIOUS, **settings.critic_kwargs})
    for share in LOGGED_SHARES:
        critic = _fit_once(_with_logged_actions(data, share, settings.seed) if share else data, ratios, actor, cautious)
        if _is_possible(critic, data):
            break
    return _Fitted(critic, has_diverged=True)


def _fit_once(data: Transitions, ratios: np.ndarray, actor: BatchPolicy, settings: Settings) -> NeuralTDCritic:
    critic = settings.make_critic(actor, of_actions=True, work=max(UPDATES_PER_ROW * len(data), MIN_UPDATES))
    reads_numbers = count_numbers(subspaces(critic.observation_space)) > 0 and not critic.reads_images
    if isinstance(actor.action_space, spaces.Discrete) and reads_numbers:
        data = _weighted(data, ratios)  # spend the network on the policy's own actions
    critic.fit(data)
    return critic


def _is_possible(critic: NeuralTDCritic, data: Transitions) -> bool:
    low, high = _possible_values(data, critic.gamma)
    slack = SLACK * max(-low, high) + 1e-9
    probes = np.s_[:: 1 + len(data) // N_SAMPLE]
    q = critic.predict(take(data.observations, probes), data.actions[probes])
    return bool(np.mean((q < low - slack) | (q > high + slack)) < MAX_IMPOSSIBLE)


def _weighted(data: Transitions, ratios: np.ndarray) -> Transitions:
    """Rows repeated in proportion to ``ratios``."""
    n_bytes = 2 * sum(leaf.nbytes for leaf in leaves(data.observations)) + 64 * len(data)
    repeats = np.clip(MAX_REPEATED / n_bytes, FEWEST_REPEATS, MOST_REPEATS)
    totals = np.floor(repeats * np.cumsum(ratios / ratios.mean() + BASE_WEIGHT)).astype(int)
    return data[np.repeat(np.arange(len(data)), np.diff(totals, prepend=0))]


def _with_logged_actions(data: Transitions, share: float, seed: int) -> Transitions:
    links = data.next_steps()
    swapped = (np.random.default_rng(seed).random(len(data)) < share) & (links >= 0)
    next_actions = data.next_actions.copy()
    next_actions[swapped] = data.actions[links[swapped]]
    return replace(data, next_actions=next_actions, next_probabilities=None)


def _possible_values(data: Transitions, gamma: float) -> tuple[float, float]:
    """The bounds on any return that is made of the logged rewards."""
    horizon = 1 / max(1 - gamma, 1e-12)
    low, high = extremes(data.rewards, 0.0)
    return low * horizon, high * horizon


def _correction(critic: NeuralTDCritic, flow: Flow, coverage: float) -> tuple[np.ndarray, float]:
    """What each row adds to the critic's value, and the allowance for the bias that is left."""
    data = flow.data
    q = critic.predict(data.observations, data.actions)
    next_v = sum(shares * critic.predict(data.next_observations, actions) for actions, shares in flow.choices)
    terms = flow.weights * (data.rewards + flow.discounts * next_v - q)
    if flow.features.is_table:  # what the logs lack has a known probability, and a value that could be anything
        return terms, float((1 - coverage) * np.ptp(np.r_[q, 0]))
    terms *= min(coverage / MIN_COVERAGE, 1) ** 2  # weights that extrapolate mostly add noise
    return terms, float(DOUBT * abs(terms.sum()) + (1 - coverage + APPROXIMATION) * q.std())


def _estimate(logged: Logged, start_values: np.ndarray, terms: np.ndarray, bias: float, gamma: float) -> Estimate:
    groups = logged.numbers
    owners = logged.owners
    if groups.max() + 1 < N_BLOCKS:
        places = np.argsort(np.argsort(groups, kind="stable"))
        groups = places * min(N_BLOCKS, len(terms)) // len(terms)
        owners = None
    influence: np.ndarray = np.bincount(groups, terms - terms.mean())
    n_starts = len(start_values)
    start_variance = 0.0
    if owners is not None:
        influence += np.bincount(owners, start_values - start_values.mean(), len(influence)) / n_starts
    elif n_starts > 1:
        start_variance = start_values.var(ddof=1) / n_starts * (quantile(n_starts - 1) / quantile(np.inf)) ** 2
    value = np.clip(start_values.mean() + terms.sum(), *_possible_values(logged.data, gamma))
    return Estimate(value + len(influence) * influence, float(start_variance), bias)


def _doubts(coverage: float, n_effective: float, has_diverged: bool) -> tuple[str, ...]:
    if has_diverged:
        reason = "The critic diverged on these logs and had to be restrained"
    elif coverage < MIN_COVERAGE:
        reason = f"The logs cover only {int(100 * coverage)}% of what the policy does"
    elif n_effective < MIN_EPISODES:
        reason = f"For this policy the logs are worth only about {n_effective:.1f} episodes"
    else:
        return ()
    return (f"{reason}, so the value is an extrapolation and has no interval.",)
