"""What every estimator is given and gives back, and the names of the figures."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tqdm import tqdm

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.evaluation.statistics import Estimate

VALUE = "value"
EPISODE_RETURN = "episode_return"
EPISODE_LENGTH = "episode_length"
#: The figure of a key of ``info`` has this before its name, so that the key may be called "value"
METRIC = "metrics/"
SUCCESS = "is_success"

#: Seconds after which a stage shows its progress
PATIENCE = 3.0
#: The least work of a bounded fit: values need it to travel, however few the rows
MIN_UPDATES = 200_000
#: A row in a mini-batch costs about this many of the kernel's updates, without and with images
BATCH_COST = 4
IMAGE_COST = 32


@dataclass(frozen=True)
class Settings:
    """The checked arguments of ``evaluate`` that hold with an env and with logs."""

    gamma: float
    deterministic: bool
    seed: int
    critic_kwargs: Mapping[str, Any] = field(default_factory=dict)
    progress_bar: bool | None = None
    #: From logs, the time limit
    horizon: int | None = None

    def can_make_critic(self, actor: BatchPolicy) -> bool:
        """Whether the spaces are small enough for one. Options that the user has given must work, and raise if not."""
        try:
            self.make_critic(actor, of_actions=True)
        except ValueError:
            if self.critic_kwargs:
                raise
            return False
        return True

    def make_critic(self, actor: BatchPolicy, of_actions: bool, index: int = 0, work: int | None = None) -> NeuralTDCritic:
        """
        :param of_actions: Whether it gives Q, and not V
        :param index: Critics with different ones start from different weights
        :param work: A bound on the updates, unless the user has set one
        """
        action_space = actor.action_space if of_actions else None
        arguments = (actor.observation_space, action_space, self.gamma, (self.seed + index) % 2**63)
        critic = NeuralTDCritic(*arguments, **self.critic_kwargs)
        if work is None or critic.options.max_updates:
            return critic
        cost = 1 if critic.options.network == "wide" else BATCH_COST
        if critic.reads_images:
            cost = IMAGE_COST
        bounded: dict[str, Any] = {**self.critic_kwargs, "max_updates": max(work, MIN_UPDATES) // cost}
        return NeuralTDCritic(*arguments, **bounded)


@dataclass(frozen=True)
class Findings:
    """
    What an estimator found.

    :param estimates: By the name of the figure. ``VALUE`` is always there.
    :param doubts: Why no interval can be given, if that is so
    :param notes: What else a reader should know
    :param coverage: From logs, the share of what the policy does that they cover
    :param critic: A Q critic of all the data, if the estimator has fitted one
    :param opinions: From logs, the value according to each estimator alone
    """

    estimates: Mapping[str, Estimate]
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    coverage: float | None = None
    critic: NeuralTDCritic | None = None
    opinions: Mapping[str, float] = field(default_factory=dict)


class Estimator[Evidence](Protocol):
    """From ``Episodes`` of the policy, or from ``Logged`` rows of another, to estimates of its figures."""

    def __call__(self, evidence: Evidence, actor: BatchPolicy, settings: Settings) -> Findings: ...


def find_figure(name: str, figures: Collection[str], argument: str) -> str:
    """The figure that a user means: one of the three that every result has, or a key of ``info``."""
    for candidate in (name, f"{METRIC}{name}"):
        if candidate in figures:
            return candidate
    known = [figure.removeprefix(METRIC) for figure in figures]
    hint = f". If it is a key of the env's info, also pass metrics=[{name!r}]" if EPISODE_RETURN in figures else ""
    raise ValueError(f"{argument} names {name!r}, but the figures here are {known}{hint}")


def figures_in_env(metrics: Iterable[str]) -> list[str]:
    """Those that a run with these metrics can have."""
    return [EPISODE_RETURN, EPISODE_LENGTH, VALUE, *(METRIC + name for name in dict.fromkeys([SUCCESS, *metrics]))]


def progress(show: bool | None, stage: str, total: int | None, unit: str) -> tqdm:
    """:param show: None shows the bar on a terminal, once the stage has lasted a while"""
    hidden = None if show is None else not show  # tqdm reads None as "unless this is a terminal"
    return tqdm(desc=stage, total=total, unit=unit, leave=False, delay=0 if show else PATIENCE, disable=hidden)
