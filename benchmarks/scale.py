"""CPU time and peak memory of the public calls, as the data grow. Needs Linux and 18 GB."""

import argparse
import ctypes
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from sb3_neural_td import NeuralTDCritic, SarsaBuffer, Transitions, collect, evaluate

ROWS = (1_000, 100_000, 5_000_000)
INPUTS = {str(d): spaces.Box(-np.inf, np.inf, (d,)) for d in (4, 100, 1000)} | {"one-hot": spaces.Discrete(1000)}
MAX_VALUES = 500_000_000
#: The work is bounded, so that the figures show the cost of handling the data
OPTIONS = {"width": 64, "max_updates": 100_000, "updates_per_step": 1}
#: A call may take three times the data and this many bytes
ALLOWANCE = 256e6
EVALUATION = {"seed": 0, "critic_kwargs": OPTIONS, "progress_bar": False}
N_ENVS, EPISODE = 250, 200


class Noise(VectorEnv):
    """Envs that cost almost nothing, and a policy for them."""

    def __init__(self, space: spaces.Space, n_envs: int = N_ENVS) -> None:
        self.num_envs, self.single_observation_space, self.single_action_space = n_envs, space, spaces.Discrete(2)
        self.metadata, self.clock = {"autoreset_mode": AutoresetMode.NEXT_STEP}, 0
        shape, rng = (17, n_envs, *space.shape), np.random.default_rng(0)
        self.states = rng.standard_normal(shape, np.float32) if space.shape else rng.integers(space.n, size=shape)
        self.rewards = rng.standard_normal((17, n_envs))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        self.clock = 0
        return self.states[0], {}

    def step(self, actions: np.ndarray) -> tuple:
        self.clock += 1
        at, ended = self.clock % 17, np.full(self.num_envs, self.clock % (EPISODE + 1) == EPISODE)
        return self.states[at], self.rewards[at], ended, np.zeros(self.num_envs, bool), {}

    def predict(self, observations: np.ndarray, deterministic: bool = False) -> tuple:
        return np.random.randint(2, size=len(observations)), None


def record(env: Noise, buffer: SarsaBuffer, n: int) -> Transitions:
    observations = env.states[env.clock % 17]
    while len(buffer) < n:
        actions = env.predict(observations)[0]
        buffer.add(observations, actions, step := env.step(actions))
        observations = step[0]
    return buffer.get()


def collectors(space: spaces.Space, n: int, n_envs: int = N_ENVS) -> dict[str, Callable[[], Any]]:
    env, few = Noise(space, n_envs), Noise(space, min(n_envs, n // EPISODE))  # ``evaluate`` finishes every episode
    return {
        "collect": lambda: collect(env, env, n, seed=0),
        "SarsaBuffer": lambda: record(env, SarsaBuffer(env, env), n),
        "evaluate, env": lambda: evaluate(few, few, n_steps=n, **EVALUATION),
    }


def arrays(data: Transitions) -> dict[str, np.ndarray]:
    return {field.name: getattr(data, field.name) for field in fields(data) if getattr(data, field.name) is not None}


def consumers(space: spaces.Space, data: Transitions, path: Path) -> dict[str, Callable[[], Any]]:
    q, v = (NeuralTDCritic(space, actions, seed=0, **OPTIONS) for actions in (spaces.Discrete(2), None))
    unlinked = replace(data, successors=np.full(len(data), -1))
    return {
        "Transitions": lambda: Transitions(**arrays(data)),
        "save": lambda: data.save(path),
        "load": lambda: Transitions.load(path),
        "fit": lambda: q.fit(data),
        "fit, unlinked": lambda: q.fit(unlinked),
        "fit, greedy": lambda: q.fit(data, "greedy"),
        "update": lambda: q.update(data),
        "predict": lambda: q.predict(data.observations, data.actions),
        "forward": lambda: q(th.as_tensor(data.observations), th.as_tensor(data.actions)),
        "advantages": lambda: v.advantages(data),
        "evaluate, logs": lambda: evaluate(Noise(space), data=data, observation_space=space, **EVALUATION),
    }


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def forked(function: Callable[[], Any]) -> Any:
    """Call in a child process, whose peak memory starts at what is in use now."""
    ctypes.CDLL(None).malloc_trim(0)  # or the child would fill freed memory unseen
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    result = receiver.recv()
    child.join()
    return result


def measure(call: Callable[[], Any]) -> tuple[float, int]:
    """CPU seconds, and the bytes by which the call raised the process's memory at its peak."""

    def child() -> tuple[float, int]:
        before, start = peak(), time.process_time()
        call()
        return time.process_time() - start, peak() - before

    return forked(child)


def row(
    space: spaces.Space, n: int, prefix: str = "", measure: Callable[[Any], Any] = measure
) -> tuple[int, dict[str, tuple[float, int]]]:
    """The size of ``n`` rows in bytes, and the figures of each call on them whose name starts with ``prefix``."""

    def figures(calls: dict[str, Callable[[], Any]]) -> dict[str, tuple[float, int]]:
        return {name: measure(call) for name, call in calls.items() if name.startswith(prefix)}

    cells = figures(collectors(space, n))
    data = collectors(space, n)["collect"]()
    with tempfile.TemporaryDirectory() as folder:
        cells |= figures(consumers(space, data, Path(folder, "data.npz")))
    return sum(array.nbytes for array in arrays(data).values()), cells


def print_tables(results: dict[tuple[str, int], tuple[int, dict]]) -> None:
    names = list(next(iter(results.values()))[1])
    for title, column, show in (("CPU seconds", 0, lambda s: f"{s:.3f}" if s < 1 else f"{s:.1f}"), ("Peak MB", 1, megabytes)):
        print(f"\n{title}\n\n| Inputs | Rows | Data, MB | {' | '.join(names)} |\n|{'---|' * (3 + len(names))}")
        for (name, n), (size, cells) in results.items():
            print(f"| {name} | {n:,} | {megabytes(size)} | {' | '.join(show(cell[column]) for cell in cells.values())} |")
    over = [(*key, name) for key, (size, cells) in results.items() for name in names if cells[name][1] > 3 * size + ALLOWANCE]
    print(f"\nAbove three times the data plus {megabytes(ALLOWANCE)} MB: {over or 'none'}", flush=True)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}" if size >= 1e6 else f"{size / 1e6:.2f}"


def stream(n_steps: int, batch: int = 200) -> str:
    """Feed a critic from a buffer, and see whether the peak memory still rises after the first tenth of the steps."""
    env = Noise(INPUTS["4"], 8)
    buffer, critic, peaks = SarsaBuffer(env), NeuralTDCritic(INPUTS["4"], seed=0, **OPTIONS), []
    for _ in range(n_steps // batch):
        critic.update(record(env, buffer, batch))
        peaks.append(peak())
    growth = peaks[-1] - peaks[len(peaks) // 10]
    return f"{n_steps:,} streamed steps, {batch} a call: memory grew by {megabytes(growth)} MB after the first tenth"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--calls", default="", help="measure only the calls whose name starts with this")
    parser.add_argument("--stream", type=int, default=1_000_000, help="steps of the test for leaks; 0 skips it")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    row(INPUTS["4"], 1000, measure=lambda call: call())  # compile before measuring
    results = {}
    for name, space in ((name, INPUTS[name]) for name in arguments.inputs):
        for n in (min(n, MAX_VALUES // int(np.prod(space.shape))) for n in arguments.rows):
            results[name, n] = forked(partial(row, space, n, arguments.calls))
    print_tables(results)
    seconds, size = measure(collectors(INPUTS["4"], 100_000, n_envs=1)["SarsaBuffer"])
    print(f"SarsaBuffer on one env, 100,000 steps of 4 inputs: {seconds:.1f} s, {megabytes(size)} MB")
    if arguments.stream:
        print(forked(partial(stream, arguments.stream)))


if __name__ == "__main__":
    main()
