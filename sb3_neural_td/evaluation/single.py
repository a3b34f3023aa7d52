"""Evaluate one policy."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.normalization import find_normalizer
from sb3_neural_td.core.options import checked, count
from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.evaluation.agent import Agent, acting
from sb3_neural_td.evaluation.offline import evaluate_offline
from sb3_neural_td.evaluation.online import evaluate_online
from sb3_neural_td.evaluation.result import Evaluation, Settings

DEFAULT_GAMMA = 0.99
NO_STATISTICS = (
    "The model was trained under VecNormalize, but was given raw observations here. "
    "Unless that had norm_obs=False, this value is wrong: pass the statistics as vec_normalize."
)


def evaluate(
    policy: Any,
    env: Any = None,
    gamma: float | None = None,
    n_steps: int = 50_000,
    deterministic: bool = False,
    seed: int | None = None,
    *,
    data: Any = None,
    exploration: float = 0.0,
    vec_normalize: Any = None,
    starts: Any = None,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    critic_kwargs: dict[str, Any] | None = None,
    progress_bar: bool | None = None,
) -> Evaluation:
    """
    Estimate a policy's expected discounted return, with a 95% interval, and its value functions.

    The model, its ``VecNormalize`` statistics and the global random state are left as they were.

    :param policy: An SB3 or contrib model, the path of its zip, anything with their ``predict``, or a function of one
        observation. Loading a zip or a pickle file can run code.
    :param env: An id (the fastest), a Gymnasium env or vector env, or an SB3 ``VecEnv``
    :param gamma: By default the model's, else 0.99
    :param n_steps: About how many steps to run in ``env``. Every episode that is started is finished.
    :param deterministic: Passed to ``predict``
    :param data: In place of ``env``: ``Transitions`` or their file, a ``ReplayBuffer`` or its file, or a Minari dataset
    :param exploration: Spend half of the steps taking a random action with this probability, so that ``q`` is learned for
        actions that the policy avoids. The value comes from the other half.
    :param vec_normalize: The ``VecNormalize`` of training, or its file, if neither the env nor the model has it
    :param starts: With ``data``: the first observations to average over, by default those of the logged episodes
    :param observation_space: With ``data``, if neither it nor the policy has spaces and the arrays do not make them plain
    :param action_space: Likewise
    :param critic_kwargs: Options of ``NeuralTDCritic``
    :param progress_bar: By default, shown for a stage that lasts more than a few seconds
    """
    check_source(env, data)
    agent = policy if isinstance(policy, Agent) else Agent(policy, vec_normalize)
    gamma = checked("gamma", next(value for value in (gamma, agent.gamma, DEFAULT_GAMMA) if value is not None))
    settings = Settings(gamma, bool(deterministic), choose_seed(seed), dict(critic_kwargs or {}), progress_bar)
    exploration = checked("exploration", exploration, (Real, 0, 1))
    given = {"observation_space": observation_space, "action_space": action_space}
    given = {name: space for name, space in given.items() if space is not None}
    if data is None and (given or starts is not None):
        raise ValueError("starts, observation_space and action_space go with data; an env has its own")
    if data is not None and exploration:
        raise ValueError("exploration needs an env")
    with acting(agent.policy, settings.seed):
        if data is None:
            result = evaluate_online(agent, env, count("n_steps", n_steps), exploration, settings)
        else:
            result = evaluate_offline(agent, replace(read_logs(data), **given), starts, settings)  # type: ignore[arg-type]
    wrapper = find_normalizer(env)
    if agent.lacks_statistics and (wrapper is None or wrapper.ret_rms.count < 1):  # a fresh wrapper has none either
        return replace(result, notes=(NO_STATISTICS, *result.notes))
    return result


def check_source(env: Any, data: Any) -> None:
    if (env is None) == (data is None):
        raise ValueError("Give either env or data" + ("" if env is None else ", not both"))


def choose_seed(seed: int | None) -> int:
    """There is always one, so that the policy's draws never use up the global generators."""
    return int(np.random.default_rng().integers(2**31)) if seed is None else checked("seed", seed)
