"""The policy under evaluation: a model, a saved zip or a function, with its discount and its normalisation."""

import copy
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neural_td.acting.policies import BatchPolicy, refuse_recurrent, seeded
from sb3_neural_td.encoding.arrays import n_rows, take
from sb3_neural_td.encoding.spaces import is_image
from sb3_neural_td.extras import naming_extras
from sb3_neural_td.storage.files import reading
from sb3_neural_td.storage.models import rebuild_policy

#: What a model needs only for training. Much of it is large or cannot be sent to another process.
_TRAINING_STATE = ("env", "_vec_normalize_env", "_logger", "replay_buffer", "rollout_buffer")
_SETTINGS = ("gamma", "gae_lambda", "exploration_rate", "_vec_normalize_env", "_last_original_obs")
#: Numbers of observation held at once while drawing actions
_CHUNK = 2**22


class Agent:
    """
    Any policy, in a form that ``running`` and ``BatchPolicy`` take and that can be pickled.

    :param source: An SB3 model or policy, the path of a model's zip, or a function of one observation
    :param vec_normalize: The ``VecNormalize`` of training or its file; by default the one that the model holds
    """

    def __init__(self, source: Any, vec_normalize: Any = None) -> None:
        if isinstance(source, str | os.PathLike):
            source, settings = load_policy(source)
        else:
            settings = {name: getattr(source, name, None) for name in _SETTINGS}
        refuse_recurrent(source)
        if not hasattr(source, "predict") and not callable(source):
            raise ValueError(
                f"policy must be an SB3 model, its zip or a function of one observation, got {type(source).__name__}"
            )
        self.gamma, self.epsilon = settings.get("gamma"), 0.0
        self.normalizer: Any = _frozen(settings.get("_vec_normalize_env") if vec_normalize is None else vec_normalize)
        self.normalizer_given = vec_normalize is not None
        if isinstance(source, BaseAlgorithm):
            source = copy.copy(source)
            vars(source).update(dict.fromkeys(vars(source).keys() & _TRAINING_STATE))
        self.source, self.policy = source, getattr(source, "policy", source)
        if self.normalizer is None and getattr(getattr(self.policy, "units", None), "keys", None):
            self.normalizer = self.policy.units  # this package's policies remember their statistics
        # Only under VecNormalize does an on-policy model keep an original observation.
        wrapped = settings.get("gae_lambda") is not None and settings.get("_last_original_obs") is not None
        self.lacks_statistics = wrapped and self.normalizer is None and not hasattr(self.policy, "units")
        if isinstance(getattr(source, "action_space", None), spaces.Discrete):
            self.epsilon = settings.get("exploration_rate") or 0.0

    def get_vec_normalize_env(self) -> Any:
        return self.normalizer

    @property
    def action_space(self) -> Any:
        return self.source.action_space

    @property
    def predict(self) -> Callable[..., Any]:
        """Missing for a plain function, which is then called."""
        return self._epsilon_greedy if self.epsilon else self.source.predict

    def __call__(self, observation: Any) -> Any:
        return self.source(observation)

    def _epsilon_greedy(self, observations: Any, deterministic: bool) -> tuple[np.ndarray, None]:
        """DQN tosses one coin for a whole batch, which would tie together the episodes that run side by side."""
        actions = self.source.predict(observations, deterministic=True)[0]
        if deterministic:
            return actions, None
        random = np.random.randint(self.action_space.n, size=actions.shape)
        return np.where(np.random.random(actions.shape) < self.epsilon, random, actions), None

    def check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space, owner: str) -> None:
        """Refuse an env or data that the policy was not made for."""
        for kind, theirs in (("observation", observation_space), ("action", action_space)):
            own = getattr(self.source, f"{kind}_space", None)
            if isinstance(own, spaces.Space) and _outline(own) != _outline(theirs):
                raise ValueError(f"The policy's {kind} space is {own}, but that of the {owner} is {theirs}")


def _outline(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _outline(part) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        return sorted(space.shape) if is_image(space) else space.shape  # SB3 moves an image's channels
    return space


class _Statistics(VecNormalize):
    """A ``VecNormalize`` without its env. SB3's own cannot be pickled a second time."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _frozen(normalizer: Any) -> VecNormalize | None:
    if isinstance(normalizer, str | os.PathLike):
        with reading(normalizer, "a saved VecNormalize") as file:
            normalizer = pickle.load(file)
    if normalizer is not None and not isinstance(normalizer, VecNormalize):
        raise ValueError(f"vec_normalize must be a VecNormalize or its file, got {type(normalizer).__name__}")
    if normalizer is None:
        return None
    frozen = _Statistics.__new__(_Statistics)
    kept = {name: value for name, value in vars(normalizer).items() if name not in ("venv", "class_attributes")}
    vars(frozen).update(copy.deepcopy(kept), venv=None, class_attributes={})
    return frozen


def load_policy(path: str | os.PathLike) -> tuple[Any, dict[str, Any]]:
    """
    Rebuild the policy in a model's zip, whatever algorithm wrote it, and return it with the model's settings.

    Unlike ``load`` it needs no algorithm class, allocates no buffer and does not reseed the global generators.
    """
    found = next((file for file in (Path(path), Path(f"{path}.zip")) if file.is_file()), None)
    if found is None:
        raise FileNotFoundError(f"There is no model file {path}")
    unused = dict.fromkeys(["learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule"])
    with reading(found, "a zip from an SB3 model's save") as file, naming_extras(), seeded(0):
        settings: Any
        settings, weights, _ = load_from_zip_file(file, custom_objects=unused, device="cpu")  # type: ignore[arg-type]
        policy = rebuild_policy(settings, weights["policy"])  # type: ignore[arg-type]
    return policy, settings


@contextmanager
def acting(actor: Any, seed: int) -> Iterator[None]:
    """Seed the policy's draws. Afterwards put back the training mode, which SB3's ``predict`` switches off."""
    modules = [(module, module.training) for module in getattr(actor, "modules", list)()]
    try:
        with seeded(seed):
            yield
    finally:
        for module, training in modules:
            module.training = training


def expectation(
    q: Callable[[Any, np.ndarray], np.ndarray], actor: BatchPolicy, observations: Any, n_draws: Any, masks: Any = None
) -> np.ndarray:
    """The mean of ``q(s, a)`` over ``n_draws`` fresh actions: a number, or one for each row."""
    counts = np.broadcast_to(n_draws, n_rows(observations))
    ends, sums = np.cumsum(counts), np.zeros(0)
    for chunk in chunks(actor.observation_space, ends[-1]):
        rows = np.searchsorted(ends, np.arange(*chunk.indices(ends[-1])), "right")
        states = take(observations, rows)
        values = q(states, actor(states, take(masks, rows)))
        sums = sums if len(sums) else np.zeros((len(counts), *values.shape[1:]))
        sums[rows[0] : rows[-1] + 1] += np.add.reduceat(values, np.flatnonzero(np.diff(rows, prepend=-1)), dtype=np.float64)
    return (sums.T / counts).T


def chunks(space: spaces.Space, n: int, most: int = 2**16) -> list[slice]:
    """Slices of n observations that are small enough to copy."""
    size = int(np.clip(_CHUNK // spaces.flatdim(space), 256, most))
    return [np.s_[at : at + size] for at in range(0, n, size)]


def is_random(actor: BatchPolicy, observations: Any, masks: Any = None) -> bool:
    """Whether the policy's actions differ between two passes over a sample of these observations."""
    rows = np.linspace(0, n_rows(observations) - 1, 2000).astype(int)
    samples = (
        (take(observations, rows[chunk]), take(masks, rows[chunk])) for chunk in chunks(actor.observation_space, len(rows))
    )
    return any(not np.array_equal(actor(*sample), actor(*sample)) for sample in samples)
