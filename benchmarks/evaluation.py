"""
``evaluate`` from logs: on tasks with exact values, and against d3rlpy. benchmarks/logs.py has the larger tasks.
Times are process CPU time, taken side by side; run with one thread.

    python -m benchmarks.evaluation coverage | logs | normalized | ray

Defaults were chosen on seeds below 100. These runs use later seeds.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
import torch as th
from stable_baselines3 import PPO

from benchmarks.evaluation_tasks import Sloppy, endless_value, exact_task
from benchmarks.tasks import Task, tuned_fqe
from sb3_neural_td import collect
from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.evaluation import compare, evaluate

SEED = 100
EXACT_TASKS = ("FrozenLake-v1", "Taxi-v4", "Regulator")
#: d3rlpy's results and the true values, which are slow to compute. Delete an entry to compute it again.
CACHE = Path(__file__).with_name("evaluation_cache.json")
QUIET = {"progress_bar": False}


def timed(function, *args, **kwargs):
    began = time.process_time()
    return function(*args, **kwargs), time.process_time() - began


def cached(key: str, compute):
    stored = json.loads(CACHE.read_text()) if CACHE.exists() else {}
    if key not in stored:
        stored[key] = compute()
        CACHE.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
    return stored[key]


def row(*cells) -> None:
    print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True)


def first_observations(data) -> np.ndarray:
    return np.delete(data.observations, data.successors[data.successors >= 0], 0)


def coverage(args: argparse.Namespace) -> None:
    """How often the interval holds the exact value. The logs come from a more random policy."""
    row("Task", "Intervals given", "Hold the truth", "Median half-width / value")
    for name in args.tasks or EXACT_TASKS:
        task = exact_task(name)
        intervals = []
        for seed in range(args.seed, args.seed + (args.repeats or 200)):
            data = collect(task.logger, task.env, 30_000 if name == "Taxi-v4" else 8000, seed=seed)
            result = evaluate(task.policy, data=data, gamma=task.gamma, seed=seed, **QUIET)
            intervals += [result.interval] if result.interval else []
        low, high = np.reshape(intervals, (-1, 2)).T
        n_holding = np.sum((low <= task.value) & (task.value <= high))
        row(name, len(intervals), n_holding, float(np.median(high - low) / 2 / abs(task.value)))


def normalized(args: argparse.Namespace) -> None:
    """
    How often a stock off-policy model without its statistics is refused, given ten episodes of a good or a random policy.

    Its last observations are drawn from the steps of an exploring policy, as they would be with and without VecNormalize.
    One draw in four is from the end of an episode.
    """
    row("Task", "Episodes of", "Refused, trained under VecNormalize", "Refused, trained without")
    for env_id in args.tasks or ("CartPole-v1", "Pendulum-v1", "Acrobot-v1"):
        task = Task(env_id)
        training = collect(Sloppy(task, task.action_space, 0.1), env_id, 10_000, seed=args.seed)
        rng = np.random.default_rng(args.seed)
        starts = rng.choice(first_observations(training), 50)
        ends = rng.choice(training.observations[training.terminated | training.truncated], 50)
        steps = training[rng.integers(len(training), size=150)]
        before = np.vstack([steps.observations, ends])
        after = np.vstack([steps.next_observations, starts])
        scaled = (after - training.observations.mean(0)) / training.observations.std(0)
        for name, rate in (("A good policy", 0.0), ("A random policy", 1.0)):
            data = evaluate(Sloppy(task, task.action_space, rate), env_id, n_episodes=10, seed=args.seed + 1).data
            under = [is_refused(env_id, *last, data) for last in zip(after, scaled, strict=True)]
            without = [is_refused(env_id, *last, data) for last in zip(before, after, strict=True)]
            row(env_id, name, f"{sum(under)} of {len(under)}", f"{sum(without)} of {len(without)}")


def is_refused(env_id: str, original: np.ndarray, seen: np.ndarray, data) -> bool:
    last = {"_last_original_obs": original[None], "_last_obs": seen[None].astype(np.float32)}
    agent = Agent.from_settings(gym.make(env_id), last)  # only its observation space is read
    return agent.needs_statistics or any(step.was_normalized(data) for step in agent.last_steps)


def cartpole_ppo() -> PPO:
    """An SB3 model with the weights of the reference policy."""
    model, arrays = PPO("MlpPolicy", "CartPole-v1", device="cpu"), Task("CartPole-v1").arrays
    for i, layer in enumerate([*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]):
        layer.load_state_dict({"weight": th.tensor(arrays[f"w{i}"]), "bias": th.tensor(arrays[f"b{i}"])})
    return model


def sloppy_logs(env_id: str, seed: int):
    """One env, because d3rlpy reads one episode after another."""
    task = Task(env_id)
    return collect(Sloppy(task, task.action_space), env_id, 50_000, seed=seed, n_envs=1)


def d3rlpy_fqe(python: str, env_id: str, data, setting: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        logs, result = Path(folder, "logs.npz"), Path(folder, "result.json")
        np.savez(logs, **{name: getattr(data, name) for name in "observations actions rewards terminated truncated".split()})
        subprocess.run([python, "-m", "benchmarks.evaluation_d3rlpy", env_id, logs, setting, result], check=True)
        return json.loads(result.read_text())


def logs(args: argparse.Namespace) -> None:
    """From 50,000 steps of a policy that acts at random 30% of the time. The truth is that of the logged starts."""
    row("Task", "Method", "Value", "Its error", "Error of Q", "Seconds")
    for env_id in args.tasks or ("CartPole-v1", "Pendulum-v1"):
        task, data = Task(env_id), sloppy_logs(env_id, args.seed)
        starts = first_observations(data)
        truth, noise = cached(
            f"{env_id} {args.seed} truth", lambda e=env_id, s=starts: endless_value(Task(e), e, 40_000, starts=s)
        )
        row(env_id, "Truth", f"{truth:.2f} ± {noise:.2f}", "", "", "")
        result, seconds = timed(evaluate, task, data=data, seed=args.seed, **QUIET)
        q_error = task.error(result.q(task.observations, task.actions))
        row(env_id, "evaluate", result.measure("value"), abs(result.value - truth), q_error, seconds)
        for setting in ("default", "tuned"):
            run = cached(
                f"{env_id} {args.seed} {setting}", lambda e=env_id, d=data, s=setting: d3rlpy_fqe(args.python, e, d, s)
            )
            row(
                env_id,
                f"d3rlpy FQE, {setting}",
                f"{run['value']:.2f}",
                abs(run["value"] - truth),
                run["q_error"],
                run["seconds"],
            )
        q, seconds = cached(f"{env_id} {args.seed} tuned_fqe", lambda t=task, d=result.data: timed(own_fqe_error, t, d))
        row(env_id, "tuned_fqe", "", "", q, seconds)


def own_fqe_error(task: Task, data) -> float:
    return task.error(tuned_fqe(task, vars(data)))


def on_ray(args: argparse.Namespace) -> None:
    """The same call on a local Ray, on the loopback address, must give the same numbers."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray
    from ray.util.joblib import register_ray

    models = {"trained": cartpole_ppo(), "fresh": PPO("MlpPolicy", gym.make("CartPole-v1")), "rule": lambda s: int(s[3] > 0)}
    here = compare(models, "CartPole-v1", n_steps=3000, seed=args.seed)
    register_ray()
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
    try:
        with joblib.parallel_config(backend="ray"):
            there = compare(models, "CartPole-v1", n_steps=3000, seed=args.seed, n_jobs=2)
        print(there, f"Ray actors used: {len(ray._private.state.actors())}", sep="\n")
    finally:
        ray.shutdown()
    print("Same as in one process:", here.to_dict() == there.to_dict())


if __name__ == "__main__":
    commands = {"coverage": coverage, "logs": logs, "normalized": normalized, "ray": on_ray}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--python", default="python", help="the Python that has d3rlpy, for results that are not cached")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    commands[arguments.command](arguments)
