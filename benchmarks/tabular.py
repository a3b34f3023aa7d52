"""Q on finite problems, against the exact table and against solving the empirical one."""

import gymnasium as gym
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from sb3_neural_td import NeuralTDCritic, Transitions, collect

GAMMA = 0.99
#: The installed Gymnasium's versions
TAXI, CLIFF = (max(env_id for env_id in gym.registry if env_id.startswith(f"{name}-v")) for name in ("Taxi", "CliffWalking"))
TASKS = ("FrozenLake8x8-v1", TAXI, CLIFF)


class Table:
    """The exact model of a toy-text env. Pair (s, a) has the index s * n_actions + a."""

    def __init__(self, env_id: str, gamma: float = GAMMA, **kwargs) -> None:
        self.env, self.gamma = gym.make(env_id, **kwargs), gamma
        model = self.env.unwrapped.P
        self.shape = len(model), len(model[0])
        entries = [(s * self.shape[1] + a, *outcome) for s in model for a in model[s] for outcome in model[s][a]]
        pairs, chances, next_states, rewards, ended = map(np.array, zip(*entries, strict=True))
        self.rewards = np.bincount(pairs, chances * rewards)
        self.moves = sparse.csr_array((chances * ~ended, (pairs, next_states)), shape=(len(self.rewards), self.shape[0]))

    def q(self, probabilities: np.ndarray) -> np.ndarray:
        """The exact Q of a policy, (states, actions)."""
        choose = sparse.block_diag([sparse.coo_array(row) for row in probabilities[:, None, :]])
        system = sparse.identity(len(self.rewards)) - self.gamma * self.moves @ choose
        return spsolve(system.tocsc(), self.rewards).reshape(self.shape)

    def optimal_q(self, temperature: float = 0.0) -> np.ndarray:
        """Value iteration, with the maximum or a soft one."""
        q = np.zeros(self.shape)
        for _ in range(3000):
            v = temperature * np.logaddexp.reduce(q / temperature, axis=1) if temperature else q.max(1)
            q = (self.rewards + self.gamma * self.moves @ v).reshape(self.shape)
        return q

    def epsilon_greedy(self, epsilon: float) -> np.ndarray:
        return (1 - epsilon) * np.eye(self.shape[1])[self.optimal_q().argmax(1)] + epsilon / self.shape[1]


class TablePolicy:
    def __init__(self, probabilities: np.ndarray) -> None:
        self.probabilities = probabilities

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        chances = self.probabilities[observation]
        return (chances if deterministic else chances / np.random.exponential(size=chances.shape)).argmax(-1), None


def empirical_q(data: Transitions, shape: tuple[int, int], gamma: float = GAMMA) -> np.ndarray:
    """Solve the observed (s, a) to (s', a') table."""
    size = shape[0] * shape[1]
    pairs, next_pairs = data.observations * shape[1] + data.actions, data.next_observations * shape[1] + data.next_actions
    share = 1 / np.bincount(pairs, minlength=size)[pairs]
    moves = sparse.csc_array((share * ~data.terminated, (pairs, next_pairs)), shape=(size, size))
    return spsolve((sparse.identity(size) - gamma * moves).tocsc(), np.bincount(pairs, share * data.rewards, size)).reshape(
        shape
    )


def errors(env_id: str, seed: int, n_steps: int = 100_000, **options) -> dict[str, tuple[float, float]]:
    """RMS errors of the critic and of the empirical table over Q's spread: by visited pair, and weighted by visits."""
    table = Table(env_id)
    probabilities = table.epsilon_greedy(0.3)
    data = collect(TablePolicy(probabilities), env_id, n_steps, seed=seed)
    critic = NeuralTDCritic(table.env.observation_space, table.env.action_space, GAMMA, seed, **options)
    report = critic.fit(data)
    exact, estimates = (
        table.q(probabilities),
        (critic.action_values(np.arange(table.shape[0])), empirical_q(data, table.shape)),
    )
    rows = np.stack([data.observations, data.actions])
    result = {}
    for name, (s, a) in {"by pair": np.unique(rows, axis=1), "by visit": rows}.items():
        result[name] = tuple(np.sqrt(np.mean((q - exact)[s, a] ** 2)) / exact[s, a].std() for q in estimates)
    return result | {"report": report}


if __name__ == "__main__":
    print("| Task | Weighting | Critic | Empirical table | Allowed |\n|---|---|---|---|---|")
    for env_id in TASKS:
        runs = [errors(env_id, seed) for seed in range(100, 103)]
        for name in ("by pair", "by visit"):
            ours, table = np.mean([run[name] for run in runs], axis=0)
            print(f"| {env_id} | {name} | {ours:.3f} | {table:.3f} | {1.5 * table + 0.01:.3f} |")
