"""A policy with what it brings from its training: its discount, and the statistics with which it reads observations."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neural_td.acting.last_step import LastStep
from sb3_neural_td.acting.normalization import Normalizer, running_moments, space_parts, trained_normalizer
from sb3_neural_td.acting.policies import Policy, check_policy
from sb3_neural_td.acting.wrappers import observation_moments
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree
from sb3_neural_td.encoding.spaces import is_image

#: What a model needs only for training. Much of it is large or cannot be sent to another process.
TRAINING_STATE = ("env", "_vec_normalize_env", "_logger", "replay_buffer", "rollout_buffer")
#: The attributes of a model, or the entries of its zip, that ``Agent.from_settings`` reads
SETTINGS = ("gamma", "gae_lambda", "num_timesteps", "_last_obs", "_last_original_obs")
#: Statistics that have seen no more observations than this for each env have seen only resets
FRESH_COUNT = 3
LOST = (
    "The model was trained under VecNormalize, and its statistics are missing here. Pass them as vec_normalize, or wrap "
    "the env with VecNormalize.load. If only the rewards were normalised, pass vec_normalize=False."
)
SEEMS_LOST = (
    "The model's last observation in training is like none here, so it seems to have been trained under VecNormalize. Pass "
    "the statistics as vec_normalize, or wrap the env with VecNormalize.load. If it was trained without, pass "
    "vec_normalize=False."
)


@dataclass(frozen=True)
class Agent:
    """
    A policy that can be sent to another process.

    :param statistics: The ``VecNormalize`` statistics of training, where they are known
    :param moments: Those of Gymnasium's ``NormalizeObservation``, if the model's own env has that wrapper
    :param needs_statistics: Whether the model shows that it was trained on normalised observations
    :param is_trained: Whether it is a model that has learned, so that fresh statistics cannot be its own
    :param notes: Where its parts were found
    :param last_steps: What can still show, beside real transitions, that it needs statistics
    """

    policy: Policy
    gamma: float | None = None
    statistics: Normalizer | None = None
    moments: RunningMeanStd | None = None
    needs_statistics: bool = False
    is_trained: bool = False
    notes: tuple[str, ...] = ()
    last_steps: tuple[LastStep, ...] = ()

    @classmethod
    def of(cls, policy: Policy | Agent) -> Agent:
        if isinstance(policy, Agent):
            return policy
        if isinstance(policy, type) and hasattr(policy, "predict"):
            raise ValueError(f"policy is the class {policy.__name__}: pass a model that was made with it, or its zip's path")
        check_policy(policy)
        return cls.from_settings(policy, {name: getattr(policy, name, None) for name in SETTINGS})

    @classmethod
    def from_settings(cls, policy: Policy, settings: Mapping[str, Any]) -> Agent:
        statistics = trained_statistics(policy)
        moments = []
        has_env = isinstance(policy, BaseAlgorithm) and policy.env is not None  # which then shows what the model sees
        if isinstance(policy, BaseAlgorithm):
            moments = [] if policy.env is None else observation_moments(policy.env)
            policy = copy.copy(policy)
            vars(policy).update(dict.fromkeys(vars(policy).keys() & TRAINING_STATE))
        return cls(
            policy,
            settings.get("gamma"),
            statistics,
            next((each for each in moments if each.count > FRESH_COUNT), None),
            _shows_normalization(policy, settings),
            bool(settings.get("num_timesteps")),
            last_steps=() if has_env else _last_steps(settings),
        )

    def check_raw_units(self, data: Transitions) -> None:
        """Refuse to feed these raw observations to a model that has no statistics here, and seems to need them."""
        if self.statistics is None and any(step.was_normalized(data) for step in self.last_steps):
            raise ValueError(SEEMS_LOST)

    def check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space, owner: str) -> None:
        """Refuse an env or data that the policy was not made for."""
        for kind, theirs in (("observation", observation_space), ("action", action_space)):
            own = getattr(self.policy, f"{kind}_space", None)
            if isinstance(own, spaces.Space) and _outline(own) != _outline(theirs):
                raise ValueError(f"The policy's {kind} space is {own}, but that of the {owner} is {theirs}")


def _outline(space: spaces.Space) -> object:
    if isinstance(space, spaces.Dict):
        return {key: _outline(part) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        return sorted(space.shape) if is_image(space) else space.shape  # SB3 moves an image's channels
    return space


def trained_statistics(policy: object) -> Normalizer | None:
    """The statistics of a model's own env, unless those are fresh; else the copy that this package's policies keep."""
    wrapper = trained_normalizer(policy)
    if wrapper is not None and not is_fresh(wrapper):
        return detach(wrapper)
    units = getattr(getattr(policy, "policy", policy), "units", None)
    return units if getattr(units, "keys", None) else None


def is_fresh(normalizer: VecNormalize) -> bool:
    """Whether it normalises observations with statistics that were neither trained nor loaded."""
    if not normalizer.norm_obs or normalizer.ret_rms.count >= 1:
        return False
    moments = running_moments(normalizer).values()
    was_set_by_hand = any(each.count < 1 and np.any(each.mean) for each in moments)
    return not was_set_by_hand and all(each.count <= FRESH_COUNT * normalizer.num_envs for each in moments)


def _shows_normalization(policy: object, settings: Mapping[str, Any]) -> bool:
    """Whether the last observation that a model saw, and the original that it kept, betray a ``VecNormalize``."""
    seen = settings.get("_last_obs")
    original = settings.get("_last_original_obs")
    space = getattr(policy, "observation_space", None)
    if original is None or space is None:
        return False
    boxes = {key: part for key, part in space_parts(space).items() if isinstance(part, spaces.Box)}
    originals = {key: _part(original, key) for key in boxes}
    if any(part is not None and part.size != len(part) * boxes[key].low.size for key, part in originals.items()):
        return True  # frames were stacked around the normaliser
    if settings.get("gae_lambda") is None:  # an off-policy model keeps an original with any env
        return any(_was_rescaled(_part(seen, key), originals[key], box) for key, box in boxes.items())
    units = getattr(getattr(policy, "policy", policy), "units", None)
    if units is not None and float(units.reward_scale) != 1 and not units.keys:
        return False  # it has followed a normaliser of rewards alone
    kinds = [box.dtype if _part(seen, key) is None else _part(seen, key).dtype for key, box in boxes.items()]
    return any(kind == np.float32 or (seen is None and kind.kind == "f") for kind in kinds)  # VecNormalize gives float32


def _last_steps(settings: Mapping[str, Any]) -> tuple[LastStep, ...]:
    """The parts of an off-policy model's last observations that a ``VecNormalize`` could have given."""
    seen = settings.get("_last_obs")
    original = settings.get("_last_original_obs")
    if seen is None or original is None or settings.get("gae_lambda") is not None:
        return ()
    keys = list(seen) if isinstance(seen, Mapping) else [None]
    steps = [LastStep(key, _part(original, key), _part(seen, key)) for key in keys]
    return tuple(step for step in steps if step.seen.dtype == np.float32 and step.seen.shape == np.shape(step.original))


def _part(observations: Tree, key: str | None) -> Tree:
    return observations.get(key) if isinstance(observations, Mapping) else observations


def _was_rescaled(seen: np.ndarray | None, original: np.ndarray | None, box: spaces.Box) -> bool:
    if seen is None or original is None or seen.shape != original.shape:
        return False

    def is_inside(batch: np.ndarray) -> bool:
        width = box.high.astype(float) - box.low
        rows = batch.reshape(-1, *box.shape)
        return bool(np.all((rows >= box.low - 0.1 * width) & (rows <= box.high + 0.1 * width)))

    return seen.dtype != original.dtype or (is_inside(original) and not is_inside(seen))


class _Detached(VecNormalize):
    """A ``VecNormalize`` without its env. SB3's own cannot be pickled a second time."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)


def detach(normalizer: VecNormalize) -> VecNormalize:
    """A copy of the statistics as they are now."""
    detached = _Detached.__new__(_Detached)
    kept = {name: value for name, value in vars(normalizer).items() if name not in ("venv", "class_attributes")}
    vars(detached).update(copy.deepcopy(kept), venv=None, class_attributes={})
    return detached
