import copy
import pickle
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_neural_td import A2C, PPO, NeuralTDCallback, NeuralTDPolicy, contrib
from tests.toys import PICTURE, UNIT, Extractor, Hook, flip, guess, same, steady, values

QUICK = {"n_steps": 32, "batch_size": 64, "n_epochs": 2, "seed": 0}
THREE = spaces.Discrete(3)


def test_ppo_learns_cartpole():
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), n_steps=64, batch_size=256, learning_rate=2e-3, seed=0)
    model.learn(12_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-15:]) > 150
    upright, falling = model.critic.predict([[0, 0, 0, 0], [0, 1, 0.18, 1]])
    assert upright > falling + 10


@pytest.mark.parametrize("algorithm", [PPO, A2C, contrib.TRPO, contrib.MaskablePPO])
def test_a_time_limit_is_bootstrapped_once(algorithm):
    model = algorithm("MlpPolicy", steady(action_space=THREE), n_steps=64, seed=0).learn(256)
    assert values(model, model.env.reset()) == pytest.approx(100, rel=1e-3)
    assert model.rollout_buffer.returns == pytest.approx(100, rel=1e-3)
    assert model.logger.name_to_value["train/value_loss"] < 0.01


@pytest.mark.parametrize("algorithm", [PPO, contrib.TRPO])
def test_the_logged_value_loss_is_the_critics(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=256, seed=0).learn(256)
    rollout = model.rollout_buffer
    errors = model.critic.predict(rollout.observations) - rollout.returns.ravel()
    assert model.logger.name_to_value["train/value_loss"] == pytest.approx(np.mean(errors**2), rel=1e-3)


@pytest.mark.parametrize("critic_type", ["V", "Q"])
def test_advantages_are_gae_with_real_values(critic_type):
    log = []

    def record(hook):
        finals = [
            info.get("terminal_observation", obs)
            for info, obs in zip(hook.locals["infos"], hook.locals["new_obs"], strict=True)
        ]
        log.append((hook.model._last_obs, hook.locals["rewards"].copy(), np.array(finals), hook.locals["dones"]))

    def check(hook):
        expected, tail = [], 0
        for obs, reward, next_obs, done in reversed(log):
            tail = reward + 0.9 * values(model, next_obs) - values(model, obs) + 0.9 * 0.7 * ~done * tail
            expected.append(tail)
        np.testing.assert_allclose(model.rollout_buffer.advantages, expected[::-1], atol=2e-3)
        checked.append(sum(done.sum() for *_, done in log))

    env, checked = make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"max_episode_steps": 13}), []
    model = PPO("MlpPolicy", env, gamma=0.9, gae_lambda=0.7, policy_kwargs={"critic_type": critic_type}, **QUICK)
    model.learn(64, callback=Hook(record, check))
    assert checked == [4]


@pytest.mark.parametrize("action_space", [THREE, UNIT, spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)], ids=str)
def test_v_is_the_expectation_of_q(action_space):
    model = PPO("MlpPolicy", guess(action_space=action_space), policy_kwargs={"critic_type": "Q"}, **QUICK).learn(512)
    obs = np.full((4000, 1), 110, np.float32)
    q = model.critic.predict(obs, model.predict(obs)[0])
    assert q.std() > 0.3
    assert values(model, obs[:1]) == pytest.approx(q.mean(), abs=0.3 * q.std())


def test_the_critic_stays_in_raw_units_under_vecnormalize():
    env = VecNormalize(guess(scale=500), clip_reward=1e6)
    model = PPO("MlpPolicy", env, policy_kwargs={"critic_type": "Q"}, **QUICK).learn(1024)
    raw = np.float32([[90], [110]])
    assert model.critic.predict(raw, [[0.0], [0.5]]) == pytest.approx([-375, 250], abs=30)
    model = PPO("MlpPolicy", env, **QUICK).learn(256)
    expected = model.critic.predict(raw) / np.sqrt(env.ret_rms.var)
    assert values(model, env.normalize_obs(raw)) == pytest.approx(expected, rel=1e-3)


def assert_flip_is_learned(model):
    """The level of the values, and the step between the two states, which no constant has."""
    first = values(model, model.env.reset())
    second = values(model, model.env.step(np.zeros((model.n_envs, 1)))[0])
    assert second == pytest.approx(1 / (1 - model.gamma**2), rel=0.03)
    assert second - first == pytest.approx(1 / (1 + model.gamma), abs=0.1)


@pytest.mark.parametrize(
    ("make_env", "kwargs"),
    [
        (lambda: flip(n_envs=1), {"n_steps": 64}),
        (lambda: flip(n_envs=64), {"n_steps": 5}),
        (
            lambda: flip(observation_space=spaces.Discrete(5), shown=(1, 4)),
            {"learning_rate": lambda progress: 1e-3 * progress},
        ),
        (
            lambda: flip(observation_space=spaces.MultiDiscrete([2, 3]), shown=([0, 2], [0, 1])),
            {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [8]}}},
        ),
        (lambda: VecFrameStack(VecNormalize(flip(), norm_reward=False), 2), {"clip_range_vf": 0.2}),
        (flip, {"use_sde": True, "policy_kwargs": {"squash_output": True, "critic_type": "Q"}}),
        (flip, {"policy_kwargs": {"share_features_extractor": False, "critic_kwargs": {"depth": 2, "updates_per_step": 100}}}),
    ],
)
def test_what_real_scripts_use(make_env, kwargs):
    env = make_env()
    assert_flip_is_learned(PPO("MlpPolicy", env, gamma=0.8, **QUICK | kwargs).learn(max(512, 20 * env.num_envs)))


def test_a_long_horizon_is_reached_in_one_rollout():
    model = PPO("MlpPolicy", steady(n_envs=1), gamma=0.9999, **QUICK | {"n_steps": 64}).learn(64)
    assert values(model, model.env.reset()) == pytest.approx(10_000, rel=1e-3)


def test_subprocesses_give_the_same_model():
    envs = [
        make_vec_env("CartPole-v1", 2, vec_env_cls=kind, vec_env_kwargs=kwargs)
        for kind, kwargs in [(None, {}), (SubprocVecEnv, {"start_method": "fork"})]
    ]
    first, second = (PPO("MlpPolicy", env, **QUICK).learn(128) for env in envs)
    envs[1].close()
    assert same(first.policy.state_dict(), second.policy.state_dict())


def test_the_critic_reads_chosen_keys():
    space = spaces.Dict({"seen": UNIT, "ignored": spaces.Discrete(4)})
    env = flip(observation_space=space, shown=({"seen": [-0.5], "ignored": 0}, {"seen": [0.5], "ignored": 3}))
    model = PPO("MultiInputPolicy", env, gamma=0.8, policy_kwargs={"critic_kwargs": {"observation_keys": ["seen"]}}, **QUICK)
    assert_flip_is_learned(model.learn(256))
    assert model.critic.predict({"seen": [[-0.5], [0.5]]}) == pytest.approx(np.array([0.8, 1]) / 0.36, abs=0.1)


class Custom(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, features_extractor_class=Extractor)


def test_a_custom_policy_and_extractor_keep_working(tmp_path):
    model = PPO(Custom, guess(), **QUICK)
    before = model.policy.features_extractor.linear.weight.clone()
    model.learn(256).save(tmp_path / "model")
    assert not th.equal(before, model.policy.features_extractor.linear.weight)
    assert PPO.load(tmp_path / "model").critic.predict([110]) == model.critic.predict([110]) != 0
    assert pickle.loads(pickle.dumps(model.policy)).critic.predict([110]) == model.critic.predict([110])


@pytest.mark.parametrize("algorithm", [A2C, PPO, partial(PPO, clip_range_vf=0.01)])
@pytest.mark.parametrize(("space", "share", "kept"), [(PICTURE, True, True), (PICTURE, False, False), (UNIT, True, False)])
def test_the_value_loss_trains_only_the_shared_features_of_images(algorithm, space, share, kept, tmp_path):
    def train(vf_coef):
        kwargs = {"features_extractor_class": Extractor, "share_features_extractor": share}
        env = steady(4, observation_space=space)
        return algorithm("MlpPolicy", env, n_steps=32, vf_coef=vf_coef, policy_kwargs=kwargs, seed=0).learn(128)

    model = train(0.5)
    assert same(model.policy.features_extractor.state_dict(), train(0).policy.features_extractor.state_dict()) != kept
    model.policy.save(tmp_path / "policy")
    assert same(type(model.policy).load(tmp_path / "policy").state_dict(), model.policy.state_dict())
    obs = th.as_tensor(space.sample()[None])
    assert model.policy.evaluate_actions(obs, th.zeros(1, 1))[0] == model.policy.predict_values(obs)  # the critic's


@pytest.mark.parametrize("space", [PICTURE, UNIT])
def test_a_stock_actor_with_its_own_extractor_keeps_it(space, tmp_path):
    kwargs = {"features_extractor_class": Extractor, "share_features_extractor": False}
    stock = sb3.PPO("MlpPolicy", steady(observation_space=space), policy_kwargs=kwargs)
    stock.save(tmp_path / "stock")
    loaded = PPO.load(tmp_path / "stock")
    assert same(loaded.policy.pi_features_extractor.state_dict(), stock.policy.pi_features_extractor.state_dict())


def test_the_callback_route_gives_the_same_weights():
    given = QUICK | {"gae_lambda": 0.95, "policy_kwargs": {"features_extractor_class": Extractor}}  # nothing is left to choose
    ours = PPO("MlpPolicy", guess(), **given).learn(256, callback=NeuralTDCallback())
    stock = sb3.PPO(NeuralTDPolicy, guess(), **given).learn(256, callback=NeuralTDCallback())
    assert same(ours.policy.state_dict(), stock.policy.state_dict())


def test_the_actor_starts_as_stock_does_and_the_optimizer_holds_nothing_else():
    stock = dict(sb3.PPO("MlpPolicy", guess(action_space=THREE), **QUICK).policy.named_parameters())
    ours = dict(PPO("MlpPolicy", guess(action_space=THREE), **QUICK).policy.named_parameters())
    assert same(ours, {name: weights for name, weights in stock.items() if "value" not in name})


def test_a_critic_that_is_never_fed_raises():
    with pytest.raises(RuntimeError, match="NeuralTDCallback"):
        sb3.PPO(NeuralTDPolicy, guess(), **QUICK).learn(64)
    with pytest.raises(ValueError, match="needs a NeuralTDPolicy"):
        sb3.PPO("MlpPolicy", guess(), **QUICK).learn(64, callback=NeuralTDCallback())


def test_other_callbacks_see_real_values_and_their_edits_count():
    def step(hook):
        hook.locals["rewards"] *= 2
        seen.append(hook.model.policy(th.zeros(1, 1))[1].item())

    def rollout_end(hook):
        hook.model.rollout_buffer.advantages += 7

    seen, model = [], sb3.PPO(NeuralTDPolicy, steady(), **QUICK)
    model.learn(128, callback=[NeuralTDCallback(), Hook(step, rollout_end)])
    assert seen[32:] == pytest.approx([200] * 32, rel=1e-3)
    assert model.rollout_buffer.advantages == pytest.approx(7, abs=0.01)


@pytest.mark.parametrize("field", ["rewards", "returns"])
def test_a_bonus_added_at_the_end_of_a_rollout_is_learned(field):
    def add_bonus(hook):
        rollout = hook.model.rollout_buffer
        getattr(rollout, field)[:] += rollout.observations[..., 0] - 100

    model = PPO("MlpPolicy", guess(scale=0), policy_kwargs={"critic_kwargs": {"window": 128}}, **QUICK)
    model.learn(1024, Hook(rollout_end=add_bonus))
    assert model.critic.predict([[90], [110]]) == pytest.approx([-10, 10], abs=1)


def test_raw_units_survive_the_transposing_of_an_image_beside_them():
    space = spaces.Dict({"vector": spaces.Box(100, 110, (1,)), "image": spaces.Box(0, 255, (36, 36, 1), np.uint8)})
    env = VecNormalize(steady(observation_space=space), norm_obs_keys=["vector"])
    model = PPO("MultiInputPolicy", env, **QUICK).learn(64)
    assert model.critic.encoder.mean.item() == pytest.approx(105, abs=2)


def test_resuming_after_an_early_stop_starts_from_the_true_observation():
    model = PPO("MlpPolicy", make_vec_env("Pendulum-v1", seed=0), **QUICK | {"batch_size": 32})
    model.learn(64, callback=Hook(lambda hook: hook.n_calls < 40))
    assert model.policy(th.zeros(1, 3))[1].item() != 0
    assert model._last_obs[0] == pytest.approx(model.env.envs[0].unwrapped._get_obs())


def test_eval_checkpoints_progress_bar_and_tensorboard(tmp_path):
    callbacks = [EvalCallback(guess(1), eval_freq=32, verbose=0), CheckpointCallback(64, str(tmp_path))]
    PPO("MlpPolicy", guess(), tensorboard_log=str(tmp_path), **QUICK).learn(384, callbacks, progress_bar=True)
    events = EventAccumulator(str(tmp_path / "PPO_1")).Reload()
    explained = [event.value for event in events.Scalars("critic/explained_variance")]
    assert explained[0] == pytest.approx(0, abs=1e-6) and explained[-1] > 0.1  # measured before each fit
    assert {"critic/td_error", "critic/distance", "critic/bound_fraction", "eval/mean_reward"} <= set(events.Tags()["scalars"])
    assert PPO.load(tmp_path / "rl_model_256_steps.zip").critic.predict([110]) != 0


def test_gae_lambda_is_kept_if_given():
    assert PPO("MlpPolicy", guess()).gae_lambda == sb3.PPO("MlpPolicy", guess()).gae_lambda
    assert PPO("MlpPolicy", guess(), gae_lambda=0.95).gae_lambda == 0.95
    assert PPO("MlpPolicy", guess(), 3e-4, 32, 64, 10, 0.99, 0.5).gae_lambda == 0.5


def test_a_stock_checkpoint_keeps_its_actor_through_the_warm_up(tmp_path):
    stock = sb3.PPO("MlpPolicy", flip(), gamma=0.8, **QUICK).learn(64)
    stock.save(tmp_path / "stock")
    env = VecNormalize(flip(), norm_reward=False)
    model, statistics = PPO.load(tmp_path / "stock", env), copy.deepcopy(env.obs_rms)
    model.warm_up_critic(200)
    actor = dict(model.policy.named_parameters())
    assert same(actor, {name: weights for name, weights in stock.policy.named_parameters() if name in actor})
    assert (env.obs_rms.count, model.num_timesteps) == (statistics.count, 64)
    assert model.critic.predict([[-0.5], [0.5]]) == pytest.approx(np.array([0.8, 1]) / 0.36, abs=0.1)
    assert model.learn(64, reset_num_timesteps=False).num_timesteps == 128


def test_masks_reach_the_actor():
    taken = []
    contrib.MaskablePPO("MlpPolicy", steady(action_space=THREE), **QUICK).learn(
        64, Hook(lambda h: taken.extend(h.locals["actions"]))
    )
    assert set(taken) == {1, 2}


def test_refusals():
    with pytest.raises(ValueError, match="not supported"):
        contrib.RecurrentPPO("MlpLstmPolicy", guess())
    with pytest.raises(ValueError, match="not supported"):
        sb3_contrib.RecurrentPPO("MlpLstmPolicy", guess()).learn(8, callback=NeuralTDCallback())
    with pytest.raises(AttributeError, match="not supported"):
        sb3_contrib.RecurrentPPO(NeuralTDPolicy, guess())
    with pytest.raises(ValueError, match="starts at 0"):
        PPO("MlpPolicy", steady(action_space=spaces.Discrete(3, start=1)))
    with pytest.raises(TypeError, match="policy_kwargs"):
        PPO("MlpPolicy", steady(), critic_kwargs={})
    with pytest.raises(ValueError, match="width"):
        PPO("MlpPolicy", steady(), policy_kwargs={"critic_kwargs": {"width": -1}})


def test_short_rollouts_gather_for_the_critic_and_no_row_is_lost():
    def note(hook):
        work.append(model.critic.n_updates)
        np.testing.assert_allclose(model.rollout_buffer.values[0], values(model, model.rollout_buffer.observations[0]), 1e-5)
        if not hook.locals["dones"].any():
            np.testing.assert_allclose(hook.locals["values"][:, 0], values(model, hook.locals["new_obs"]), 1e-5)

    work = []
    model = A2C("MlpPolicy", flip(n_envs=10), n_steps=5, gamma=0.8, seed=0)
    model.learn(600, Hook(rollout_end=note))
    assert np.flatnonzero(np.diff(work, prepend=0)).tolist() == [0, 3, 6, 9]
    assert model.critic.stream.window.size == 600
    assert_flip_is_learned(model)
