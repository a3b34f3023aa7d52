"""Sharing a budget between policies in rounds, and dropping those that are behind."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sb3_neural_td.evaluation.episodes import Budget
from sb3_neural_td.evaluation.outcomes import Outcomes
from sb3_neural_td.evaluation.statistics import Estimate, paired_influences, quantile

#: The rounds after the first. Each gets an equal share of what is left.
N_ROUNDS = 8
#: The episodes of each policy in the first round: this share of its budget if that is in episodes, and at least so many
FIRST_SHARE = 0.15
FIRST_EPISODES = 3
#: A policy is dropped once a gap as large as its own to the leader would have less than this chance between equals
DROP_CHANCE = 0.05
#: So many stay to the end, so that the result says how far ahead the best is
N_FINALISTS = 2

#: Runs these policies, by their places, for so many episodes each with the seeds of this round
type Play = Callable[[list[int], int, int], Sequence[Outcomes]]


def race(n_policies: int, budget: Budget, play: Play, score: Callable[[Outcomes], Estimate]) -> list[int]:
    """
    Return the places of the policies that stayed to the end.

    :param budget: For each policy on average
    :param score: The figure that ranks them
    """
    runs: list[list[Outcomes]] = [[] for _ in range(n_policies)]
    totals: dict[int, Outcomes] = {}
    staying = list(range(n_policies))
    n_episodes = min(FIRST_EPISODES, budget.n_episodes)
    if budget.n_steps == math.inf:
        n_episodes = max(n_episodes, FIRST_SHARE * budget.n_episodes)
    for index in range(N_ROUNDS + 1):
        for place, outcomes in zip(staying, play(staying, int(n_episodes), index), strict=True):
            runs[place].append(outcomes)
            totals[place] = Outcomes.join(runs[place])
        affordable = _affordable(totals, staying, budget)
        if index == N_ROUNDS or affordable < 1:
            break
        staying = _contenders({place: score(totals[place]) for place in staying})
        staying = sorted(staying[: _most_staying(n_policies, index)])
        n_episodes = max(_affordable(totals, staying, budget) / (N_ROUNDS - index), 1)
    return staying


def _affordable(totals: dict[int, Outcomes], staying: list[int], budget: Budget) -> float:
    """How many more episodes each of the policies that stay can have."""
    steps_left = budget.n_steps * len(totals) - sum(each.n_steps for each in totals.values())
    episodes_left = budget.n_episodes * len(totals) - sum(map(len, totals.values()))
    steps_each_round = sum(totals[place].n_steps / len(totals[place]) for place in staying)
    return min(steps_left / steps_each_round, episodes_left / len(staying))


def _most_staying(n_policies: int, index: int) -> int:
    """Policies that no test can tell apart would share the steps to the end. So the field narrows by a share each round."""
    narrowing = (N_FINALISTS / n_policies) ** ((index + 1) / N_ROUNDS)
    return max(round(n_policies * narrowing), N_FINALISTS)


def _contenders(scores: dict[int, Estimate]) -> list[int]:
    """Those that are not clearly behind, best first."""
    ranked = sorted(scores, key=lambda place: -scores[place].value)
    leader = scores[ranked[0]]
    close = [place for place in ranked[N_FINALISTS:] if not _is_behind(scores[place], leader)]
    return ranked[:N_FINALISTS] + close


def _is_behind(score: Estimate, leader: Estimate) -> bool:
    error = np.sqrt(np.sum(paired_influences(leader, score) ** 2))
    return leader.value - score.value > quantile(len(score.samples) - 1, DROP_CHANCE) * error
