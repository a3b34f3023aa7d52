"""What ``compare`` returns."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from sb3_neural_td.evaluation import plots
from sb3_neural_td.evaluation.estimator import METRIC, find_figure
from sb3_neural_td.evaluation.result import Evaluation
from sb3_neural_td.evaluation.statistics import Interval, difference_interval
from sb3_neural_td.evaluation.summary import align, describe, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Difference(NamedTuple):
    """One policy's figure minus another's."""

    #: In the figure's own units
    value: float
    #: The 95% interval (low, high), or None if either figure has none
    interval: Interval | None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The evaluations of several policies, and their ranking. Print it for a table, or index it by a policy's name."""

    #: Each policy's evaluation by its name, in the order given
    results: Mapping[Hashable, Evaluation]
    #: The name of the figure that ranks them. That of a metric begins with ``"metrics/"``.
    by: str
    #: The policies that ``drop_losers`` dropped early, each with the number of episodes that it had
    dropped: Mapping[Hashable, int] = field(default_factory=dict)
    #: Whether a lower figure is better, as with a cost
    lowest_first: bool = False

    def __getitem__(self, name: Hashable) -> Evaluation:
        if name not in self.results:
            raise KeyError(f"No policy is named {name!r}; the names are {list(self.results)}")
        return self.results[name]

    @property
    def ranking(self) -> list[Hashable]:
        """The names, from the best figure to the worst. Those that were dropped early come after the others."""
        sign = 1 if self.lowest_first else -1
        return sorted(self.results, key=lambda name: (name in self.dropped, sign * self[name].measure(self.by).value))

    @property
    def contenders(self) -> list[Hashable]:
        """The first in the ranking, and each policy that the evidence does not show to be behind it."""
        first, *others = self.ranking
        gaps = {name: self.difference(name, first).interval for name in others if name not in self.dropped}
        return [first, *(name for name, gap in gaps.items() if not self._is_behind(gap))]

    def _is_behind(self, gap: Interval | None) -> bool:
        if gap is None:
            return False
        low, high = gap
        return low > 0 if self.lowest_first else high < 0

    @property
    def best(self) -> Hashable | None:
        """The first in the ranking. From logs it is None if they cannot tell that policy from the other ``contenders``."""
        first, *rivals = self.contenders
        return None if rivals and self[first].episodes is None else first

    def difference(self, first: Hashable, second: Hashable, figure: str | None = None) -> Difference:
        """
        One policy's figure minus another's. Their episodes are paired, so the luck that they share cancels.

        The interval holds for this one pair. It makes no allowance for picking the pair after seeing the values.

        :param first: A policy's name
        :param second: The name of the policy whose figure is subtracted
        :param figure: As for ``Evaluation.measure``; by default the one that ranks
        """
        results = (self[first], self[second])
        figure = find_figure(figure or self.by, results[0].findings.estimates, "figure")
        has_interval = all(result.measure(figure).interval is not None for result in results)
        estimates = [result.findings.estimates[figure] for result in results]
        return Difference(estimates[0].value - estimates[1].value, difference_interval(*estimates) if has_interval else None)

    def to_dict(self) -> dict[str, object]:
        """Each policy's figures and its difference from the first in the ranking, ready for JSON."""
        best, *others = self.ranking
        gaps = {best: None, **{name: self.difference(name, best)._asdict() for name in others}}
        rows = [
            {"name": str(name), **self[name].to_dict(), "minus_best": gap, "dropped": name in self.dropped}
            for name, gap in gaps.items()
        ]
        contenders = list(map(str, self.contenders))
        return {
            "by": self.by.removeprefix(METRIC),
            "lowest_first": self.lowest_first,
            "ranking": rows,
            "contenders": contenders,
        }

    def _label(self) -> str:
        return label(self.by) + ", lowest first" * self.lowest_first

    def __repr__(self) -> str:
        ranking = self.ranking
        best = self[ranking[0]]
        table = [("Policy", self._label(), "Minus the best", "" if best.episodes is None else "Episodes")]
        for name in ranking:
            gap = "" if name == ranking[0] else describe(*self.difference(name, ranking[0]))
            episodes = "" if best.episodes is None else f"{self[name].n_episodes:,}"
            table.append((str(name), str(self[name].measure(self.by)), gap, episodes + ", dropped" * (name in self.dropped)))
        if best.episodes is None:
            source = f"{best.n_steps:,} logged steps; {best.time_limit()}"
        else:
            source = f"{sum(result.n_steps for result in self.results.values()):,} steps in all; time limit included"
        notes = [f"Note on {name}: {note}" for name in ranking if name not in self.dropped for note in self[name].notes]
        if best.episodes is None and len(self.contenders) > 1:
            rivals = ", ".join(map(str, self.contenders[1:]))
            notes.insert(0, f"The logs cannot tell {ranking[0]} from {rivals}, so none is named the best.")
        return "\n".join([*align(table), f"{source}; {best.conditions()}", *notes])

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """
        Plot each policy's figure with its interval, best first.

        :param ax: The Matplotlib axes to draw on; by default those of a new figure
        :return: The Matplotlib figure
        """
        figures = [self[name].measure(self.by) for name in self.ranking]
        values = [figure.value for figure in figures]
        return plots.ranking(list(map(str, self.ranking)), values, [figure.interval for figure in figures], self._label(), ax)
