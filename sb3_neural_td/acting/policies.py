"""Any policy, behind one batched call."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_neural_td.encoding.arrays import concatenate, n_rows, take, tree_map
from sb3_neural_td.encoding.spaces import read

#: Rows in one call of ``predict``
BATCH = 1024


@contextmanager
def seeded(seed: int | None, *owners: Any) -> Iterator[None]:
    """
    Seed the global generators, from which SB3's policies draw, and put them back afterwards.

    :param owners: Their ``action_space`` is seeded too, because DQN and many plain functions explore with it
    """
    with ExitStack() as stack:
        if seed is not None:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(th.random.fork_rng(devices=range(th.cuda.device_count()) if th.cuda.is_initialized() else []))
            random.seed(seed)
            np.random.seed(seed % 2**32)
            (th.manual_seed if th.cuda.is_initialized() else th.default_generator.manual_seed)(seed)
            for space in (owner.action_space for owner in owners if hasattr(owner, "action_space")):
                stack.callback(setattr, space, "_np_random", space._np_random)
                space.seed(seed)
        yield


def refuse_recurrent(policy: Any) -> None:
    if hasattr(getattr(policy, "policy", policy), "lstm_actor"):
        raise ValueError(
            "Recurrent policies are not supported: their values depend on a hidden state that the critic cannot see"
        )


class BatchPolicy:
    """
    Actions in the env's units for a batch of observations.

    :param policy: Anything with SB3's batched ``predict``, or a function of one observation
    :param normalize: Turns raw observations into what the policy was trained on
    """

    def __init__(
        self,
        policy: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        deterministic: bool = False,
        normalize: Callable[[Any], Any] | None = None,
    ) -> None:
        refuse_recurrent(policy)
        self.batched = hasattr(policy, "predict")
        if not self.batched and not callable(policy):
            raise ValueError(
                f"policy must have SB3's predict or be a function of one observation, got {type(policy).__name__}"
            )
        self.policy, self.deterministic, self.normalize = policy, deterministic, normalize
        self.observation_space, self.action_space = observation_space, action_space
        self.uses_masks = self.batched and "action_masks" in inspect.signature(policy.predict).parameters
        self.network = getattr(policy, "policy", policy)

    def __call__(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        if self.uses_masks and masks is None:
            raise ValueError("The policy takes action masks, and none are at hand here: only collect reads them from the env")
        n = n_rows(observations)
        if n > BATCH:
            chunks = [np.s_[at : at + BATCH] for at in range(0, n, BATCH)]
            return concatenate([self(take(observations, rows), take(masks, rows)) for rows in chunks])
        seen = tree_map(np.array, observations)  # the policy may write into its input
        try:
            seen = seen if self.normalize is None else self.normalize(seen)
        except ValueError as error:
            raise ValueError(f"The VecNormalize statistics do not fit observations of {self.observation_space}") from error
        if self.batched:
            with self._fresh_noise(n):
                extra = {"action_masks": masks} if self.uses_masks else {}
                actions = self.policy.predict(seen, deterministic=self.deterministic, **extra)[0]
        else:
            actions = [self.policy(tree_map(lambda array, i=i: array[i], seen)) for i in range(n)]
            if isinstance(actions[0], tuple) and actions[0][-1] is None:
                raise ValueError("The policy function returned (action, state): pass the model itself, not its predict")
        actions = read(self.action_space, actions, "the policy's actions", bounded=True)
        if len(actions) != n:
            raise ValueError(f"The policy gave {len(actions)} actions for {n} observations")
        return actions

    @contextmanager
    def _fresh_noise(self, n: int) -> Iterator[None]:
        """gSDE repeats its noise until it is reset. Draw anew for each row and call, and leave the model's noise as it was."""
        actor = getattr(self.network, "actor", self.network)
        noise = getattr(actor, "action_dist", None)
        if self.deterministic or not isinstance(noise, StateDependentNoiseDistribution):
            yield
            return
        kept = dict(vars(noise))
        try:
            with th.no_grad():
                actor.reset_noise(n)
            yield
        finally:
            vars(noise).update(kept)

    def expectation(self, q: Callable[[Any, np.ndarray], np.ndarray], observations: Any, n_draws: int = 16) -> np.ndarray:
        """The mean of ``q(observations, actions)`` over fresh draws of the actions."""
        batch, n_draws = read(self.observation_space, observations, "observations"), 1 if self.deterministic else n_draws
        if isinstance(observations, Mapping):  # the policy may read keys that the critic's space leaves out
            batch = {**observations, **batch}
        return np.asarray(sum(q(batch, self(batch)) for _ in range(n_draws))) / n_draws
