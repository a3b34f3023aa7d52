"""Evaluation during training."""

import pickle
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.opening import EnvSource
from sb3_neural_td.acting.seeding import derive
from sb3_neural_td.core.options import count
from sb3_neural_td.evaluation.estimator import EPISODE_LENGTH, EPISODE_RETURN, METRIC, SUCCESS, VALUE, Settings
from sb3_neural_td.evaluation.loading import statistics_file
from sb3_neural_td.evaluation.online import evaluate_online
from sb3_neural_td.evaluation.result import Evaluation
from sb3_neural_td.evaluation.single import choose_gamma, choose_seed, make_plan
from sb3_neural_td.evaluation.statistics import Estimate, difference_interval
from sb3_neural_td.evaluation.summary import label
from sb3_neural_td.storage.files import atomic_write

#: The fewest episodes of a trial, unless the user sets their number
TRIAL_EPISODES = 20
#: The logger's key of each figure. The first three are ``EvalCallback``'s.
LOGGED = {EPISODE_RETURN: "mean_reward", EPISODE_LENGTH: "mean_ep_length", METRIC + SUCCESS: "success_rate", VALUE: "value"}
#: What a seed is derived for
EVALUATIONS, TRIALS = range(2)


class NeuralTDEvalCallback(EvalCallback):
    """
    SB3's ``EvalCallback`` with 95% intervals. It replaces the best model only on evidence, and does not disturb training.

    A model whose mean return beats ``best_mean_reward`` gets a trial, on the seeds on which the best model had its own. It
    becomes the best if the 95% interval of the difference between their returns lies above zero.

    :param eval_env: Any env that ``evaluate`` takes, an id included. It needs no ``VecNormalize``, because the model's
        statistics are used.
    :param callback_on_new_best: Called when a model becomes the best
    :param callback_after_eval: Called after each evaluation
    :param n_eval_episodes: The episodes of each evaluation
    :param eval_freq: Evaluate at every so many calls of the callback. One call is one step of all the training envs.
    :param log_path: The folder for ``evaluations.npz``. Beside SB3's arrays it holds ``intervals``, shape ``(evaluations,
        2)``, in raw reward units.
    :param best_model_save_path: The folder for ``best_model.zip`` and, under ``VecNormalize``, ``best_model_vecnormalize.pkl``
    :param deterministic: Passed to ``predict``
    :param render: Whether to render the env during each evaluation
    :param verbose: 1 prints each evaluation, and 0 prints nothing
    :param warn: Whether to warn of an eval env object that has no ``Monitor``
    :param n_trial_episodes: The episodes of a trial; by default 20, or ``n_eval_episodes`` if that is more
    :param metrics: Keys of ``info`` to sum over each episode and log
    :param seed: Seeds the episodes; by default it is the model's seed
    """

    def __init__(
        self,
        eval_env: EnvSource,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10000,
        log_path: str | None = None,
        best_model_save_path: str | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        *,
        n_trial_episodes: int | None = None,
        metrics: Iterable[str] = (),
        seed: int | None = None,
    ) -> None:
        children = (callback_on_new_best, callback_after_eval)
        schedule = (count("n_eval_episodes", n_eval_episodes), eval_freq)
        no_env = DummyVecEnv.__new__(DummyVecEnv)  # the stock class would wrap an id as if it were an env
        super().__init__(no_env, *children, *schedule, log_path, best_model_save_path, deterministic, render, verbose, warn)
        self.eval_env = DummyVecEnv([lambda: eval_env]) if isinstance(eval_env, gym.Env) else eval_env  # type: ignore[assignment]
        if n_trial_episodes is None:
            n_trial_episodes = max(TRIAL_EPISODES, self.n_eval_episodes)
        self.n_trial_episodes = count("n_trial_episodes", n_trial_episodes)
        if self.n_trial_episodes < 2:
            raise ValueError(f"n_trial_episodes must be 2 or more, got {n_trial_episodes}")
        self.metrics = make_plan(metrics=metrics).metrics
        self.seed = None if seed is None else choose_seed(seed)
        #: The latest evaluation
        self.last_result: Evaluation | None = None
        self._best: Estimate | None = None
        self._intervals: list[tuple[float, float]] = []

    def _init_callback(self) -> None:
        if self.seed is None:
            self.seed = choose_seed(self.model.seed)
        if self.best_model_save_path is not None:
            Path(self.best_model_save_path).mkdir(parents=True, exist_ok=True)
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)
        if self.warn and isinstance(self.eval_env, VecEnv) and not _is_monitored(self.eval_env):
            warnings.warn("The eval env has no Monitor, so wrappers that change rewards change the figures too", stacklevel=2)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        self.last_result = None  # its steps are freed before the next are recorded
        self.last_result = self._evaluate(self.n_eval_episodes, (EVALUATIONS, self.num_timesteps), self.render)
        self.last_mean_reward = self.last_result.measure(EPISODE_RETURN).value
        self._save_history(self.last_result)
        self._log(self.last_result)
        goes_on = True
        if self.last_mean_reward > self.best_mean_reward and self._wins_trial():
            goes_on = self._on_new_best()
        return goes_on and self._on_event()

    def _evaluate(self, n_episodes: int, purpose: tuple[int, ...], render: bool = False) -> Evaluation:
        # The model's env shows what it sees now, whatever an earlier run has left in the model.
        agent = replace(Agent.of(self.model), needs_statistics=False)
        seed = derive(choose_seed(self.seed), *purpose)
        settings = Settings(choose_gamma(None, agent.gamma), self.deterministic, seed, progress_bar=False)
        plan = replace(make_plan(n_episodes=n_episodes, metrics=self.metrics, use_critic=False), renders=render)
        result = evaluate_online(agent, self.eval_env, plan, settings)
        if result.episode_return is None:
            raise ValueError("The eval env's episodes do not end: wrap it in TimeLimit")
        return result

    def _wins_trial(self) -> bool:
        trial = self._evaluate(self.n_trial_episodes, (TRIALS,)).findings.estimates[EPISODE_RETURN]
        if self._best is not None and self._best.value == self.best_mean_reward:
            wins = difference_interval(trial, self._best)[0] > 0
        else:  # there is no best model yet, or the user has set the mark
            wins = trial.value > self.best_mean_reward
        if wins:
            self._best = trial
            self.best_mean_reward = trial.value
        return wins

    def _on_new_best(self) -> bool:
        if self.verbose >= 1:
            print("New best mean reward!")
        if self.best_model_save_path is not None:
            path = Path(self.best_model_save_path, "best_model.zip")
            self.model.save(path)
            normalizer = self.model.get_vec_normalize_env()
            if normalizer is None:
                statistics_file(path).unlink(missing_ok=True)  # an earlier run's would be taken for this model's
            else:
                with atomic_write(statistics_file(path)) as file:
                    pickle.dump(normalizer, file)
        return self.callback_on_new_best is None or self.callback_on_new_best.on_step()

    def _log(self, result: Evaluation) -> None:
        if self.verbose >= 1:
            print(f"Eval num_timesteps={self.num_timesteps}")
        for figure in result.findings.estimates:
            measurement = result.measure(figure)
            key = f"eval/{LOGGED.get(figure, figure)}"
            self.logger.record(key, measurement.value)
            if measurement.interval is not None:
                self.logger.record(f"{key}_low", measurement.interval[0])
                self.logger.record(f"{key}_high", measurement.interval[1])
            if self.verbose >= 1:
                print(f"{label(figure)}: {measurement}")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _save_history(self, result: Evaluation) -> None:
        """``EvalCallback``'s evaluations.npz, with the interval of each mean return beside its arrays."""
        assert result.episodes is not None
        totals = result.episodes.outcomes.totals
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(totals[EPISODE_RETURN].tolist())
        self.evaluations_length.append(totals[EPISODE_LENGTH].astype(int).tolist())
        self._intervals.append(result.measure(EPISODE_RETURN).interval or (-np.inf, np.inf))
        if METRIC + SUCCESS in totals:
            self.evaluations_successes.append(totals[METRIC + SUCCESS].astype(bool).tolist())
        if self.log_path is None:
            return
        arrays = {"results": self.evaluations_results, "ep_lengths": self.evaluations_length, "intervals": self._intervals}
        if self.evaluations_successes:
            arrays["successes"] = self.evaluations_successes
        with atomic_write(f"{self.log_path}.npz") as file:
            np.savez(file, timesteps=self.evaluations_timesteps, **arrays)  # type: ignore[arg-type]


def _is_monitored(env: VecEnv) -> bool:
    return is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]
