"""From logs, a value is right or has no interval: starts, what the logs lack, hidden state, horizons and ties."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.tabular import TablePolicy
from sb3_neural_td import Transitions, collect, compare, evaluate
from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.data.transitions import has_predecessor
from sb3_neural_td.evaluation import survey
from sb3_neural_td.evaluation.history import LEAST_GAIN, MOST_ROWS, Traces, gain_from_history
from sb3_neural_td.evaluation.starts import find_starts, linked

QUICK = {"seed": 0, "gamma": 0.9, "critic_kwargs": {"max_updates": 40_000, "width": 64}}
#: In ``line_logs``, the value of always taking action 1
WORTH = 0.9 / ((1 - 0.9) * (1 - 0.9 * 0.8))


class Batched:
    def __init__(self, act):
        self.act = act

    def predict(self, observation, deterministic=False):
        return self.act(observation), None


def always(action):
    return Batched(lambda x: np.full((len(x), 1), action))


def line_logs(act=lambda x, rng: rng.normal(size=len(x)) * 1.5, n=60, length=30, lag=0):
    """x' = 0.8 x + a + noise and r = x, from x near 0, episode after episode. With a lag, a acts so many steps later."""
    rng = np.random.default_rng(0)
    x = 0.1 * rng.normal(size=n)
    pending = [np.zeros(n)] * lag
    rows = []
    for _ in range(length):
        pending.append(act(x, rng))
        rows.append((x, pending[-1], 0.8 * x + pending[-1 - lag] + 0.1 * rng.normal(size=n)))
        x = rows[-1][2]
    s, a, following = np.array(rows).transpose(1, 2, 0).reshape(3, -1, 1)
    cut = np.arange(n * length) % length == length - 1
    return Transitions(observations=s, actions=a, rewards=s, next_observations=following, terminated=0 * cut, truncated=cut)


def bare(data, rows=np.s_[:]):
    """As arrays that a user has kept."""
    return replace(data[rows], successors=None, midway=None)


def starts_of(data):
    return data.observations[find_starts(linked(data), data.successors is None).rows]


@pytest.mark.parametrize("n_envs", [1, 8])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_starts_are_found_whatever_the_order_and_the_dropped_rows(env_id, n_envs):
    data = collect(Batched(lambda x: np.random.randint(2, size=len(x))), env_id, 3000, seed=0, n_envs=n_envs)
    is_start = ~has_predecessor(data.successors)
    kept = np.random.default_rng(0).random(len(data)) < 0.9
    assert np.array_equal(starts_of(bare(data)), data.observations[is_start])
    assert np.array_equal(starts_of(data[kept]), data.observations[is_start & kept])
    found = starts_of(bare(data, kept))
    is_true = np.isin(found, data.observations[is_start]).reshape(len(found), -1).all(1)
    assert len(found) > 0.1 * is_start.sum() and is_true.mean() > 0.85  # of all the rows that follow none, under half


def test_a_log_that_begins_midway_or_does_not_mark_its_time_limit():
    data = line_logs(lambda x, rng: np.ones(len(x)))
    assert np.array_equal(starts_of(bare(data, np.s_[10:])), data.observations[30::30])
    assert np.array_equal(starts_of(replace(data, truncated=None)), data.observations[::30])


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0, 1), (-0.4, 0.4), (0, 50)])
def test_a_buffer_filled_by_hand_keeps_its_actions(low, high):
    def read(actions):
        buffer = ReplayBuffer(100, spaces.Box(0, 99, (1,)), spaces.Box(low, high, (1,)))
        for step, action in enumerate(actions):
            buffer.add(np.array(step), np.array(step + 1), action, 0, False, [{}])
        return read_logs(buffer)

    actions = np.linspace(low, high, 50)
    for stored in (actions, np.linspace(-1, 1, 50)):
        assert read(stored).transitions.actions.ravel() == pytest.approx(actions, abs=1e-5) and not read(stored).doubts
    assert bool(read(np.linspace(0, 0.3, 50)).doubts) == (high > 1)


def test_the_model_and_the_critic_find_the_value():
    result = evaluate(always(0.5), data=line_logs(), **QUICK)
    assert result.interval[0] < 0.5 * WORTH < result.interval[1] and np.ptp(result.interval) < 0.25 * WORTH
    assert result.opinions["model"] == pytest.approx(0.5 * WORTH, rel=0.04)
    assert result.opinions["critic"] == pytest.approx(0.5 * WORTH, rel=0.15)
    assert "By the model alone" in str(result) and result.to_dict()["opinions"] == result.opinions


def test_a_model_that_is_wrong_is_caught_by_the_logged_rows(monkeypatch):
    step = survey.Dynamics.step

    def drifting(*arguments):
        found = step(*arguments)
        return found._replace(states=found.states + 0.2)

    monkeypatch.setattr(survey.Dynamics, "step", drifting)
    result = evaluate(always(0.3), data=line_logs(), **QUICK)
    assert result.opinions["model"] == pytest.approx(0.5 * WORTH, rel=0.04)
    assert result.value == pytest.approx(0.3 * WORTH, rel=0.15) and result.interval[0] < 0.3 * WORTH < result.interval[1]


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, 5), (1, 20)])
def test_a_horizon_gives_the_value_within_it(gamma, horizon):
    truth = sum(gamma**t * 0.5 * (1 - 0.8**t) / 0.2 for t in range(horizon))
    result = evaluate(always(0.5), data=line_logs(), horizon=horizon, **QUICK | {"gamma": gamma})
    assert result.interval[0] < truth < result.interval[1] and result.value == pytest.approx(truth, rel=0.05)
    assert result.opinions["critic"] == pytest.approx(truth, rel=0.2) and f"time limit of {horizon} steps" in str(result)


def test_a_horizon_is_needed_without_a_discount_and_refused_with_an_env():
    with pytest.raises(ValueError, match="pass horizon="):
        evaluate(always(0.5), data=line_logs(), gamma=1)
    with pytest.raises(ValueError, match="horizon must be"):
        evaluate(always(0.5), data=line_logs(), horizon=0)
    with pytest.raises(ValueError, match="an env has its own"):
        evaluate(always(0.5), "Pendulum-v1", horizon=5)


@pytest.mark.parametrize("logger", [lambda x, rng: 0 * x, lambda x, rng: -0.5 * x], ids=["constant", "follows the state"])
def test_actions_that_the_logs_never_vary_are_not_covered(logger):
    result = evaluate(always(0.05), data=line_logs(logger), **QUICK)
    assert result.interval is None and result.coverage < 0.8 and "cover only" in str(result)


def test_images_have_the_critic_alone_and_its_coverage_sees_a_constant_action():
    levels = np.random.default_rng(0).integers(2, size=200)
    images = np.broadcast_to(255 * levels[:, None, None, None], (200, 1, 8, 8)).astype(np.uint8)
    data = Transitions(
        observations=images, actions=np.zeros((200, 1)), rewards=levels, next_observations=images, terminated=levels * 0 + 1
    )
    same, other = (evaluate(always(action), data=data, seed=0, critic_kwargs={"max_updates": 500}) for action in (0.0, 0.1))
    assert same.value == pytest.approx(levels.mean(), abs=0.02) and same.interval and list(same.opinions) == ["critic"]
    assert other.coverage == 0 and other.interval is None


@pytest.mark.parametrize("one_hot", [False, True])
def test_an_action_that_the_logger_avoids_may_be_worse_than_anything_logged(one_hot):
    """The logger explores, but never takes action 2 in state 1."""
    rng = np.random.default_rng(0)
    states = np.arange(3000) % 2
    actions = rng.integers(3 - states)
    codes = np.eye(2) if one_hot else np.arange(2)
    data = Transitions(
        observations=codes[states],
        actions=actions,
        rewards=rng.random(3000),
        next_observations=codes[1 - states],
        terminated=states,
    )

    def policy(chance):
        by_state = TablePolicy(np.array([[1, 0, 0], [1 - chance, 0, chance]]))
        return Batched(lambda observations: by_state.predict(observations.argmax(1) if one_hot else observations)[0])

    careful, careless = compare([policy(0), policy(0.005)], data=data, **QUICK).results.values()
    assert careful.interval[0] < 0.95 < careful.interval[1]
    assert careless.interval is None and "kept clear of" in str(careless)


def test_hidden_state_withholds_the_interval_and_the_model_reads_the_history():
    """The action acts two steps late, so that from the observation alone it seems to do nothing."""
    found = compare([always(-0.5), always(0.5)], data=line_logs(lag=2), **QUICK)
    assert found[1].interval is None and "not the whole state" in str(found[1]) and found.best is None
    assert [found[0].value, found[1].value] == pytest.approx(0.9**2 * 0.5 * WORTH * np.array([-1, 1]), rel=0.1)


def test_hidden_state_is_found_in_a_table():
    def rows_only(env):
        return gym.wrappers.TransformObservation(env, lambda cell: cell // 4, spaces.Discrete(4))

    logger = Batched(lambda x: np.random.randint(4, size=len(x)))
    for wrap, is_hidden in ((rows_only, True), (gym.Wrapper, False)):
        data = collect(logger, wrap(gym.make("FrozenLake-v1", is_slippery=False)), 4000, seed=0)
        assert ("not the whole state" in str(evaluate(logger, data=data, **QUICK))) == is_hidden


def test_compare_fits_one_model_and_admits_ties(monkeypatch):
    fits = []
    fit = survey._fit_model
    monkeypatch.setattr(survey, "_fit_model", lambda *arguments: fits.append(1) or fit(*arguments))
    found = compare({"low": always(-0.5), "high": always(0.5), "twin": always(0.501)}, data=line_logs(), **QUICK)
    assert len(fits) == 1 and found.ranking[-1] == "low"
    assert found.best is None and set(found.contenders) == {"high", "twin"} and "cannot tell" in str(found)
    clear = replace(found, results={name: found[name] for name in ("low", "high")})
    assert clear.best == "high" and "cannot tell" not in str(clear)


def test_categories_and_flags_in_an_observation_move_at_random():
    """A die is thrown at each step beside a number that does not matter. It pays 1 on a 2, and a coin adds 1 on heads."""
    rng = np.random.default_rng(0)
    path = {
        "coin": rng.random((2001, 1)) < 0.2,
        "die": rng.choice(3, 2001, p=[0.2, 0.5, 0.3]),
        "x": rng.normal(size=(2001, 1)),
    }
    path["coin"] = path["coin"].astype(np.float32)
    rewards = (path["die"] == 2) + path["coin"][:, 0]
    data = Transitions.from_table(
        {"obs": path, "action": np.zeros(2001, int), "reward": rewards, "timeout": np.arange(2001) % 50 == 49}
    )
    result = evaluate(Batched(lambda observations: 0 * observations["die"]), data=data, **QUICK)
    assert result.opinions["model"] == pytest.approx(5, rel=0.1)


def test_one_step_that_is_like_nothing_logged_withholds_the_interval():
    """The start is far out. The model soon brings x back, so nearly every step is covered."""
    result = evaluate(always(0.0), data=line_logs(), starts=[[500.0]], horizon=400, **QUICK | {"gamma": 1})
    assert result.coverage > 0.98 and result.interval is None and "like nothing in the logs" in str(result)


def test_a_few_wild_episodes_do_not_mask_hidden_state():
    """Each error is the step before it, and a twentieth of the rows have steps ten times as large."""
    rows = np.arange(4000)
    steps = np.random.default_rng(0).normal(size=(4000, 1)) * np.where(rows < 200, 10, 1)[:, None]
    links = np.r_[rows[1:], -1]
    traces = Traces(*(matrix.__getitem__ for matrix in (0 * steps, steps, np.roll(steps, 1) / steps.std())))
    assert gain_from_history(traces, links, rows, seed=0) > LEAST_GAIN


def test_the_test_of_history_reads_only_a_sample_of_long_logs():
    n_rows = 10 * MOST_ROWS
    rng = np.random.default_rng(0)
    asked = []

    def read(rows):
        asked.append(len(rows))
        return rng.normal(size=(len(rows), 1))

    rows = np.arange(n_rows)
    assert gain_from_history(Traces(read, read, read), np.r_[rows[1:], -1], rows, seed=0) < LEAST_GAIN
    assert max(asked) == MOST_ROWS


def test_whole_numbers_are_categories_however_they_are_stored():
    data = collect(lambda _: np.random.randint(4), "FrozenLake-v1", 1500, seed=0)
    moves = dict.fromkeys(range(16), 1)  # a dict takes no array for a key
    clean = evaluate(moves.get, data=data, **QUICK)
    as_floats = {name: getattr(data, name).astype(np.float32) for name in ("observations", "next_observations", "actions")}
    for changes in (as_floats, {"actions": data.actions[:, None]}, {"actions": as_floats["actions"][:, None]}):
        result = evaluate(moves.get, data=replace(data, **changes), **QUICK)
        assert (result.value, result.interval) == (clean.value, clean.interval)
    between = evaluate(lambda _: 1.5, data=replace(data, **as_floats)[:30], **QUICK)
    assert isinstance(between.actor.action_space, spaces.Box)
