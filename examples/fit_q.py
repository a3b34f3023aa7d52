"""
Fit Q for a fixed policy on CartPole, and check it against the returns of fresh episodes.

    python examples/fit_q.py
"""

import gymnasium as gym
import numpy as np

from sb3_neural_td import NeuralTDCritic, collect

ENV_ID, GAMMA = "CartPole-v1", 0.95


def policy(observation: np.ndarray) -> int:
    """Push toward the side that the pole leans to, four times in five."""
    return int((observation[2] > 0) == (np.random.random() < 0.8))


def monte_carlo(env: gym.Env, state: np.ndarray, action: int) -> float:
    """The discounted return of one episode that starts with this state and action."""
    env.reset()
    env.unwrapped.state, total = state, 0.0
    for t in range(200):
        observation, reward, terminated, *_ = env.step(action)
        total, action = total + GAMMA**t * reward, policy(observation)
        if terminated:
            break
    return total


def main() -> None:
    env = gym.make(ENV_ID)
    data = collect(policy, ENV_ID, n_steps=50_000, seed=0)
    critic = NeuralTDCritic(env.observation_space, env.action_space, gamma=GAMMA, seed=0)
    report = critic.fit(data)
    print(f"{data}: {report.n_updates:,} updates, converged: {report.converged}, TD error {report.td_error:.2f}\n")

    np.random.seed(0)
    print("pole angle  push   critic  mean of 200 episodes")
    for angle in (0.0, 0.05, 0.1):
        state = np.array([0, 0, angle, 0])
        for action, name in enumerate(("left", "right")):
            observed = np.mean([monte_carlo(env, state, action) for _ in range(200)])
            print(f"{angle:10.2f}  {name:5}  {critic.predict(state, action)[0]:6.1f}  {observed:6.1f}")


if __name__ == "__main__":
    main()
