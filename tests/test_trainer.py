"""``ReplayTrainer``, and the rows that it draws."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_neural_td import ReplayTrainer, Transitions
from sb3_neural_td.training.replay_rows import Trace, array_rows, buffer_rows
from tests.envs import LINE, PLANE, TWO, decay, decay_values, relative_error
from tests.toys import same

GRID = np.linspace(-0.9, 0.9, 50, dtype=np.float32)[:, None]
WIDE = spaces.Box(0, 1e6, (1,))


def small(observation_space=LINE, action_space=TWO, **kwargs):
    return ReplayTrainer(observation_space, action_space, **{"gamma": 0.9, "seed": 0, "width": 32} | kwargs)


def counting_buffer(kind=ReplayBuffer, size=40, n_steps=53, n_envs=2, **kwargs):
    """Env e sees 1000 e + t at step t, and is paid that. It terminates after 7 | t, and meets a time limit after 11 | t."""
    is_dict = kind is DictReplayBuffer
    buffer = kind(size * n_envs, spaces.Dict(x=WIDE) if is_dict else WIDE, TWO, "cpu", n_envs, **kwargs)
    for t in range(1, n_steps + 1):
        now = np.float32(1000 * np.arange(n_envs) + t)[:, None]
        pair = [{"x": x} if is_dict else x for x in (now, now + 1)]
        done, infos = np.full(n_envs, t % 7 == 0 or t % 11 == 0), [{"TimeLimit.truncated": t % 11 == 0}] * n_envs
        buffer.add(*pair, np.full(n_envs, t % 2), now[:, 0], done, infos)
    return buffer


@pytest.mark.parametrize("n_steps", [9, 53, 80])
@pytest.mark.parametrize("kind", [ReplayBuffer, DictReplayBuffer, NStepReplayBuffer])
def test_traces_equal_a_plain_loop(kind, n_steps):
    batch = buffer_rows(counting_buffer(kind, n_steps=n_steps)).draw(2000, np.random.default_rng(0), Trace(3, 0.5, 1050))
    starts, ends = (x["x"] if isinstance(x, dict) else x for x in (batch.observations, batch.next_observations))
    assert set(starts[:, 0] % 1000) == set(range(max(n_steps - 39, 1), n_steps + 1))
    for row, x in enumerate(starts[:, 0]):
        total, discount = 0, 1
        for step in x + np.arange(3):
            total, discount, t = total + discount * min(step, 1050), discount / 2, step % 1000
            if t % 7 == 0 or t % 11 == 0 or t == n_steps:
                break
        expected = (total, discount * (t % 7 != 0 or t % 11 == 0), step + 1, x % 2)
        assert (batch.rewards[row], batch.discounts[row], ends[row, 0], batch.actions[row, 0]) == expected


def test_shared_memory_never_gives_the_overwritten_row():
    buffer = counting_buffer(optimize_memory_usage=True, handle_timeout_termination=False)
    batch = buffer_rows(buffer).draw(2000, np.random.default_rng(0), Trace(1, 0.5))
    assert set(batch.observations[:, 0] % 1000) == set(range(15, 54))
    np.testing.assert_array_equal(batch.next_observations, batch.observations + 1)


def test_a_buffer_of_ones_own_is_sampled_and_cuts_each_steps_reward():
    class Own(NStepReplayBuffer):
        pass

    batch = buffer_rows(counting_buffer(Own, gamma=0.5)).draw(500, np.random.default_rng(0), Trace(1, 0.5, 1.0))
    assert set(batch.rewards) == {1, 1.5, 1.75} and set(batch.discounts) == {0, 0.5, 0.25, 0.125}


def test_traces_do_not_cross_rows_that_only_lie_side_by_side():
    order = np.r_[0:10, 20:30]
    arrays = {"observations": order, "next_observations": order + 1, "rewards": np.ones(20), "actions": order}
    batch = array_rows(arrays | {"terminated": np.zeros(20)}).draw(500, np.random.default_rng(0), Trace(3, 1.0))
    np.testing.assert_array_equal(batch.rewards, np.minimum(10 - batch.observations % 10, 3))


def test_recent_rows_are_drawn_more_often_and_a_fraction_mixes_lengths():
    x = np.arange(80_000)
    arrays = {"observations": x, "next_observations": x + 1, "rewards": np.ones(len(x)), "actions": x, "terminated": x < 0}
    batch = array_rows(arrays).draw(20_000, np.random.default_rng(0), Trace(1.25, 1.0))
    assert np.mean(batch.observations >= 70_000) == pytest.approx(1 / 2 + 1 / 16, abs=0.02)
    assert batch.rewards.mean() == pytest.approx(1.25, abs=0.02)


def chain(n=600):
    """Three steps through -1, 0 and 1, each paying its action, which is uniform in [-1, 1]."""
    x, actions = np.float32(np.arange(n) % 3 - 1)[:, None], np.random.default_rng(0).uniform(-1, 1, (n, 1))
    columns = {"observations": x, "actions": actions, "rewards": actions, "next_observations": x + 1}
    return columns | {"terminated": x[:, 0] == 1}


@pytest.mark.learning
@pytest.mark.parametrize(("given", "length", "value"), [(None, 1, 0.5 + 0.9 + 0.81), (3, 3, 0.5)])
def test_another_policys_rows_give_this_policys_values_unless_a_trace_is_given(given, length, value):
    trainer = small(action_space=LINE, n_steps=given)
    trainer.update(chain(), th.ones_like, n_new=400)
    assert trainer.trace_length == length
    np.testing.assert_allclose(trainer.q_values([[-1.0]], th.full((1, 1), 0.5)), value, atol=0.2)


def torque_buffer(largest):
    """One-step episodes that pay the stored action. The space is twice as wide as [-1, 1]."""
    buffer = ReplayBuffer(100, LINE, spaces.Box(-2, 2, (1,)))
    for action in np.linspace(-largest, largest, 100):
        buffer.add(np.zeros(1), np.zeros(1), np.array(action), np.array(action), np.ones(1), [{}])
    return buffer


def test_a_buffer_that_stock_sac_seems_to_have_filled_is_refused():
    buffer = torque_buffer(largest=1)
    with pytest.raises(ValueError, match="seem to be scaled"):
        small(action_space=buffer.action_space).update(buffer, th.zeros_like)
    assert small(action_space=LINE).update(buffer, th.zeros_like).n_updates


@pytest.mark.learning
@pytest.mark.parametrize("largest", [0.5, 2])
def test_actions_in_a_buffer_of_ones_own_are_raw(largest):
    buffer = torque_buffer(largest)
    trainer = small(action_space=buffer.action_space)
    trainer.update(buffer, th.zeros_like, n_new=200)
    np.testing.assert_allclose(trainer.q_values([[0.0]], th.full((1, 1), 0.4)), 0.4, atol=0.1)


@pytest.mark.learning
def test_a_policy_and_its_bonus_are_backed_up():
    trainer = small(action_space=LINE, n_steps=1)
    trainer.update(chain(), lambda x: (th.full_like(x, 0.5), th.ones(len(x))), n_new=400)
    q = trainer.q_values(np.float32([[-1], [0], [1]]), th.zeros(3, 1))
    np.testing.assert_allclose(q, np.tile([[0.9 * 1.5 + 0.81 * 1.5], [0.9 * 1.5], [0]], 2), atol=0.15)


@pytest.mark.learning
@pytest.mark.parametrize("form", [dict, lambda fields: Transitions(**fields), lambda fields: tensors(fields)])
def test_random_logs_give_the_greedy_values(form):
    fields, trainer = decay(3000, n_envs=1), small(PLANE, fourier_features=0)
    del fields["next_actions"]
    trainer.update(form(fields), n_new=1500)
    assert trainer.trace_length == 3
    inputs = fields["observations"], fields["actions"]
    # Action 1 is always the best, and pays 1/4 more than the coin.
    assert relative_error(trainer.critics[0].predict(*inputs), decay_values(*inputs) + 0.9 * 2.5) < 0.3


def tensors(fields):
    return {name: th.as_tensor(column).double().reshape(len(column), -1) for name, column in fields.items()}


@pytest.mark.learning
@pytest.mark.parametrize("network", ["deep", "wide", "torch"])
def test_own_targets_and_the_gradient_in_the_action(network):
    trainer, rng = small(action_space=spaces.Box(-4, 2, (2,)), network=network, width=64), np.random.default_rng(0)
    for _ in range(400):
        x, actions = rng.uniform(-1, 1, (256, 1)), rng.uniform(-4, 2, (256, 2))
        report = trainer.regress(x, actions, th.tensor(500 + 30 * x + actions @ [[10], [-20]]))
    assert report.explained_variance > 0.98
    actions = th.full((50, 2), -1.0, requires_grad=True)
    q = trainer.q_values(GRID, actions)
    np.testing.assert_allclose(q.detach(), np.tile(510 + 30 * GRID, 2), atol=5)
    (gradient,) = th.autograd.grad(q[:, 1].sum(), actions)
    np.testing.assert_allclose(gradient.mean(0), [10, -20], rtol=0.2)
    (expected,) = th.autograd.grad(trainer.critics[1](th.as_tensor(GRID), actions).sum(), actions)
    np.testing.assert_allclose(gradient, expected, atol=1e-3)


def bandit(n=2000):
    rng = np.random.default_rng(0)
    x, actions = rng.uniform(-1, 1, (n, 1)), rng.integers(2, size=n)
    return {
        "observations": x,
        "actions": actions,
        "rewards": x[:, 0] * actions,
        "next_observations": x,
        "terminated": np.ones(n),
    }


@pytest.mark.learning
@pytest.mark.parametrize("spoiled", ["observations", "rewards"])
def test_one_glitch_in_the_buffer_does_no_harm(spoiled):
    arrays, trainer = bandit(), small()
    arrays[spoiled][1500] = 1e6
    trainer.update(arrays, n_new=1000)
    assert np.median(np.abs(trainer.action_values(GRID) - GRID * [0, 1]), axis=0).max() < 0.1


@pytest.mark.learning
def test_a_rare_large_reward_that_comes_twice_is_valued_at_its_mean():
    arrays, trainer = bandit(400), small(updates_per_step=512)
    arrays["observations"][:] = 0
    arrays["rewards"] = np.where(np.arange(400) % 200 == 0, 1000, -0.01)
    arrays["actions"] = np.arange(400) % 2
    trainer.update(arrays, n_new=1000)
    np.testing.assert_allclose(trainer.action_values([0.0])[0], [10, 0], atol=2)


def test_threads_change_no_result():
    states = []
    try:
        for n_threads in (1, 2):
            th.set_num_threads(n_threads)
            trainer = small()
            trainer.update(bandit(), n_new=40)
            states.append(trainer.critics.state_dict())
    finally:
        th.set_num_threads(1)
    assert same(*states) and trainer.critics[1].n_updates == 40 * 128


@pytest.mark.learning
def test_a_few_new_rows_do_not_overwrite_what_a_full_buffer_taught():
    arrays, trained, resumed = bandit(), small(), small(seed=5)
    trained.update(arrays, n_new=400)
    resumed.critics.load_state_dict(trained.critics.state_dict())
    narrow = {name: column[arrays["observations"][:, 0] > 0.95] for name, column in arrays.items()}
    resumed.update(narrow, n_new=400)
    assert resumed.critics[0].n_updates - trained.critics[0].n_updates <= 1024
    np.testing.assert_allclose(resumed.action_values(GRID), GRID * [0, 1], atol=0.1)


def test_the_report_keeps_up_while_the_work_is_cut_down():
    arrays, trainer = bandit(), small()
    trainer.update(arrays, n_new=2000)
    few = {name: column[:200] for name, column in arrays.items()}
    errors = [trainer.update(few | {"rewards": few["rewards"] + shift}, n_new=1000).td_error for shift in (0, 5)]
    assert errors[0] < 0.5 and errors[1] > 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.full(2000, np.nan)}, "rewards: row 0 holds nan"),
        ({"observations": np.full(2000, np.inf)}, "observations: row 0 holds inf"),
        ({"actions": np.full(2000, 2)}, "outside the space"),
        ({"terminated": np.full(2000, 0.5)}, "0 or 1"),
        ({"terminated": None}, r"\['terminated'\] are missing"),
        ({"truncations": np.zeros(2000)}, r"\['truncations'\] are unknown"),
        ({"actions": np.zeros(7)}, "actions has 7 rows"),
    ],
)
def test_bad_rows_are_named_and_change_nothing(change, message):
    trainer = small()
    trainer.update(bandit())
    before = copy.deepcopy(trainer.critics.state_dict())
    with pytest.raises(ValueError, match=message):
        trainer.update(bandit() | change, n_new=100)
    assert same(trainer.critics.state_dict(), before)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="without a policy"):
        small(action_space=LINE).update(chain())
    with pytest.raises(ValueError, match="empty"):
        small().update(ReplayBuffer(10, LINE, TWO))
    with pytest.raises(ValueError, match="policy's next actions: row 0 holds 3"):
        small(action_space=LINE).update(chain(), lambda x: th.full_like(x, 3))
    with pytest.raises(ValueError, match="targets has 2 rows"):
        small().regress([0.0], [1], [1.0, 2.0])


@pytest.mark.parametrize(("noise", "options", "share"), [(0, {}, 1), (3, {}, 1 / 32), (3, {"updates_per_step": 128}, 1)])
def test_noisy_targets_get_less_work_unless_it_is_given(noise, options, share):
    arrays, trainer = bandit(), ReplayTrainer.of(small(**options).critics)
    arrays["rewards"] += noise * np.random.default_rng(1).normal(size=2000)
    for n in range(104, 2001, 8):
        trainer.update({name: column[:n] for name, column in arrays.items()}, n_new=8)
    assert trainer.schedule.noise.work_share == share
    assert share / 2 < trainer.critics[0].n_updates / (1900 * 128) < 6 * share


@pytest.mark.learning
def test_a_failing_sensor_a_clock_and_a_rare_flag_are_all_read():
    arrays, rng = bandit(4000), np.random.default_rng(1)
    x, flag = arrays["observations"][:, 0], rng.random(4000) < 0.01
    arrays["observations"] = arrays["next_observations"] = np.c_[
        np.where(rng.random(4000) < 0.05, -9999, x), 1e9 + np.arange(4000), flag
    ]
    arrays["rewards"] += 2 * flag
    trainer = small(spaces.Box(-np.inf, np.inf, (3,), np.float64))
    for n in range(200, 4001, 20):
        trainer.update({name: column[:n] for name, column in arrays.items()}, n_new=20)
    for is_on in (0, 1):
        values = trainer.action_values(np.c_[GRID, np.full(50, 1e9 + 3900), np.full(50, is_on)])
        assert np.abs(values - GRID * [0, 1] - 2 * is_on).mean() < 0.25


def far_bandit():
    """In 4% of the rows x is 100 or 200, where action 1 pays +1 or -1."""
    arrays = bandit()
    arrays["observations"][::50] = 100
    arrays["observations"][1::50] = 200
    x = arrays["observations"][:, 0]
    return arrays | {"rewards": arrays["actions"] * (1.0 * (x == 100) - (x == 200))}


@pytest.mark.learning
def test_rare_inputs_far_beyond_the_usual_ones_are_told_apart():
    trainer, far = small(), np.float32([[100], [200]])
    trainer.update(far_bandit(), n_new=600)
    np.testing.assert_allclose(trainer.action_values(far), [[0, 1], [0, -1]], atol=0.2)
    np.testing.assert_allclose(
        trainer.critics[0](th.as_tensor(far), th.ones(2).long()), trainer.action_values(far)[:, 1], atol=1e-3
    )


def test_a_state_without_a_clip_cuts_its_inputs_as_it_did_when_it_was_saved():
    trainer = small()
    trainer.update(far_bandit(), n_new=50)
    usual = trainer.action_values(GRID)
    state = trainer.critics.state_dict()
    trainer.critics.load_state_dict({name: entry for name, entry in state.items() if not name.endswith("clip")})
    np.testing.assert_array_equal(trainer.action_values(GRID), usual)
    np.testing.assert_array_equal(trainer.action_values([100.0]), trainer.action_values([200.0]))
