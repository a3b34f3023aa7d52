"""Evaluating policies from the logs of another."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.core.options import count
from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.evaluation import reasons
from sb3_neural_td.evaluation.combined import model_and_critic
from sb3_neural_td.evaluation.corrected import corrected_critic
from sb3_neural_td.evaluation.empirical import Counts, Walk
from sb3_neural_td.evaluation.estimator import VALUE, Findings, Settings
from sb3_neural_td.evaluation.loading import naming_policy
from sb3_neural_td.evaluation.logged import Logged, make_actor, prepare, with_spaces
from sb3_neural_td.evaluation.result import Evaluation
from sb3_neural_td.evaluation.survey import Survey, World, outline, with_world

SPACES = ("observation_space", "action_space")
#: The arguments of ``evaluate`` that hold only with logs, that hold only with an env, and that logs have no use for
FOR_DATA = ("horizon", "starts", *SPACES)
FOR_ENV = ("n_episodes", "precision", "metrics", "n_envs", "exploration")
UNUSED = ("n_steps", "use_critic")
#: In a table, the interval is withheld below this coverage, or above this chance of an action that the logger avoids
MIN_COVERAGE = 0.9
MOST_AVOIDED = 1e-4
NO_VARIATION = "The logs show no variation in the outcome. The interval cannot show what never happened in them."


def survey_logs(
    named: Mapping[Hashable, Agent], data: object, settings: Settings, options: Mapping[str, object]
) -> tuple[Survey, Settings]:
    """
    Do the work that the policies share. The settings come back with the horizon.

    :param options: Arguments of ``evaluate``
    """
    for name, value in options.items():
        if name not in (*FOR_DATA, *FOR_ENV, *UNUSED):
            raise TypeError(f"evaluate() got an unexpected keyword argument {name!r}")
        if name in FOR_ENV and value:
            raise ValueError(f"{name} needs an env")
    if options.get("horizon") is not None:
        settings = replace(settings, horizon=count("horizon", options["horizon"]))
    agents = list(named.values())
    given = {name: options[name] for name in SPACES if options.get(name) is not None}
    logs = with_spaces(replace(read_logs(data), **given), agents, settings)  # type: ignore[arg-type]
    if settings.gamma == 1 and settings.horizon is None and not logs.transitions.terminated.any():
        raise ValueError(reasons.NEVER_ENDS)
    survey = outline(logs, options.get("starts"))
    for policy_name, agent in named.items():
        with naming_policy(policy_name):
            agent.check_raw_units(survey.data)
    settings.can_make_critic(_actor(agents[0], survey, settings))  # a wrong option should not wait for the model
    return with_world(survey, settings), settings


def _actor(agent: Agent, survey: Survey, settings: Settings) -> BatchPolicy:
    return make_actor(agent, survey.logs.observation_space, survey.logs.action_space, settings.deterministic)


def evaluate_offline(agent: Agent, survey: Survey, settings: Settings) -> Evaluation:
    actor = _actor(agent, survey, settings)
    with actor.borrowed(settings.seed):
        logged = prepare(survey, actor)
        if isinstance(survey.world, Counts):
            findings = _in_table(logged, survey.world, actor, settings)
        elif isinstance(survey.world, World):
            findings = model_and_critic(logged, survey.world, actor, settings)
        else:
            findings = corrected_critic(logged, actor, settings)
    hidden = [reasons.hidden_state(survey.hidden_share)] if survey.has_hidden_state else []
    doubts = (*survey.logs.doubts, *hidden, *findings.doubts)
    notes = (*agent.notes, *survey.logs.notes)
    estimate = findings.estimates[VALUE]
    if not doubts and estimate.standard_error <= 1e-9 * (1 + abs(estimate.value)):
        notes += (NO_VARIATION,)
    return Evaluation(replace(findings, doubts=doubts, notes=notes), logged.data, actor, settings)


def _in_table(logged: Logged, table: Counts, actor: BatchPolicy, settings: Settings) -> Findings:
    """A pair that the logs lack by chance is taken to be worth something within the range of the others."""
    found = Walk(table, actor, logged.is_random, settings.gamma).solve(settings.horizon)
    value = float(found.start_values.mean())
    coverage = float(np.clip(1 - found.missing, 0, 1))
    estimate = logged.estimate(value, found.start_values, found.terms, found.draw_variance, found.missing * found.value_range)
    doubts = reasons.poor_coverage(coverage, MIN_COVERAGE) + reasons.few_episodes(found.n_effective)
    if found.avoided > MOST_AVOIDED:
        doubts.append(reasons.avoided_actions(found.avoided))
    return Findings({VALUE: estimate}, tuple(doubts[:1]), coverage=coverage, opinions={"model": value})
