"""A model gets the observation statistics of its training, or is refused."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import sb3_neural_td
from sb3_neural_td import collect, evaluate
from sb3_neural_td.acting.last_step import LastStep

OPTIONS = {"n_episodes": 6, "deterministic": True, "seed": 0, "use_critic": False}


def short():
    return gym.make("Pendulum-v1", max_episode_steps=5)


def raw():
    return DummyVecEnv([short])


def trained(algorithm, env, **options):
    model = algorithm("MlpPolicy", env, seed=0).learn(20, **options)
    model.policy.action_net.weight.data *= 100  # so that the actions depend on what the policy sees
    return model


def assert_sees(data, model, normalize):
    """The actions are the model's for the normalised observations, and would be others for the raw ones."""
    expected = model.predict(normalize(data.observations), deterministic=True)[0]
    assert data.actions == pytest.approx(expected, abs=1e-4)
    assert data.actions != pytest.approx(model.predict(data.observations, deterministic=True)[0], abs=0.05)


def test_a_stock_model_gets_its_statistics_or_is_refused(tmp_path):
    env = VecNormalize(raw())
    model = trained(sb3.A2C, env)
    model.save(zipped := tmp_path / "model.zip")
    env.save(saved := tmp_path / "statistics.pkl")
    before = pickle.dumps((env.obs_rms, env.ret_rms))
    for policy, given, statistics in (
        (model, env, None),
        (model, short, None),
        (model, VecNormalize(raw()), None),
        (zipped, short(), saved),
        (zipped, VecNormalize.load(saved, raw()), None),
        (zipped, VecNormalize(raw()), env),
    ):
        result = evaluate(policy, given, vec_normalize=statistics, **OPTIONS)
        assert_sees(result.data, model, env.normalize_obs)
        assert result.data.rewards.sum() == pytest.approx(6 * result.episode_return.value) and result.value < -5
    assert pickle.dumps((env.obs_rms, env.ret_rms)) == before and env.training and env.norm_reward and env.norm_obs
    for policy in (zipped, sb3.A2C.load(zipped), sb3_neural_td.A2C.load(zipped)):
        with pytest.raises(ValueError, match="statistics are missing"):
            evaluate(policy, short())
        with pytest.raises(ValueError, match="statistics are missing"):
            evaluate(policy, data=result.data)
        with pytest.raises(ValueError, match="fresh statistics"):
            evaluate(policy, VecNormalize(raw()))
    with pytest.raises(ValueError, match="statistics are missing"):
        collect(sb3.A2C.load(zipped), short(), 5)


def test_an_off_policy_zip_that_shows_it_is_refused(tmp_path):
    """``VecNormalize`` turns observations into float32."""

    def doubles():
        return DummyVecEnv([lambda: gym.wrappers.DtypeObservation(short(), np.float64)])

    for name, env in (("normalized", VecNormalize(doubles())), ("plain", doubles())):
        sb3.TD3("MlpPolicy", env, buffer_size=10, policy_kwargs={"net_arch": [4]}).learn(8).save(tmp_path / name)
    assert evaluate(tmp_path / "plain", doubles(), **OPTIONS).n_episodes == 6
    with pytest.raises(ValueError, match="statistics are missing"):
        evaluate(tmp_path / "normalized", doubles())


@pytest.mark.parametrize("n_steps", [28, 30], ids=["within an episode", "at its end"])
def test_an_off_policy_zip_is_judged_beside_real_observations(n_steps, tmp_path):
    """Without bounds and in float32, nothing in the zip itself tells the three apart."""

    def make():
        unbounded = gym.spaces.Box(-np.inf, np.inf, (3,))
        return DummyVecEnv([lambda: gym.wrappers.TransformObservation(short(), lambda seen: seen, unbounded)])

    normalized = VecNormalize(make())
    for name, env in {"normalized": normalized, "rewards": VecNormalize(make(), norm_obs=False), "plain": make()}.items():
        model = sb3.TD3("MlpPolicy", env, buffer_size=50, policy_kwargs={"net_arch": [4]}, seed=0)
        model.learn(n_steps).save(tmp_path / name)
    path = tmp_path / "normalized.zip"
    data = evaluate(tmp_path / "plain", make, **OPTIONS).data
    assert evaluate(tmp_path / "rewards", make, **OPTIONS).n_episodes == 6
    for env, statistics in ((make, normalized), (normalized, None), (make, False)):
        assert evaluate(path, env, vec_normalize=statistics, **OPTIONS).n_episodes == 6
    for call in (
        lambda: evaluate(path, make, **OPTIONS),
        lambda: evaluate(path, data=data),
        lambda: collect(sb3.TD3.load(path), make, 30, seed=0),
    ):
        with pytest.raises(ValueError, match="seems to have been trained under VecNormalize"):
            call()


def test_a_last_observation_that_neither_a_step_nor_a_reset_gives():
    data = collect(lambda seen: int(seen[2] > 0), "CartPole-v1", 500, seed=0)
    original = data.observations[10:11]
    assert LastStep(None, original, np.float32([[0.6, 0.1, 0.1, 0.2]])).was_normalized(data)
    for seen in (data.next_observations[10:11], np.float32([[0.04, 0.01, -0.03, 0.02]])):
        assert not LastStep(None, original, seen + np.float32(1e-3)).was_normalized(data)


def test_a_model_whose_rewards_alone_were_normalised(tmp_path):
    for algorithm, statistics in ((sb3.A2C, False), (sb3_neural_td.A2C, None)):
        model = trained(algorithm, VecNormalize(raw(), norm_obs=False))
        model.save(tmp_path / "model")
        data = evaluate(tmp_path / "model", short, vec_normalize=statistics, **OPTIONS).data
        assert data.actions == pytest.approx(model.predict(data.observations, deterministic=True)[0], abs=1e-5)


def test_our_zips_carry_their_statistics_everywhere(tmp_path):
    env = VecNormalize(raw())
    model = trained(sb3_neural_td.A2C, env)
    model.save(path := tmp_path / "model.zip")
    loaded, on_fresh = sb3_neural_td.A2C.load(path), sb3_neural_td.A2C.load(path, VecNormalize(raw()))
    for policy, given in ((path, short), (path, VecNormalize(raw())), (on_fresh, short), (loaded.policy, short)):
        assert_sees(evaluate(policy, given, **OPTIONS).data, model, env.normalize_obs)
    assert_sees(collect(loaded, short(), 20, deterministic=True, seed=0), model, env.normalize_obs)


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3_neural_td.A2C])
def test_frames_that_were_stacked_after_they_were_normalised(algorithm, tmp_path):
    inner = VecNormalize(raw())
    model = trained(algorithm, VecFrameStack(inner, 2))
    model.save(path := tmp_path / "model.zip")
    inner.save(saved := tmp_path / "statistics.pkl")
    expected = evaluate(lambda seen: model.predict(seen, deterministic=True)[0], model.env, **OPTIONS).returns
    for policy, env, statistics in ((model, raw(), None), (model, VecNormalize(raw()), None), (path, raw(), saved)):
        stacked = VecFrameStack(env, 2)
        assert evaluate(policy, stacked, vec_normalize=statistics, **OPTIONS).returns == pytest.approx(expected, rel=1e-4)
        assert stacked.venv is env
    with pytest.raises(ValueError, match="statistics are missing"):
        evaluate(path, VecFrameStack(raw(), 2))


def test_statistics_are_found_beside_a_checkpoint_and_in_a_zoo_run(tmp_path):
    env = VecNormalize(raw())
    trained(sb3.A2C, env, callback=CheckpointCallback(10, str(tmp_path), "my_run", save_vecnormalize=True))
    early = VecNormalize.load(tmp_path / "my_run_vecnormalize_10_steps.pkl", raw())
    path = tmp_path / "my_run_10_steps.zip"
    assert evaluate(path, short, **OPTIONS).value == evaluate(path, short, vec_normalize=early, **OPTIONS).value
    assert evaluate(path, short, **OPTIONS).value != evaluate(path, short, vec_normalize=env, **OPTIONS).value

    model = trained(sb3.A2C, env)
    model.save(tmp_path / "best_model")
    (folder := tmp_path / "Pendulum-v1").mkdir()
    (folder / "config.yml").touch()
    env.save(folder / "vecnormalize.pkl")
    result = evaluate(tmp_path / "best_model.zip", short, **OPTIONS)
    assert_sees(result.data, model, env.normalize_obs)
    assert "vecnormalize.pkl" in str(result)


def gymnasium_normalized():
    return NormalizeReward(NormalizeObservation(short()))


@pytest.mark.parametrize("kind", ["env", "VecEnv", "vector", "vector wrappers"])
def test_gymnasiums_normalisers_are_frozen(kind):
    env = inner = gymnasium_normalized()
    if kind == "VecEnv":
        env = VecMonitor(DummyVecEnv([lambda: inner]))
    elif kind == "vector":
        env = SyncVectorEnv([lambda: inner])
    elif kind == "vector wrappers":
        env = inner = gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([short])))
    observed, returned = inner.env.obs_rms, inner.return_rms
    observed.mean += 50
    data = collect(lambda _: [0.0], env, 20, seed=0)
    assert data.observations.max() < -40 and observed.count < 1 and returned.count < 1
    assert inner.env.obs_rms is observed and inner.return_rms is returned


def test_gymnasiums_statistics_come_from_the_models_env(tmp_path):
    env = gymnasium_normalized()
    model = trained(sb3.A2C, env)
    own, fresh = (evaluate(model, given, **OPTIONS) for given in (env, gymnasium_normalized))
    assert fresh.data.observations[0] == pytest.approx(own.data.observations[0])
    with pytest.raises(ValueError, match="wrap this env in it too"):
        evaluate(model, short)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="NormalizeObservation has fresh statistics"):
        evaluate(tmp_path / "model", gymnasium_normalized)
