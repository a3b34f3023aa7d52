"""Fixed policies with known action values, and the baseline that a critic has to beat."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th

GAMMA = 0.99
FQE_STEPS = 15_000
REFERENCE = Path(__file__).parent / "reference"
TUNING_TASKS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Hopper-v5")
HELD_OUT_TASKS = ("InvertedDoublePendulum-v5", "Walker2d-v5", "HalfCheetah-v5")


class Task:
    """An environment, a stochastic policy, and Monte Carlo values of Q at some probe points."""

    def __init__(self, env_id: str, folder: Path = REFERENCE, seed: int = 0) -> None:
        self.env_id = env_id
        self.arrays = dict(np.load(folder / f"{env_id}.npz"))
        self.observations, self.actions = self.arrays["observations"], self.arrays["actions"]
        env = gym.make(env_id)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.discrete = isinstance(self.action_space, gym.spaces.Discrete)
        self.rng = np.random.default_rng(seed)

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        """Act on one observation or a batch, with the signature of an SB3 model."""
        w = self.arrays
        hidden = np.tanh(np.tanh(observation @ w["w0"].T + w["b0"]) @ w["w1"].T + w["b1"])
        head = hidden @ w["w2"].T + w["b2"]
        noise = 0.0 if deterministic else 1.0
        if self.discrete:
            return (head + noise * self.rng.gumbel(size=head.shape)).argmax(-1), None
        action = head + noise * np.exp(w["log_std"]) * self.rng.standard_normal(head.shape)
        return action.clip(self.action_space.low, self.action_space.high).astype(np.float32), None

    def rollout(self, n_steps: int, seed: int = 1) -> dict[str, np.ndarray]:
        """Return consecutive (s, a, r, s', a') rows from one environment."""
        env, rows = gym.make(self.env_id), []
        obs, _ = env.reset(seed=seed)
        action, _ = self.predict(obs)
        for _ in range(n_steps):
            next_obs, reward, terminated, truncated, _ = env.step(action)
            next_action, _ = self.predict(next_obs)
            rows.append((obs, action, reward, next_obs, next_action, terminated, truncated))
            obs, action = next_obs, next_action
            if terminated or truncated:
                obs, _ = env.reset()
                action, _ = self.predict(obs)
        names = "observations actions rewards next_observations next_actions terminated truncated"
        return dict(zip(names.split(), map(np.array, zip(*rows, strict=True)), strict=True))

    def error(self, predicted: np.ndarray) -> float:
        """RMS error over the spread of the true Q, with the Monte Carlo noise taken out of both."""
        q, noise = self.arrays["q"], np.mean(self.arrays["q_stderr"] ** 2)
        squared = np.mean((np.reshape(predicted, q.shape) - q) ** 2) - noise
        return float(np.sqrt(np.maximum(squared, 1e-6) / (q.var() - noise)))


def tuned_fqe(task: Task, data: dict[str, np.ndarray], steps: int = FQE_STEPS) -> np.ndarray:
    """Fitted Q evaluation as an expert would set it up; return its values at the probe points."""

    def join(obs, actions):
        return np.hstack([obs, np.eye(task.action_space.n)[actions] if task.discrete else actions])

    def encode(obs, actions):
        return th.tensor(((join(obs, actions) - mean) / std).clip(-10, 10), dtype=th.float32)

    inputs = join(data["observations"], data["actions"])
    mean, std = inputs.mean(0), inputs.std(0) + 1e-5
    returns, tail = [], 0.0
    for reward, done in zip(data["rewards"][::-1], (data["terminated"] | data["truncated"])[::-1], strict=True):
        tail = reward + GAMMA * tail * (not done)
        returns.append(tail)
    shift, scale = float(np.mean(returns)), float(np.std(returns))
    x = encode(data["observations"], data["actions"])
    next_x = encode(data["next_observations"], data["next_actions"])
    discount = th.tensor(GAMMA * ~data["terminated"], dtype=th.float32)
    rewards = (th.tensor(data["rewards"], dtype=th.float32) - (1 - discount) * shift) / scale

    th.manual_seed(0)
    linear, relu = th.nn.Linear, th.nn.ReLU
    net = th.nn.Sequential(linear(x.shape[1], 256), relu(), linear(256, 256), relu(), linear(256, 1))
    target = copy.deepcopy(net).requires_grad_(False)
    optimizer = th.optim.Adam(net.parameters(), 3e-4, fused=True)
    for _ in range(steps):
        rows = th.randint(len(x), (256,))
        backup = rewards[rows] + discount[rows] * target(next_x[rows])[:, 0]
        optimizer.zero_grad()
        (net(x[rows])[:, 0] - backup).square().mean().backward()
        optimizer.step()
        with th.no_grad():
            th._foreach_lerp_(list(target.parameters()), list(net.parameters()), 0.05)
    return target(encode(task.observations, task.actions))[:, 0].numpy() * scale + shift
