"""What whole episodes came to, and the plain means of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sb3_neural_td.acting.pools import Info, Step
from sb3_neural_td.evaluation.estimator import EPISODE_LENGTH, EPISODE_RETURN, METRIC, SUCCESS, VALUE
from sb3_neural_td.evaluation.statistics import Estimate, Rate

#: Room for the keys of one run, where several are joined
KEYS_EACH = 2**48


@dataclass(frozen=True)
class Outcomes:
    """
    Each array has one entry for each episode, in order of starting.

    :param keys: Episodes of two policies that have the same key began with the same seed
    :param totals: By the name of the figure. If an episode had to be cut, there is only the discounted return.
    :param tails: What an episode that was cut would still add to its discounted return, at its mean reward
    :param n_steps: All the steps that were run
    :param info_keys: The metrics that any ``info`` had, and all the keys that it had at the end of an episode
    :param flags: The metrics that an ``info`` gave as true or false
    """

    keys: np.ndarray
    totals: Mapping[str, np.ndarray]
    tails: np.ndarray
    n_steps: int
    info_keys: frozenset[str] = frozenset()
    flags: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.keys)

    def mean(self, figure: str) -> Estimate:
        """Monte Carlo's estimate."""
        samples = self.totals[figure]
        if figure == VALUE and self.tails.any():
            return Estimate(samples + self.tails, bias=float(np.abs(self.tails).mean()), keys=self.keys)
        return (Rate if self._is_rate(figure) else Estimate)(samples, keys=self.keys)

    def _is_rate(self, figure: str) -> bool:
        """It is 0 or 1 in every episode. A metric that never varies could be a cost in any unit, unless it is a flag."""
        samples = self.totals[figure]
        if figure == EPISODE_LENGTH or not np.isin(samples, (0, 1)).all():
            return False
        return not figure.startswith(METRIC) or figure.removeprefix(METRIC) in {SUCCESS, *self.flags} or np.ptp(samples) > 0

    def missing(self, figure: str) -> bool:
        """Whether this is a metric that no ``info`` had, so that its sums of 0 may come from a misspelt name."""
        return figure.startswith(METRIC) and figure.removeprefix(METRIC) not in self.info_keys

    @classmethod
    def join(cls, runs: Sequence[Outcomes]) -> Outcomes:
        """Runs with different seeds, as one. A key of ``info`` that a run never saw is 0 there."""
        figures = dict.fromkeys(figure for run in runs for figure in run.totals)
        if any(EPISODE_RETURN not in run.totals for run in runs):
            figures = {VALUE: None}
        return cls(
            np.concatenate([run.keys + index * KEYS_EACH for index, run in enumerate(runs)]),
            {figure: np.concatenate([run.totals.get(figure, np.zeros(len(run))) for run in runs]) for figure in figures},
            np.concatenate([run.tails for run in runs]),
            sum(run.n_steps for run in runs),
            frozenset().union(*(run.info_keys for run in runs)),
            frozenset().union(*(run.flags for run in runs)),
        )


class Tally:
    """
    The sums of the episode that each env is in, and those of the episodes that are over.

    :param metrics: The keys of ``info`` to sum
    """

    def __init__(self, n_envs: int, gamma: float, metrics: Sequence[str]) -> None:
        self.gamma = gamma
        self.asked = metrics
        self.metrics = [name for name in metrics if name != SUCCESS]
        #: The steps that each env has made in its episode
        self.times = np.zeros(n_envs, np.int64)
        #: The steps of the longest episode that has ended
        self.longest = 0
        self.has_cut = False
        #: The keys that a last ``info`` had, and the metrics that any had
        self.seen: set[str] = set()
        self._flags: set[str] = set()
        self._discounted = np.zeros(n_envs)
        self._rewards = np.zeros(n_envs)
        self._sums = np.zeros((n_envs, len(self.metrics)))
        self._closed: dict[int, dict[str, float]] = {}
        self._tails: dict[int, float] = {}
        #: Whether ``Monitor`` gave some episode another return than the rewards add up to, and whether it missed one
        self._score_differs = False
        self._score_is_missing = False

    def begin(self, env: int) -> None:
        for sums in (self.times, self._discounted, self._rewards, self._sums):
            sums[env] = 0

    def add(self, step: Step) -> None:
        self._discounted[step.envs] += self.gamma ** self.times[step.envs] * step.rewards
        self._rewards[step.envs] += step.rewards
        self.times[step.envs] += 1
        if self.metrics:
            self._sums[step.envs] += [self._read_metrics(step.infos(row)) for row in range(len(step.envs))]

    def _read_metrics(self, info: Info) -> list[float]:
        self.seen.update(name for name in self.metrics if name in info)
        self._flags.update(name for name in self.metrics if isinstance(info.get(name), bool | np.bool_))
        return [_number(info, name) for name in self.metrics]

    def close(self, env: int, number: int, info: Info) -> None:
        """:param info: That of the episode's last step"""
        totals = {VALUE: self._discounted[env], EPISODE_RETURN: self._rewards[env], EPISODE_LENGTH: self.times[env]}
        score = info.get("episode")
        if isinstance(score, Mapping) and {"r", "l"} <= score.keys():  # Monitor's, from before any wrapper changed it
            totals[EPISODE_RETURN] = _number(score, "r")
            totals[EPISODE_LENGTH] = _number(score, "l")
            self._score_differs |= not np.isclose(totals[EPISODE_RETURN], self._rewards[env], rtol=1e-3, atol=1e-4)
        else:
            self._score_is_missing = True
        if self._score_differs and self._score_is_missing:
            raise ValueError(
                "A wrapper outside Monitor ends some episodes, so they lack the score that the others have, and their rewards "
                "are in other units. Put TimeLimit, or whatever ends them, inside Monitor."
            )
        totals[METRIC + SUCCESS] = _number(info, SUCCESS)
        totals.update(zip((METRIC + name for name in self.metrics), self._sums[env], strict=True))
        self.seen.update(key for key, value in info.items() if value is not None)
        self._closed[number] = totals
        self.longest = max(self.longest, int(self.times[env]))

    def cut(self, env: int, number: int) -> None:
        time = self.times[env]
        self._closed[number] = {VALUE: self._discounted[env]}
        self._tails[number] = self.gamma**time * self._rewards[env] / time / (1 - self.gamma)
        self.has_cut = True

    def outcomes(self, keys: Sequence[int], n_steps: int) -> Outcomes:
        episodes = [self._closed[number] for number in range(len(keys))]
        metrics = [METRIC + name for name in (SUCCESS, *self.metrics) if name in self.seen or name in self.asked]
        figures = [VALUE] if self.has_cut else [EPISODE_RETURN, EPISODE_LENGTH, VALUE, *metrics]
        totals = {figure: np.array([episode[figure] for episode in episodes], float) for figure in figures}
        tails = np.array([self._tails.get(number, 0.0) for number in range(len(keys))])
        return Outcomes(np.array(keys, np.int64), totals, tails, n_steps, frozenset(self.seen), frozenset(self._flags))


def _number(info: Info, name: str) -> float:
    """A key that is missing counts as 0."""
    value = info.get(name)
    if value is None:
        return 0.0
    try:
        number = float(value if isinstance(value, int | float) else np.asarray(value).item() + 0)
    except TypeError, ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise ValueError(f"The env's info[{name!r}] must be one finite number, got {value!r}")
    return number
