"""Whatever stock SB3 runs, our on-policy classes run. Whatever a user overrides takes effect, or is refused by name."""

import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from sb3_neural_td import A2C, PPO, NeuralTDCallback, NeuralTDPolicy, SarsaBuffer, contrib
from tests.toys import UNIT, Hook, flip, guess, same, steady, values

QUICK = {"n_steps": 32, "batch_size": 64, "n_epochs": 1, "seed": 0}


def swapped(env, callback=None, total=128, **kwargs):
    return PPO("MlpPolicy", env, **QUICK | kwargs).learn(total, callback)


def with_callback_first(env, callback=None, total=128, **kwargs):
    callbacks = [NeuralTDCallback(), *([callback] if callback else [])]
    return sb3.PPO(NeuralTDPolicy, env, **QUICK | kwargs).learn(total, callbacks)


routes = pytest.mark.parametrize("train", [swapped, with_callback_first])


# Envs that stock tolerates


class Edited(VecEnvWrapper):
    def __init__(self, venv, edit, observation_space=None):
        super().__init__(venv, observation_space)
        self.edit = edit

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.edit(*self.venv.step_wait())


def without(key, infos):
    return [{name: value for name, value in info.items() if name != key} for info in infos]


LOOSE_STEPS = {
    "no infos until the end": lambda obs, rewards, dones, infos: (obs, rewards, dones, infos if dones.any() else []),
    "infos in a tuple": lambda obs, rewards, dones, infos: (obs, rewards, dones, tuple(infos)),
    "infos in an array": lambda obs, rewards, dones, infos: (obs, rewards, dones, np.array(infos)),
    "a step in a list": lambda *step: list(step),
    "float64": lambda obs, rewards, dones, infos: (obs.astype(float), rewards.astype(float), dones.astype(float), infos),
    "whole flags": lambda obs, rewards, dones, infos: (obs, rewards, dones.astype(int), infos),
}


@pytest.mark.parametrize("name", LOOSE_STEPS)
def test_a_loose_step_is_learned_like_a_clean_one(name):
    def make():
        return DummyVecEnv([lambda: gym.wrappers.TimeLimit(Count(), 7)] * 2)

    clean, loose = swapped(make(), total=64), swapped(Edited(make(), LOOSE_STEPS[name]), total=64)
    assert loose.rollout_buffer.returns == pytest.approx(clean.rollout_buffer.returns, rel=1e-3)


class Count(gym.Env):
    """Ten steps that each pay 1, with the step's number in loose observations. At gamma = 1, V = 10 - t."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, show=lambda t: np.array([t, 1.0])):
        self.observation_space = space or spaces.Box(0, 10, (2,))
        self.show = show

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.show(0), {}

    def step(self, action):
        self.t += 1
        return self.show(self.t), 1.0, self.t == 10, False, {}


def counting(**kwargs):
    return DummyVecEnv([lambda: Count(**kwargs)] * 4)


def ends_with(final):
    return lambda obs, rewards, dones, infos: (obs, rewards, dones, [info | {"terminal_observation": final} for info in infos])


LOOSE_ENVS = {
    "floats in an int32 Box": lambda: counting(space=spaces.Box(0, 10, (2,), np.int32)),
    "floats in a uint8 Box": lambda: counting(space=spaces.Box(0, 10, (2,), np.uint8)),
    "a missing axis": lambda: counting(space=spaces.Box(0, 10, (1, 2))),
    "a number for a vector": lambda: counting(show=float),
    "a list": lambda: counting(show=lambda t: [t, 1]),
    "no final observation": lambda: Edited(counting(), lambda *step: (*step[:3], without("terminal_observation", step[3]))),
    "None for a final observation": lambda: Edited(VecNormalize(counting(), norm_reward=False), ends_with(None)),
    "a final observation of another form": lambda: Edited(counting(), ends_with({"inner": np.zeros(5)})),
    "a final observation that is not a number": lambda: Edited(counting(), ends_with(np.full(2, np.nan))),
}


@pytest.mark.parametrize("name", LOOSE_ENVS)
def test_loose_observations_give_true_values(name):
    model = swapped(LOOSE_ENVS[name](), total=512, gamma=1.0)
    observations = model.env.reset()
    for t in range(10):
        assert values(model, observations) == pytest.approx(10 - t, abs=1)
        observations = model.env.step(np.zeros(4, int))[0]


def test_a_time_limit_needs_a_final_observation_that_fits_or_none():
    def record(edit):
        env = Edited(DummyVecEnv([lambda: gym.wrappers.TimeLimit(Count(), 1)]), edit)
        buffer = SarsaBuffer(env)
        return buffer.add(env.reset(), [0], env.step([0]))

    row = record(ends_with(None))
    assert row["truncated"] and row["next_observations"].tolist() == row["observations"].tolist()
    with pytest.raises(ValueError, match="final observation of env 0"):
        record(ends_with(np.zeros(5)))


def test_an_env_may_reuse_its_array():
    shared = np.zeros((4, 2), np.float32)

    def reuse(observations, *others):
        shared[:] = observations
        return shared, *others

    model = swapped(Edited(counting(), reuse), total=512, gamma=1.0)
    assert model.critic.predict([[2, 1], [8, 1]]) == pytest.approx([8, 2], abs=1)


@pytest.mark.parametrize("clip", [0.5, 10])
def test_the_critic_learns_clipped_rewards(clip):
    env = VecNormalize(guess(scale=100), training=False, norm_obs=False, clip_reward=clip)
    env.ret_rms.var = np.float64(100**2)
    model = swapped(env, total=1024, learning_rate=0, policy_kwargs={"log_std_init": -9})
    s = np.float32([-0.9, 0, 0.5])
    assert values(model, 100 + 20 * s[:, None]) == pytest.approx(np.maximum(s - s**2, -clip), abs=0.1)
    assert model.rollout_buffer.rewards.min() >= -clip


# Users' own parts


class Doubling(RolloutBuffer):
    def add(self, obs, action, reward, *others):
        super().add(obs, action, 2 * reward, *others)


class DoublingAtTheEnd(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        self.rewards += 1
        super().compute_returns_and_advantage(last_values, dones)


def double_now(hook):
    hook.locals["rewards"] *= 2


def double_earlier_rows(hook):
    buffer = hook.model.rollout_buffer
    if buffer.pos == buffer.buffer_size - 1:
        buffer.rewards[: buffer.pos] *= 2
        double_now(hook)


def double_and_compute_again(hook):
    hook.model.rollout_buffer.rewards += 1
    hook.model.rollout_buffer.compute_returns_and_advantage(hook.locals["values"], hook.locals["dones"])


@routes
@pytest.mark.parametrize(
    "shaping",
    [
        {"rollout_buffer_class": Doubling},
        {"callback": Hook(double_now)},
        {"callback": Hook(double_earlier_rows)},
    ],
)
def test_shaped_rewards_are_learned_and_a_time_limit_is_bootstrapped_once(train, shaping):
    model = train(flip(), total=256, gamma=0.8, **shaping)
    rollout = model.rollout_buffer
    assert rollout.returns == pytest.approx(2 * np.where(rollout.observations > 0, 1, 0.8) / 0.36, abs=0.15)
    assert isinstance(model.rollout_buffer, shaping.get("rollout_buffer_class", RolloutBuffer))


@routes
@pytest.mark.parametrize(
    "shaping", [{"rollout_buffer_class": DoublingAtTheEnd}, {"callback": Hook(rollout_end=double_and_compute_again)}]
)
def test_a_bonus_added_to_a_full_buffer_is_learned(train, shaping):
    model = train(counting(), total=1024, gamma=1.0, policy_kwargs={"critic_kwargs": {"window": 256}}, **shaping)
    assert model.policy.critic.predict([[2, 1], [8, 1]]) == pytest.approx([16, 4], abs=1.5)


def test_an_episode_that_a_callback_ends_in_the_buffer_ends_for_the_critic():
    def end_after_five_steps(hook):
        buffer = hook.model.rollout_buffer
        buffer.episode_starts[buffer.observations[..., 0] == 5] = 1

    model = swapped(counting(), Hook(end_after_five_steps), total=2048, gamma=1.0)
    assert model.critic.predict([[0, 1], [4, 1], [6, 1]]) == pytest.approx([5, 1, 4], abs=1)


def test_a_buffer_of_ones_own_is_given_real_values():
    class Watching(RolloutBuffer):
        def add(self, obs, action, reward, episode_start, value, log_prob):
            given.append(value[0].item())
            super().add(obs, action, reward, episode_start, value, log_prob)

    given = []
    swapped(steady(), rollout_buffer_class=Watching)
    assert given[-1] == pytest.approx(100, rel=1e-3)


@routes
def test_callbacks_may_read_the_policy_and_the_buffer_at_any_time(train):
    def read(hook):
        policy = hook.model.policy
        policy.set_training_mode(True)
        with th.no_grad():
            seen.append((policy(th.full((1, 1), 110.0))[1].item(), policy.predict_values(th.full((1, 1), 110.0)).item()))
        policy.set_training_mode(False)

    def read_all(hook):
        read(hook)
        assert type(pickle.loads(pickle.dumps(hook.model.rollout_buffer))) is RolloutBuffer
        assert len(next(hook.model.rollout_buffer.get()).returns) == 128

    seen = []
    train(guess(), Hook(read, read_all), total=256)
    assert all(from_forward == predicted for from_forward, predicted in seen) and seen[-2][0] != 0


def test_an_env_that_calls_the_policy_gets_real_values():
    def ask(obs, *others):
        seen.append((model.policy(th.as_tensor(obs))[1][0].item(), values(model, obs)[0]))
        return obs, *others

    seen = []
    model = PPO("MlpPolicy", Edited(guess(), ask), **QUICK)
    model.learn(256)
    assert all(from_forward == predicted for from_forward, predicted in seen) and seen[-1][0] != 0


def test_a_callbacks_locals_hold_the_values_of_the_step_and_then_of_the_last_observations():
    def read(hook, name):
        found.append(dict(hook.locals)["values"][:, 0].tolist())
        expected.append(values(hook.model, np.asarray(hook.locals[name])).tolist())

    found, expected = [], []
    nested = CallbackList([Hook(lambda hook: read(hook, "obs_tensor"), lambda hook: read(hook, "new_obs"))])
    swapped(guess(), nested, total=256)
    np.testing.assert_allclose(found[-20:], expected[-20:], atol=1e-5)
    assert np.ptp(found[-20:]) > 0.5


@routes
def test_reading_values_changes_nothing(train):
    def read(hook):
        hook.model.policy.predict_values(th.zeros(1, 1))

    assert same(train(steady(), Hook(read, read)).policy.state_dict(), train(steady()).policy.state_dict())


def test_the_users_list_of_callbacks_is_left_alone():
    callbacks = [NeuralTDCallback(), Hook(lambda _: orders.append(list(callbacks))), Hook()]
    orders, before = [], list(callbacks)
    sb3.PPO(NeuralTDPolicy, steady(), **QUICK).learn(128, callbacks)
    assert all(order == before for order in orders)


def test_a_callback_that_is_forgotten_the_second_time_raises():
    model = with_callback_first(steady())
    with pytest.raises(RuntimeError, match="NeuralTDCallback"):
        model.learn(64)


def test_a_callback_may_reset_the_env():
    def reset(hook):
        hook.model._last_obs = hook.training_env.reset()
        hook.model._last_episode_starts = np.ones(4, bool)

    model = swapped(VecNormalize(counting(), norm_reward=False), Hook(rollout_end=reset), total=512, gamma=1.0)
    assert model.critic.predict([[2, 1], [8, 1]]) == pytest.approx([8, 2], abs=1)


def test_a_script_may_fill_the_buffer_itself():
    model = PPO("MlpPolicy", VecNormalize(counting(), norm_reward=False), gamma=1.0, **QUICK)
    model.set_logger(sb3.common.logger.Logger(None, []))
    buffer, observations, starts = model.rollout_buffer, model.env.reset(), np.ones(4)
    for _ in range(4):
        buffer.reset()
        while not buffer.full:
            with th.no_grad():
                actions, state_values, log_probs = model.policy(th.as_tensor(observations))
            following, rewards, dones, _ = model.env.step(actions.numpy())
            buffer.add(observations, actions.numpy(), rewards, starts, state_values, log_probs)
            observations, starts = following, dones
        buffer.compute_returns_and_advantage(model.policy.predict_values(th.as_tensor(observations)).detach(), dones)
        model.train()
    assert model.critic.predict([[2, 1], [8, 1]]) == pytest.approx([8, 2], abs=1)


class TwoGroups(ActorCriticPolicy):
    def _build(self, lr_schedule):
        super()._build(lr_schedule)
        heads = [*self.action_net.parameters(), *self.value_net.parameters()]
        groups = [{"params": self.mlp_extractor.parameters(), "weight_decay": 0.1}, {"params": heads}]
        self.optimizer = th.optim.Adagrad(groups, lr=lr_schedule(1))


def test_a_policys_own_optimizer_is_kept(tmp_path):
    PPO(TwoGroups, guess(), **QUICK).learn(128).save(tmp_path / "model")
    policy = PPO.load(tmp_path / "model").policy
    assert type(policy.optimizer) is th.optim.Adagrad
    assert [(len(group["params"]), group["weight_decay"]) for group in policy.optimizer.param_groups] == [(4, 0.1), (2, 0)]
    assert policy.optimizer.state[policy.action_net.weight]["step"] == 2


class Halved(NeuralTDPolicy):
    def predict_values(self, obs):
        return super().predict_values(obs) / 2


class StockHalved(ActorCriticPolicy):
    def predict_values(self, obs):
        return super().predict_values(obs) / 2


class Restated(ActorCriticPolicy):
    def predict_values(self, obs):
        return self.value_net(self.mlp_extractor.forward_critic(self.extract_features(obs)))

    def _predict(self, observation, deterministic=False):
        return th.full((len(observation), 1), 0.25)


def test_overridden_methods_take_effect_or_are_refused_by_name(tmp_path):
    assert PPO(Halved, steady(), **QUICK).learn(64).rollout_buffer.values == pytest.approx(50, rel=1e-3)
    with pytest.raises(ValueError, match=r"StockHalved\.predict_values"):
        PPO(StockHalved, steady())
    sb3.PPO(StockHalved, steady()).save(tmp_path / "stock")
    with pytest.warns(UserWarning, match=r"StockHalved\.predict_values"):
        PPO.load(tmp_path / "stock")
    model = PPO(Restated, steady(), **QUICK).learn(64)
    assert values(model, np.zeros((1, 1))) == pytest.approx(100, rel=1e-3)
    assert model.predict(np.zeros(1))[0] == 0.25


# Torch habits


@pytest.mark.parametrize("algorithm", [PPO, A2C, contrib.MaskablePPO])
def test_the_critic_learns_under_a_frozen_actor(algorithm):
    class Masked(Count):
        def action_masks(self):
            return np.ones(2, bool)

    model = algorithm("MlpPolicy", DummyVecEnv([Masked] * 4), n_steps=64, gamma=1.0, seed=0)
    before = model.policy.requires_grad_(False).parameters_to_vector()
    model.learn(512)
    assert (model.policy.parameters_to_vector() == before).all()
    assert model.critic.predict([[2, 1], [8, 1]]) == pytest.approx([8, 2], abs=1)


def test_a_deep_copy_of_a_model_learns_alone():
    model = swapped(guess())
    before = copy.deepcopy(model.policy.state_dict())
    model.predict(np.zeros(1))  # as in stock, the latest distribution must not hold a gradient
    model.set_logger(sb3.common.logger.Logger(None, []))
    twin = copy.deepcopy(model).learn(128)
    assert twin.critic is twin.policy.critic and twin.critic.n_updates > model.critic.n_updates
    assert same(model.policy.state_dict(), before)


def test_a_compiled_policy_learns():
    model = PPO("MlpPolicy", steady(), **QUICK)
    model.policy = th.compile(model.policy, backend="eager")
    assert model.learn(64).rollout_buffer.returns == pytest.approx(100, rel=1e-3)


def test_models_and_policies_go_through_file_objects():
    model = swapped(guess())
    for owner, load in ((model, lambda file: PPO.load(file).critic), (model.policy, lambda f: NeuralTDPolicy.load(f).critic)):
        file = io.BytesIO()
        owner.save(file)
        file.seek(0)
        assert load(file).predict([110]) == model.critic.predict([110]) != 0


@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
def test_stock_warns_of_an_mlp_on_a_gpu_and_so_do_we(policy, recwarn):
    model = PPO(policy, steady(observation_space=UNIT if policy == "MlpPolicy" else spaces.Box(0, 255, (1, 36, 36), np.uint8)))
    model.device = th.device("cuda")
    model._maybe_recommend_cpu()
    assert any("on the GPU" in str(warning.message) for warning in recwarn) == (policy == "MlpPolicy")
