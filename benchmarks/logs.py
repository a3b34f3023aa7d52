"""
Evaluation from logs: ranking checkpoints, the value's error against tuned FQE, intervals on good and poor logs, and time.

    OMP_NUM_THREADS=1 python -m benchmarks.logs ranking

Training runs are kept in the folder that LOGS_RUNS names, by default a temporary one. So are the baseline's results.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch as th
from scipy.stats import gmean, spearmanr

from benchmarks.evaluation_tasks import Sloppy, endless_value
from benchmarks.logs_tasks import TASKS, Run, true_value
from benchmarks.tasks import GAMMA, tuned_fqe
from sb3_neural_td import Transitions, collect, compare
from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.data.transitions import has_predecessor

OPTIONS = {"gamma": GAMMA, "deterministic": True, "progress_bar": False}
#: The checkpoints that get intervals
WITH_INTERVALS = (2, 5, 8)
N_LOGGED = 10_000


def row(*cells) -> None:
    print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True)


def cached(run: Run, name: str, compute: Callable):
    path = run.folder / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def fqe(model, data: Transitions, starts: np.ndarray) -> dict[str, float]:
    began = time.process_time()
    space = model.action_space
    probes = {"observations": starts, "actions": model.predict(starts, deterministic=True)[0]}
    task = SimpleNamespace(discrete=isinstance(space, gym.spaces.Discrete), action_space=space, **probes)
    q = tuned_fqe(task, vars(data) | {"next_actions": model.predict(data.next_observations, deterministic=True)[0]})
    return {"value": float(q.mean()), "seconds": time.process_time() - began}


def fqe_on_buffer(run: Run, place: int) -> dict[str, float]:
    def fit():
        return fqe(run.checkpoints()[place], read_logs(run.buffer()).transitions, run.truth()["starts"])

    return cached(run, f"fqe-{place}", fit)


def ranking(runs: list[Run], seed: int) -> None:
    """Ten deterministic checkpoints from their run's buffer. Every method and the truth have the same starts."""
    row(
        "Task",
        "Rank correlation",
        "Best - first",
        "Mean error",
        "Model alone",
        "Critic alone",
        "Error where FQE ran",
        "FQE's",
        "Seconds",
    )
    correlations = []
    ratios = []
    for run in runs:
        truth = run.truth()
        models = run.checkpoints()
        began = time.process_time()
        found = compare(models, data=run.buffer(), starts=truth["starts"].astype(np.float32), seed=seed, **OPTIONS)
        seconds = time.process_time() - began
        results = list(found.results.values())
        values = np.array([result.value for result in results])
        errors = np.abs(values - truth["values"])
        alone = [[result.opinions.get(name, np.nan) for result in results] for name in ("model", "critic")]
        ours = errors[list(run.against_fqe)].mean()
        theirs = np.mean([abs(fqe_on_buffer(run, place)["value"] - truth["values"][place]) for place in run.against_fqe])
        correlations.append(spearmanr(values, truth["values"])[0])
        ratios.append(ours / theirs)
        regret = truth["values"].max() - truth["values"][found.ranking[0]]
        row(
            run.env_id + " (held out)" * run.is_held_out,
            correlations[-1],
            regret,
            errors.mean(),
            *np.abs(alone - truth["values"]).mean(1),
            ours,
            theirs,
            seconds,
        )
    print(f"Mean rank correlation {np.mean(correlations):.2f}; error over FQE's, geometric mean {gmean(ratios):.2f}")


def blind(env: gym.Env) -> gym.Env:
    """The second half of the observation reads 0: mostly velocities. Inventory loses its orders under way."""
    size = env.observation_space.shape[0]
    is_shown = np.arange(size) < (size + 1) // 2
    if env.spec.id in ("CartPole-v1", "Inventory-v0", "LunarLander-v3"):
        hidden = {"CartPole-v1": [1, 3], "Inventory-v0": [1, 2], "LunarLander-v3": [2, 3, 5]}[env.spec.id]
        is_shown = ~np.isin(np.arange(size), hidden)
    return gym.wrappers.TransformObservation(env, lambda observation: observation * is_shown, env.observation_space)


def suite(run: Run, seed: int) -> Iterator[tuple[str, Transitions]]:
    """Three good logs and three poor ones."""
    models = run.checkpoints()
    space = models[0].action_space
    log = partial(collect, n_steps=N_LOGGED, deterministic=True, seed=seed)
    good = log(Sloppy(models[6], space, 0.3), run.env_id)
    yield "good", good
    yield "good", log(Sloppy(models[3], space, 0.15), run.env_id)
    yield "good", read_logs(run.buffer()).transitions
    yield "narrow", log(models[0], run.env_id)
    column = good.observations[:, -1 if run.env_id == "Pendulum-v1" else 1]
    distances = np.abs(column - np.median(column[~has_predecessor(good.successors)]))
    yield "gapped", good[distances <= np.quantile(distances, 0.7)]
    yield "hidden state", log(Sloppy(models[6], space, 0.3), lambda: blind(gym.make(run.env_id)))


def truths(run: Run, is_blind: bool) -> list[float]:
    """From the env's own starts."""
    models = itemgetter(*WITH_INTERVALS)(run.checkpoints())
    if is_blind:
        n_episodes = max(run.n_episodes // 2, 16)
        return cached(run, "blind", lambda: [true_value(model, run.env_id, n_episodes, True, blind).value for model in models])
    if run.env_id == "Pendulum-v1":  # its starts differ too much for a few episodes
        return cached(run, "many", lambda: [endless_value(model, run.env_id, 2000, deterministic=True)[0] for model in models])
    return run.truth()["values"][list(WITH_INTERVALS)].tolist()


def intervals(runs: list[Run], seed: int) -> None:
    """Three checkpoints on each of six logs a task."""
    row("Task", "Logs", "Intervals given", "Hold the truth", "Median half-width", "Mean error")
    tally: dict[str, np.ndarray] = {}
    for run in runs:
        models = itemgetter(*WITH_INTERVALS)(run.checkpoints())
        for kind, data in suite(run, seed):
            results = compare(models, data=data, seed=seed, **OPTIONS).results.values()
            pairs = list(zip(results, truths(run, kind == "hidden state"), strict=True))
            holds = [result.interval[0] <= truth <= result.interval[1] for result, truth in pairs if result.interval]
            widths = [np.ptp(result.interval) / 2 for result in results if result.interval]
            error = np.mean([abs(result.value - truth) for result, truth in pairs])
            row(run.env_id, kind, len(holds), sum(holds), np.median(widths) if widths else "", error)
            tally[kind] = tally.get(kind, 0) + np.array([len(pairs), len(holds), sum(holds)])
    for kind, (n_asked, n_given, n_holding) in tally.items():
        print(f"{kind}: {n_given} of {n_asked} given, {n_holding} hold")


def speed(runs: list[Run], seed: int) -> None:
    """Ten policies on 100,000 rows. FQE takes 15,000 steps on any number of rows, so ten times one fit stands for it."""
    row("Task", "Seconds", "Ten FQE fits", "Ratio")
    for run in runs:
        models = run.checkpoints()
        data = collect(Sloppy(models[6], models[0].action_space), run.env_id, 100_000, deterministic=True, seed=seed)
        began = time.process_time()
        compare(models, data=data, seed=seed, **OPTIONS)
        seconds = time.process_time() - began
        theirs = 10 * fqe_on_buffer(run, 9)["seconds"]
        row(run.env_id, seconds, theirs, seconds / theirs)


if __name__ == "__main__":
    commands = {"ranking": ranking, "intervals": intervals, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--run", type=int, default=0, help="the seed of the training runs")
    parser.add_argument("--seed", type=int, default=100, help="the seed of the logs and of the evaluation")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    commands[arguments.command]([replace(TASKS[name], seed=arguments.run) for name in arguments.tasks], arguments.seed)
