"""An actor-critic in plain torch and Gymnasium. The lines marked "critic" are all that the critic needs."""

import argparse

import gymnasium as gym
import numpy as np
import torch as th

from sb3_neural_td import NeuralTDCritic, SarsaBuffer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=120)
args = parser.parse_args()
th.manual_seed(0)

env = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", num_envs=16), buffer_length=20)
actor = th.nn.Sequential(th.nn.Linear(4, 64), th.nn.Tanh(), th.nn.Linear(64, 2))
optimizer = th.optim.Adam(actor.parameters(), lr=5e-3)
critic = NeuralTDCritic(env.single_observation_space, gamma=0.99, seed=0)  # critic
buffer = SarsaBuffer(env)  # critic

obs, _ = env.reset(seed=0)
for iteration in range(1, args.iterations + 1):
    for _ in range(32):
        with th.no_grad():
            actions = th.distributions.Categorical(logits=actor(th.as_tensor(obs))).sample().numpy()
        step = env.step(actions)
        buffer.add(obs, actions, step)  # critic
        obs = step[0]

    data = buffer.get()  # critic
    critic.update(data)  # critic
    advantages = th.as_tensor(critic.advantages(data, gae_lambda=0.8))  # critic

    policy = th.distributions.Categorical(logits=actor(th.as_tensor(data.observations)))
    loss = -(policy.log_prob(th.as_tensor(data.actions)) * (advantages - advantages.mean()) / (advantages.std() + 1e-8)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if iteration % 20 == 0:
        print(f"{iteration * 32 * env.num_envs} steps, return {np.mean(env.return_queue):.0f}")
