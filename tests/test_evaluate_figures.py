"""The figures of ``evaluate`` beside the discounted value, and the budgets that it takes."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from scipy.stats import binomtest
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from benchmarks.evaluation_tasks import Linear, Regulator
from sb3_neural_td import collect, compare, evaluate
from sb3_neural_td.evaluation import online
from sb3_neural_td.evaluation.precision import FIRST_LOOK, MAX_WATCHED, next_look
from sb3_neural_td.evaluation.statistics import Estimate, Rate
from tests.test_evaluate import QUICK, Clock, contains, idle

#: Each way in which a user can hold an env, from a function that makes one
HOLDERS = {
    "env": lambda make: make(),
    "factory": lambda make: make,
    "DummyVecEnv": lambda make: DummyVecEnv([make] * 3),
    "wrapped VecEnv": lambda make: VecCheckNan(DummyVecEnv([make] * 3)),
    **{mode.value: lambda make, mode=mode: SyncVectorEnv([make] * 3, autoreset_mode=mode) for mode in AutoresetMode},
}


class Game(gym.Env):
    """Ten steps of 7 points. Every third step costs 2, and three games in ten are a success."""

    observation_space, action_space = spaces.Box(0, 10, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {"cost": 100}

    def step(self, action):
        self.t += 1
        info = {"is_success": self.t < 10 or self.np_random.random() < 0.3, "value": 1.5}
        return np.full(1, self.t, np.float32), 7.0, self.t == 10, False, info | ({"cost": 2} if self.t % 3 == 0 else {})


class TwoLives(gym.Wrapper):
    """Reports an end at half time, and goes on from there."""

    pending = None

    def step(self, action):
        observation, reward, over, cut, info = self.env.step(action)
        self.pending = observation if self.unwrapped.t == 5 else None
        return observation, reward, over or self.pending is not None, cut, info

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.pending is None else (self.pending, {})


class EndsAtFour(gym.Wrapper):
    def step(self, action):
        observation, reward, _, cut, info = self.env.step(action)
        return observation, reward, self.unwrapped.t == 4, cut, info


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_figure_of_every_kind_of_env(holder):
    result = evaluate(idle, HOLDERS[holder](Game), gamma=0.5, n_episodes=100, metrics=["cost", "value"], seed=0)
    assert result.n_episodes == 100 and result.value == pytest.approx(14 * (1 - 0.5**10))
    figures = [result.episode_return, result.episode_length, result.metrics["cost"], result.metrics["value"]]
    assert [(figure.value, *figure.interval) for figure in figures] == [(total,) * 3 for total in (70, 10, 6, 15)]
    success = result.metrics["is_success"]
    assert contains(success.interval, 0.3)
    assert success.interval == pytest.approx(binomtest(int(success.samples.sum()), 100).proportion_ci())
    assert "fewer than 3% of episodes" in str(result) and "Success rate" in str(result)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("wrapper", "score", "paid"),
    [
        (ClipRewardEnv, 70, 10),
        (TwoLives, 70, 70),
        (EndsAtFour, 28, 28),
        (lambda env: gym.wrappers.TimeLimit(env, 3), 21, 21),
    ],
)
def test_the_episode_is_the_one_that_monitor_scores(holder, wrapper, score, paid):
    env = HOLDERS[holder](lambda: wrapper(Monitor(Game())))
    if (holder, wrapper) == ("NextStep", EndsAtFour):  # its reset comes too late to tell an end from a lost life
        with pytest.raises(ValueError, match="put Monitor outside it"):
            evaluate(idle, env, n_episodes=7)
        return
    result = evaluate(idle, env, gamma=1, n_episodes=7, seed=0)
    assert (result.episode_return.value, result.episode_length.value, result.value) == (score, score / 7, paid)


def test_an_atari_id_is_the_env_that_make_gives_and_a_game_has_all_its_lives():
    gym.register_envs(pytest.importorskip("ale_py"))
    data = collect(idle, "ALE/Breakout-v5", 4, seed=0)
    assert data.observations.shape[1:] == (210, 160, 3)
    env = EpisodicLifeEnv(Monitor(gym.make("ALE/Breakout-v5", obs_type="ram")))
    env.reset(seed=0)
    while not env.step(1)[2]:  # it is handed over with a life lost
        pass
    first, again = (evaluate(lambda _: 1, env, n_episodes=1, seed=0) for _ in range(2))
    assert first.data.terminated.sum() == 5
    assert first.episode_length.value == again.episode_length.value == first.n_steps + 4  # a step at each lost life


@pytest.mark.parametrize("holder", ["env", "factory", "NextStep"])
def test_a_late_reward_counts(holder):
    class Late(Clock):
        def step(self, action):
            observation, _, over, cut, info = super().step(action)
            return observation, -1e15 * over, over, cut, info

    result = evaluate(idle, HOLDERS[holder](lambda: Late((300,))), gamma=0.9, n_steps=100, seed=0)
    assert result.value == pytest.approx(-1e15 * 0.9**299) and result.episode_return.value == -1e15


def test_a_budget_of_steps_is_met_where_the_length_is_not_known():
    result = evaluate(idle, lambda: Clock((50, 150)), n_steps=5000, seed=0, use_critic=False)
    assert result.n_steps == pytest.approx(5000, rel=0.2) and contains(result.episode_length.interval, 100)


def test_a_factory_may_hand_out_one_env_and_what_is_made_is_closed():
    env, closed = Clock((3, 8)), []
    assert set(evaluate(idle, lambda: env, n_episodes=20, seed=0, use_critic=False).episode_length.samples) == {3, 8}

    class Closing(Clock):
        def close(self):
            closed.append(self)

    evaluate(idle, lambda: Closing((3,)), n_episodes=20, n_envs=5)
    assert len(set(closed)) == 5


def test_spaces_too_large_for_a_critic_still_get_their_figures():
    def make():
        return gym.wrappers.TransformObservation(Clock((2, 4)), lambda _: np.random.randint(10**6), spaces.Discrete(10**6))

    result = evaluate(idle, make, n_steps=300, seed=0)
    assert contains(result.episode_return.interval, 3) and result.coverage is None and "Coverage" not in str(result)


def test_one_episode_has_no_interval():
    result = evaluate(idle, Clock((3,)), n_episodes=1)
    assert (result.episode_return.value, result.episode_return.interval, result.interval) == (3, None, None)
    assert "no interval" in str(result)


def test_the_critic_narrows_the_undiscounted_figures_too():
    result = evaluate(Linear(), Regulator(), gamma=0.95, n_steps=8000, seed=0)
    figure = result.episode_return
    assert contains(figure.interval, Linear().value(1, Regulator.LIMIT))
    assert np.ptp(figure.interval) < 0.6 * np.ptp(Estimate(figure.samples).interval())


def test_the_critic_is_skipped_where_steps_are_cheap(monkeypatch):
    def is_used(env, **options):
        result = evaluate(lambda _: np.random.randint(2), env, gamma=0.5, n_episodes=50, **QUICK, **options)
        return result.value != result.monte_carlo

    def make():
        return Clock((10,), truncates=True)

    assert is_used(make(), seed=0, precision=1) and not is_used(make, seed=0, precision=1)
    assert is_used(make, seed=0, use_critic=True) and not is_used(make(), seed=0)
    monkeypatch.setattr(online, "CRITIC_SECONDS", 0)  # beside which any env is slow
    assert is_used(make()) and not is_used(make(), seed=0)


class Reports(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"cost": 0.0, "crashed": np.False_, "falls": int(self.np_random.random() < 0.5)}


def test_a_metric_that_is_always_zero_is_a_rate_only_if_it_is_a_flag():
    def make():
        return Reports(Clock((1,)))

    result = evaluate(idle, make, n_episodes=40, metrics=["cost", "crashed", "falls"], seed=0)
    falls = int(result.metrics["falls"].samples.sum())
    assert result.metrics["falls"].interval == pytest.approx(binomtest(falls, 40).proportion_ci())
    assert result.metrics["crashed"].interval == pytest.approx((0, 1 - 0.025 ** (1 / 40)))
    assert result.metrics["cost"].interval == (0, 0) and "the same 'cost'" in str(result)
    assert evaluate(idle, make, precision={"cost": 5}, metrics=["cost"], seed=0).n_episodes >= MAX_WATCHED


def test_a_mistaken_call_says_what_to_write():
    data = collect(idle, Clock((2,)), 4)
    calls = {
        "the class PPO: pass a model": lambda: evaluate(PPO, "CartPole-v1"),
        r"logged data \(Transitions\): pass it as data=": lambda: evaluate(idle, data),
        r"logged data \('logs.csv'\)": lambda: compare([idle], "logs.csv"),
        "pass n_episodes=10": lambda: evaluate(idle, Game, 10),
        r"precision names 'cost'.*pass metrics=\['cost'\]": lambda: evaluate(idle, "NeverMade-v0", precision={"cost": 1}),
        r"by names 'cost'.*pass metrics=\['cost'\]": lambda: compare([idle], "NeverMade-v0", by="cost"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_policy_is_switched_to_evaluation_mode_once_and_left_as_it_was():
    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    modes = []
    model.policy.action_net.train = lambda mode: modes.append(mode)
    attributes = set(vars(model.policy))
    assert evaluate(model, gym.make("CartPole-v1"), n_episodes=2, seed=0).n_steps > 10
    assert modes == [False] and model.policy.training and set(vars(model.policy)) == attributes


def test_the_figures_do_not_need_the_steps_to_be_kept(monkeypatch):
    whole = evaluate(idle, Clock((5, 9)), n_steps=300, seed=0, use_critic=False)
    monkeypatch.setattr(online.Plan.__init__, "__defaults__", (*online.Plan.__init__.__defaults__[:-1], 100))
    part = evaluate(idle, Clock((5, 9)), n_steps=300, seed=0, use_critic=False)
    assert len(part.data) < 10 and (part.n_steps, part.interval) == (whole.n_steps, whole.interval)
    assert "only the first" in str(part)


def test_a_precision_is_reached_with_few_episodes_to_spare():
    """The length is 1 or 21, so a half-width of 1 takes (1.96 * 10)² = 384 episodes."""
    result = evaluate(idle, lambda: Clock((1, 21)), precision=1, seed=0)
    assert np.ptp(result.episode_return.interval) <= 2 and 384 <= result.n_episodes < 700
    assert np.ptp(evaluate(idle, Game, precision={"is_success": 0.08}, seed=0).metrics["is_success"].interval) <= 0.16
    short = evaluate(idle, lambda: Clock((1, 21)), precision=1, n_episodes=50, seed=0)
    assert short.n_episodes == 50 and "not reached" in str(short)


def test_a_critic_that_explains_the_known_episodes_does_not_end_a_run_early():
    explained = Estimate(np.random.default_rng(0).normal(0, 0.1, 60))
    assert next_look({None: 1}, {"value": explained}) is None
    assert next_look({None: 1}, {"value": replace(explained, extent=50)}) == 150


@pytest.mark.parametrize(
    ("draw", "mean", "width"),
    [
        (lambda rng, n: rng.lognormal(size=n), np.exp(0.5), 0.5),
        (lambda rng, n: 500 - 400 * (rng.random(n) < 0.02), 492, 5),
        (lambda rng, n: 1.0 * (rng.random(n) < 0.03), 0.03, 0.03),
    ],
)
def test_stopping_at_a_precision_keeps_the_coverage(draw, mean, width):
    """A rule that stops as soon as the interval is narrow holds the second mean about half of the time."""
    rng, hits = np.random.default_rng(0), []
    for _ in range(500):
        samples, n = np.zeros(0), FIRST_LOOK
        while n is not None:
            samples = np.r_[samples, draw(rng, n - len(samples))]
            estimate = (Rate if mean < 0.1 else Estimate)(samples)
            n = next_look({None: width}, {"value": estimate})
        hits.append(contains(estimate.interval(), mean, slack=0))
    assert np.mean(hits) > 0.93


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 10, (2,), np.int32), spaces.Box(0, 10, (2,), np.uint8), spaces.Box(0, 10, (1, 2))]
)
@pytest.mark.parametrize("holder", ["env", "wrapped VecEnv"])
def test_observations_are_cast_as_sb3_casts_them(space, holder):
    def make():
        env = gym.wrappers.TransformObservation(Game(), lambda observation: np.array([observation[0], 1.0]), space)
        return gym.wrappers.TimeLimit(env, 9)

    result = evaluate(idle, HOLDERS[holder](make), gamma=1, n_episodes=3)
    assert result.value == 63 and result.data.next_observations.dtype == space.dtype
    assert result.data.next_observations[-1].ravel().tolist() == [9, 1]


class Orders(gym.Env):
    """One step pays 1 for doing what the text says. The debugging key holds NaN."""

    observation_space = spaces.Dict(cell=spaces.Discrete(2), mission=spaces.Text(5), debug=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return {"cell": self.side, "mission": ("left", "right")[self.side], "debug": np.float32([np.nan])}, {}

    def step(self, action):
        reward = (action == self.side) * (1.0 + self.side)
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize("holder", ["factory", "NextStep"])
def test_keys_that_the_critic_does_not_read_reach_the_policy_unchecked(holder):
    def obey(observation):
        return int(observation["mission"] == "right")

    options = {"n_steps": 100, "seed": 0, "critic_kwargs": {"observation_keys": ["cell"], "max_updates": 5000}}
    result = evaluate(obey, HOLDERS[holder](Orders), **options)
    assert set(result.returns) == {1, 2} and list(result.data.observations) == ["cell"]
    assert result.v({"cell": 1, "mission": "right"}) == pytest.approx([2], abs=0.05)
    assert result.v({"cell": [0, 1], "mission": ["left", "right"]}) == pytest.approx([1, 2], abs=0.05)
    with pytest.raises(ValueError, match=r"\['debug'\]: row 0 holds nan"):
        evaluate(obey, Orders())


def test_scores_in_two_units_are_never_mixed():
    def make():
        scaled = gym.wrappers.TransformReward(Monitor(gym.make("CartPole-v1")), lambda reward: reward / 10)
        return gym.wrappers.TimeLimit(scaled, 9)

    with pytest.raises(ValueError, match="inside Monitor"):
        evaluate(lambda _: 0, make, n_episodes=20, seed=0)
