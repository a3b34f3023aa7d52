"""Any policy, behind one batched call."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, Protocol, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import BasePolicy

from sb3_neural_td.acting.batches import Situations, chunks, read_all, readable
from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.encoding.arrays import Tree, take, tree_map
from sb3_neural_td.encoding.spaces import read
from sb3_neural_td.signatures import parameters_of

#: Rows in one call of ``predict``
BATCH = 1024
#: Rows on which a policy is tested for randomness
N_PROBES = 2000
NEEDS_HISTORY = "Recurrent policies are not supported here: their actions depend on a hidden state that single rows lack"


class Predictor(Protocol):
    """Anything with SB3's batched ``predict``."""

    def predict(self, *args: Any, **kwargs: Any) -> tuple[object, object]: ...


type Policy = Predictor | Callable[..., object]


def refuse_recurrent(policy: object) -> None:
    if hasattr(getattr(policy, "policy", policy), "lstm_actor"):
        raise ValueError(NEEDS_HISTORY)


def check_policy(policy: object) -> None:
    if not hasattr(policy, "predict") and not callable(policy):
        raise ValueError(f"policy must have SB3's predict or be a function of one observation, got {type(policy).__name__}")


class BatchPolicy:
    """
    Actions in the env's units for a batch of observations. ``Player`` adds a memory for each episode.

    :param policy: Anything with SB3's batched ``predict``, or a function of one observation
    :param normalize: Turns raw observations into what the policy was trained on
    """

    def __init__(
        self,
        policy: object,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        deterministic: bool = False,
        normalize: Callable[[Tree], Tree] | None = None,
    ) -> None:
        check_policy(policy)
        self.policy = cast(Any, policy)
        self.network = getattr(self.policy, "policy", self.policy)
        #: The part of the observation that holds numbers
        self.observation_space = readable(observation_space)
        self.action_space = action_space
        self.deterministic = deterministic
        self.normalize = normalize
        self.batched = hasattr(policy, "predict")
        self.is_sb3 = isinstance(policy, BaseAlgorithm | BasePolicy)
        #: Whether each new size of batch costs a compilation, as in SBX
        self.is_jitted = type(self.network).__module__.startswith("sbx.")
        parameters = parameters_of(self.policy.predict) if self.batched else {}
        self.uses_masks = "action_masks" in parameters
        #: Whether ``predict`` is told where episodes start, and is given back the state that it returned
        self.takes_state = {"state", "episode_start"} <= set(parameters) or any(
            parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()
        )

    def __call__(self, observations: Tree, masks: np.ndarray | None = None) -> np.ndarray:
        return self.act(Situations(observations, masks))

    def act(self, situations: Situations) -> np.ndarray:
        """For a policy without a memory."""
        actions = []
        for rows in chunks(situations.observations, BATCH):
            drawn, state = self.predict(situations.take(rows))
            if state is not None:
                raise ValueError(NEEDS_HISTORY)
            actions.append(drawn)
        return np.concatenate(actions)

    def predict(self, situations: Situations, state: object = None) -> tuple[np.ndarray, object]:
        """The checked actions, and the state that a recurrent policy returns with them."""
        if self.uses_masks and situations.masks is None:
            raise ValueError("The policy takes action masks, and none are at hand here: only collect reads them from the env")
        n = situations.n_rows
        seen = self._as_trained(situations.observations)
        if self.batched:
            chosen, state = self._predict_batch(situations._replace(observations=seen), state)
        else:
            chosen = self._call_each(seen, n)
        actions = read(self.action_space, chosen, "the policy's actions", bounded=True)
        if len(actions) != n:
            raise ValueError(f"The policy gave {len(actions)} actions for {n} observations")
        return self._explore(actions), state

    def _as_trained(self, observations: Tree) -> Tree:
        seen = tree_map(np.array, observations)  # the policy may write into its input
        try:
            return seen if self.normalize is None else self.normalize(seen)
        except ValueError as error:
            raise ValueError(f"The VecNormalize statistics do not fit observations of {self.observation_space}") from error

    def _call_each(self, observations: Tree, n: int) -> list[object]:
        actions = [self.policy(take(observations, row)) for row in range(n)]
        if isinstance(actions[0], tuple) and actions[0][-1] is None:
            raise ValueError("The policy function returned (action, state): pass the model itself, not its predict")
        return actions

    def _predict_batch(self, situations: Situations, state: object) -> tuple[object, object]:
        n = situations.n_rows
        arguments: dict[str, object] = {"deterministic": self.deterministic or self._epsilon > 0}
        if self.uses_masks:
            arguments["action_masks"] = situations.masks
        if self.takes_state:
            arguments["state"] = state
            arguments["episode_start"] = np.zeros(n, bool) if situations.first is None else situations.first.copy()
        with self._fresh_noise(n):
            actions, state = self.policy.predict(situations.observations, **arguments)[:2]
        is_empty = isinstance(state, Sized) and len(state) == 0
        return actions, state if self.takes_state and not is_empty else None

    @property
    def _epsilon(self) -> float:
        """The chance of a random action, for DQN and its kin."""
        explores = self.is_sb3 and isinstance(self.action_space, spaces.Discrete) and not self.uses_masks
        return getattr(self.policy, "exploration_rate", 0.0) if explores and not self.deterministic else 0.0

    def _explore(self, actions: np.ndarray) -> np.ndarray:
        """DQN tosses one coin for a whole batch, which would tie together the episodes that run side by side."""
        if not self._epsilon or not isinstance(self.action_space, spaces.Discrete):
            return actions
        random = self.action_space.start + np.random.randint(self.action_space.n, size=actions.shape)
        return np.where(np.random.random(actions.shape) < self._epsilon, random, actions)

    @contextmanager
    def _fresh_noise(self, n: int) -> Iterator[None]:
        """gSDE repeats its noise until it is reset. Draw anew for each row and call, and leave the model's noise as it was."""
        actor = getattr(self.network, "actor", self.network)
        noise = getattr(actor, "action_dist", None)
        if not isinstance(noise, StateDependentNoiseDistribution):
            yield
            return
        kept = dict(vars(noise))
        try:
            if not self.deterministic:
                with th.no_grad():
                    actor.reset_noise(n)
            yield
        finally:
            vars(noise).update(kept)

    @contextmanager
    def borrowed(self, seed: int | None, *envs: object) -> Iterator[None]:
        """Seed the policy's draws. Afterwards put back the training mode, which SB3's ``predict`` switches off."""
        modules = list(self.network.modules()) if isinstance(self.network, th.nn.Module) else []
        with seeded(seed, self.policy, *envs):
            modes = [module.training for module in modules]
            try:
                yield
            finally:
                for module, training in zip(modules, modes, strict=True):
                    module.training = training

    def expectation(
        self, q: Callable[[Tree, np.ndarray], np.ndarray], situations: Situations | object, n_draws: int | np.ndarray = 16
    ) -> np.ndarray:
        """
        The mean of ``q(observations, actions)`` over fresh draws of the actions.

        :param situations: Or just observations, one or a batch
        :param n_draws: A number, or one for each row
        """
        if not isinstance(situations, Situations):
            situations = Situations(read_all(self.observation_space, situations, "observations"))
        counts = np.broadcast_to(n_draws, situations.n_rows)
        ends = np.cumsum(counts)
        sums = None
        for draws in chunks(situations.observations, n=int(ends[-1])):
            rows = np.searchsorted(ends, np.arange(draws.start, draws.stop), "right")
            repeated = situations.take(rows)
            values = q(repeated.observations, self.act(repeated))
            if sums is None:
                sums = np.zeros((len(counts), *values.shape[1:]))
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            sums[rows[firsts]] += np.add.reduceat(values, firsts, dtype=np.float64)
        assert sums is not None
        return (np.transpose(sums) / counts).T

    def is_random(self, situations: Situations) -> bool:
        """Whether the actions differ between two passes over a sample of these rows."""
        rows = np.linspace(0, situations.n_rows - 1, N_PROBES).astype(int)
        samples = (situations.take(rows[chunk]) for chunk in chunks(situations.observations, n=N_PROBES))
        return any(not np.array_equal(self.act(sample), self.act(sample)) for sample in samples)
