"""
A policy's value from the logs of another.

For any Q, the true value is E V(s_0) + Σ_t γ^t E δ_t, where δ = r + γ V(s') - Q(s, a) and the expectation follows the
policy. So the critic's bias is a weighted sum of its TD errors on the logs: each row counts as often as the policy would
come by it. The weights w are those that make the flow of the policy balance in a set of features φ,

    Σ_i w_i (φ(s_i, a_i) - γ φ(s'_i, π)) = E φ(s_0, π),

which needs no knowledge of the logging policy (Uehara, Huang and Jiang 2020). What is left of the bias is the product of
the critic's error and that of the weights. Large weights, or flow into (s, a) that the logs lack, mean poor coverage.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse
from scipy.sparse.linalg import spsolve

from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.arrays import n_rows, take
from sb3_neural_td.data.logs import Logs, infer_space
from sb3_neural_td.data.policies import BatchPolicy
from sb3_neural_td.data.spaces import read
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.evaluation.agent import Agent, expectation, is_random
from sb3_neural_td.evaluation.features import RIDGE, Features, Support, gram_of
from sb3_neural_td.evaluation.result import Evaluation, Settings, progress
from sb3_neural_td.evaluation.statistics import Estimate

UPDATES_PER_ROW = 100
#: Actions drawn at each s', where they are Discrete and where they are not, and at each start
DISCRETE_DRAWS, OTHER_DRAWS, START_DRAWS = 16, 4, 64
#: Rows on which coverage is measured
N_SAMPLE = 4000
#: The interval is withheld below this coverage, or this number of effective episodes
MIN_COVERAGE, MIN_EPISODES = 0.95, 10
#: The share of the correction that is allowed for as remaining bias
DOUBT = 0.5
DEBUG: dict = {}


def evaluate_offline(agent: Agent, logs: Logs, starts: Any, settings: Settings) -> Evaluation:
    actor = _make_actor(agent, logs, settings.deterministic)
    data = _conform(logs.transitions, actor)
    numbers, first_rows = replace(logs, transitions=data).episodes()
    if starts is None and not len(first_rows):
        raise ValueError(
            "The data does not show where episodes start, being shuffled or cut: pass first observations as starts="
        )
    observations = take(data.observations, first_rows) if starts is None else read(actor.observation_space, starts, "starts")
    critic = settings.make_critic(actor, 0, UPDATES_PER_ROW * len(data))
    with progress(settings.progress_bar, "Fitting", 3, "stage") as bar:
        random = is_random(actor, data.next_observations)
        data, choices = _draw_next_actions(data, actor, random)
        bar.update()
        critic.fit(data)
        bar.update()
        flow = _Flow(critic, data, choices, actor, observations, START_DRAWS if random else 1, settings.seed)
        bar.update()
    owners = numbers[first_rows] if starts is None else None
    estimate, coverage = flow.estimate(_groups(numbers), owners), flow.coverage()
    if flow.features.is_table:  # there, what the logs lack has a known probability, and a value that could be anything
        estimate = replace(estimate, bias=estimate.bias + (1 - coverage) * float(np.ptp(np.r_[flow.q, 0])))
    doubts = _doubts(coverage, flow.effective_episodes(_groups(numbers)))
    DEBUG.update(flow=flow, eff=flow.effective_episodes(_groups(numbers)))
    return Evaluation(
        estimate=estimate,
        coverage=coverage,
        trusted=not doubts,
        notes=logs.notes + doubts,
        data=data,
        actor=actor,
        settings=settings,
        fitted=critic,
    )


def _make_actor(agent: Agent, logs: Logs, deterministic: bool) -> BatchPolicy:
    """Take the spaces from the logs, else from the policy, else from the arrays."""
    data, normalize = logs.transitions, agent.normalizer and agent.normalizer.normalize_obs
    if data.actions is None:
        raise ValueError("The data has no actions, which evaluating a policy needs")
    observation_space, action_space = (
        next((space for owner in (logs, agent.source) if (space := getattr(owner, name, None)) is not None), None)
        for name in ("observation_space", "action_space")
    )
    if observation_space is None:
        observation_space = infer_space(data.observations, data.next_observations)
    if action_space is None and isinstance(action_space := infer_space(data.actions), spaces.Discrete):
        # The policy may choose actions that the logs lack.
        probe = BatchPolicy(agent, observation_space, spaces.Discrete(2**32, start=-(2**31)), deterministic, normalize)
        action_space = infer_space(data.actions, probe(read(observation_space, data.next_observations, "next_observations")))
    agent.check_spaces(observation_space, action_space, "data")
    actor = BatchPolicy(agent, observation_space, action_space, deterministic, normalize)
    if actor.uses_masks:
        raise ValueError(
            "Logs hold no action masks: wrap the policy in a function that works out the mask from the observation"
        )
    return actor


def _conform(data: Transitions, actor: BatchPolicy) -> Transitions:
    """Checked against the spaces and in their layout, without what the logging policy did next."""
    states = {name: read(actor.observation_space, getattr(data, name), name) for name in ("observations", "next_observations")}
    actions = read(actor.action_space, data.actions, "actions", bounded=True)
    return replace(data, **states, actions=actions, next_actions=None, next_probabilities=None)


def _draw_next_actions(data: Transitions, actor: BatchPolicy, random: bool) -> tuple[Transitions, list[tuple[Any, Any]]]:
    """The data with the policy's a', and π(·|s') as a list of (an action for each row, its share for each row)."""
    space, n = actor.action_space, len(data)
    discrete = isinstance(space, spaces.Discrete) and space.n <= DISCRETE_DRAWS
    draws = [actor(data.next_observations) for _ in range((DISCRETE_DRAWS if discrete else OTHER_DRAWS) if random else 1)]
    if not (discrete and random):
        return replace(data, next_actions=draws[0]), [(actions, np.full(n, 1 / len(draws))) for actions in draws]
    choices = [(np.full(n, a), np.mean(np.equal(draws, a), axis=0)) for a in space.start + np.arange(space.n)]  # type: ignore[attr-defined]
    return replace(data, next_actions=draws[0], next_probabilities=np.column_stack([share for _, share in choices])), choices


def _groups(numbers: np.ndarray) -> np.ndarray:
    """Rows whose errors may be related: episodes, or blocks of rows if there are only a few long episodes."""
    if numbers.max() + 1 >= 3 * MIN_EPISODES:
        return numbers
    groups = np.empty_like(numbers)
    groups[np.argsort(numbers, kind="stable")] = np.arange(len(numbers)) * min(3 * MIN_EPISODES, len(numbers)) // len(numbers)
    return groups


class _Flow:
    """The critic's TD errors on the logs, and the weight that the policy puts on each row."""

    def __init__(
        self,
        critic: NeuralTDCritic,
        data: Transitions,
        choices: list,
        actor: BatchPolicy,
        starts: Any,
        n_draws: int,
        seed: int,
    ) -> None:
        self.data, self.choices, self.discounts, self.seed = data, choices, critic.gamma * ~data.terminated, seed
        self.features = Features(critic, data.observations, data.actions, seed)
        self.q = critic.predict(data.observations, data.actions)
        next_v = sum(share * critic.predict(data.next_observations, actions) for actions, share in choices)
        self.errors = data.rewards + self.discounts * next_v - self.q
        self.start_values = expectation(critic.predict, actor, starts, n_draws)
        self.starts = take(
            starts, np.resize(np.arange(n_rows(starts)), max(n_rows(starts), N_SAMPLE // n_rows(starts) * n_rows(starts)))
        )
        self.start_actions = actor(self.starts)
        self.support = Support(self.features, data.observations, data.actions)
        self.weights = self._solve()

    def _phi(self, rows: slice) -> Any:
        return self.features(take(self.data.observations, rows), self.data.actions[rows])

    def _net_outflow(self, rows: slice) -> Any:
        """Σ φ (φ - γ φ') over these rows."""
        here, states = self._phi(rows), take(self.data.next_observations, rows)
        change = here.copy()
        for actions, share in self.choices:
            change -= self.features(states, actions[rows]) * (self.discounts * share)[rows, None].astype(here.dtype)
        return here.T @ change if self.features.is_table else gram_of(here, change)

    def _solve(self) -> np.ndarray:
        features, n_starts = self.features, len(self.start_actions)
        matrix: Any = sum(self._net_outflow(rows) for rows in features.chunks(len(self.data)))
        source = sum(features(take(self.starts, rows), self.start_actions[rows]).sum(0) for rows in features.chunks(n_starts))
        if features.is_table:  # flow into a pair that the logs lack ends there
            coefficients = spsolve((matrix.T + sparse.diags(1e-9 + ~self.support.seen)).tocsc(), source / n_starts)
        else:
            coefficients = np.linalg.solve(matrix.T + RIDGE * np.eye(features.size), source / n_starts)
        return np.concatenate([self._phi(rows) @ coefficients for rows in features.chunks(len(self.data))])

    def estimate(self, groups: np.ndarray, owners: np.ndarray | None) -> Estimate:
        """:param owners: The episode of each start, if the starts are those of the logs"""
        terms, n, values = self.weights * self.errors, groups.max() + 1, self.start_values
        correction = float(terms.sum())
        influence = np.bincount(groups, terms) - correction * np.bincount(groups) / len(groups)
        other = 0.0
        if owners is not None and n > 3 * MIN_EPISODES:
            influence += np.bincount(owners, values - values.mean(), n) / len(values)
        elif len(values) > 1:
            other = float(values.var(ddof=1)) / len(values)
        return Estimate(values.mean() + correction + n * influence, other, DOUBT * abs(correction))

    def coverage(self) -> float:
        """In a table, the discounted chance of staying within the logs. Otherwise, the share of the policy's steps within."""
        lost_at_start = 1 - self.support.covers(self.starts, self.start_actions).mean()
        onward = self.weights.clip(0) * self.discounts
        if self.features.is_table:
            lost = sum(share * ~self.support.covers(self.data.next_observations, actions) for actions, share in self.choices)
            return float(np.clip(1 - lost_at_start - onward @ lost, 0, 1))
        if not onward.any():
            return float(1 - lost_at_start)
        rows = np.random.default_rng(self.seed).choice(len(onward), N_SAMPLE, p=onward / onward.sum())
        covered = self.support.covers(take(self.data.next_observations, rows), self.data.next_actions[rows]).mean()
        return float(min(covered, 1 - lost_at_start))

    def effective_episodes(self, groups: np.ndarray) -> float:
        """How many of the policy's own episodes the logs are worth: Kish's sample size over the steps of one episode."""
        return float(self.weights.sum() / max(np.sum(self.weights**2), 1e-300))


def _doubts(coverage: float, n_effective: float) -> tuple[str, ...]:
    if coverage < MIN_COVERAGE:
        reason = f"The logs cover only {coverage:.0%} of what the policy does"
    elif n_effective < MIN_EPISODES:
        reason = f"For this policy the logs are worth only about {max(n_effective, 0):.1f} episodes"
    else:
        return ()
    return (f"{reason}, so the value is an extrapolation and has no interval.",)
