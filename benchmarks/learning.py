"""Train an agent, cache its learning curve, and compare sets of curves."""

import hashlib
import importlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

CACHE = Path(__file__).parent / "curves"
N_BINS = 50
STOCK, OURS = "stable_baselines3", "sb3_neural_td"


@dataclass(frozen=True)
class Run:
    """
    One agent on one task.

    :param library: The module that ``algorithm`` is imported from
    :param kwargs: The algorithm's arguments. As in RL Zoo, "lin_X" is a linear schedule and ``noise_std`` is Gaussian action noise.
    """

    library: str
    algorithm: str
    env_id: str
    steps: int
    n_envs: int = 1
    normalize: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)

    def build(self, seed: int) -> BaseAlgorithm:
        kwargs = {"policy": "MlpPolicy"} | json.loads(json.dumps(self.kwargs))
        env: Any = make_vec_env(self.env_id, self.n_envs, seed=seed)
        if self.normalize:
            env = VecNormalize(env, gamma=kwargs.get("gamma", 0.99))
        for name, value in kwargs.items():
            if str(value).startswith("lin_"):
                kwargs[name] = LinearSchedule(float(value[4:]), 0.0, 1.0)
        if "noise_std" in kwargs:
            zero = np.zeros(env.action_space.shape)
            kwargs["action_noise"] = NormalActionNoise(zero, zero + kwargs.pop("noise_std"))
        return getattr(importlib.import_module(self.library), self.algorithm)(env=env, seed=seed, device="cpu", **kwargs)

    def train(self, seed: int) -> dict[str, list[float]]:
        """Return the sum and the count of the returns of the episodes that end in each fiftieth of the run."""
        th.set_num_threads(1)
        episodes, model = Episodes(), self.build(seed)
        # Two savings that leave the maths alone. ``seconds_per_step`` has neither.
        th.distributions.Distribution.set_default_validate_args(False)
        for module in model.policy.modules():
            if isinstance(optimizer := getattr(module, "optimizer", None), th.optim.Adam):
                optimizer.param_groups[0]["fused"] = True
        model.learn(self.steps, callback=episodes)
        th.distributions.Distribution.set_default_validate_args(True)
        bins = np.linspace(0, self.steps, N_BINS + 1)
        return {
            "sum": np.histogram(episodes.ends, bins, weights=episodes.returns)[0].round(1).tolist(),
            "count": np.histogram(episodes.ends, bins)[0].tolist(),
        }

    def curves(self, seeds: range) -> "Curves":
        """Train on the seeds that are not in the cache. Delete a file there to measure it again."""
        digest = hashlib.sha1(repr(self).encode()).hexdigest()[:6]
        path = CACHE / self.library / f"{self.algorithm}-{self.env_id.split(':')[-1]}-{digest}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        cached = json.loads(path.read_text()) if path.exists() else {"run": repr(self)}
        for seed in seeds:
            if str(seed) not in cached:
                cached[str(seed)] = self.train(seed)
                path.write_text(json.dumps(cached, separators=(",", ":")) + "\n")
        return Curves(*(np.array([cached[str(seed)][key] for seed in seeds]) for key in ("sum", "count")))

    def seconds_per_step(self, steps: int, warm_up: int) -> float:
        """Wall time of ``steps`` steps that follow ``warm_up`` untimed ones."""
        th.set_num_threads(1)
        model = self.build(seed=0).learn(warm_up)
        first, start = model.num_timesteps, time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        return (time.perf_counter() - start) / (model.num_timesteps - first)


class Episodes(BaseCallback):
    """Keep the raw return and the last step of each training episode."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[int] = []
        self.returns: list[float] = []

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.ends.append(self.num_timesteps)
                self.returns.append(info["episode"]["r"])
        return True


@dataclass(frozen=True)
class Curves:
    """Sums and counts of episode returns, each of shape (seeds, bins)."""

    sums: np.ndarray
    counts: np.ndarray

    def per_seed(self) -> np.ndarray:
        """Mean return in each bin, interpolated where no episode ended."""
        bins = np.arange(N_BINS)
        pairs = zip(self.sums, self.counts, strict=True)
        return np.array([np.interp(bins, bins[n > 0], total[n > 0] / n[n > 0]) for total, n in pairs])

    def final(self) -> float:
        """Mean training return over the last fifth of the run."""
        last = np.s_[:, -N_BINS // 5 :]
        return float(np.mean(self.sums[last].sum(1) / self.counts[last].sum(1)))

    def resample(self, rng: np.random.Generator) -> "Curves":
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
