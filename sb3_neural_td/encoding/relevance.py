"""
Which inputs a value could depend on.

A value depends on what predicts the rewards and the endings, then on what predicts the next state of those inputs, and so on.
"""

from dataclasses import dataclass

import numpy as np

#: Inputs are left out only if there are at least so many, and they are at least this share of all
FEWEST_LEFT_OUT = 4
SMALLEST_SHARE = 0.25
#: A window shows too few independent values of an input that correlates this much with its last value, as a goal does,
#: or whose fourth moment is this large, as a rare flag's is. Such inputs are always read.
SLOW = 0.95
RARE = 20.0
#: Evidence must pass the largest that chance would give, by so many standard errors. An input that has passed needs less.
MARGIN = 0.7
FAVOUR = 1.5
#: Bounds on the cost: the inputs whose next state is a target, those that products are taken with, and the steps back
MAX_TRACED = 32
MAX_PARTNERS = 128
MAX_STEPS = 8
#: Frequencies at which a target is searched for a dependence on one standardised input
FREQUENCIES = (2.0, 5.0)


@dataclass(frozen=True)
class Evidence:
    """
    n transitions, in float32.

    :param inputs: (n, p) the standardised numbers of s
    :param next_inputs: (n, p) those of s'
    :param context: (n, q) numbers that stand for the actions and the categories, which are always read
    :param outcomes: (n, t) what the values are made of, such as rewards and endings
    :param successors: (n,) the row that follows each, or -1
    """

    inputs: np.ndarray
    next_inputs: np.ndarray
    context: np.ndarray
    outcomes: np.ndarray
    successors: np.ndarray


def find_relevant(evidence: Evidence, favoured: np.ndarray) -> np.ndarray:
    """
    Which inputs to read. That is all of them, unless some bear on the outcomes and enough others show no sign of it.

    :param favoured: The inputs that an earlier search found, so that the choice does not flicker
    """
    inputs = evidence.inputs
    everything = np.ones(inputs.shape[1], bool)
    persistence = _correlations(inputs, evidence.next_inputs)
    relevant = (np.abs(persistence) > SLOW) | (np.mean(np.square(np.square(inputs)), 0) > RARE) | ~inputs.any(0)
    exempt = relevant.copy()
    for _ in range(MAX_STEPS):
        if not worth_leaving_out(~relevant):
            return everything
        found = _evidence_above_chance(evidence, relevant, persistence) > MARGIN - FAVOUR * favoured[~relevant]
        if not found.any():
            return relevant if (relevant != exempt).any() or _any_explains(evidence, exempt) else everything
        relevant[~relevant] = found
    return everything


def worth_leaving_out(inputs: np.ndarray) -> bool:
    return bool(inputs.sum() >= max(FEWEST_LEFT_OUT, SMALLEST_SHARE * len(inputs)))


def _any_explains(evidence: Evidence, inputs: np.ndarray) -> bool:
    """Whether the outcomes depend on one of these inputs, or on the context."""
    features = np.hstack([_features(evidence.inputs[:, inputs]), evidence.context])
    scores = _z_scores(_centred(features), _centred(evidence.outcomes))
    return bool(scores.size and scores.max() > _chance(scores.size) + MARGIN)


def _evidence_above_chance(evidence: Evidence, relevant: np.ndarray, persistence: np.ndarray) -> np.ndarray:
    """For each input that is not yet relevant: its best z-score on what the relevant ones leave unexplained, less chance's."""
    traced = np.flatnonzero(relevant & evidence.inputs.any(0))[:MAX_TRACED]
    known = np.hstack([evidence.context, _features(evidence.inputs[:, traced])])
    targets = _residuals(np.hstack([evidence.outcomes, evidence.next_inputs[:, traced]]), known)
    candidates = evidence.inputs[:, ~relevant]
    n_candidates = candidates.shape[1]

    # Rows that follow each other repeat their evidence, which Bartlett's formula allows for.
    linked = np.flatnonzero(evidence.successors >= 0)
    shared = np.outer(persistence[~relevant], _correlations(targets[linked], targets[evidence.successors[linked]])).clip(0)
    discount = np.sqrt((1 - shared) / (1 + shared))

    alone = _z_scores(_centred(_features(candidates)), targets).reshape(-1, n_candidates, targets.shape[1])
    best = alone.max(0)
    partners = np.hstack([evidence.context, evidence.inputs[:, traced], candidates])[:, :MAX_PARTNERS]
    n_outcomes = evidence.outcomes.shape[1]
    for i in range(n_outcomes):
        in_products = _z_scores(candidates, partners * targets[:, i, None])
        best[:, i] = np.maximum(best[:, i], in_products.max(1))
    n_tests = alone.size + n_candidates * partners.shape[1] * n_outcomes
    return (best * discount).max(1) - _chance(n_tests)


def _features(inputs: np.ndarray) -> np.ndarray:
    """Several functions of all the inputs, one function after another."""
    waves = [wave(frequency * inputs) for frequency in FREQUENCIES for wave in (np.sin, np.cos)]
    return np.hstack([inputs, np.abs(inputs), *waves])


def _residuals(targets: np.ndarray, features: np.ndarray) -> np.ndarray:
    """What a linear fit leaves of each target. A trace of noise keeps rounding error from counting as evidence."""
    targets = _centred(targets)
    targets /= np.sqrt(np.mean(np.square(targets), 0)).clip(min=1e-30)
    features = _centred(features)
    gram = (features.T @ features).astype(np.float64) + 1e-5 * len(features) * np.eye(features.shape[1])
    weights = np.linalg.solve(gram, features.T @ targets).astype(np.float32)
    return targets - features @ weights + 1e-2 * np.random.default_rng(0).standard_normal(targets.shape, np.float32)


def _z_scores(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """|Σ ab| / √(Σ a²b²) for each pair of columns. A few large rows cannot make it large."""
    return np.abs(left.T @ right) / np.sqrt(np.square(left).T @ np.square(right)).clip(min=1e-30)


def _chance(n_tests: int) -> float:
    """About the largest of so many standard normal numbers."""
    return float(np.sqrt(2 * np.log(n_tests)))


def _correlations(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of each column with the same column on the other side, for columns whose mean is about 0."""
    lengths = np.sqrt(np.square(left).sum(0) * np.square(right).sum(0))
    return (np.sum(left * right, 0) / lengths.clip(min=1e-30)).clip(-1, 1)


def _centred(columns: np.ndarray) -> np.ndarray:
    return columns - columns.mean(0)
