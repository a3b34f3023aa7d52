"""Backups, on scores small enough to work out by hand."""

import numpy as np
import pytest

from sb3_neural_td.core.backups import DoubleQ, Expectation, LogSumExp, Max, Sampled, TwinMinimum, ValueBound

#: Two critics, one row, two actions. Their mean is (3, 2).
SCORES = np.array([[[1.0, 4.0]], [[5.0, 0.0]]])
SOFT = 2 * np.log(np.exp(3 / 2) + np.exp(2 / 2))


@pytest.mark.parametrize(
    ("backup", "expected"),
    [
        (Sampled(), 3),
        (Expectation(np.float32([[0.25, 0.75]])), 2.25),
        (Max(), 3),
        (LogSumExp(2), SOFT),
        (DoubleQ(), 0.5),
        (DoubleQ(temperature=2), 0.5 + SOFT - 3),
        (TwinMinimum(np.array([10.0])), 11),
    ],
)
def test_each_backup(backup, expected):
    assert backup(SCORES) == pytest.approx([expected])


def test_targets_stay_within_what_the_rewards_and_bonuses_can_sum_to():
    scores, discounts = np.array([[[1e9], [-1e9], [3.0]]]), np.full(3, 0.5)
    rewards = np.array([3.0, -2.0, 0.0])
    targets = TwinMinimum(2.0).targets(scores, rewards, discounts, ValueBound(), gamma=0.5, mean_rewards=rewards)
    assert targets == pytest.approx([4 + 0.5 * 8, -1 - 0.5 * 2, 1 + 0.5 * 3])


def test_without_a_discount_only_the_sign_is_bounded():
    bound = ValueBound()
    bound.observe(np.array([1.0, 2.0]))
    assert bound.limits(1.0) == (0, np.inf)
