"""The accuracy and the time of ``fit`` against tuned fitted Q evaluation, and the speed of ``collect``."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.learning import row, run_command, table
from benchmarks.tasks import HELD_OUT_TASKS, TUNING_TASKS, Task, tuned_fqe
from sb3_neural_td import NeuralTDCritic, Transitions, collect

#: The defaults were tuned on the data of seed 1
SEED = 100


@functools.cache
def dataset(env_id: str) -> tuple[Task, dict[str, np.ndarray]]:
    task = Task(env_id, seed=SEED)
    return task, task.rollout(100_000, seed=SEED)


def neural_td(task: Task, data: dict[str, np.ndarray], **options) -> np.ndarray:
    critic = NeuralTDCritic(task.observation_space, task.action_space, seed=SEED, **options)
    critic.fit(Transitions(**data))
    return critic.predict(task.observations, task.actions)


def shuffled(task: Task, data: dict[str, np.ndarray]) -> np.ndarray:
    order = np.random.default_rng(SEED).permutation(len(data["rewards"]))
    return neural_td(task, {name: column[order] for name, column in data.items()})


def other_units(task: Task, data: dict[str, np.ndarray]) -> np.ndarray:
    """Rewards times 10,000; each observation entry with its own factor and offset."""
    factors = np.logspace(-3, 3, task.observations.shape[1])
    moved = {name: (data[name] + np.float64(50)) * factors for name in ("observations", "next_observations")}
    critic = NeuralTDCritic(task.observation_space, task.action_space, seed=SEED)
    critic.fit(Transitions(**data | moved | {"rewards": data["rewards"] * 1e4}))
    return critic.predict((task.observations + np.float64(50)) * factors, task.actions) / 1e4


def measure(methods: dict[str, Callable], env_ids: tuple[str, ...]) -> None:
    """Print each method's error and CPU seconds, and their geometric means relative to the first method's."""
    neural_td(dataset(env_ids[0])[0], dataset(env_ids[0])[1], max_updates=100)  # loads the kernel
    table("Task", *methods)
    results = np.zeros((len(env_ids), len(methods), 2))
    for env_id, line in zip(env_ids, results, strict=True):
        task, data = dataset(env_id)
        for method, cell in zip(methods.values(), line, strict=True):
            start = time.process_time()
            cell[:] = task.error(method(task, data)), time.process_time() - start
        row(env_id, *(f"{error:.3f}, {seconds:.1f} s" for error, seconds in line))
    ratios = np.exp(np.log(results / results[:, :1]).mean(0))
    row("**geometric mean, relative**", *(f"**{error:.2f}, {seconds:.2f}**" for error, seconds in ratios))


def accuracy() -> None:
    methods = {
        f"{given}": functools.partial(neural_td, **given)
        for given in ({"width": 1024}, {"network": "deep", "max_updates": 2_500_000})
    }
    measure({"`tuned_fqe`": tuned_fqe, "default": neural_td} | methods, TUNING_TASKS + HELD_OUT_TASKS)


def departures() -> None:
    """Undo one of the defaults' departures from the paper at a time, and disguise the data."""
    options = [
        {"td_lambda": 0},
        {"step_size": 0.01 / 8},
        {"fourier_features": 0},
        {"averaging": 1},
        {"averaging": 0},
        {"radius": 10},
    ]
    methods = {"default": neural_td, "shuffled": shuffled, "other units": other_units}
    measure(methods | {f"{given}": functools.partial(neural_td, **given) for given in options}, TUNING_TASKS)


def few_rows() -> None:
    def on_2000_rows(task: Task, data: dict[str, np.ndarray], **options) -> np.ndarray:
        return neural_td(task, {name: column[:2000] for name, column in data.items()}, **options)

    measure({"default": on_2000_rows, "`radius=400`": functools.partial(on_2000_rows, radius=400)}, TUNING_TASKS)


def collecting() -> None:
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0).learn(10_000)
    start = time.perf_counter()
    lengths = evaluate_policy(model, model.get_env(), 100, deterministic=False, return_episode_rewards=True)[1]
    stock = sum(lengths) / (time.perf_counter() - start)
    table("Steps", "`evaluate_policy`, steps a second", "`collect`", "Ratio")
    for n_steps in (10_000, 100_000):
        start = time.perf_counter()
        collect(model, "CartPole-v1", n_steps, seed=0)
        ours = n_steps / (time.perf_counter() - start)
        row(f"{n_steps:,}", f"{stock:,.0f}", f"{ours:,.0f}", f"{ours / stock:.0f}")


if __name__ == "__main__":
    th.set_num_threads(1)
    run_command(__doc__, accuracy, departures, few_rows, collecting)
