"""Off-policy critics for your own loop. DQN, SAC, TD3 and DDPG use the same class."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from torch import nn

from sb3_neural_td.core.backups import Backup, DoubleQ, TwinMinimum
from sb3_neural_td.core.learner import Report
from sb3_neural_td.core.options import checked, count
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.scaled_actions import FEWEST_TELLING, is_marked_scaled, refuse_scaled, unscale
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.defaults import DQN_CRITICS, Use
from sb3_neural_td.encoding.arrays import Tree, as_column, leaves, n_rows, tree_map
from sb3_neural_td.encoding.spaces import read
from sb3_neural_td.training.replay import Replay, Task
from sb3_neural_td.training.replay_rows import ARRAY_NAMES, Batch, ReplayRows, array_rows, buffer_rows

#: Gives a' for a batch of s', or a' and a bonus for each row
type NextActions = Callable[[Tree], object]
type Buffer = ReplayBuffer | Transitions | Mapping[str, object]


class ReplayTrainer:
    """
    Q critics that train themselves from a replay buffer, with no target network and no optimizer of yours.

    Observations, actions, rewards and values are all in the env's raw units. The attribute ``critics`` is a ``ModuleList``
    of :class:`NeuralTDCritic`, whose ``state_dict`` is all there is to save.

    :param observation_space: The space of one env: Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them
    :param action_space: Discrete, Box, MultiDiscrete or MultiBinary
    :param gamma: The discount
    :param seed: Seeds the weights and the choice of rows
    :param n_critics: By default two, or one for Discrete actions on the torch network, which images use
    :param n_steps: The steps of real rewards in a target. By default it is 1 under a policy or a temperature, and
        otherwise up to 3 greedy steps. Given steps follow the logged actions, and pull Q toward the value of their policy.
    :param temperature: If given, ``update`` without a policy is soft Q-learning at this temperature, in reward units
    :param critic_kwargs: Options of :class:`NeuralTDCritic`, such as ``width`` and ``updates_per_step``. ``td_lambda``,
        ``window``, ``tolerance``, ``max_updates`` and ``radius_growth`` have no effect on training from a buffer.
    """

    #: The ``id`` of the latest SB3 buffer whose actions were found to be in the env's units
    _raw_buffer: int | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        gamma: float = 0.99,
        seed: int | None = None,
        *,
        n_critics: int | None = None,
        n_steps: int | None = None,
        temperature: float | None = None,
        **critic_kwargs: Any,
    ) -> None:
        if action_space is None:
            raise ValueError("A ReplayTrainer learns Q(s, a), so it needs an action_space")
        use: Use = "dqn" if isinstance(action_space, spaces.Discrete) else "sac"

        critic_kwargs.setdefault("use", use)

        def make(index: int) -> NeuralTDCritic:
            own_seed = None if seed is None else checked("seed", seed) + index
            return NeuralTDCritic(observation_space, action_space, gamma, own_seed, **critic_kwargs)

        first = make(0)
        if n_critics is None:
            n_critics = DQN_CRITICS[first.options.network] if use == "dqn" else 2
        self._hold([first, *map(make, range(1, count("n_critics", n_critics)))], n_steps, temperature)

    @classmethod
    def of(
        cls, critics: Sequence[NeuralTDCritic], n_steps: int | None = None, temperature: float | None = None
    ) -> ReplayTrainer:
        """
        A trainer for Q critics that exist already, such as ``model.policy.critics``. It trains them in place.

        :param critics: One or more Q critics with the same options
        :param n_steps: As for the class
        :param temperature: As for the class
        """
        if not critics or any(critic.action_space is None or critic.options != critics[0].options for critic in critics):
            raise ValueError("critics must be one or more Q critics with the same options")
        trainer = cls.__new__(cls)
        trainer._hold(critics, n_steps, temperature)
        return trainer

    def _hold(self, critics: Sequence[NeuralTDCritic], n_steps: int | None, temperature: float | None) -> None:
        self._critics = list(critics)
        self.critics = nn.ModuleList(critics)
        self.n_steps = None if n_steps is None else count("n_steps", n_steps)
        self.temperature = None if temperature is None else checked("temperature", temperature)
        self.schedule = Replay([critic.scales for critic in critics])

    @property
    def trace_length(self) -> float:
        """How many steps of real rewards a target holds at present, on average. The end of an episode cuts it short."""
        return self.n_steps or self.schedule.length

    def update(self, buffer: Buffer, policy: NextActions | None = None, n_new: int = 1) -> Report | None:
        """
        Do the critics' work for ``n_new`` env steps. It is done in blocks, so some calls only note what is owed.

        :param buffer: An SB3 ``ReplayBuffer``, ``Transitions``, or a dict of "observations", "actions", "rewards",
            "next_observations", "terminated" and perhaps "truncated". Arrays hold only filled rows, oldest first.
        :param policy: Takes n next observations as tensors, and gives the n actions a' in the env's units. It may give a
            pair: a' and a bonus of shape (n,) in reward units, such as SAC's -α log π(a'). The backup takes the lowest
            critic. Without a policy, Discrete actions are backed up by double Q-learning.
        :param n_new: How many rows were added to the buffer since the last call
        :return: The latest report, which is renewed at least every 500 steps of full work
        """
        critic = self._critics[0]
        if policy is not None and not callable(policy):
            raise ValueError(f"policy must be a function of next observations, got {policy!r}. Give a count as n_new=.")
        if policy is None and not isinstance(critic.action_space, spaces.Discrete):
            raise ValueError(f"Only Discrete actions can be backed up without a policy, got {critic.action_space}")
        env_actions = self._action_reader(buffer)

        def parts(batch: Batch) -> list[np.ndarray]:
            return self._checked_parts(batch.observations, env_actions(batch.actions), "A sample of the buffer's ")

        gamma = checked("gamma", critic.gamma)
        if policy is None:
            task = self.greedy_task(parts, gamma, self.n_steps, self.temperature)
        else:
            # Where a logged action differs from the policy's, the rest of the trace says nothing of that policy.
            n_steps = self.n_steps or 1
            task = Task(parts, lambda observations: self._score_policy(observations, policy), gamma, n_steps)
        task = dataclasses.replace(task, spares_noise=not critic.is_work_given)
        return self.schedule.train(_rows_of(buffer), task, count("n_new", n_new))

    def _action_reader(self, buffer: Buffer) -> Callable[[np.ndarray], np.ndarray]:
        """What turns a buffer's actions into the critics' units."""
        space = self._critics[0].action_space
        if not isinstance(buffer, ReplayBuffer) or not isinstance(space, spaces.Box):
            return np.asarray
        if is_marked_scaled(buffer) and space.is_bounded():
            return lambda actions: unscale(actions, space)
        if id(buffer) != self._raw_buffer and buffer.size() >= FEWEST_TELLING:
            refuse_scaled(buffer, space)
            self._raw_buffer = id(buffer)
        return np.asarray

    def regress(self, observations: Tree, actions: object, targets: object) -> Report:
        """
        Make one update of each critic for each row, toward your own targets. Give the rows in random order.

        :param observations: A batch of n raw observations
        :param actions: The n actions, in the env's units
        :param targets: Shape (n,) or (n, 1), in reward units
        :return: A report whose errors were measured on these rows before training
        """
        parts = self._checked_parts(observations, actions)
        column = as_column(targets, "targets").astype(np.float64)
        if len(column) != len(parts[0]):
            raise ValueError(f"targets has {len(column)} rows, but observations has {len(parts[0])}")
        return self.schedule.regress(parts, column)

    def sample_observations(self, buffer: Buffer, batch_size: int) -> Tree:
        """
        Draw observations for an actor's step, as the critics' rows are drawn: recent ones more often.

        :param buffer: As for :meth:`update`
        :param batch_size: How many to draw
        :return: A tensor of raw observations with ``batch_size`` rows, or a dict or tuple of such tensors
        """
        return self._tensors(_rows_of(buffer).draw_observations(count("batch_size", batch_size), self.schedule.actor_rng()))

    def q_values(self, observations: Tree, actions: th.Tensor) -> th.Tensor:
        """
        Q(s, a) according to each critic. It is differentiable in Box actions, but not in the observations.

        :param observations: A batch of n raw observations, as arrays or tensors
        :param actions: The n actions, in the env's units
        :return: Shape (n, number of critics), in reward units
        """
        actions = th.as_tensor(actions)
        parts = self._checked_parts(observations, actions)
        if not (actions.requires_grad and th.is_grad_enabled()):
            values = np.stack([critic.values(parts) for critic in self._critics], 1)
            return th.as_tensor(values, dtype=th.float32, device=actions.device)
        values, slopes = self.action_slopes(parts)
        moves = (actions - actions.detach()).reshape(len(parts[0]), -1)
        return (actions.new_tensor(values) + (actions.new_tensor(slopes) * moves).sum(2)).T

    def action_values(self, observations: Tree) -> np.ndarray:
        """
        The first critic's Q for every Discrete action.

        :param observations: One raw observation, or a batch of n
        :return: Shape (n, number of actions), in reward units
        """
        return self._critics[0].action_values(observations)

    def action_slopes(self, parts: list[np.ndarray], n_critics: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """
        For unchecked arrays: Q as (critics, n), and its gradient in the action as (critics, n, actions).

        :meta private:
        """
        values, slopes = zip(*(critic.action_slopes(parts) for critic in self._critics[:n_critics]), strict=True)
        return np.stack(values), np.stack(slopes)

    def greedy_task(
        self, parts: Callable[[Batch], list[np.ndarray]], gamma: float, n_steps: int | None, temperature: float | None
    ) -> Task:
        """
        Double Q-learning. Unless ``n_steps`` is given, a trace ends before an action that is not greedy (Watkins 1989).

        :meta private:
        """
        first = self._critics[0]
        assert isinstance(first.action_space, spaces.Discrete)
        start = first.action_space.start

        def score(observations: Tree) -> tuple[np.ndarray, Backup]:
            return np.stack([critic.action_values(observations) for critic in self._critics]), DoubleQ(temperature)

        def is_greedy(observations: Tree, actions: np.ndarray) -> np.ndarray:
            return first.action_values(observations).argmax(1) + start == actions.ravel()

        if n_steps is not None:
            return Task(parts, score, gamma, n_steps)
        if temperature is not None or first.reads_images:  # a trace would miss the bonuses, or cost a pass over each image
            return Task(parts, score, gamma, n_steps=1)
        return Task(parts, score, gamma, follows=is_greedy)

    def score_actions(self, parts: list[np.ndarray], bonus: np.ndarray | float) -> tuple[np.ndarray, Backup]:
        """
        The scores of unchecked arrays of (s', a'), and the backup that takes the lowest.

        :meta private:
        """
        return np.stack([critic.values(parts) for critic in self._critics])[..., None], TwinMinimum(bonus)

    def _score_policy(self, observations: Tree, policy: NextActions) -> tuple[np.ndarray, Backup]:
        with th.no_grad():
            chosen = policy(self._tensors(observations))
        if isinstance(chosen, tuple) and (len(chosen) != 2 or chosen[1] is None):
            raise ValueError("The policy must return the actions alone, or a pair of the actions and a bonus for each row")
        actions, bonus = chosen if isinstance(chosen, tuple) else (chosen, 0.0)
        parts = self._checked_parts(observations, actions, "The policy's next ")
        bonuses = as_column(bonus, "The policy's bonus")
        if len(bonuses) not in (1, len(parts[0])):
            raise ValueError(f"The policy gave {len(bonuses)} bonuses for {len(parts[0])} observations")
        return self.score_actions(parts, bonuses)

    def _checked_parts(self, observations: Tree, actions: object, owner: str = "") -> list[np.ndarray]:
        critic = self._critics[0]
        assert critic.action_space is not None
        observed = read(critic.observation_space, observations, f"{owner}observations")
        taken = read(critic.action_space, actions, f"{owner}actions", bounded=True)
        if len(taken) != n_rows(observed):
            raise ValueError(f"{owner}actions has {len(taken)} rows, but the observations have {n_rows(observed)}")
        return [*leaves(observed), taken]

    def _tensors(self, observations: Tree) -> Tree:
        """Real numbers become float32, as an actor takes them."""

        def tensor(array: np.ndarray) -> th.Tensor:
            return th.as_tensor(array, dtype=th.float32 if array.dtype.kind == "f" else None, device=self._critics[0].device)

        return tree_map(tensor, observations)


def _rows_of(buffer: Buffer) -> ReplayRows:
    if isinstance(buffer, ReplayBuffer):
        rows = buffer_rows(buffer)
    elif isinstance(buffer, Transitions):
        rows = array_rows({name: getattr(buffer, name) for name in (*ARRAY_NAMES, "truncated")})
    elif isinstance(buffer, Mapping):
        rows = array_rows(buffer)
    else:
        raise ValueError(f"buffer must be an SB3 ReplayBuffer, Transitions or a dict of arrays, got {type(buffer).__name__}")
    if not rows.size:
        raise ValueError("The buffer is empty")
    return rows
