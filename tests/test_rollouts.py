"""Rollouts in CleanRL's tensors give the rows, and the advantages, that the env really made."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from sb3_neural_td import NeuralTDCritic, SarsaBuffer, Transitions

N_STEPS = 12
NEXT_STEP = AutoresetMode.NEXT_STEP
SAME_STEP = AutoresetMode.SAME_STEP


class Corridor(gym.Env):
    """Each step pays 1 and shows its number. The episode terminates after ``length`` steps."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 1.0, self.t == self.length, False, {}


def corridors(mode, ends=((3, 9), (9, 5), (4, 4))):
    """By default one terminates, one is cut by its time limit, and one does both at once."""
    makers = [lambda end=end: gym.wrappers.TimeLimit(Corridor(end[0]), end[1]) for end in ends]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def rollouts(envs):
    """The arguments of ``from_rollout`` in tensors that are overwritten each time, and a ``SarsaBuffer`` of the same steps."""
    given = {name: th.zeros(N_STEPS, envs.num_envs) for name in ("actions", "rewards", "dones", "terminated")}
    given |= {name: th.zeros(N_STEPS, envs.num_envs, 1) for name in ("observations", "final_observations")}
    buffer = SarsaBuffer(envs)
    observation = envs.reset(seed=0)[0]
    done = np.zeros(envs.num_envs, bool)
    while True:
        for t in range(N_STEPS):
            action = (np.arange(envs.num_envs) + t) % 2
            step = envs.step(action)
            buffer.add(observation, action, step)
            stored = {"observations": observation, "dones": done, "actions": action, "rewards": step[1], "terminated": step[2]}
            for name, value in stored.items():
                given[name][t] = th.tensor(value)
            observation = step[0]
            done = step[2] | step[3]
            for i in np.flatnonzero(step[3]):
                given["final_observations"][t, i] = th.tensor(step[4].get("final_obs", observation)[i])
            if envs.autoreset_mode == AutoresetMode.DISABLED and done.any():
                observation = envs.reset(options={"reset_mask": done})[0]
        yield given | {"next_observation": th.tensor(observation), "next_done": th.Tensor(done)}, buffer


def first_rollout(mode, **kwargs):
    envs = corridors(mode, **kwargs)
    return envs, next(rollouts(envs))[0]


def trained_critic(data):
    critic = NeuralTDCritic(Corridor.observation_space, gamma=0.9, seed=0)
    critic.update(data)
    return critic


@pytest.mark.parametrize("mode", AutoresetMode)
def test_rows_and_advantages_are_those_of_a_sarsa_buffer(mode):
    envs = corridors(mode)
    for _, (given, buffer) in zip(range(4), rollouts(envs), strict=False):
        data = Transitions.from_rollout(envs, **given)
        expected = buffer.get()
        assert data.kept.tolist() == buffer.kept.tolist()
        for name in ("observations", "actions", "rewards", "terminated", "successors"):
            np.testing.assert_array_equal(getattr(data, name), getattr(expected, name))
        goes_on = ~data.terminated
        np.testing.assert_array_equal(data.truncated, expected.truncated & goes_on)
        np.testing.assert_array_equal(data.next_observations[goes_on], data.observations[goes_on] + 1)
        critic = trained_critic(data)
        advantages = critic.advantages(data, 0.7)
        assert (advantages.shape, advantages.dtype) == ((N_STEPS, 3), th.float32)
        np.testing.assert_allclose(advantages[data.kept], critic.advantages(expected, 0.7), atol=1e-6)
        assert not advantages[~data.kept].any()
    assert data.kept.all() == (mode != NEXT_STEP)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
@pytest.mark.parametrize(("end", "value"), [((1, 9), 1), ((9, 1), 10), ((1, 1), 1)])
def test_only_a_termination_stops_the_bootstrap(mode, end, value):
    envs, given = first_rollout(mode, ends=[end] * 2)
    for name in ("observations", "final_observations", "next_observation"):
        given[name].zero_()
    assert trained_critic(Transitions.from_rollout(envs, **given)).predict([0]) == pytest.approx(value, rel=1e-3)


def test_the_rows_outlive_the_loops_tensors():
    envs, given = first_rollout(SAME_STEP)
    data = Transitions.from_rollout(envs, **given)
    for tensor in given.values():
        tensor.fill_(-1)
    assert min(data.observations.min(), data.next_observations.min(), data.rewards.min(), data.actions.min()) == 0


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_arrays_lists_columns_and_dicts_give_the_same(mode):
    envs, given = first_rollout(mode)
    data = Transitions.from_rollout(envs, **given)
    critic = trained_critic(data)
    expected = critic.advantages(data)
    columns = {name: given[name][..., None] for name in ("rewards", "dones", "terminated", "next_done")}
    arrays = {name: tensor.double().numpy() for name, tensor in given.items()}
    for loose in (arrays, {name: tensor.tolist() for name, tensor in given.items()}, given | columns):
        advantages = critic.advantages(Transitions.from_rollout(mode, **loose))
        assert isinstance(advantages, th.Tensor) == isinstance(loose["rewards"], th.Tensor)
        np.testing.assert_allclose(advantages, expected, atol=1e-6)
    keyed = {name: {"t": tensor, "twice": 2 * tensor} for name, tensor in given.items() if "observation" in name}
    following = Transitions.from_rollout(envs, **given | keyed).next_observations
    np.testing.assert_array_equal(following["twice"], 2 * data.next_observations)


def test_new_rewards_keep_the_shape_and_chosen_or_saved_rows_are_flat(tmp_path):
    envs, given = first_rollout(NEXT_STEP)
    data = Transitions.from_rollout(envs, **given)
    critic = trained_critic(data)
    gain = critic.advantages(replace(data, rewards=data.rewards + 1), 0) - critic.advantages(data, 0)
    np.testing.assert_allclose(gain, data.kept, atol=1e-5)
    assert critic.advantages(data[:5]).shape == (5,)
    data.save(tmp_path / "data.npz")
    loaded = Transitions.load(tmp_path / "data.npz")
    np.testing.assert_allclose(critic.advantages(loaded), critic.advantages(data)[data.kept], atol=1e-6)


def test_only_a_time_limit_needs_final_observations():
    envs, given = first_rollout(SAME_STEP, ends=[(3, 9)])
    assert len(Transitions.from_rollout(envs, **given | {"final_observations": None})) == N_STEPS
    envs, given = first_rollout(SAME_STEP)
    with pytest.raises(ValueError, match=r"step 4 of env 1, a time limit.*final_observations"):
        Transitions.from_rollout(envs, **given | {"final_observations": None})
    with pytest.raises(ValueError, match="final_observations must have the shape"):
        Transitions.from_rollout(envs, **given | {"final_observations": th.zeros(N_STEPS, 3, 2)})
    with pytest.raises(ValueError, match="next-step autoreset mode"):
        Transitions.from_rollout(NEXT_STEP, **given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"dones": given["dones"].roll(-1, 0)}, r"dones\[t\] must be"),
        (lambda given: {"dones": given["dones"].roll(-1, 0), "terminated": 0 * given["dones"]}, r"dones\[t\] must be"),
        (lambda given: {"terminated": given["terminated"].roll(1, 0)}, r"terminated\[t\] is what step t returned"),
        (lambda given: {"rewards": given["rewards"].T}, r"rewards must have shape \(steps, 3\)"),
        (lambda given: {"rewards": given["rewards"].flatten()}, r"rewards must have shape \(steps, 3\)"),
        (lambda given: {"observations": given["observations"][1:]}, r"observations has shape \(11, 3, 1\)"),
        (lambda given: {"next_observation": given["observations"]}, "next_observation must hold one step"),
        (lambda given: {"next_done": th.zeros(2)}, "next_done must hold one step"),
        (lambda given: {"dones": given["dones"] + 2}, "a flag must be 0 or 1"),
    ],
)
def test_refusals(change, message):
    envs, given = first_rollout(NEXT_STEP)
    with pytest.raises(ValueError, match=message):
        Transitions.from_rollout(envs, **given | change(given))
