"""Policies that keep state, or a generator of their own."""

import functools
import itertools
import random
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO

from sb3_neural_td import collect, evaluate
from tests.test_evaluate import QUICK, Clock, contains
from tests.test_evaluate_figures import HOLDERS


class Echo(gym.Env):
    """Pays 1 for repeating the observation before this one, or 0 at the start. Only a right memory earns at every step."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.before, self.now, self.left = 0, self.np_random.integers(1, 5), self.np_random.integers(2, 7)
        return self.now, {}

    def step(self, action):
        reward = float(action == self.before)
        self.before, self.now, self.left = self.now, self.np_random.integers(1, 5), self.left - 1
        return self.now, reward, False, self.left == 0, {}


class Attribute:
    last = 0

    def __call__(self, observation):
        action, self.last = self.last, observation
        return action


class Slots:
    __slots__ = ("last",)

    def __init__(self):
        self.last = 0

    act = Attribute.__call__


class NeedsReset(Attribute):
    last = 3

    def reset(self):
        self.last = 0


class InPlace:
    def __init__(self, zeros):
        self.parts = {"last": zeros(1)}

    def predict(self, observations, deterministic):
        actions = np.full(len(observations), int(self.parts["last"][0]))
        self.parts["last"][0] = int(observations[0])
        return actions, None


class ReturnsState:
    def predict(self, observations, state=None, episode_start=None, deterministic=False):
        return np.where(episode_start, 0, observations if state is None else state), observations


class KeepsRows:
    last = 0

    def predict(self, observations, state=None, episode_start=None, deterministic=False):
        actions, self.last = np.where(episode_start, 0, self.last), observations
        return actions, None


def closure():
    last = 0

    def policy(observation):
        nonlocal last
        action, last = last, observation
        return action

    return policy


LAST = 0


def with_global(observation):
    global LAST
    action, LAST = LAST, observation
    return action


def with_history(history, observation):
    history.append(observation)
    return history[-2]


POLICIES = {
    "attribute": Attribute,
    "slots": lambda: Slots().act,
    "reset": NeedsReset,
    "array": lambda: InPlace(np.zeros),
    "tensor": lambda: InPlace(th.zeros),
    "int32 tensor": lambda: InPlace(functools.partial(th.zeros, dtype=th.int32)),
    "bfloat16 tensor": lambda: InPlace(functools.partial(th.zeros, dtype=th.bfloat16)),
    "returned state": ReturnsState,
    "rows": KeepsRows,
    "closure": closure,
    "global": lambda: with_global,
    "list": lambda: functools.partial(with_history, [0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", POLICIES)
def test_each_episode_has_a_memory_of_its_own(name, holder):
    result = evaluate(POLICIES[name](), HOLDERS[holder](Echo), n_episodes=15, seed=0, use_critic=False)
    assert result.data.rewards.all() and len(set(result.episode_return.samples)) > 2


def test_the_memory_is_left_as_it_was_and_collect_keeps_it_too():
    history = [0]
    assert collect(functools.partial(with_history, history), Echo, 100, n_envs=4).rewards.all() and history == [0]


def test_a_policys_own_records_are_not_lost():
    shown = []
    data = collect(lambda observation: shown.append(observation) or 0, Echo, 100, n_envs=4)
    assert shown == data.observations.tolist()


def test_state_that_a_second_call_undoes_or_that_shows_late():
    class Alternates:
        def __init__(self):
            self.on = False

        def __call__(self, observation):
            self.on = not self.on
            return int(self.on)

    assert evaluate(Alternates(), lambda: Clock((5,)), n_episodes=8).episode_return.samples.tolist() == [8] * 8

    class Latches:
        seen = False

        def __call__(self, observation):
            if observation[2] > 0.1:
                self.seen = True
            return int(self.seen)

    alone = evaluate(Latches(), "CartPole-v1", n_episodes=20, n_envs=1, seed=0, use_critic=False).episode_length.samples
    assert np.array_equal(evaluate(Latches(), "CartPole-v1", n_episodes=20, seed=0).episode_length.samples, alone)


def test_what_the_env_writes_is_not_taken_for_the_policys_memory():
    shared = {"before": None, "calls": 0}

    class Telling(Echo):
        def step(self, action):
            outcome = super().step(action)
            shared["before"] = self.before * (self.left > 0)
            return outcome

    def policy(observation):
        shared["calls"] += 1
        return shared["before"] or 0

    assert collect(policy, Telling(), 100, seed=0).rewards.all() and shared["calls"] >= 100


def test_a_policys_annotations_need_not_resolve():
    class Annotated:
        def reset(self) -> OnlyForTheTypeChecker:  # noqa: F821
            pass

        def predict(self, observations: OnlyForTheTypeChecker, deterministic=False):  # noqa: F821
            return np.zeros(len(observations), int), None

    result, plain = (evaluate(policy, "CartPole-v1", n_episodes=4, seed=0) for policy in (Annotated(), lambda _: 0))
    assert result.value == plain.value


def test_an_iterator_gets_one_env():
    actions = itertools.cycle([0, 1])
    assert set(evaluate(lambda _: next(actions), lambda: Clock((4,)), n_episodes=8).episode_return.samples) == {6}
    with pytest.raises(ValueError, match="pass a single env"):
        evaluate(lambda _: next(actions), HOLDERS["NextStep"](lambda: Clock((4,))))


def test_the_value_functions_of_a_policy_with_a_memory():
    result = evaluate(Attribute(), Echo, gamma=0.5, n_steps=400, seed=0, **QUICK)
    assert contains(result.interval, np.mean(2 - 2 * 0.5 ** np.arange(2, 7))) and result.v([1, 4]) == pytest.approx(
        2, rel=0.01
    )


def test_a_recurrent_model_plays_as_it_does_alone(tmp_path):
    model = RecurrentPPO("MlpLstmPolicy", Echo(), policy_kwargs={"lstm_hidden_size": 8, "net_arch": []}, seed=0)
    model.save(tmp_path / "model")
    result = evaluate(tmp_path / "model.zip", Echo, n_episodes=12, n_envs=4, deterministic=True, seed=0, use_critic=False)
    data, forgetful = result.data, []
    for row in np.setdiff1d(np.arange(len(data)), data.successors):
        state = None
        while row >= 0:
            action, state = model.predict(data.observations[row], state, deterministic=True)
            assert action == data.actions[row]
            forgetful.append(action == model.predict(data.observations[row], deterministic=True)[0])
            row = data.successors[row]
    assert len(forgetful) == len(data) and not all(forgetful)
    with pytest.raises(ValueError, match="Recurrent"):
        evaluate(model, data=data)


def test_logs_refuse_a_memory_but_not_a_cache():
    data, table = collect(lambda _: 1, Echo(), 200, seed=0), defaultdict(lambda: 1)
    for policy in (Attribute(), ReturnsState()):
        with pytest.raises(ValueError, match=r"keeps state|hidden state"):
            evaluate(policy, data=data, action_space=Echo.action_space)
    cached, plain = (evaluate(policy, data=data, gamma=0.5, seed=0, **QUICK) for policy in (lambda s: table[s], lambda _: 1))
    assert cached.value == plain.value


def test_a_policy_that_looks_into_the_env_is_not_asked_again():
    """Asked later about an earlier step it would answer for the wrong state, and its luck would not have mean zero."""
    env = Echo()
    result = evaluate(lambda _: env.before if random.random() < 0.5 else 0, env, gamma=1, n_steps=2000, seed=0, **QUICK)
    assert not result.episodes.can_replay and contains(result.interval, 1 + 0.5 * 3)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.integers(2)),
        (np.random.RandomState, lambda rng: rng.randint(2)),
        (random.Random, lambda rng: rng.randrange(2)),
        (lambda seed: th.Generator().manual_seed(seed), lambda rng: int(th.randint(2, (), generator=rng))),
        (lambda seed: spaces.Discrete(2, seed=seed), lambda space: space.sample()),
    ],
)
def test_a_seed_reaches_a_policys_own_generator_and_leaves_it_as_it_was(make, draw):
    def returns(generator, seed):
        result = evaluate(lambda _: draw(generator), lambda: Clock((9,)), n_episodes=12, seed=seed)
        return result.episode_return.samples.tolist()

    used = make(1)
    assert returns(used, 0) == returns(make(2), 0) != returns(used, 5) and len(set(returns(used, 0))) > 1
    fresh = make(1)
    assert [draw(used) for _ in range(30)] == [draw(fresh) for _ in range(30)]
