"""SAC in one file, in the manner of CleanRL. ``ReplayTrainer`` replaces its two Q networks, their targets and their loss."""

import argparse

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch import nn

from sb3_neural_td import ReplayTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="Pendulum-v1")
parser.add_argument("--total-timesteps", type=int, default=6000)
parser.add_argument("--learning-starts", type=int, default=200)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--policy-frequency", type=int, default=2)
parser.add_argument("--n-steps", type=int, default=1, help="3 learns faster where the agent can fall or crash")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Actor(nn.Module):
    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        n_inputs, n_actions = env.observation_space.shape[0], env.action_space.shape[0]
        self.layers = nn.Sequential(
            nn.Linear(n_inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2 * n_actions)
        )
        self.low = th.as_tensor(env.action_space.low)
        self.high = th.as_tensor(env.action_space.high)

    def forward(self, observations: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Actions in the env's units, and their log-probabilities."""
        mean, log_std = self.layers(observations).chunk(2, -1)
        normal = th.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        draw = normal.rsample()
        squashed = draw.tanh()
        log_prob = (normal.log_prob(draw) - (1 - squashed**2 + 1e-6).log()).sum(-1)
        return self.low + (squashed + 1) / 2 * (self.high - self.low), log_prob


th.manual_seed(args.seed)
env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))
env.action_space.seed(args.seed)
actor = Actor(env)
log_alpha = th.zeros((), requires_grad=True)
target_entropy = -env.action_space.shape[0] / 2
optimizer = th.optim.Adam([*actor.parameters(), log_alpha], args.learning_rate)
buffer = ReplayBuffer(args.total_timesteps, env.observation_space, env.action_space, "cpu")
trainer = ReplayTrainer(env.observation_space, env.action_space, gamma=0.99, seed=args.seed, n_steps=args.n_steps)


def next_actions(next_observations: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    actions, log_prob = actor(next_observations)
    return actions, -log_alpha.exp() * log_prob


obs, _ = env.reset(seed=args.seed)
for step in range(1, args.total_timesteps + 1):
    with th.no_grad():
        action = env.action_space.sample() if step <= args.learning_starts else actor(th.as_tensor(obs).float())[0].numpy()
    next_obs, reward, terminated, truncated, info = env.step(action)
    timeout = {"TimeLimit.truncated": truncated and not terminated}
    buffer.add(obs, next_obs, action, np.array(reward), np.array(terminated or truncated), [timeout])
    obs = next_obs
    if terminated or truncated:
        print(f"step {step}: return {info['episode']['r']:.0f}")
        obs, _ = env.reset()
    if step <= args.learning_starts:
        continue

    trainer.update(buffer, next_actions)
    if step % args.policy_frequency == 0:
        observations = trainer.sample_observations(buffer, args.batch_size)
        actions, log_prob = actor(observations)
        actor_loss = (log_alpha.exp().detach() * log_prob - trainer.q_values(observations, actions).amin(1)).mean()
        alpha_loss = -log_alpha * (log_prob.detach().mean() + target_entropy)
        optimizer.zero_grad()
        (actor_loss + alpha_loss).backward()
        optimizer.step()
