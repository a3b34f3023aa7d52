"""
Evaluate a saved agent in its env, then from its replay buffer alone.

    python examples/evaluate_agent.py [--train-steps 20000] [--n-steps 50000] [--out out/evaluate_agent]
"""

import argparse
from pathlib import Path

from stable_baselines3 import DQN

from sb3_neural_td import evaluate

ENV_ID = "CartPole-v1"


def train(folder: Path, n_steps: int) -> None:
    """Stand-in for your own training run: a stock DQN, saved with its replay buffer."""
    options = {"learning_rate": 2e-3, "train_freq": 16, "gradient_steps": 4, "target_update_interval": 250}
    model = DQN("MlpPolicy", ENV_ID, buffer_size=n_steps, exploration_final_eps=0.2, gamma=0.98, seed=0, **options).learn(
        n_steps
    )
    model.save(folder / "agent.zip")
    model.save_replay_buffer(folder / "buffer.pkl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.strip().splitlines()[0])
    parser.add_argument("--train-steps", type=int, default=20_000)
    parser.add_argument("--n-steps", type=int, default=50_000)
    parser.add_argument("--out", type=Path, default=Path("out/evaluate_agent"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    train(args.out, args.train_steps)

    online = evaluate(args.out / "agent.zip", ENV_ID, n_steps=args.n_steps, seed=0)
    print(f"In the env:\n{online}\n")
    logged = evaluate(args.out / "agent.zip", data=args.out / "buffer.pkl", seed=0)
    print(f"From the replay buffer:\n{logged}\n")

    for name, state in {"upright": [0, 0, 0, 0], "falling right": [0, 0, 0.1, 1.0]}.items():
        left, right = online.q([state, state], [0, 1])
        print(f"Pole {name}: V = {online.v(state)[0]:.1f}, Q(left) = {left:.1f}, Q(right) = {right:.1f}")

    online.plot_returns().savefig(args.out / "returns.png")
    online.plot_convergence().savefig(args.out / "convergence.png")
    online.plot_values(inputs=(2, 3), labels=("Pole angle", "Angular velocity")).savefig(args.out / "values.png")
    print(f"Plots are in {args.out}")


if __name__ == "__main__":
    main()
