"""Raw units under any arrangement of wrappers around VecNormalize."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_neural_td import DQN, PPO, collect
from sb3_neural_td.algorithms.units import Units
from tests.toys import guess, steady

THREE = spaces.Discrete(3)


class Times(VecEnvWrapper):
    """Multiplies the observations, and keeps their space."""

    def __init__(self, venv, factor):
        super().__init__(venv)
        self.factor = factor

    def reset(self):
        return self.factor * self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        for i in np.flatnonzero(dones):
            infos[i]["terminal_observation"] = self.factor * infos[i]["terminal_observation"]
        return self.factor * observations, rewards, dones, infos


class Squashing(VecNormalize):
    def _normalize_obs(self, obs, obs_rms):
        return -np.tanh(super()._normalize_obs(obs, obs_rms) / 2)


KEEP_RAW = {
    "one": VecNormalize,
    "a wrapper that only watches": lambda env: Times(VecNormalize(env), 1),
    "rewards outside": lambda env: VecNormalize(VecNormalize(env, norm_reward=False), norm_obs=False),
    "rewards inside": lambda env: VecNormalize(VecNormalize(env, norm_obs=False), norm_reward=False),
    "rewards twice": lambda env: VecNormalize(VecNormalize(env), norm_obs=False),
}
CHANGE = {
    "a subclass": Squashing,
    "flipped": lambda env: Times(VecNormalize(env), -1),
    "beyond the clip": lambda env: Times(VecNormalize(env), 30),
    "twice": lambda env: VecNormalize(VecNormalize(env)),
    "stacked": lambda env: VecNormalize(VecFrameStack(VecNormalize(env, norm_reward=False), 2), norm_obs=False),
}


@pytest.mark.parametrize("name", KEEP_RAW | CHANGE)
def test_the_policy_gets_true_values_for_what_it_sees(name):
    """The actor's action is 0, so V(s) = 50 (s - s²)."""
    base = guess(16, scale=50)
    env = (KEEP_RAW | CHANGE)[name](base)
    model = PPO("MlpPolicy", env, learning_rate=0, n_steps=32, n_epochs=1, policy_kwargs={"log_std_init": -9}, seed=0)
    for train in (model.learn, model.warm_up_critic):
        train(1024)
        seen = th.as_tensor(env.reset())
        s = np.array(base.get_attr("s"))
        values = model.policy.predict_values(seen).detach() * model.policy.units.reward_scale
        assert values[:, 0].numpy() == pytest.approx(50 * (s - s**2), abs=8)
        if name in KEEP_RAW:
            assert model.critic.predict(100 + 20 * s[:, None]) == pytest.approx(50 * (s - s**2), abs=8)


@pytest.mark.parametrize("name", KEEP_RAW | CHANGE)
def test_collect_shows_the_policy_what_the_env_would(name):
    def make():
        env = (KEEP_RAW | CHANGE)[name](guess(1, scale=50))
        env.reset()
        for _ in range(20):
            env.step(np.zeros((1, 1)))
        return env

    def policy(observation):
        shown.append(observation)
        return np.zeros(1)

    shown, twin = [], make()
    data = collect(policy, make(), 10)
    wrapper = twin
    while isinstance(wrapper, VecEnvWrapper):
        vars(wrapper).update(training=False, norm_reward=False)
        wrapper = wrapper.venv
    observation = twin.reset()
    for row in range(10):
        assert shown[row] == pytest.approx(observation[0], rel=1e-4, abs=1e-4)
        if name in KEEP_RAW:
            assert data.observations[row, 0] == np.float32(100 + 20 * twin.get_attr("s")[0])
        observation, rewards, *_ = twin.step(np.zeros((1, 1)))
        assert data.rewards[row] == rewards[0]


@pytest.mark.parametrize("outer", [VecMonitor, lambda env: Times(env, 1), lambda env: VecFrameStack(env, 2)])
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_the_statistics_of_training_win_over_fresh_ones(outer):
    trained = VecNormalize(guess())
    model = PPO("MlpPolicy", outer(trained), n_steps=32, n_epochs=1, seed=0).learn(128)
    fresh = outer(VecNormalize(guess()))
    expected, got = (collect(model, env, 20, deterministic=True, seed=1) for env in (model.env, fresh))
    assert got.actions == pytest.approx(expected.actions)
    assert fresh.obs_rms.count < 1


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_no_dtype_decides_whether_vecnormalize_is_undone(dtype):
    env = VecNormalize(steady(observation_space=spaces.Box(0, 255, (3,), dtype), action_space=THREE))
    model = DQN("MlpPolicy", env, buffer_size=100, learning_starts=20, seed=0).learn(40)
    env.training = False
    assert model.policy.units.raw(env.reset()) == pytest.approx(env.get_original_obs(), abs=1e-3)


def test_a_formula_that_a_replay_buffer_hides_is_refused_by_name():
    with pytest.raises(ValueError, match="Squashing overrides"):
        DQN("MlpPolicy", Squashing(steady(action_space=THREE)), buffer_size=100, learning_starts=4).learn(20)


def test_units_forget_a_wrapper_that_is_gone_and_survive_arithmetic():
    env = VecNormalize(guess(scale=50))
    env.reset()
    env.step(np.zeros((4, 1)))
    units, x = Units(env.observation_space), np.float32([[3.0]])
    plain = copy.deepcopy(units.state_dict())
    units.follow(env)
    assert units.raw(x) == pytest.approx(env.unnormalize_obs(x)) and units.reward_scale > 1
    units.follow(env.venv)
    assert units.raw(x) is x and units.reward_scale == 1
    units.load_state_dict({name: entry + 1e-3 for name, entry in plain.items()})
    assert units.raw(x) == pytest.approx(x, abs=0.01) and units.normalize_obs(x) == pytest.approx(x, abs=0.01)
