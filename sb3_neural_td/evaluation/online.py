"""Evaluating a policy by running it in an env."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.opening import EnvSource
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.acting.runner import MAX_ENVS, Runner, running
from sb3_neural_td.evaluation.controls import ControlVariates, monte_carlo
from sb3_neural_td.evaluation.episodes import Budget, Episodes, Ledger
from sb3_neural_td.evaluation.estimator import EPISODE_RETURN, METRIC, VALUE, Estimator, Findings, Settings, progress
from sb3_neural_td.evaluation.exploration import sometimes_random
from sb3_neural_td.evaluation.precision import FIRST_LOOK, Targets, is_precise, next_look
from sb3_neural_td.evaluation.result import Evaluation

#: The most bytes of steps that are kept for ``data``, and the most where the critic is sure to need them
MAX_KEPT = 2**28
MAX_KEPT_FOR_CRITIC = 2**32
#: About what the critic costs for each step. It halves the variance, so steps that cost less are the better buy.
CRITIC_SECONDS = 50e-6
#: Its fits have a least size, so a shorter run pays for about this many steps
CRITIC_STEPS = 10_000
#: For a fixed number of episodes it saves no time, so it is fitted only if it adds at most this share
CRITIC_SHARE = 0.1
#: With a seed, no clock may decide: steps count as cheap if so many copies of the env run side by side.
MANY_ENVS = 8
#: An interval from fewer episodes gets a warning
FEW_EPISODES = 30
NOT_REACHED = "The precision was not reached within the budget: raise n_steps or n_episodes."
#: What wrappers add to ``info``
VECTOR_KEYS = {"episode", "terminal_observation", "final_obs", "TimeLimit.truncated"}


@dataclass(frozen=True)
class Plan:
    """
    The checked arguments of ``evaluate`` that hold with an env.

    :param use_critic: None uses it where it costs little beside the steps
    :param is_repeatable: Whether the user has given a seed
    """

    budget: Budget
    precision: Targets | None = None
    metrics: tuple[str, ...] = ()
    exploration: float = 0.0
    n_envs: int | None = None
    use_critic: bool | None = None
    is_repeatable: bool = True
    renders: bool = False
    max_bytes: int = MAX_KEPT


@contextmanager
def _opened(agent: Agent, env: EnvSource, plan: Plan, settings: Settings) -> Iterator[Runner]:
    def choose_n_envs(time_limit: int | None) -> int:
        return int(min(plan.budget.n_episodes, MAX_ENVS))

    keys = settings.critic_kwargs.get("observation_keys")
    with running(agent, env, settings.deterministic, settings.seed, plan.n_envs, choose_n_envs, keys) as runner:
        if settings.critic_kwargs:
            settings.make_critic(runner.policy, of_actions=True)  # refuse bad options before the long part
        runner.recorder.max_bytes = plan.max_bytes
        yield runner


def evaluate_online(agent: Agent, env: EnvSource, plan: Plan, settings: Settings) -> Evaluation:
    with _opened(agent, env, plan, settings) as runner, _collecting(plan, settings) as bar:
        ledger = Ledger(runner, settings.gamma, plan.metrics, runner.pool.render if plan.renders else None)
        started = time.perf_counter()
        if plan.exploration:
            n_steps = math.ceil(plan.budget.n_steps / 2)
            ledger.explore(n_steps, sometimes_random(runner.policy.action_space, plan.exploration, settings.seed), bar)
        budget = plan.budget if plan.precision is None else _up_to(plan.budget, FIRST_LOOK)
        ledger.run(budget, bar)
        estimator = _choose_estimator(runner, plan, ledger.n_steps, time.perf_counter() - started)
        notes: tuple[str, ...] = ()
        if plan.precision is None:
            episodes = ledger.episodes()
            findings = estimator(episodes, runner.policy, settings)
        else:
            episodes, findings, notes = _run_until_precise(ledger, plan, plan.precision, estimator, settings, bar)
    return conclude(episodes, replace(findings, notes=agent.notes + notes), runner.policy, settings)


def _collecting(plan: Plan, settings: Settings) -> tqdm:
    if plan.precision is not None:
        return progress(settings.progress_bar, "Collecting", None, "episode")
    if plan.budget.n_episodes < math.inf:
        return progress(settings.progress_bar, "Collecting", int(plan.budget.n_episodes), "episode")
    return progress(settings.progress_bar, "Collecting", int(plan.budget.n_steps), "step")


def _up_to(budget: Budget, n_episodes: int) -> Budget:
    return replace(budget, n_episodes=min(budget.n_episodes, n_episodes))


def _choose_estimator(runner: Runner, plan: Plan, n_steps: int, seconds: float) -> Estimator[Episodes]:
    """:param seconds: What the ``n_steps`` so far have taken"""
    if plan.use_critic is not None:
        use_critic = plan.use_critic
    elif plan.precision is None:
        use_critic = not plan.is_repeatable and CRITIC_SECONDS * max(n_steps, CRITIC_STEPS) < CRITIC_SHARE * seconds
    elif plan.is_repeatable:
        use_critic = runner.pool.n_envs < MANY_ENVS
    else:
        use_critic = CRITIC_SECONDS * n_steps < seconds
    return ControlVariates(runner.sample_starts) if use_critic else monte_carlo


def _run_until_precise(
    ledger: Ledger, plan: Plan, targets: Targets, estimator: Estimator[Episodes], settings: Settings, bar: tqdm
) -> tuple[Episodes, Findings, tuple[str, ...]]:
    while True:
        episodes = ledger.episodes()
        findings = estimator(episodes, ledger.runner.policy, settings)
        n_wanted = next_look(targets, findings.estimates)
        if n_wanted is None:
            return episodes, findings, ()
        n_steps = ledger.n_steps
        ledger.run(_up_to(plan.budget, n_wanted), bar)
        if ledger.n_steps == n_steps:
            return episodes, findings, () if is_precise(targets, findings.estimates) else (NOT_REACHED,)


def check_metrics(metrics: tuple[str, ...], results: Iterable[Evaluation]) -> None:
    """Refuse a name that no ``info`` of any of these results had."""
    seen = {key for result in results if result.episodes is not None for key in result.episodes.outcomes.info_keys}
    missing = [name for name in metrics if name not in seen]
    if missing:
        known = sorted(map(str, seen - VECTOR_KEYS))
        raise ValueError(f"metrics names {missing}, which no info had. The keys at the end of an episode were {known}.")


def conclude(episodes: Episodes, findings: Findings, actor: BatchPolicy, settings: Settings) -> Evaluation:
    """The result, with the warnings that the episodes call for."""
    totals = episodes.outcomes.totals
    n = len(episodes.outcomes)
    notes = list(findings.notes)
    if EPISODE_RETURN not in totals:
        notes.append(
            "Some episodes did not end, and were cut where the discount leaves nothing of them. So there is no episode "
            "return. To get one, wrap the env in TimeLimit, or raise n_steps if its episodes are only very long."
        )
    if n > 1 and np.ptp(totals[VALUE]) == 0:
        notes.append(f"All {n} episodes had the same return, so the intervals say nothing about rarer outcomes.")
    elif n < FEW_EPISODES:
        notes.append(f"The intervals rest on only {n} episodes, and may be too narrow.")
    for figure in totals:
        name = figure.removeprefix(METRIC)
        if episodes.outcomes.missing(figure):
            notes.append(f"No info had the key {name!r}, so it counts as 0.")
        elif figure.startswith(METRIC) and n > 1 and episodes.outcomes.mean(figure).margins().max() == 0:
            notes.append(f"All {n} episodes had the same {name!r}, so its interval says nothing about rarer outcomes.")
    if not episodes.is_complete:
        notes.append(f"To bound the memory, data holds only the first {len(episodes.data):,} steps.")
    return Evaluation(replace(findings, notes=tuple(notes)), episodes.data, actor, settings, episodes)
