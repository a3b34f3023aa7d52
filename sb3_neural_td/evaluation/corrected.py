"""
The estimator for logs of which no model can be made, such as images: the critic's value, corrected by its own TD errors.

For any Q, the true value is E V(s_0) + Σ_t γ^t E δ_t, where δ = r + γ V(s') - Q(s, a) and the expectation follows the
policy. So the critic's bias is a weighted sum of its TD errors on the logs, in which each row counts as often as the policy
would come by it. Adding that sum leaves only the product of two errors, the critic's and the weights'. Its spread between
episodes gives the standard error, with no refits.
"""

import numpy as np

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.encoding.arrays import n_rows, take
from sb3_neural_td.evaluation.estimator import VALUE, Findings, Settings, progress
from sb3_neural_td.evaluation.features import Features
from sb3_neural_td.evaluation.fitting import fit_critic, possible_values
from sb3_neural_td.evaluation.logged import Logged
from sb3_neural_td.evaluation.reasons import DIVERGED, few_episodes, poor_coverage
from sb3_neural_td.evaluation.rollouts import NEGLIGIBLE
from sb3_neural_td.evaluation.weights import N_SAMPLE, Flow, action_ratios

#: The fewest actions drawn at each start
START_DRAWS = 64
#: The interval is withheld below this coverage
MIN_COVERAGE = 0.9
#: Allowed for as remaining bias: these shares of the correction and of Q's spread
DOUBT = 0.5
APPROXIMATION = 0.01


def corrected_critic(evidence: Logged, actor: BatchPolicy, settings: Settings) -> Findings:
    if settings.horizon is not None and settings.gamma**settings.horizon > NEGLIGIBLE:
        raise ValueError("horizon needs a model of the logs, and there is none for images, very wide or very few rows")
    data = evidence.data
    starts = evidence.survey.starts
    n_starts = n_rows(starts)
    ratios = action_ratios(data, actor, evidence.is_random)
    with progress(settings.progress_bar, "Fitting the critic", 1, "critic") as bar:
        critic, has_diverged = fit_critic(data, ratios, actor, settings)
        bar.update()
    repeated = take(starts, np.tile(np.arange(n_starts), 1 + N_SAMPLE // n_starts))
    features = Features(critic, data.observations, data.actions, settings.seed)
    flow = Flow(data, features, settings.gamma, evidence.choices, (repeated, actor(repeated)), ratios)
    coverage = flow.coverage(settings.seed)
    n_draws = max(START_DRAWS, N_SAMPLE // n_starts) if evidence.is_random else 1
    start_values = actor.expectation(critic.predict, Situations(starts), n_draws)
    terms, bias = _correction(critic, flow, coverage)
    value = float(np.clip(start_values.mean() + terms.sum(), *possible_values(data, settings.gamma)))
    doubts = [DIVERGED] * has_diverged + poor_coverage(coverage, MIN_COVERAGE) + few_episodes(flow.effective_episodes())
    estimate = evidence.estimate(value, start_values, terms, 0.0, bias)
    return Findings({VALUE: estimate}, tuple(doubts[:1]), (), coverage, critic, {"critic": value})


def _correction(critic: NeuralTDCritic, flow: Flow, coverage: float) -> tuple[np.ndarray, float]:
    """What each row adds to the critic's value, and the allowance for the bias that is left."""
    data = flow.data
    q = critic.predict(data.observations, data.actions)
    next_v = sum(shares * critic.predict(data.next_observations, actions) for actions, shares in flow.choices)
    terms = flow.weights * (data.rewards + flow.discounts * next_v - q)
    terms *= min(coverage / MIN_COVERAGE, 1) ** 2  # weights that extrapolate mostly add noise
    return terms, float(DOUBT * abs(terms.sum()) + (1 - coverage + APPROXIMATION) * q.std())
