"""Evaluating a policy from the logs of another."""

from dataclasses import replace

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.data.logs import Logs
from sb3_neural_td.evaluation.corrected import corrected_critic
from sb3_neural_td.evaluation.estimator import Estimator, Settings
from sb3_neural_td.evaluation.logged import Logged, make_actor, prepare
from sb3_neural_td.evaluation.result import Evaluation


def evaluate_offline(
    agent: Agent, logs: Logs, starts: object, settings: Settings, estimator: Estimator[Logged] = corrected_critic
) -> Evaluation:
    with seeded(settings.seed, agent.policy):
        actor = make_actor(agent, logs, settings.deterministic)
    with actor.borrowed(settings.seed):
        logged = prepare(logs, starts, actor)
        findings = estimator(logged, actor, settings)
    return Evaluation(replace(findings, notes=agent.notes + logs.notes + findings.notes), logged.data, actor, settings)
