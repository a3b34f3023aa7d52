"""
Make a file in ``reference/``: a partly trained PPO actor, probe points from its rollouts, and their Monte Carlo Q.

``python -m benchmarks.true_values Walker2d-v5`` keeps the policy of an existing file and draws new probes.
"""

import argparse

import gymnasium as gym
import numpy as np

from benchmarks.learning import STOCK, Run
from benchmarks.tasks import GAMMA, REFERENCE, Task

HORIZON = 600


def train_actor(env_id: str, steps: int) -> dict[str, np.ndarray]:
    policy = Run(STOCK, "PPO", env_id, steps, n_envs=8, kwargs={"n_steps": 256}).build(seed=0).learn(steps).policy
    layers = [*policy.mlp_extractor.policy_net[::2], policy.action_net]
    arrays = {f"w{i}": layer.weight for i, layer in enumerate(layers)} | {
        f"b{i}": layer.bias for i, layer in enumerate(layers)
    }
    if hasattr(policy, "log_std"):
        arrays["log_std"] = policy.log_std
    return {name: tensor.detach().numpy() for name, tensor in arrays.items()}


def get_state(env: gym.Env) -> tuple[np.ndarray, ...]:
    return (env.data.qpos.copy(), env.data.qvel.copy()) if hasattr(env, "data") else (np.array(env.state),)


def set_state(env: gym.Env, state: tuple[np.ndarray, ...]) -> None:
    env.reset()
    if hasattr(env, "data"):
        env.set_state(*state)
    else:
        env.state = state[0].copy()


def discounted_returns(task: Task, envs: list[gym.Env], state: tuple[np.ndarray, ...], action: np.ndarray) -> np.ndarray:
    """One return for each env, from ``state`` and ``action``, with no time limit."""
    for env in envs:
        set_state(env, state)
    returns, alive, actions = np.zeros(len(envs)), np.arange(len(envs)), [action] * len(envs)
    for t in range(HORIZON):
        obs, rewards, ended, *_ = zip(*(envs[i].step(a) for i, a in zip(alive, actions, strict=True)), strict=True)
        returns[alive] += GAMMA**t * np.array(rewards)
        going = ~np.array(ended)
        alive, actions = alive[going], task.predict(np.array(obs)[going])[0]
        if not len(alive):
            break
    return returns


def draw_probes(task: Task, n_probes: int) -> list[tuple]:
    env, visited = gym.make(task.env_id), []
    obs, _ = env.reset(seed=0)
    for _ in range(100 * n_probes):
        action = task.predict(obs)[0]
        visited.append((get_state(env.unwrapped), obs, action))
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
    return [visited[i] for i in task.rng.choice(len(visited), n_probes, replace=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id")
    parser.add_argument("--train-steps", type=int, default=30_000)
    parser.add_argument("--probes", type=int, default=200)
    parser.add_argument("--rollouts", type=int, default=32)
    args = parser.parse_args()
    path = REFERENCE / f"{args.env_id}.npz"
    if not path.exists():
        np.savez(path, observations=[], actions=[], **train_actor(args.env_id, args.train_steps))
    task = Task(args.env_id)
    envs = [gym.make(args.env_id).unwrapped for _ in range(args.rollouts)]
    states, observations, actions = zip(*draw_probes(task, args.probes), strict=True)
    returns = np.array([discounted_returns(task, envs, *probe) for probe in zip(states, actions, strict=True)])
    q, q_stderr = returns.mean(1), returns.std(1, ddof=1) / np.sqrt(args.rollouts)
    np.savez(path, **task.arrays | {"observations": observations, "actions": actions, "q": q, "q_stderr": q_stderr})
    print(f"{args.env_id}: spread of Q {q.std():.2f}, standard error {np.sqrt(np.mean(q_stderr**2)):.2f}")


if __name__ == "__main__":
    main()
