"""What the three kinds of env say about the steps that they give."""

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

type Env = gym.Env | VectorEnv | VecEnv
ENVS = (gym.Env, VectorEnv, VecEnv)


def describe_env(env: object) -> tuple[gym.Space, gym.Space, int, AutoresetMode]:
    """The spaces of one env, the number of envs, and when they reset."""
    if isinstance(env, VecEnv):
        return env.observation_space, env.action_space, env.num_envs, AutoresetMode.SAME_STEP
    if isinstance(env, VectorEnv):
        # Vector envs of one class can share their metadata, so the attribute is the safer source.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        return env.single_observation_space, env.single_action_space, env.num_envs, AutoresetMode(mode)
    if isinstance(env, gym.Env):
        return env.observation_space, env.action_space, 1, AutoresetMode.DISABLED
    raise ValueError(f"env must be a Gymnasium env, a Gymnasium vector env or an SB3 VecEnv, got {type(env).__name__}")
