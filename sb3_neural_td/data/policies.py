"""Any policy, behind one batched call."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_neural_td.data.arrays import concatenate, n_rows, take, tree_map
from sb3_neural_td.data.spaces import read

#: Rows in one call of ``predict``
BATCH = 1024


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the global generators, from which SB3's policies draw, and put them back afterwards."""
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(devices=range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            (th.manual_seed if th.cuda.is_initialized() else th.default_generator.manual_seed)(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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
        n = n_rows(observations)
        if n > BATCH:
            chunks = [np.s_[at : at + BATCH] for at in range(0, n, BATCH)]
            return concatenate([self(take(observations, rows), take(masks, rows)) for rows in chunks])
        seen = observations if self.normalize is None else self.normalize(observations)
        if self.batched:
            with self._fresh_noise(n):
                extra = {"action_masks": masks} if self.uses_masks else {}
                actions = self.policy.predict(seen, deterministic=self.deterministic, **extra)[0]
        else:
            actions = [self.policy(tree_map(lambda array, i=i: array[i].copy(), seen)) for i in range(n)]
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
        observations = read(self.observation_space, observations, "observations")
        return np.mean([q(observations, self(observations)) for _ in range(1 if self.deterministic else n_draws)], axis=0)
