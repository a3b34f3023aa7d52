"""Rank several policies."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tqdm import tqdm

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.opening import EnvSource
from sb3_neural_td.acting.seeding import derive
from sb3_neural_td.evaluation.comparison import Comparison
from sb3_neural_td.evaluation.controls import monte_carlo
from sb3_neural_td.evaluation.episodes import Budget, Episodes
from sb3_neural_td.evaluation.estimator import (
    EPISODE_RETURN,
    METRIC,
    SUCCESS,
    VALUE,
    Settings,
    figures_in_env,
    find_figure,
    progress,
)
from sb3_neural_td.evaluation.loading import PolicySource, StatisticsSource, make_agent, naming_policy
from sb3_neural_td.evaluation.offline import FOR_DATA, evaluate_offline, survey_logs
from sb3_neural_td.evaluation.online import MAX_KEPT, Plan, check_metrics, conclude, evaluate_online
from sb3_neural_td.evaluation.outcomes import Outcomes
from sb3_neural_td.evaluation.racing import N_ROUNDS, race
from sb3_neural_td.evaluation.result import Evaluation
from sb3_neural_td.evaluation.single import check_source, choose_gamma, choose_seed, make_plan
from sb3_neural_td.evaluation.statistics import Estimate
from sb3_neural_td.signatures import parameters_of


def compare(
    policies: Mapping[Any, PolicySource] | Iterable[PolicySource],
    env: EnvSource | None = None,
    *,
    data: object = None,
    by: str | None = None,
    lowest_first: bool = False,
    drop_losers: bool = False,
    gamma: float | None = None,
    seed: int | None = None,
    vec_normalize: StatisticsSource | Sequence[StatisticsSource] | Mapping[Any, StatisticsSource] = None,
    n_jobs: int | None = None,
    progress_bar: bool | None = None,
    **options: Any,
) -> Comparison:
    """
    Evaluate several policies on the same seeds or the same logs, and rank them.

    :param policies: A dict from names to anything that ``evaluate`` takes. In a list, a file is named by its path and any
        other policy by its index.
    :param env: As for ``evaluate``. With ``n_jobs``, it must be an id, or a function or env that can be pickled.
    :param data: In place of ``env``, logs as for ``evaluate``
    :param by: The figure to rank by: ``"episode_return"``, ``"episode_length"``, ``"value"``, ``"is_success"`` or one of
        ``metrics``. By default it is the episode return, or the discounted value if ``gamma`` is given or there is no episode
        return.
    :param lowest_first: Count a lower figure as better, as for a cost. By default the highest is the best.
    :param drop_losers: Run the policies in heats, and give the steps of those that fall behind to the others. It needs an env.
    :param gamma: The discount of ``value``; by default that of the models, which must then agree
    :param seed: The same seed gives the same result
    :param vec_normalize: As for ``evaluate``: one for all the policies, or a list or dict with one for each
    :param n_jobs: The number of processes, which does not change the result. Inside ``joblib.parallel_config`` that block's
        backend is used, Ray's for example.
    :param progress_bar: As for ``evaluate``
    :param options: Other arguments of ``evaluate``. ``n_steps`` and ``n_episodes`` are for each policy.
    :return: Each policy's evaluation, and their ranking. Print it for a table.
    """
    check_source(env, data)
    agents = _make_agents(policies, vec_normalize)
    if by is None and gamma is not None:
        by = VALUE
    gamma = choose_gamma(gamma, _shared_gamma(agents.values()) if gamma is None else None)
    deterministic = bool(options.pop("deterministic", False))
    settings = Settings(gamma, deterministic, choose_seed(seed), dict(options.pop("critic_kwargs", None) or {}), False)
    if env is None:
        if drop_losers:
            raise ValueError("drop_losers needs an env")
        by = find_figure(by or VALUE, [VALUE], "by")
        survey, settings = survey_logs(agents, data, replace(settings, progress_bar=progress_bar), options)
        job = partial(evaluate_offline, survey=survey, settings=replace(settings, progress_bar=False))
        return Comparison(_evaluate_each(job, agents, n_jobs, progress_bar), by, lowest_first=lowest_first)
    plan, by = _plan_for(by, options, is_repeatable=seed is not None)
    dropped: dict[Hashable, int] = {}
    if drop_losers:
        results, dropped = _Race(agents, env, plan, settings, by, lowest_first, n_jobs).run(progress_bar)
    else:
        results = _evaluate_each(partial(evaluate_online, env=env, plan=plan, settings=settings), agents, n_jobs, progress_bar)
    check_metrics(plan.metrics, results.values())
    return Comparison(results, _ranking_figure(by, results), dropped, lowest_first)


def _plan_for(by: str | None, options: dict[str, Any], is_repeatable: bool) -> tuple[Plan, str | None]:
    """The plan of each policy, and the figure that ``by`` names."""
    for name in FOR_DATA:
        if options.pop(name, None) is not None:
            raise ValueError(f"{name} goes with data; an env has its own")
    for name in options.keys() - parameters_of(make_plan).keys():
        raise TypeError(f"compare() got an unexpected keyword argument {name!r}")
    plan = replace(make_plan(**options), is_repeatable=is_repeatable)
    if by is None:
        return plan, None
    by = find_figure(by, figures_in_env(plan.metrics), "by")
    if by == METRIC + SUCCESS and SUCCESS not in plan.metrics:
        plan = replace(plan, metrics=(*plan.metrics, SUCCESS))
    return plan, by


def _evaluate_each(
    job: Callable[[Agent], Evaluation], agents: dict[Hashable, Agent], n_jobs: int | None, progress_bar: bool | None
) -> dict[Hashable, Evaluation]:
    results = {}
    with progress(progress_bar, "Evaluating", len(agents), "policy") as bar:
        for name, result in zip(agents, _in_parallel(job, agents, n_jobs), strict=True):
            results[name] = result
            bar.update()
    return results


def _in_parallel(
    job: Callable[[Agent], Evaluation], agents: dict[Hashable, Agent], n_jobs: int | None
) -> Iterator[Evaluation]:
    from joblib import Parallel, delayed

    try:
        parallel = Parallel(n_jobs, return_as="generator")
    except ValueError:  # Ray's backend, among others, returns only whole lists
        parallel = Parallel(n_jobs)
    return iter(parallel(delayed(_run_named)(job, name, agent) for name, agent in agents.items()))


def _run_named(job: Callable[[Agent], Evaluation], name: Hashable, agent: Agent) -> Evaluation:
    with naming_policy(name):
        return job(agent)


def _shared_gamma(agents: Iterable[Agent]) -> float | None:
    gammas = {agent.gamma for agent in agents if agent.gamma is not None}
    if len(gammas) > 1:
        raise ValueError(f"The models have different discounts, {sorted(gammas)}: pass gamma")
    return next(iter(gammas), None)


def _ranking_figure(by: str | None, results: Mapping[Hashable, Evaluation]) -> str:
    lacking = [name for name, result in results.items() if (by or EPISODE_RETURN) not in result.findings.estimates]
    if by is None:
        return VALUE if lacking else EPISODE_RETURN
    if lacking:
        raise ValueError(f"by names {by.removeprefix(METRIC)!r}, which the episodes of {lacking[0]!r} do not have")
    return by


class _Race:
    """Plays the rounds that ``race`` asks for, and keeps their steps."""

    def __init__(
        self,
        agents: dict[Hashable, Agent],
        env: EnvSource,
        plan: Plan,
        settings: Settings,
        by: str | None,
        lowest_first: bool,
        n_jobs: int | None,
    ) -> None:
        if plan.precision is not None or plan.exploration:
            raise ValueError("drop_losers shares out n_steps or n_episodes, so it cannot go with precision or exploration")
        self.names = list(agents)
        self.agents = list(agents.values())
        self.env = env
        self.plan = plan
        self.settings = settings
        self.figure = by or EPISODE_RETURN
        self.lowest_first = lowest_first
        self.n_jobs = n_jobs
        self.rounds: list[list[Evaluation]] = [[] for _ in agents]

    def run(self, progress_bar: bool | None) -> tuple[dict[Hashable, Evaluation], dict[Hashable, int]]:
        """The results, and the episodes of each policy that was dropped."""
        with progress(progress_bar, "Evaluating", N_ROUNDS + 1, "round") as bar:
            finalists = race(len(self.agents), self.plan.budget, partial(self._play, bar), self._score)
        results = {name: self._conclude(place) for place, name in enumerate(self.names)}
        losers = [name for place, name in enumerate(self.names) if place not in finalists]
        return results, {name: len(results[name].estimate.samples) for name in losers}

    def _play(self, bar: tqdm, places: list[int], n_episodes: int, index: int) -> list[Outcomes]:
        budget = Budget(n_episodes=n_episodes)
        plan = replace(self.plan, budget=budget, use_critic=False, max_bytes=MAX_KEPT // (N_ROUNDS + 1))
        settings = replace(self.settings, seed=derive(self.settings.seed, index))
        job = partial(evaluate_online, env=self.env, plan=plan, settings=settings)
        playing = {self.names[place]: self.agents[place] for place in places}
        for place, result in zip(places, _in_parallel(job, playing, self.n_jobs), strict=True):
            self.rounds[place].append(result)
        bar.update()
        return [self._runs(place)[-1].outcomes for place in places]

    def _runs(self, place: int) -> list[Episodes]:
        return [result.episodes for result in self.rounds[place] if result.episodes is not None]

    def _score(self, outcomes: Outcomes) -> Estimate:
        if self.figure not in outcomes.totals:
            raise ValueError('Some episodes do not end, so drop_losers needs by="value"')
        mean = outcomes.mean(self.figure)
        return Estimate(-mean.samples, keys=mean.keys) if self.lowest_first else mean

    def _conclude(self, place: int) -> Evaluation:
        episodes = Episodes.join(self._runs(place))
        actor = self.rounds[place][0].actor
        self.rounds[place] = []
        findings = replace(monte_carlo(episodes, actor, self.settings), notes=self.agents[place].notes)
        return conclude(episodes, findings, actor, self.settings)


def _make_agents(policies: object, vec_normalize: object) -> dict[Hashable, Agent]:
    """Load every file here, so that mistakes show at once and workers need no shared disk."""
    if isinstance(policies, str) or not isinstance(policies, Iterable):
        raise ValueError(f"policies must be a list or a dict, got {type(policies).__name__}")
    named = policies if isinstance(policies, Mapping) else _name(list(policies))
    if not named:
        raise ValueError("policies is empty")
    if isinstance(vec_normalize, list | tuple) and len(vec_normalize) == len(named):
        vec_normalize = dict(zip(named, vec_normalize, strict=True))
    elif not isinstance(vec_normalize, list | tuple | Mapping):
        vec_normalize = dict.fromkeys(named, vec_normalize)
    if not isinstance(vec_normalize, Mapping) or vec_normalize.keys() != named.keys():
        raise ValueError(f"vec_normalize must be one for all the policies, or one for each of the {len(named)}")
    agents = {}
    for name, policy in named.items():
        with naming_policy(name):
            agents[name] = make_agent(policy, vec_normalize[name])
    return agents


def _name(policies: list[PolicySource]) -> dict[Hashable, PolicySource]:
    named: dict[Hashable, PolicySource] = {
        os.fspath(policy) if isinstance(policy, str | os.PathLike) else place: policy for place, policy in enumerate(policies)
    }
    if len(named) < len(policies):
        raise ValueError("policies lists the same file twice")
    return named
