"""
A policy's value from the logs of another.

For any Q, the true value is E V(s_0) + Σ_t γ^t E δ_t, where δ = r + γ V(s') - Q(s, a) and the expectation follows the
policy. So the critic's bias is a weighted sum of its TD errors on the logs, in which each row counts as often as the policy
would come by it. Adding that sum leaves only the product of two errors, the critic's and the weights'. Its spread between
episodes gives the standard error, with no refits.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.logs import Logs, infer_space
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import extremes, leaves, n_rows, take, tree_map
from sb3_neural_td.encoding.spaces import read
from sb3_neural_td.evaluation.agent import Agent, expectation, is_random
from sb3_neural_td.evaluation.features import Features
from sb3_neural_td.evaluation.result import Evaluation, Settings, progress
from sb3_neural_td.evaluation.statistics import Estimate, quantile
from sb3_neural_td.evaluation.weights import N_SAMPLE, Flow, action_ratios

UPDATES_PER_ROW, MIN_UPDATES = 80, 1_500_000
#: Actions drawn at each s', where they are Discrete and where they are not, and at each start
DISCRETE_DRAWS, OTHER_DRAWS, START_DRAWS = 16, 4, 64
#: The interval is withheld below this coverage, or this number of effective episodes
MIN_COVERAGE, MIN_EPISODES = 0.9, 10
#: With fewer logged episodes, the errors of this many blocks of rows are taken as independent
N_BLOCKS = 30
#: Allowed for as remaining bias, except in a table: these shares of the correction and of Q's spread
DOUBT, APPROXIMATION = 0.5, 0.01
#: Off-policy traces are cut within a few steps, and values travel faster by bootstrapping from the live weights
OPTIONS = {"td_lambda": 0.0, "tolerance": 0.003}
#: After a fit has diverged: a smoother network in a small ball, then with these shares of a' taken from the logs
CAUTIOUS, LOGGED_SHARES = {"fourier_features": 0, "radius": 15}, (0.0, 0.1, 0.3, 1.0)
#: Bytes up to which rows are repeated in order to weigh them
MAX_REPEATED = 2**26
NO_VARIATION = "The logs show no variation in the outcome. The interval cannot show what never happened in them."


def evaluate_offline(agent: Agent, logs: Logs, starts: Any, settings: Settings) -> Evaluation:
    actor = _make_actor(agent, logs, settings.deterministic)
    data = _conform(logs.transitions, actor)
    numbers, first_rows = replace(logs, transitions=data).episodes()
    if starts is None and not len(first_rows):
        raise ValueError(
            "The data does not show where episodes start, being shuffled or cut: pass first observations as starts="
        )
    owners = numbers[first_rows] if starts is None else None
    starts = take(data.observations, first_rows) if starts is None else read(actor.observation_space, starts, "starts")
    with progress(settings.progress_bar, "Fitting", 3, "stage") as bar:
        random = is_random(actor, data.next_observations)
        data, choices = _draw_next_actions(data, actor, random)
        ratios = action_ratios(data, actor, random)
        bar.update()
        critic, unstable = _fit(data, ratios, actor, settings)
        bar.update()
        repeated = take(starts, np.tile(np.arange(n_rows(starts)), 1 + N_SAMPLE // n_rows(starts)))
        features = Features(critic, data.observations, data.actions, settings.seed)
        flow = Flow(data, features, settings.gamma, choices, (repeated, actor(repeated)), ratios)
    coverage = flow.coverage(settings.seed)
    start_values = expectation(critic.predict, actor, starts, max(START_DRAWS, N_SAMPLE // n_rows(starts)) if random else 1)
    doubts = _doubts(coverage, flow.effective_episodes(), unstable)
    estimate = _estimate(critic, flow, coverage, start_values, numbers, owners)
    constant = not doubts and estimate.standard_error <= 1e-9 * (1 + abs(estimate.value))
    return Evaluation(
        estimate=estimate,
        coverage=coverage,
        trusted=not doubts,
        notes=logs.notes + doubts + ((NO_VARIATION,) if constant else ()),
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
        action_space = infer_space(data.actions, probe(read(observation_space, data.observations, "observations")))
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
    # A final state has no value, and the policy need not know what to do there: the state before it stands in.
    states["next_observations"] = tree_map(
        lambda before, after: np.where(data.terminated.reshape(-1, *[1] * (after.ndim - 1)), before, after), *states.values()
    )
    actions = read(actor.action_space, data.actions, "actions", bounded=True)
    return replace(data, **states, actions=actions, next_actions=None, next_probabilities=None)


def _draw_next_actions(data: Transitions, actor: BatchPolicy, random: bool) -> tuple[Transitions, list[tuple[Any, Any]]]:
    """The data with the policy's a', and π(·|s') as a list of (an action for each row, its share for each row)."""
    space, n = actor.action_space, len(data)
    first = actor(data.next_observations)
    if not (random and isinstance(space, spaces.Discrete) and space.n <= DISCRETE_DRAWS):
        draws = [first, *(actor(data.next_observations) for _ in range(OTHER_DRAWS - 1 if random else 0))]
        return replace(data, next_actions=first), [(actions, np.broadcast_to(1 / len(draws), n)) for actions in draws]
    shares = np.zeros((n, space.n), np.float32)
    for i in range(DISCRETE_DRAWS):
        shares[np.arange(n), (actor(data.next_observations) if i else first) - space.start] += 1 / DISCRETE_DRAWS
    choices = [(np.broadcast_to(space.start + i, n), share) for i, share in enumerate(shares.T)]
    return replace(data, next_actions=first, next_probabilities=shares), choices


def _fit(data: Transitions, ratios: np.ndarray, actor: BatchPolicy, settings: Settings) -> tuple[NeuralTDCritic, bool]:
    """The critic, and whether it diverged at first. Off-policy TD can run away; on the logger's own actions it does not."""
    (low, high), probes = _possible_values(data, settings.gamma), np.s_[:: 1 + len(data) // N_SAMPLE]
    for options, share in [({}, 0.0), *((CAUTIOUS, share) for share in LOGGED_SHARES)]:
        chosen = replace(settings, critic_kwargs=OPTIONS | options | settings.critic_kwargs)
        critic = chosen.make_critic(actor, 0, max(UPDATES_PER_ROW * len(data), MIN_UPDATES))
        rows = _with_logged_actions(data, share, settings.seed) if share else data
        if isinstance(actor.action_space, spaces.Discrete) and critic.encoder.n_observed and not critic.encoder.images:
            rows = _weighted(rows, ratios)  # spend the network on the policy's own actions
        critic.fit(rows)
        q, slack = critic.predict(take(data.observations, probes), data.actions[probes]), 0.1 * max(-low, high) + 1e-9
        if np.mean((q < low - slack) | (q > high + slack)) < 0.02:
            break
    return critic, bool(options)


def _weighted(data: Transitions, ratios: np.ndarray) -> Transitions:
    """Rows repeated in proportion to ``ratios``: three times on average, or in large logs about once."""
    size = 2 * sum(leaf.nbytes for leaf in leaves(data.observations)) + 64 * len(data)
    totals = np.floor(np.clip(MAX_REPEATED / size, 0.9, 3) * np.cumsum(ratios / ratios.mean() + 0.1)).astype(int)
    return data[np.repeat(np.arange(len(data)), np.diff(totals, prepend=0))]


def _with_logged_actions(data: Transitions, share: float, seed: int) -> Transitions:
    links, next_actions = data.next_steps(), data.next_actions.copy()
    swapped = (np.random.default_rng(seed).random(len(data)) < share) & (links >= 0)
    next_actions[swapped] = data.actions[links[swapped]]
    return replace(data, next_actions=next_actions, next_probabilities=None)


def _possible_values(data: Transitions, gamma: float) -> tuple[float, float]:
    """The bounds on any return that is made of the logged rewards."""
    horizon = 1 / max(1 - gamma, 1e-12)
    low, high = extremes(data.rewards, 0.0)
    return low * horizon, high * horizon


def _estimate(
    critic: NeuralTDCritic,
    flow: Flow,
    coverage: float,
    start_values: np.ndarray,
    numbers: np.ndarray,
    owners: np.ndarray | None,
) -> Estimate:
    """
    :param numbers: Each row's episode
    :param owners: Each start's episode, if the starts are those of the logs
    """
    data, q = flow.data, critic.predict(flow.data.observations, flow.data.actions)
    next_v = sum(share * critic.predict(data.next_observations, actions) for actions, share in flow.choices)
    terms = flow.weights * (data.rewards + flow.discounts * next_v - q)
    if flow.features.is_table:  # what the logs lack has a known probability, and a value that could be anything
        bias = (1 - coverage) * np.ptp(np.r_[q, 0])
    else:
        terms *= min(coverage / MIN_COVERAGE, 1) ** 2  # weights that extrapolate mostly add noise
        bias = DOUBT * abs(terms.sum()) + (1 - coverage + APPROXIMATION) * q.std()
    if numbers.max() + 1 < N_BLOCKS:
        numbers, owners = np.argsort(np.argsort(numbers, kind="stable")) * min(N_BLOCKS, len(q)) // len(q), None
    influence: np.ndarray = np.bincount(numbers, terms - terms.mean())
    n_starts, other = len(start_values), 0.0
    if owners is not None:
        influence += np.bincount(owners, start_values - start_values.mean(), len(influence)) / n_starts
    elif n_starts > 1:
        other = start_values.var(ddof=1) / n_starts * (quantile(n_starts - 1) / quantile(np.inf)) ** 2
    value = np.clip(start_values.mean() + terms.sum(), *_possible_values(data, flow.gamma))
    return Estimate(value + len(influence) * influence, float(other), float(bias))


def _doubts(coverage: float, n_effective: float, unstable: bool) -> tuple[str, ...]:
    if unstable:
        reason = "The critic diverged on these logs and had to be restrained"
    elif coverage < MIN_COVERAGE:
        reason = f"The logs cover only {int(100 * coverage)}% of what the policy does"
    elif n_effective < MIN_EPISODES:
        reason = f"For this policy the logs are worth only about {n_effective:.1f} episodes"
    else:
        return ()
    return (f"{reason}, so the value is an extrapolation and has no interval.",)
