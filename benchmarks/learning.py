"""Train an agent, cache its learning curve, and compare sets of curves."""

import argparse
import hashlib
import importlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
import yaml
from matplotlib.figure import Figure
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import cache

DOCS = Path(__file__).parents[1] / "docs"
N_BINS = 50
#: A one-env run's deterministic policy is tested at this interval, on so many episodes
TEST_EVERY = 100_000
TEST_EPISODES = 10
COLORS = {"stock": "0.45", "control": "tab:blue", "Neural TD": "tab:orange"}
STOCK, OURS = "stable_baselines3", "sb3_neural_td"


@dataclass(frozen=True)
class Run:
    """
    One agent on one task.

    :param library: The module that ``algorithm`` is imported from
    :param kwargs: The algorithm's arguments. As in RL Zoo, "lin_X" is a linear schedule and ``noise_std`` is action noise.
    """

    library: str
    algorithm: str
    env_id: str
    steps: int
    n_envs: int = 1
    normalize: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)

    def build(self, seed: int) -> BaseAlgorithm:
        kwargs = {"policy": "MlpPolicy", "device": "cpu"} | json.loads(json.dumps(self.kwargs))
        # With SB3's render mode the lander simulates its exhaust, which is decoration and takes most of the time.
        env_kwargs = {"render_mode": None} if self.env_id.startswith("LunarLander") else {}
        env: Any = make_vec_env(self.env_id, self.n_envs, seed=seed, env_kwargs=env_kwargs)
        if self.normalize:
            env = VecNormalize(env, gamma=kwargs.get("gamma", 0.99))
        for name, value in kwargs.items():
            if str(value).startswith("lin_"):
                kwargs[name] = LinearSchedule(float(value[4:]), 0.0, 1.0)
        if "noise_std" in kwargs:
            zero = np.zeros(env.action_space.shape)
            kwargs["action_noise"] = NormalActionNoise(zero, zero + kwargs.pop("noise_std"))
        return getattr(importlib.import_module(self.library), self.algorithm)(env=env, seed=seed, **kwargs)

    def train(self, seed: int) -> dict[str, Any]:
        """
        Return the sum and the count of the returns of the episodes that end in each fiftieth of the run.

        Also the CPU seconds of training, and the deterministic policy's return after every ``TEST_EVERY`` steps.
        """
        th.set_num_threads(1)
        model = self.build(seed)
        episodes = Episodes(self.env_id if not self.normalize else None)
        # Two savings that leave the maths alone. ``seconds_per_step`` has neither.
        th.distributions.Distribution.set_default_validate_args(False)
        for module in model.policy.modules():
            if isinstance(optimizer := getattr(module, "optimizer", None), th.optim.Adam):
                optimizer.param_groups[0]["fused"] = True
        start = time.process_time()
        model.learn(self.steps, callback=episodes)
        seconds = time.process_time() - start - episodes.test_seconds
        th.distributions.Distribution.set_default_validate_args(True)
        bins = np.linspace(0, self.steps, N_BINS + 1)
        return {
            "sum": np.histogram(episodes.ends, bins, weights=episodes.returns)[0].round(1).tolist(),
            "count": np.histogram(episodes.ends, bins)[0].tolist(),
            "seconds": round(seconds, 1),
            "tests": episodes.tests,
        }

    def stored_as(self, name: str) -> cache.Cache:
        has_images = self.kwargs.get("policy") == "CnnPolicy"
        made_by = cache.fingerprint(self.algorithm, has_images=has_images) if self.library == OURS else None
        return cache.Cache(cache.FOLDER / self.library / f"{name}.json", repr(self), made_by)

    def result(self, seed: int) -> dict[str, Any]:
        """What ``train`` gives, from the cache if it is there and was made by today's code."""
        digest = hashlib.sha1(repr(self).encode()).hexdigest()[:6]
        stored = self.stored_as(f"{self.algorithm}-{self.env_id.split(':')[-1]}-{digest}")
        result = stored.get(seed)
        if result is None:
            result = self.train(seed)
            stored.put(seed, result)
        return result

    def curves(self, seeds: range) -> Curves:
        return Curves.of([self.result(seed) for seed in seeds])

    def seconds_per_step(self, steps: int, warm_up: int) -> float:
        """CPU time of ``steps`` steps that follow ``warm_up`` untimed ones."""
        th.set_num_threads(1)
        model = self.build(seed=0).learn(warm_up)
        first, start = model.num_timesteps, time.process_time()
        model.learn(steps, reset_num_timesteps=False)
        return (time.process_time() - start) / (model.num_timesteps - first)


class Episodes(BaseCallback):
    """Keep the raw return and the last step of each training episode, and test the policy on the env ``test_id``."""

    def __init__(self, test_id: str | None) -> None:
        super().__init__()
        self.test_id = test_id
        self.tests: list[float] = []
        self.test_seconds = 0.0
        self.ends: list[int] = []
        self.returns: list[float] = []

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.ends.append(self.num_timesteps)
                self.returns.append(info["episode"]["r"])
        if self.test_id and self.model.n_envs == 1 and self.num_timesteps % TEST_EVERY == 0:
            start = time.process_time()
            env = make_vec_env(self.test_id, TEST_EPISODES, seed=self.num_timesteps)
            self.tests.append(round(float(evaluate_policy(self.model, env, TEST_EPISODES)[0]), 1))
            self.test_seconds += time.process_time() - start
        return True


@dataclass(frozen=True)
class Curves:
    """Sums and counts of episode returns, each of shape (seeds, bins)."""

    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, results: list[dict[str, Any]]) -> Curves:
        """From the result of each seed."""
        return cls(*(np.array([result[key] for result in results]) for key in ("sum", "count")))

    def per_seed(self) -> np.ndarray:
        """Mean return in each bin, interpolated where no episode ended."""
        bins = np.arange(self.sums.shape[1])
        pairs = zip(self.sums, self.counts, strict=True)
        return np.array([np.interp(bins, bins[n > 0], total[n > 0] / n[n > 0]) for total, n in pairs])

    def final(self) -> float:
        """Mean training return over the last fifth of the run."""
        last = np.s_[:, -self.sums.shape[1] // 5 :]
        return float(np.mean(self.sums[last].sum(1) / self.counts[last].sum(1)))

    def resample(self, rng: np.random.Generator) -> Curves:
        seeds = rng.integers(len(self.sums), size=len(self.sums))
        return Curves(self.sums[seeds], self.counts[seeds])


def speed_up(baseline: Curves, ours: Curves) -> float:
    """The baseline's steps over ours to get 90% of the way from its first return to its final one; 0 if ours never does."""
    first = baseline.per_seed().mean(0)[0]
    level = first + 0.9 * (baseline.final() - first)

    def steps(curves: Curves) -> float:
        smooth = np.convolve(np.pad(curves.per_seed().mean(0), 1, mode="edge"), np.ones(3) / 3, "valid")
        reached = np.flatnonzero(smooth >= level)
        return reached[0] + 1.0 if len(reached) else np.inf

    return min(steps(baseline), N_BINS) / steps(ours)


def learns(curves: Curves) -> bool:
    """Whether the gain from the first return to the final one is clear of the curve's noise, and a quarter of the first."""
    mean = curves.per_seed().mean(0)
    return curves.final() - mean[0] > max(4 * np.diff(mean).std(), 0.25 * abs(mean[0]))


def interval(statistic: Callable[..., float], *sets: Curves) -> tuple[float, float]:
    """A 95% percentile bootstrap interval over seeds."""
    rng = np.random.default_rng(0)
    draws = [statistic(*(curves.resample(rng) for curves in sets)) for _ in range(1000)]
    return tuple(np.percentile(draws, [2.5, 97.5]))


def final_cell(curves: Curves) -> str:
    digits = 0 if np.abs(curves.per_seed()).max() > 10 else 2
    if len(curves.sums) == 1:
        return f"{curves.final():.{digits}f}"
    return "{:.{d}f} [{:.{d}f}, {:.{d}f}]".format(curves.final(), *interval(Curves.final, curves), d=digits)


def speed_up_cell(baseline: Curves, ours: Curves) -> str:
    if not learns(baseline):
        return "baseline does not learn"
    if len(ours.sums) == 1:
        return f"{speed_up(baseline, ours):.1f}"
    return "{:.1f} [{:.1f}, {:.1f}]".format(speed_up(baseline, ours), *interval(speed_up, baseline, ours))


def median_speed_up(pairs: list[tuple[Curves, Curves]]) -> float:
    """Over the tasks where the baseline learns."""
    return float(np.median([speed_up(baseline, ours) for baseline, ours in pairs if learns(baseline)]))


def time_ratio(ours: Run, stock: Run, steps: int, warm_up: int) -> str:
    mine, theirs = (1e6 * run.seconds_per_step(steps, warm_up) for run in (ours, stock))
    return f"| {ours.algorithm} | {ours.env_id.split(':')[-1]} | {theirs:.0f} | {mine:.0f} | {mine / theirs:.2f} |"


def table(*header: str) -> None:
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def zoo_run(algorithm: str, env_id: str) -> Run:
    """A stock algorithm with RL Zoo's tuned settings for a task."""
    settings = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algorithm.lower()}.yml").read_text())[env_id]
    if "policy_kwargs" in settings:
        settings["policy_kwargs"] = eval(settings["policy_kwargs"], {"dict": dict})
    steps, n_envs, normalize = int(settings.pop("n_timesteps")), settings.pop("n_envs", 1), settings.pop("normalize", False)
    return Run(STOCK, algorithm, env_id, steps, n_envs, normalize, settings)


def plot(panels: dict[str, tuple[int, dict[str, Curves]]], path: Path, columns: int = 3) -> None:
    """One panel a task: the mean over seeds, and a 95% bootstrap band."""
    figure = Figure(figsize=(3.4 * columns, 2.5 * -(-len(panels) // columns)), layout="constrained")
    rng = np.random.default_rng(0)
    for i, (title, (steps, lines)) in enumerate(panels.items()):
        axes = figure.add_subplot(-(-len(panels) // columns), columns, i + 1, title=title, xlabel="thousands of steps")
        x = (np.arange(N_BINS) + 0.5) * steps / N_BINS / 1000
        for label, curves in lines.items():
            color = COLORS[label]
            y = curves.per_seed()
            band = np.percentile(y[rng.integers(len(y), size=(500, len(y)))].mean(1), [2.5, 97.5], axis=0)
            axes.plot(x, y.mean(0), label=label, color=color)
            axes.fill_between(x, *band, color=color, alpha=0.15, linewidth=0)
        if i % columns == 0:
            axes.set_ylabel("training return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def run_command(description: str | None, *commands: Callable[[], None]) -> None:
    """Run the function that the command line names."""
    named = {command.__name__: command for command in commands}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("command", choices=named)
    named[parser.parse_args().command]()
