"""
PPO in the style of CleanRL's ppo.py, with its value network replaced by a Neural TD critic.

The lines marked "critic" are the whole change. The value network, its loss and the loop that computes GAE are gone.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from sb3_neural_td import NeuralTDCritic, Transitions  # critic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="CartPole-v1", help="an env with vector observations and discrete actions")
parser.add_argument("--total-timesteps", type=int, default=50_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--num-envs", type=int, default=4)
parser.add_argument("--num-steps", type=int, default=128)
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--gae-lambda", type=float, help="by default, it follows the data")
parser.add_argument("--num-minibatches", type=int, default=4)
parser.add_argument("--update-epochs", type=int, default=4)
parser.add_argument("--clip-coef", type=float, default=0.2)
parser.add_argument("--ent-coef", type=float, default=0.01)
parser.add_argument("--max-grad-norm", type=float, default=0.5)
args = parser.parse_args()
torch.manual_seed(args.seed)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


envs = gym.make_vec(args.env_id, args.num_envs, vectorization_mode="sync")
envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=20)
actor = nn.Sequential(
    layer_init(nn.Linear(gym.spaces.flatdim(envs.single_observation_space), 64)),
    nn.Tanh(),
    layer_init(nn.Linear(64, 64)),
    nn.Tanh(),
    layer_init(nn.Linear(64, gym.spaces.flatdim(envs.single_action_space)), std=0.01),
).to(device)
optimizer = torch.optim.Adam(actor.parameters(), lr=args.learning_rate, eps=1e-5)
critic = NeuralTDCritic(envs.single_observation_space, gamma=args.gamma, seed=args.seed)  # critic

shape = (args.num_steps, args.num_envs)
obs = torch.zeros(shape + envs.single_observation_space.shape, device=device)
actions = torch.zeros(shape, device=device)
logprobs = torch.zeros(shape, device=device)
rewards = torch.zeros(shape, device=device)
dones = torch.zeros(shape, device=device)
terminated = torch.zeros(shape, device=device)  # critic

next_obs = torch.Tensor(envs.reset(seed=args.seed)[0]).to(device)
next_done = torch.zeros(args.num_envs, device=device)
batch_size = args.num_steps * args.num_envs
for global_step in range(batch_size, args.total_timesteps + 1, batch_size):
    for step in range(args.num_steps):
        obs[step] = next_obs
        dones[step] = next_done
        with torch.no_grad():
            policy = Categorical(logits=actor(next_obs))
            action = policy.sample()
        actions[step] = action
        logprobs[step] = policy.log_prob(action)

        next_obs, reward, terminations, truncations, _ = envs.step(action.cpu().numpy())
        rewards[step] = torch.tensor(reward)
        terminated[step] = torch.tensor(terminations)  # critic
        next_obs = torch.Tensor(next_obs).to(device)
        next_done = torch.Tensor(terminations | truncations).to(device)

    data = Transitions.from_rollout(envs, obs, actions, rewards, dones, next_obs, next_done, terminated=terminated)  # critic
    critic.update(data)  # critic
    advantages = critic.advantages(data, "auto" if args.gae_lambda is None else args.gae_lambda)  # critic

    # Flatten the batch, and leave out the steps that only reset an env.
    b_obs = obs[data.kept]
    b_actions = actions[data.kept]
    b_logprobs = logprobs[data.kept]
    b_advantages = advantages[data.kept]

    for _ in range(args.update_epochs):
        for mb_inds in torch.randperm(len(b_obs)).chunk(args.num_minibatches):
            policy = Categorical(logits=actor(b_obs[mb_inds]))
            ratio = (policy.log_prob(b_actions[mb_inds]) - b_logprobs[mb_inds]).exp()
            mb_advantages = b_advantages[mb_inds]
            mb_advantages = (mb_advantages - mb_advantages.mean()) / (mb_advantages.std() + 1e-8)

            clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = torch.max(-mb_advantages * ratio, -mb_advantages * clipped_ratio).mean()
            loss = pg_loss - args.ent_coef * policy.entropy().mean()

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(actor.parameters(), args.max_grad_norm)
            optimizer.step()

    if envs.return_queue:
        print(f"{global_step} steps, return {np.mean(envs.return_queue):.0f}")
