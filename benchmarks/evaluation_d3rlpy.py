"""
d3rlpy's FQE on a file of logs. ``benchmarks.evaluation`` runs this with the Python of d3rlpy's own environment.

    python -m benchmarks.evaluation_d3rlpy ENV_ID LOGS.npz default|tuned RESULT.json
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch as th

from benchmarks.tasks import GAMMA, Task

#: Steps, and d3rlpy's options. The tuned FQE also gets standardised observations and rewards.
SETTINGS = {
    "default": (50_000, {}),
    "tuned": (20_000, {"learning_rate": 3e-4, "batch_size": 256, "target_update_interval": 20}),
}
N_EPOCHS = 20


def run(task: Task, logs: dict[str, np.ndarray], setting: str) -> dict:
    """Train; the tuned FQE reports the mean over its last quarter of epochs, which is steadier than its last."""
    (n_steps, options), tuned = SETTINGS[setting], setting == "tuned"
    observations, rewards, ends = logs["observations"], logs["rewards"], logs["terminated"] | logs["truncated"]
    mean, spread = (observations.mean(0), observations.std(0)) if tuned else (0.0, 1.0)
    scale = np.abs(rewards).mean() * 10 if tuned else 1.0  # values of about 10, whose TD errors stay inside Huber's bend
    shift = 0.0
    if tuned and not logs["terminated"].any():  # centre the values too, and bring them to a spread of about 1
        shift, scale = rewards.mean() / (1 - GAMMA), 25 * rewards.std()
    dataset = d3rlpy.dataset.MDPDataset(
        ((observations - mean) / spread).astype(np.float32),
        logs["actions"],
        ((rewards - (1 - GAMMA) * shift) / scale).astype(np.float32),
        logs["terminated"],
        logs["truncated"] & ~logs["terminated"],
    )

    def act(x: th.Tensor) -> th.Tensor:
        return th.as_tensor(task.predict(x.numpy() * spread + mean)[0])

    def q(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return shift + scale * fqe.predict_value(((states - mean) / spread).astype(np.float32), actions)

    algo = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    fqe = (d3rlpy.ope.DiscreteFQE if task.discrete else d3rlpy.ope.FQE)(algo, d3rlpy.ope.FQEConfig(gamma=GAMMA, **options))
    starts, history, began = np.repeat(observations[np.r_[True, ends[:-1]]], 16, axis=0), [], time.process_time()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    for _ in fqe.fitter(dataset, n_steps, n_steps // N_EPOCHS, **quiet):
        history.append(np.r_[q(starts, task.predict(starts)[0]).mean(), q(task.observations, task.actions)])
    result = np.mean(history[-N_EPOCHS // 4 if tuned else -1 :], axis=0)
    return {"value": float(result[0]), "q_error": task.error(result[1:]), "seconds": time.process_time() - began}


if __name__ == "__main__":
    env_id, logs_file, setting, result_file = sys.argv[1:]
    d3rlpy.seed(0)
    Path(result_file).write_text(
        json.dumps(run(Task(env_id), dict(np.load(logs_file)), setting) | {"d3rlpy": d3rlpy.__version__})
    )
