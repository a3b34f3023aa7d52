"""What ``evaluate`` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from sb3_neural_td.acting.batches import Situations, read_all
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.core.options import count
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, as_array, n_rows, take
from sb3_neural_td.evaluation import plots
from sb3_neural_td.evaluation.controls import MAX_ROWS, N_FOLDS, UPDATES_PER_ROW, CountedRows
from sb3_neural_td.evaluation.episodes import Episodes
from sb3_neural_td.evaluation.estimator import EPISODE_LENGTH, EPISODE_RETURN, METRIC, VALUE, Findings, Settings, find_figure
from sb3_neural_td.evaluation.exploration import action_coverage
from sb3_neural_td.evaluation.fitting import thorough_critic
from sb3_neural_td.evaluation.statistics import Estimate, Interval, rarest_seen
from sb3_neural_td.evaluation.summary import align, describe, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Rows of ``held_out``
N_HELD_OUT = 2000
#: Actions drawn for each state of a value map
MAP_DRAWS = 8


@dataclass(frozen=True, eq=False)
class Measurement:
    """The expected value of one figure, such as the episode return, with its 95% interval."""

    #: In the figure's own units. Where the critic has cancelled some of the episodes' luck, it is not the mean of ``samples``.
    value: float
    #: (low, high), in the same units. None after a single episode, or where logs cannot support one.
    interval: Interval | None
    #: What each episode came to, shape ``(n_episodes,)``, in the order in which they began. None from logs.
    samples: np.ndarray | None = field(repr=False)

    def __str__(self) -> str:
        return describe(self.value, self.interval)

    def to_dict(self) -> dict[str, object]:
        """``value`` and ``interval``, ready for JSON."""
        return {"value": self.value, "interval": self.interval}


class HeldOut(NamedTuple):
    """V(s) from a critic that had not seen the episode, and the discounted return that followed."""

    predicted: np.ndarray
    observed: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """
    A policy's figures with their 95% intervals, and its value functions. Print it for a summary.

    Returns and values are in the env's raw reward units, lengths are in steps, and every interval is a pair (low, high).
    """

    findings: Findings
    #: The steps that were run or read, with the policy's ``next_actions``. Of a very long run, only the first are kept.
    data: Transitions
    actor: BatchPolicy
    settings: Settings
    episodes: Episodes | None = None

    def measure(self, figure: str) -> Measurement:
        """
        Any figure, by its name.

        :param figure: ``"episode_return"``, ``"episode_length"``, ``"value"`` or the name of a metric
        """
        figure = find_figure(figure, self.findings.estimates, "figure")
        estimate = self.findings.estimates[figure]
        has_interval = not self.findings.doubts and len(estimate.samples) > 1
        samples = None if self.episodes is None else self.episodes.outcomes.totals[figure]
        return Measurement(estimate.value, estimate.interval() if has_interval else None, samples)

    @property
    def episode_return(self) -> Measurement | None:
        """The undiscounted return, as ``Monitor`` scores it if the env has one. None from logs, or if episodes never end."""
        return self.measure(EPISODE_RETURN) if EPISODE_RETURN in self.findings.estimates else None

    @property
    def episode_length(self) -> Measurement | None:
        """The steps of an episode, as ``Monitor`` counts them if the env has one. None from logs, or if episodes never end."""
        return self.measure(EPISODE_LENGTH) if EPISODE_LENGTH in self.findings.estimates else None

    @property
    def metrics(self) -> dict[str, Measurement]:
        """
        The sum over an episode of each key of ``info`` that was asked for, in that key's own units.

        ``"is_success"`` is there whenever the env reports it. It is read from an episode's last step, and is a rate from 0 to
        1.
        """
        figures = [figure for figure in self.findings.estimates if figure.startswith(METRIC)]
        return {figure.removeprefix(METRIC): self.measure(figure) for figure in figures}

    @property
    def estimate(self) -> Estimate:
        """
        What ``value`` and ``interval`` are computed from.

        :meta private:
        """
        return self.findings.estimates[VALUE]

    @property
    def value(self) -> float:
        """The expected discounted return from the start: within the env's time limit, or from logs within ``horizon``."""
        return self.estimate.value

    @property
    def interval(self) -> Interval | None:
        """The 95% interval of ``value``. None after a single episode, or where logs cannot support one: ``notes`` says why."""
        return self.measure(VALUE).interval

    @property
    def opinions(self) -> dict[str, float]:
        """
        From logs, ``value`` according to the ``"model"`` and the ``"critic"`` alone, where each was used. Empty with an env.
        """
        return dict(self.findings.opinions)

    @property
    def returns(self) -> np.ndarray | None:
        """Each episode's discounted return, shape ``(n_episodes,)``. None from logs."""
        return self.measure(VALUE).samples

    @property
    def monte_carlo(self) -> float | None:
        """The plain mean of ``returns``, which is ``value`` without the critic's help. None from logs."""
        return None if self.returns is None else float(self.returns.mean())

    @property
    def monte_carlo_interval(self) -> Interval | None:
        """The 95% interval of ``monte_carlo``. None from logs."""
        return None if self.episodes is None or self.interval is None else self.episodes.outcomes.mean(VALUE).interval()

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings as sentences, which the summary prints too."""
        return self.findings.notes + self.findings.doubts

    @property
    def gamma(self) -> float:
        """The discount for each step, from 0 to 1."""
        return self.settings.gamma

    @property
    def deterministic(self) -> bool:
        """What was passed to the policy's ``predict``."""
        return self.settings.deterministic

    @property
    def n_steps(self) -> int:
        """The number of env steps that were run, or of logged rows that were read."""
        return len(self.data) if self.episodes is None else self.episodes.outcomes.n_steps

    @property
    def n_episodes(self) -> int | None:
        """The number of episodes behind the figures. None from logs."""
        return None if self.episodes is None else len(self.episodes.outcomes)

    @cached_property
    def coverage(self) -> float | None:
        """
        A share from 0 to 1.

        With an env, it is the share of uniformly random actions, at the states visited, that the data covers. ``q`` of the
        others is extrapolation. It is None if the spaces are too large for a critic. With logs, it is the share of the
        policy's steps that they cover.
        """
        if self.episodes is None:
            return self.findings.coverage
        if not self.settings.can_make_critic(self.actor):
            return None
        critic = self.settings.make_critic(self.actor, of_actions=True)
        return action_coverage(critic, self.actor.action_space, self.episodes, self.settings.seed)

    @cached_property
    def critic(self) -> NeuralTDCritic:
        """The policy's Q critic, trained on ``data``. The figures seldom need it, so it is fitted on first use."""
        if self.findings.critic is not None:
            return self.findings.critic
        if self.episodes is None:
            return thorough_critic(self.data, self.actor, self.settings)
        critic = self.settings.make_critic(self.actor, of_actions=True)
        critic.fit(self.data)
        return critic

    @cached_property
    def _v_critic(self) -> NeuralTDCritic | None:
        """For a policy whose actions cannot be drawn from an observation alone."""
        if self.episodes is None or self.episodes.can_replay:
            return None
        critic = self.settings.make_critic(self.actor, of_actions=False)
        critic.fit(CountedRows.of(self.episodes).data)
        return critic

    @cached_property
    def held_out(self) -> HeldOut | None:
        """
        The points of ``plot_returns``, or None from logs. It has the arrays ``predicted`` and ``observed``, which are in raw
        reward units and have the shape ``(n,)``, with n up to 2,000.

        ``predicted`` is V(s) from a critic that has not seen the episode, and ``observed`` is the discounted return that
        followed s. Where a time limit cut the episode, V of its last state completes that return.
        """
        if self.episodes is None:
            return None
        rows = CountedRows.of(self.episodes)
        if rows.numbers.max() == 0:
            raise ValueError("Holding an episode out needs two or more")
        is_held = rows.numbers % N_FOLDS == 0
        training = rows.data[np.flatnonzero(~is_held)[:MAX_ROWS]]
        critic = self.settings.make_critic(self.actor, False, work=UPDATES_PER_ROW * len(training))
        critic.fit(training)
        held = rows.data[is_held]
        sample = np.random.default_rng(0).permutation(len(held))[:N_HELD_OUT]
        predicted = critic.predict(take(held.observations, sample))
        return HeldOut(predicted, predicted + critic.advantages(held, gae_lambda=1)[sample])

    def q(self, observations: Tree, actions: object) -> np.ndarray:
        """
        Q(s, a): the discounted return of taking an action and following the policy afterwards.

        Like ``v``, it looks past a time limit, where ``value`` stops. With ``gamma=1`` that sum could be infinite. So with an
        env both then stop at the time limit, and from logs with a ``horizon`` they use the discount ``critic.gamma``, which is
        1 - 1 / ``horizon`` and at most 0.99.

        :param observations: Raw observations, shape ``(n, *observation_space.shape)``, or a single one
        :param actions: In the env's units, shape ``(n, *action_space.shape)``, or a single one
        :return: Shape ``(n,)``, in raw reward units
        """
        return self.critic.predict(observations, actions)

    def v(self, observations: Tree, action_masks: object = None, n_draws: int = 64) -> np.ndarray:
        """
        V(s): the mean of ``q`` over the policy's actions, with the same discount and the same view of time limits.

        For a policy that keeps state, it is the mean return that followed s.

        :param observations: Raw observations, shape ``(n, *observation_space.shape)``, or a single one
        :param action_masks: For a policy that takes masks, shape ``(n, number of actions)``
        :param n_draws: The number of actions that are drawn for each observation
        :return: Shape ``(n,)``, in raw reward units
        """
        if self._v_critic is not None:
            return self._v_critic.predict(observations)
        batch = read_all(self.critic.observation_space, observations, "observations")
        if self.actor.uses_masks != (action_masks is not None):
            raise ValueError("action_masks must be given if the policy takes them, and only then")
        masks = None if action_masks is None else as_array(action_masks, "action_masks").reshape(n_rows(batch), -1)
        return self._expected_q(Situations(batch, masks), count("n_draws", n_draws))

    def _expected_q(self, situations: Situations, n_draws: int) -> np.ndarray:
        with self.actor.borrowed(self.settings.seed):
            return self.actor.expectation(self.q, situations, n_draws)

    def to_dict(self) -> dict[str, object]:
        """All the figures, their conditions and the notes, ready for JSON."""
        undiscounted = {EPISODE_RETURN: self.episode_return, EPISODE_LENGTH: self.episode_length}
        names = "value interval monte_carlo monte_carlo_interval gamma deterministic n_steps n_episodes coverage notes"
        return {
            **{name: None if figure is None else figure.to_dict() for name, figure in undiscounted.items()},
            "metrics": {name: figure.to_dict() for name, figure in self.metrics.items()},
            **{name: getattr(self, name) for name in names.split()},
            "time_limit": self.episodes is not None or self.settings.horizon is not None,
            "horizon": self.settings.horizon,
            "opinions": self.opinions,
            "seed": self.settings.seed,
        }

    def __iter__(self) -> NoReturn:
        """For a script that unpacks the result, as it did that of ``evaluate_policy``."""
        raise TypeError(
            "evaluate returns one object, not (mean, std). "
            "The mean is result.episode_return.value, and the spread is result.episode_return.samples.std()."
        )

    def __repr__(self) -> str:
        table = [(label(figure), str(self.measure(figure))) for figure in self.findings.estimates]
        if self.monte_carlo is not None and self.monte_carlo != self.value:
            below_value = list(self.findings.estimates).index(VALUE) + 1
            table.insert(below_value, ("Its Monte Carlo mean", describe(self.monte_carlo, self.monte_carlo_interval)))
        if len(self.opinions) > 1:
            table += [(f"By the {name} alone", f"{value:.4g}") for name, value in self.opinions.items()]
        covered = "what the policy does" if self.episodes is None else "the actions at visited states"
        if self.coverage is not None:
            table.append(("Coverage", f"{int(100 * self.coverage + 1e-9)}% of {covered}"))
        if self.n_episodes is None:
            source = [f"{self.n_steps:,} logged steps; {self.time_limit()}; {self.conditions()}"]
        else:
            source = [
                f"{self.n_episodes:,} episodes, {self.n_steps:,} steps; time limit included; {self.conditions()}",
                f"An outcome of fewer than {100 * rarest_seen(self.n_episodes):.2g}% of episodes could have been missed.",
            ]
        return "\n".join([*align(table), *source, *(f"Note: {note}" for note in self.notes)])

    def time_limit(self) -> str:
        """
        The horizon of an evaluation from logs, in words.

        :meta private:
        """
        return "no time limit" if self.settings.horizon is None else f"time limit of {self.settings.horizon:,} steps"

    def conditions(self) -> str:
        """
        The units and the settings, in words.

        :meta private:
        """
        return f"raw reward units, gamma = {self.gamma:g}, deterministic = {self.deterministic}"

    def plot_returns(self, ax: "Axes | None" = None) -> "Figure":
        """
        Plot V(s) against the discounted returns that followed, on held-out episodes. It needs an evaluation in an env.

        :param ax: The Matplotlib axes to draw on; by default those of a new figure
        :return: The Matplotlib figure
        """
        if self.held_out is None:
            raise ValueError("Logs hold no returns of the evaluated policy, so this plot needs an evaluation with an env")
        return plots.held_out(*self.held_out, ax)

    def plot_convergence(self, ax: "Axes | None" = None, figure: str = "value") -> "Figure":
        """
        Plot a figure and its interval as episodes are added.

        :param ax: The Matplotlib axes to draw on; by default those of a new figure
        :param figure: The figure's name, as for ``measure``
        :return: The Matplotlib figure
        """
        figure = find_figure(figure, self.findings.estimates, "figure")
        curves = {"Estimate": self.findings.estimates[figure]}
        if self.episodes is not None:
            curves["Monte Carlo"] = self.episodes.outcomes.mean(figure)
        unit = "Logged episodes or blocks" if self.episodes is None else "Episodes"
        return plots.convergence(curves, not self.findings.doubts, (unit, label(figure)), ax)

    def plot_values(
        self,
        inputs: Sequence[int] = (0, 1),
        grid: Sequence[int] | None = None,
        labels: Sequence[str] | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """
        Plot a map of V. Each cell shows the mean over the states visited there, and a cell without any stays blank.

        :param inputs: The two axes, as indices into the flattened observation
        :param grid: (rows, columns) of a grid world with Discrete states; square by default
        :param labels: Names for the two axes
        :param ax: The Matplotlib axes to draw on; by default those of a new figure
        :return: The Matplotlib figure
        """
        situations = Situations(self.data.observations) if self.episodes is None else self.episodes.situations

        def values(rows: slice) -> np.ndarray:
            if self._v_critic is not None:
                return self.v(take(self.data.observations, rows))
            return self._expected_q(situations.take(rows), MAP_DRAWS)

        return plots.value_map(self.data.observations, self.actor.observation_space, values, inputs, grid, labels, ax)
