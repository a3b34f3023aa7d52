"""A policy that plays many episodes at once, with a memory for each."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from stable_baselines3.common.policies import BaseModel

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.memory import Contents, Memory
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.data.envs import ENVS
from sb3_neural_td.encoding.arrays import concatenate
from sb3_neural_td.signatures import parameters_of

#: Rows on which ``depends_on_history`` tries a policy
N_PROBES = 200


class Player:
    """
    A policy that takes ``state`` and ``episode_start`` keeps its own memory, and is called as ``evaluate_policy`` calls it.

    Any other is watched. Once it writes to its attributes, its closure or its globals, each env gets a copy of those, and
    each episode begins with them as they were found, followed by the policy's ``reset()`` if it has one.
    """

    def __init__(self, policy: BatchPolicy, memory: Memory, n_envs: int) -> None:
        self.policy = policy
        self.memory = memory
        self._reset = None if policy.is_sb3 else _reset_method(policy.policy)
        self._state: object = None
        self._saved: list[list[Contents]] = [[] for _ in range(n_envs)]
        # A row of a recurrent state belongs to one env, so such a policy is asked about the idle ones too.
        self._wants_all_rows = policy.takes_state
        #: What the policy has appended to each list, by the list's id, and the first rows that it was shown
        self._logs: dict[int, tuple[list[object], list[object]]] = {}
        self._shown: list[Situations] = []

    @property
    def has_memory(self) -> bool:
        """Whether the policy has shown so far that it keeps state."""
        return self._state is not None or bool(self.memory.written) or self.memory.is_sealed

    def act(self, situations: Situations, envs: np.ndarray, of_envs: Situations) -> np.ndarray:
        """
        The actions of ``envs``.

        :param situations: With a row for every env
        :param of_envs: The rows of ``envs`` alone
        """
        self.memory.release_shared()
        if self._wants_all_rows:
            actions, self._state = self.policy.predict(situations, self._state)
            self.memory.discover()
            self.memory.save()
            self._wants_all_rows = self._state is not None or not self.policy.is_sb3 or self.policy.is_jitted
            return actions[envs]
        if not self.memory.written and self._reset is None and not self.memory.is_sealed:
            actions = self._act_together(of_envs)
            if not self.memory.written:
                return actions
        return self._act_apart(situations, envs)

    def _act_together(self, situations: Situations) -> np.ndarray:
        if self.policy.batched or situations.n_rows == 1:
            parts = [self.policy.predict(situations)[0]]
        else:
            parts = [self.policy.predict(situations.take(np.s_[:1]))[0]]
            self.memory.discover()  # now too, because a second call could undo what the first one wrote
            parts.append(self.policy.predict(situations.take(np.s_[1:]))[0])
        self.memory.discover()
        return np.concatenate(parts)

    def _act_apart(self, situations: Situations, envs: np.ndarray) -> np.ndarray:
        actions = []
        for env in envs:
            row = situations.take(np.s_[env : env + 1])
            begins = row.first is not None and bool(row.first[0])
            saved = [] if begins else self._saved[env]
            self.memory.load(saved)
            if begins and self._reset is not None:
                self._reset()
            actions.append(self.policy.predict(row)[0])
            self.memory.discover()
            self._saved[env] = self.memory.save()
            for log, items in self.memory.appended(saved):
                self._logs.setdefault(id(log), (log, []))[1].extend(items)
            if len(self._shown) < N_PROBES:
                self._shown.append(situations.take(np.array([env])))
        return np.concatenate(actions)

    def forget(self) -> None:
        """Put back the memory as it was found, unless the policy keeps its own."""
        if not self.policy.takes_state:
            self.memory.release_shared()
            self.memory.forget()

    def keep_logs(self) -> None:
        """After ``forget``: if the lists that the policy appended to are only its records, give them their items."""
        if self._logs and not depends_on_history(self.policy, Situations(*concatenate(self._shown))):
            for log, items in self._logs.values():
                log.extend(items)


@contextmanager
def switching_modes_once(network: object) -> Iterator[None]:
    """SB3's ``predict`` sets the mode of every layer at each call, which takes a quarter of its time. Skip the repeats."""
    if not isinstance(network, BaseModel) or "set_training_mode" in vars(network):
        yield
        return
    network.set_training_mode(False)
    vars(network)["set_training_mode"] = functools.partial(_switch_if_needed, network)  # it survives a copy or a pickle
    try:
        yield
    finally:
        del vars(network)["set_training_mode"]


def _switch_if_needed(network: BaseModel, mode: bool) -> None:
    if mode or network.training:
        type(network).set_training_mode(network, mode)


def _reset_method(policy: object) -> Callable[[], object] | None:
    """The ``reset`` of a controller, or of the object whose method the policy is, if it needs no arguments."""
    reset = getattr(getattr(policy, "__self__", policy), "reset", None)
    if not inspect.ismethod(reset) or isinstance(reset.__self__, ENVS):
        return None
    parameters = parameters_of(reset).values()
    named = [parameter for parameter in parameters if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)]
    return reset if all(parameter.default is not parameter.empty for parameter in named) else None


def depends_on_history(policy: BatchPolicy, situations: Situations) -> bool:
    """Whether what the policy writes down changes its actions, as a cache or a count of its calls does not."""
    memory = Memory(policy.policy)
    rows = np.random.default_rng(0).integers(situations.n_rows, size=N_PROBES)
    probes = [situations.take(np.s_[row : row + 1]) for row in rows]
    try:
        policy.act(probes[0])
        memory.discover()
        policy.act(situations.take(rows))
        memory.discover()
        if not memory.written:
            return memory.is_sealed
        with seeded(0, policy.policy):
            remembering = [policy.act(probe) for probe in probes]
        with seeded(0, policy.policy):
            forgetting = [_act_afresh(policy, memory, probe) for probe in probes]
        return not np.array_equal(remembering, forgetting)
    finally:
        memory.forget()


def _act_afresh(policy: BatchPolicy, memory: Memory, situations: Situations) -> np.ndarray:
    memory.forget()
    return policy.act(situations)
