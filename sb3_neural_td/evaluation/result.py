"""What ``evaluate`` is told, and what it returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.core.options import count
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import as_array, n_rows
from sb3_neural_td.encoding.spaces import read
from sb3_neural_td.evaluation import plots
from sb3_neural_td.evaluation.agent import acting, expectation
from sb3_neural_td.evaluation.statistics import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Seconds after which a stage shows its progress
PATIENCE = 3.0
#: The least work of a bounded fit: values need it to travel, however few the rows
MIN_UPDATES = 200_000
#: A row in a mini-batch costs about this many of the kernel's updates, without and with images
BATCH_COST, IMAGE_COST = 4, 32


@dataclass(frozen=True)
class Settings:
    """The checked arguments of ``evaluate`` that hold with an env and with logs."""

    gamma: float
    deterministic: bool
    seed: int
    critic_kwargs: dict[str, Any]
    progress_bar: bool | None

    def make_critic(self, actor: BatchPolicy, index: int = 0, work: int | None = None) -> NeuralTDCritic:
        """:param work: A bound on the updates, unless the user has set one"""
        arguments = (actor.observation_space, actor.action_space, self.gamma, (self.seed + index) % 2**63)
        critic = NeuralTDCritic(*arguments, **self.critic_kwargs)
        if work is None or critic.options.max_updates:
            return critic
        cost = IMAGE_COST if critic.encoder.images else BATCH_COST if critic.options.batch_size else 1
        bounded: dict[str, Any] = self.critic_kwargs | {"max_updates": max(work, MIN_UPDATES) // cost}
        return NeuralTDCritic(*arguments, **bounded)


def progress(show: bool | None, stage: str, total: int, unit: str) -> tqdm:
    """:param show: None shows the bar once the stage has lasted a while"""
    return tqdm(desc=stage, total=total, unit=unit, leave=False, delay=0 if show else PATIENCE, disable=show is False)


class HeldOut(NamedTuple):
    """Q(s, a) from critics that had not seen the episode, and the discounted return that followed."""

    predicted: np.ndarray
    observed: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation:
    """
    A policy's value, its 95% interval, and its value functions, all in the env's raw units.

    :param coverage: With an env, the share of random actions, at the states visited, that the data covers: ``q`` of the
        others is extrapolation. With logs, the share of what the policy does that they cover.
    :param notes: Warnings, which the summary prints too
    :param data: The transitions used, with the policy's ``next_actions``
    :param returns: Each episode's discounted return; None from logs
    :param held_out: A sample of predicted and observed returns; None from logs
    """

    estimate: Estimate
    coverage: float
    notes: tuple[str, ...]
    data: Transitions
    actor: BatchPolicy
    settings: Settings
    trusted: bool = True
    returns: np.ndarray | None = None
    held_out: HeldOut | None = None
    fitted: NeuralTDCritic | None = None

    @property
    def value(self) -> float:
        """The expected discounted return from the start: within the env's time limit, or from logs with none."""
        return self.estimate.value

    @property
    def interval(self) -> tuple[float, float] | None:
        """95%, or None where the logs cover the policy too poorly."""
        return self.estimate.interval() if self.trusted else None

    @property
    def monte_carlo(self) -> float | None:
        """The plain mean of the same episodes' discounted returns; None from logs."""
        return None if self.returns is None else float(self.returns.mean())

    @property
    def monte_carlo_interval(self) -> tuple[float, float] | None:
        return None if self.returns is None else Estimate(self.returns).interval()

    @property
    def gamma(self) -> float:
        return self.settings.gamma

    @property
    def deterministic(self) -> bool:
        return self.settings.deterministic

    @property
    def n_steps(self) -> int:
        """All the steps that were run or read."""
        return len(self.data)

    @cached_property
    def critic(self) -> NeuralTDCritic:
        """The Q critic of all the data. With an env the value does not need it, so it is fitted on first use."""
        if self.fitted is not None:
            return self.fitted
        critic = self.settings.make_critic(self.actor)
        critic.fit(self.data)
        return critic

    def q(self, observations: Any, actions: Any) -> np.ndarray:
        """Q(s, a) for one sample or a batch of raw observations, shape (n,). It looks past any time limit."""
        return self.critic.predict(observations, actions)

    def v(self, observations: Any, action_masks: Any = None, n_draws: int = 64) -> np.ndarray:
        """
        V(s), the mean of ``q`` over the policy's actions.

        :param action_masks: One for each observation, for a policy that takes them
        :param n_draws: Actions drawn for each observation
        """
        observations = read(self.actor.observation_space, observations, "observations")
        if self.actor.uses_masks != (action_masks is not None):
            raise ValueError("action_masks must be given if the policy takes them, and only then")
        masks = None if action_masks is None else as_array(action_masks, "action_masks").reshape(n_rows(observations), -1)
        with acting(self.actor.network, self.settings.seed):
            return expectation(self.q, self.actor, observations, count("n_draws", n_draws), masks)

    def to_dict(self) -> dict[str, Any]:
        """The figures, ready for JSON."""
        names = "value interval monte_carlo monte_carlo_interval gamma deterministic n_steps coverage notes".split()
        n_episodes = None if self.returns is None else len(self.returns)
        extra = {"n_episodes": n_episodes, "time_limit": self.returns is not None, "seed": self.settings.seed}
        return {name: getattr(self, name) for name in names} | extra

    def __repr__(self) -> str:
        lines = [f"Value        {describe(self.value, self.interval)}"]
        if self.returns is None:
            source, covered = f"{self.n_steps:,} logged steps; no time limit", "what the policy does"
        else:
            lines.append(f"Monte Carlo  {describe(float(self.returns.mean()), self.monte_carlo_interval)}")
            source = f"{self.n_steps:,} steps, {len(self.returns):,} episodes; time limit included"
            covered = "the actions at visited states"
        lines += [f"Coverage     {int(100 * self.coverage + 1e-9)}% of {covered}", f"{self.conditions()}, {source}"]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])

    def conditions(self) -> str:
        return f"Discounted return in raw reward units: gamma = {self.gamma:g}, deterministic = {self.deterministic}"

    def plot_returns(self, ax: Any = None) -> "Figure":
        """Predicted against observed returns on held-out episodes."""
        if self.held_out is None:
            raise ValueError("Logs hold no returns of the evaluated policy, so this plot needs an evaluation with an env")
        return plots.held_out(*self.held_out, ax)

    def plot_convergence(self, ax: Any = None) -> "Figure":
        """The value and its interval as episodes are added."""
        return plots.convergence(self.estimate, self.returns, self.trusted, ax)

    def plot_values(self, inputs: Any = (0, 1), grid: Any = None, labels: Any = None, ax: Any = None) -> "Figure":
        """
        A map of V over the states visited.

        :param inputs: Two places in the flattened observation
        :param grid: (rows, columns) of a grid world with Discrete states; square by default
        :param labels: Names for the two axes
        """
        if self.actor.uses_masks:  # the masks of the states are not kept, and the actions taken are draws under them
            return plots.value_map(self.data, self.actor.observation_space, self.q, inputs, grid, labels, ax)
        return plots.value_map(
            self.data, self.actor.observation_space, lambda s, _: self.v(s, n_draws=8), inputs, grid, labels, ax
        )


def describe(value: float, interval: tuple[float, float] | None) -> str:
    """A value and its interval, with as many digits as the interval calls for."""
    if interval is None:
        return f"{value:.4g}  (no interval)"
    size = max(abs(value), *map(abs, interval), 1e-300)
    digits = int(np.clip(np.floor(np.log10(size)) - np.floor(np.log10(max(interval[1] - interval[0], 1e-5 * size))) + 2, 4, 7))
    return f"{value:.{digits}g}  (95% interval {interval[0]:.{digits}g} to {interval[1]:.{digits}g})"
