"""Evaluate one policy."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_neural_td.acting.opening import EnvSource
from sb3_neural_td.core.options import checked, count
from sb3_neural_td.data.table_files import is_table_file
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.evaluation.episodes import Budget
from sb3_neural_td.evaluation.estimator import Settings, figures_in_env, find_figure
from sb3_neural_td.evaluation.loading import PolicySource, StatisticsSource, make_agent
from sb3_neural_td.evaluation.offline import evaluate_offline, survey_logs
from sb3_neural_td.evaluation.online import MAX_KEPT_FOR_CRITIC, Plan, check_metrics, evaluate_online
from sb3_neural_td.evaluation.precision import Targets
from sb3_neural_td.evaluation.result import Evaluation

DEFAULT_GAMMA = 0.99
DEFAULT_STEPS = 50_000
#: The most steps that are spent on a precision, unless the user sets a budget
PRECISION_STEPS = 5_000_000


def evaluate(
    policy: PolicySource,
    env: EnvSource | None = None,
    gamma: float | None = None,
    n_steps: int | None = None,
    deterministic: bool = False,
    seed: int | None = None,
    *,
    n_episodes: int | None = None,
    precision: float | Mapping[str, float] | None = None,
    metrics: Iterable[str] = (),
    n_envs: int | None = None,
    use_critic: bool | None = None,
    exploration: float = 0.0,
    data: object = None,
    horizon: int | None = None,
    vec_normalize: StatisticsSource = None,
    starts: object = None,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    critic_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool | None = None,
) -> Evaluation:
    """
    Estimate a policy's episode return, discounted value and other figures, each with a 95% interval.

    Give either ``env``, in which the policy is run, or ``data``, the logged steps of any policy. The model, its
    ``VecNormalize`` statistics and the global random state are left as they were.

    :param policy: An SB3, contrib or SBX model, the path of its zip, anything with their ``predict``, or a function from one
        observation to one action. In an env it may keep state. Loading a zip or a pickle file can run code.
    :param env: An id or a function that makes an env, which are the fastest because many copies run at once. A Gymnasium env,
        a Gymnasium vector env or an SB3 ``VecEnv`` is used as it is, and is reset.
    :param gamma: The discount of ``value``, from 0 to 1; by default the model's, or else 0.99
    :param n_steps: About how many env steps to run; 50,000 if nothing else is asked for. Every episode is finished.
    :param deterministic: Passed to ``predict``. Unlike in ``evaluate_policy``, the policy draws its actions by default.
    :param seed: The same seed gives the same result. It seeds the env, the policy's draws and the critic.
    :param n_episodes: How many episodes to run
    :param precision: Run until the episode return's interval has this half-width, in reward units. A dict gives a half-width
        for each figure that it names. ``n_steps`` and ``n_episodes`` are then upper limits.
    :param metrics: Keys of ``info`` to sum over each episode
    :param n_envs: The most copies to make from an id or a function; 64 by default
    :param use_critic: Whether to fit a critic that narrows the intervals. By default one is fitted under a budget of steps.
        With ``n_episodes`` or ``precision`` it is fitted only where steps seem costly, and never with both ``n_episodes``
        and a ``seed``.
    :param exploration: In half of ``n_steps``, take a random action with this probability, so that ``q`` is learned for
        actions that the policy avoids. The figures come from the other half.
    :param data: ``Transitions``, a ``ReplayBuffer``, a table with the usual names of columns (as in D4RL and d3rlpy), the file
        of one of these, or a Minari dataset
    :param horizon: With ``data``, the time limit in steps. By default there is none.
    :param vec_normalize: The ``VecNormalize`` of training or its file, where it cannot be found. False says that the policy
        reads raw observations.
    :param starts: With ``data``, the raw first observations to average over, shape ``(n, *observation_space.shape)``. By
        default they are those of the logged episodes.
    :param observation_space: With ``data``, the space of one observation. By default it is that of the data or of the policy,
        or else it is read from the arrays.
    :param action_space: With ``data``, the space of one action, which is found in the same way
    :param critic_kwargs: Options of ``NeuralTDCritic``
    :param progress_bar: Whether to show progress. By default it is shown on a terminal, once a stage has lasted three seconds.
    :return: The figures in the env's raw units. Print the result for a summary.
    """
    check_source(env, data)
    agent = make_agent(policy, vec_normalize)
    gamma = choose_gamma(gamma, agent.gamma)
    settings = Settings(gamma, bool(deterministic), choose_seed(seed), dict(critic_kwargs or {}), progress_bar)
    plan = make_plan(n_steps, n_episodes, precision, metrics, n_envs, use_critic, exploration)
    for_data = {"horizon": horizon, "starts": starts, "observation_space": observation_space, "action_space": action_space}
    if env is None:
        for_env = {"n_episodes": n_episodes, "precision": precision, "metrics": plan.metrics, "n_envs": n_envs}
        survey, settings = survey_logs({None: agent}, data, settings, {**for_data, **for_env, "exploration": exploration})
        return evaluate_offline(agent, survey, settings)
    if any(value is not None for value in for_data.values()):
        raise ValueError("horizon, starts, observation_space and action_space go with data; an env has its own")
    result = evaluate_online(agent, env, replace(plan, is_repeatable=seed is not None), settings)
    check_metrics(plan.metrics, [result])
    return result


def make_plan(
    n_steps: int | None = None,
    n_episodes: int | None = None,
    precision: float | Mapping[str, float] | None = None,
    metrics: Iterable[str] = (),
    n_envs: int | None = None,
    use_critic: bool | None = None,
    exploration: float = 0.0,
) -> Plan:
    """Check the arguments of ``evaluate`` that hold with an env."""
    steps_are_scarce = n_episodes is None and precision is None
    if n_steps is None and n_episodes is None:
        n_steps = DEFAULT_STEPS if precision is None else PRECISION_STEPS
    budget = Budget(
        math.inf if n_steps is None else count("n_steps", n_steps),
        math.inf if n_episodes is None else count("n_episodes", n_episodes),
    )
    names = (metrics,) if isinstance(metrics, str) else tuple(metrics or ())
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"metrics must be a list of keys of info, got {metrics!r}")
    exploration = checked("exploration", exploration, (Real, 0, 1))
    if exploration and not steps_are_scarce:
        raise ValueError("exploration takes half of n_steps, so it cannot go with n_episodes or precision")
    if use_critic is None and steps_are_scarce:
        use_critic = True
    plan = Plan(budget, _check_precision(precision, names), tuple(dict.fromkeys(names)), exploration, n_envs, use_critic)
    return replace(plan, max_bytes=MAX_KEPT_FOR_CRITIC) if use_critic else plan


def _check_precision(precision: float | Mapping[str, float] | None, metrics: Iterable[str]) -> Targets | None:
    if precision is None:
        return None
    targets: Targets = dict(precision.items()) if isinstance(precision, Mapping) else {None: precision}
    if not targets:
        raise ValueError("precision names no figure")
    for name in filter(None, targets):
        find_figure(name, figures_in_env(metrics), "precision")
    return {name: checked("precision", width, (Real, 1e-30, 1e30)) for name, width in targets.items()}


def check_source(env: object, data: object) -> None:
    if (env is None) == (data is None):
        raise ValueError("Give either env or data" + ("" if env is None else ", not both"))
    if _is_data(env):
        given = repr(env) if isinstance(env, str) else type(env).__name__
        raise ValueError(f"The second argument is the env, but it is logged data ({given}): pass it as data=")


def _is_data(source: object) -> bool:
    if isinstance(source, str):
        return is_table_file(Path(source)) or source.endswith(".pkl")
    return isinstance(source, Transitions | ReplayBuffer | Mapping | os.PathLike) or hasattr(type(source), "iloc")


def choose_gamma(given: float | None, own: float | None) -> float:
    if isinstance(given, Integral) and given > 1:  # evaluate_policy takes its number of episodes in this place
        raise ValueError(f"gamma must be a number from 0 to 1, got {given}. For {given} episodes, pass n_episodes={given}.")
    return checked("gamma", next(gamma for gamma in (given, own, DEFAULT_GAMMA) if gamma is not None))


def choose_seed(seed: int | None) -> int:
    """There is always one, so that the policy's draws never use up the global generators."""
    return int(np.random.default_rng().integers(2**31)) if seed is None else checked("seed", seed)
