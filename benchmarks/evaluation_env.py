"""
The figures of ``evaluate`` in an env, for docs/evaluation-methods.md. Run with one thread.

    python -m benchmarks.evaluation_env coverage | variance | speed | selection

Coverage and variance are measured over repeats, not taken from the standard errors that the results claim. Each repeat is
appended to a file under out/evaluation, so a run can be stopped and taken up again: delete that folder after a change.
Defaults were chosen on seeds below 100. These runs use later seeds.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.evaluation import SEED, cached, cartpole_ppo, row, timed
from benchmarks.evaluation_tasks import Linear, Regulator, Reporting, native_cartpole_figures, table_figures
from benchmarks.tabular import Table, TablePolicy
from benchmarks.tasks import GAMMA, HELD_OUT_TASKS, TUNING_TASKS, Task
from sb3_neural_td import compare, evaluate
from sb3_neural_td.evaluation.episodes import Budget
from sb3_neural_td.evaluation.outcomes import Outcomes
from sb3_neural_td.evaluation.racing import race

RUNS = Path("out/evaluation")
#: The episodes of each checkpoint, which are slow to run. Delete the file to run them again.
EPISODES = Path(__file__).with_name("evaluation_episodes.npz")
N_CHECKPOINTS, N_TABLED = 20, 100
#: The rule that drops losers was tuned on made-up returns, and on Acrobot
SELECTION_TASKS = ("Pendulum-v1", "Acrobot-v1", "LunarLander-v3")


def repeated(command: str, runs: dict[str, Callable[[int], dict]], seeds: Iterable[int]) -> dict[str, list[dict]]:
    """What each run gives for each seed, seed by seed so that all have about as many repeats at any time."""
    path = RUNS / f"{command}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = path.read_text().splitlines() if path.exists() else []
    done = {(name, seed): result for name, seed, result in map(json.loads, lines)}
    for seed in seeds:
        for name, run in runs.items():
            if (name, seed) not in done:
                done[name, seed] = run(seed)
                with path.open("a") as file:
                    print(json.dumps([name, seed, done[name, seed]]), file=file)
    return {name: [done[name, seed] for seed in seeds] for name in runs}


@dataclass
class Known:
    """A task whose figures are known, and a second policy for it whose episode return is."""

    env: object
    policy: object
    figures: dict[str, float]
    rival: object
    rival_return: float
    precision: float
    gamma: float = GAMMA


def known_task(name: str) -> Known:
    if name == "Regulator":
        figures = {"episode_return": Linear().value(1, Regulator.LIMIT), "value": Linear().value(0.95, Regulator.LIMIT)}
        return Known(Regulator(), Linear(), figures, Linear(noise=0.7), Linear(noise=0.7).value(1, Regulator.LIMIT), 4, 0.95)
    if name == "CartPole-v1":
        figures = cached("CartPole-v1 figures", lambda: native_cartpole_figures(Task(name), 40_000))
        return Known(name, Task(name), figures, Task(name), figures["episode_return"], 35)
    table = Table(name)
    own, rival = table.epsilon_greedy(0.1), table.epsilon_greedy(0.2)
    copies = [Reporting(gym.make(name)) for _ in range(16)]  # made once, because Taxi takes longer to make than to run
    env = DummyVecEnv([lambda each=each: each for each in copies])
    rival_return = table_figures(table, rival)["episode_return"]
    precision = 0.1 if name == "FrozenLake-v1" else 1.0
    return Known(env, TablePolicy(own), table_figures(table, own), TablePolicy(rival), rival_return, precision)


def hits(task: Known, mode: str, seed: int) -> dict:
    """Whether each interval holds the truth."""
    if mode == "Paired difference":
        ranks = compare([task.policy, task.rival], task.env, n_episodes=50, seed=seed, use_critic=False)
        low, high = ranks.difference(0, 1).interval
        return {"episode_return": bool(low <= task.figures["episode_return"] - task.rival_return <= high)}
    options = {
        "100 episodes": {"n_episodes": 100},
        "Precision": {"precision": task.precision},
        "100 episodes, critic": {"n_episodes": 100, "use_critic": True},
        "Precision, critic": {"precision": task.precision / 1.5, "use_critic": True},
    }[mode]
    metrics = ["stalls"] if "stalls" in task.figures else []
    result = evaluate(task.policy, task.env, task.gamma, seed=seed, metrics=metrics, **options)
    intervals = {figure: result.measure(figure).interval for figure in task.figures}
    return {figure: bool(low - 1e-9 <= task.figures[figure] <= high + 1e-9) for figure, (low, high) in intervals.items()}


def coverage(args: argparse.Namespace) -> None:
    """How often each kind of interval holds the truth. The runs with the critic get a quarter of the repeats."""
    tasks = {name: known_task(name) for name in args.tasks or ("FrozenLake-v1", "Taxi-v4", "Regulator", "CartPole-v1")}
    figures = ("episode_return", "episode_length", "value", "is_success", "stalls")
    row("Run", "Task", "Repeats", *figures)
    for mode in args.modes:
        n_repeats = (args.repeats or 400) // (4 if "critic" in mode else 1)
        for name, task in tasks.items():
            if name == "CartPole-v1" and mode not in ("100 episodes", "Precision"):
                continue
            seeds = range(args.seed, args.seed + n_repeats // (2 if name == "CartPole-v1" else 1))
            (results,) = repeated("coverage", {f"{mode} {name}": partial(hits, task, mode)}, seeds).values()
            shares = [
                f"{np.mean([each[figure] for each in results]):.1%}" if figure in results[0] else "" for figure in figures
            ]
            row(mode, name, len(results), *shares)


def estimates(env_id: str, seed: int) -> dict:
    result, seconds = timed(evaluate, Task(env_id), env_id, seed=seed)
    found = {"seconds": seconds}
    for figure in ("value", "episode_return"):
        samples, error = result.measure(figure).samples, result.findings.estimates[figure].standard_error
        found[figure] = [result.measure(figure).value, samples.mean(), error**2, samples.var(ddof=1) / len(samples)]
    return found


def variance(args: argparse.Namespace) -> None:
    """The variance of the estimates over repeats of 50,000 steps, over that of the plain means of the same episodes."""
    runs = {env_id: partial(estimates, env_id) for env_id in args.tasks or TUNING_TASKS + HELD_OUT_TASKS}
    results = repeated("variance", runs, range(args.seed, args.seed + (args.repeats or 24)))
    row("Task", "Figure", "Measured", "90% bootstrap interval", "Claimed", "Seconds")
    for figure in ("value", "episode_return"):
        ratios, calibrations = [], []
        for env_id, repeats in results.items():
            ours, plain, claimed, plain_claimed = np.transpose([each[figure] for each in repeats])
            draws = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
            low, high = np.nanquantile(ours[draws].var(1) / plain[draws].var(1), [0.05, 0.95])
            ratios.append(ours.var() / plain.var())
            calibrations.append(ours.var(ddof=1) / claimed.mean())
            seconds = np.mean([each["seconds"] for each in repeats])
            row(env_id, figure, ratios[-1], f"{low:.2f} to {high:.2f}", claimed.sum() / plain_claimed.sum(), seconds)
        row("Median", figure, np.median(ratios), "", "", "")
        row("Measured over claimed variance, mean", figure, np.mean(calibrations), "", "", "")


def speed(args: argparse.Namespace) -> None:
    """100 episodes of an SB3 model and the printed summary, against ``evaluate_policy``. The median of three runs."""
    models = {"CartPole-v1": cartpole_ppo()}
    models |= {env_id: PPO("MlpPolicy", env_id, seed=0, device="cpu") for env_id in ("Pendulum-v1", "FrozenLake-v1")}
    row("Task", "Method", "Steps", "Seconds", "Share of evaluate_policy's on one env")
    for env_id, model in models.items():

        def stock(n_envs: int, seed: int, env_id: str = env_id, model: PPO = model) -> int:
            env = make_vec_env(env_id, n_envs, seed=seed)
            return sum(evaluate_policy(model, env, 100, deterministic=False, return_episode_rewards=True)[1])

        def ours(make: Callable, seed: int, model: PPO = model, **options: bool) -> int:
            result = evaluate(model, make(), n_episodes=100, seed=seed, **options)
            return len(str(result)) and result.n_steps

        ours(lambda env_id=env_id: gym.make(env_id, max_episode_steps=9), 0, use_critic=True)  # loads the compiled kernel
        methods = {
            "evaluate_policy, one env": partial(stock, 1),
            "evaluate_policy, 50 envs": partial(stock, 50),
            "evaluate, id": partial(ours, lambda env_id=env_id: env_id),
            "evaluate, id, use_critic=True": partial(ours, lambda env_id=env_id: env_id, use_critic=True),
            "evaluate, one env object": partial(ours, partial(gym.make, env_id)),
        }
        seeds = range(args.seed, args.seed + (args.repeats or 3))
        runs = {name: np.median([timed(method, seed) for seed in seeds], axis=0) for name, method in methods.items()}
        for name, (n_steps, seconds) in runs.items():
            row(env_id, name, int(n_steps), seconds, seconds / runs["evaluate_policy, one env"][1])


def checkpoint_episodes(env_id: str) -> np.ndarray:
    """(returns and lengths, checkpoints, episodes) of a stock PPO run. A column of episodes shares one seed."""
    stored = dict(np.load(EPISODES)) if EPISODES.exists() else {}
    if env_id not in stored:
        folder, every = RUNS / f"checkpoints-{env_id}", 512
        options = {"gamma": 0.9, "learning_rate": 1e-3} if env_id == "Pendulum-v1" else {"learning_rate": 1e-3}
        model = PPO("MlpPolicy", make_vec_env(env_id, 8), n_steps=256, batch_size=256, seed=SEED, device="cpu", **options)
        model.learn(8 * every * N_CHECKPOINTS, CheckpointCallback(every, str(folder)))
        paths = [folder / f"rl_model_{8 * every * k}_steps.zip" for k in range(1, N_CHECKPOINTS + 1)]
        results = (evaluate(path, env_id, n_episodes=N_TABLED, deterministic=True, seed=SEED) for path in paths)
        episodes = [(result.episode_return.samples, result.episode_length.samples) for result in results]
        stored[env_id] = np.array(episodes, np.float32).swapaxes(0, 1)
        np.savez_compressed(EPISODES, **stored)
    return stored[env_id].astype(float)


def race_on_table(table: np.ndarray, n_steps: float, rng: np.random.Generator) -> tuple[int, float]:
    """The choice of ``compare``'s own schedule, with episodes drawn from the table, and the steps that it took."""
    returns, lengths = table
    played = [[] for _ in returns]

    def play(places: list[int], n_episodes: int, index: int) -> list[Outcomes]:
        seeds = rng.integers(returns.shape[1], size=n_episodes)
        for place in places:
            played[place].extend(seeds)
        keys, zeros = np.arange(n_episodes), np.zeros(n_episodes)
        return [Outcomes(keys, {"episode_return": returns[at, seeds]}, zeros, lengths[at, seeds].sum()) for at in places]

    finalists = race(len(returns), Budget(n_steps / len(returns), math.inf), play, lambda each: each.mean("episode_return"))
    best = max(finalists, key=lambda place: returns[place, played[place]].mean())
    return best, sum(lengths[place, seeds].sum() for place, seeds in enumerate(played))


def selection(args: argparse.Namespace) -> None:
    """
    The regret of choosing among 20 checkpoints: the best one's mean return minus the chosen one's.

    Each repeat draws its episodes, with replacement, from 100 real ones of each checkpoint, whose mean is then the truth.
    Equal shares draw them independently, as ``evaluate_policy`` would. ``drop_losers`` gets a third of their steps.
    """
    n_repeats = args.repeats or 400
    row("Task", "Episodes each", "Equal shares", "Equal shares, a third", "drop_losers, a third", "Its share of the steps")
    for env_id in args.tasks or SELECTION_TASKS:
        table, rng = checkpoint_episodes(env_id), np.random.default_rng(args.seed)
        regrets = table[0].mean(1).max() - table[0].mean(1)

        def mean_regret(choices: np.ndarray, regrets: np.ndarray = regrets) -> str:
            return f"{regrets[choices].mean():.2f} ± {regrets[choices].std() / len(choices) ** 0.5:.2f}"

        for n_episodes in (12, 30, 90):
            draws = rng.integers(N_TABLED, size=(10 * n_repeats, N_CHECKPOINTS, n_episodes))
            drawn = table[0][np.arange(N_CHECKPOINTS)[:, None], draws]
            equal, third = (drawn[:, :, :n].mean(2).argmax(1) for n in (n_episodes, n_episodes // 3))
            n_steps = n_episodes * table[1].mean(1).sum()
            choices, spent = np.transpose([race_on_table(table, n_steps / 3, rng) for _ in range(n_repeats)])
            row(env_id, n_episodes, *map(mean_regret, (equal, third, choices.astype(int))), spent.mean() / n_steps)


if __name__ == "__main__":
    commands = {"coverage": coverage, "variance": variance, "speed": speed, "selection": selection}
    modes = ("100 episodes", "Precision", "Paired difference", "100 episodes, critic", "Precision, critic")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--repeats", type=int)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    commands[arguments.command](arguments)
