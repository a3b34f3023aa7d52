"""Seeing through ``VecNormalize``: critics and results are always in the env's raw units."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

#: A key of a Dict observation, or None for the whole of any other
type Key = str | None
type Observations = np.ndarray | dict[str, np.ndarray]
type Info = dict[str, Any]
#: From a normalised part, the latest raw one and its statistics, to the part in raw units
type Undo = Callable[[np.ndarray, np.ndarray | None, RunningMeanStd], np.ndarray]

#: Wrappers that pass on what a ``VecNormalize`` inside them has normalised. Another may change it, and keep its space.
TRANSPARENT = (VecMonitor, VecCheckNan, VecVideoRecorder, VecTransposeImage, VecNormalize)


class Normalizer(Protocol):
    """The statistics with which a policy reads raw observations, under ``VecNormalize``'s names."""

    @property
    def obs_rms(self) -> RunningMeanStd | dict[str, RunningMeanStd]: ...

    @property
    def epsilon(self) -> float: ...

    @property
    def clip_obs(self) -> float: ...

    def normalize_obs(self, obs: Observations) -> Observations: ...


def wrappers(env: object) -> Iterator[VecEnvWrapper]:
    """SB3's wrappers of ``env``, from the outside in."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def find_normalizers(env: object) -> list[VecNormalize]:
    """Every ``VecNormalize`` of ``env``, from the outside in."""
    return [wrapper for wrapper in wrappers(env) if isinstance(wrapper, VecNormalize)]


def find_normalizer(env: object) -> VecNormalize | None:
    """The outermost ``VecNormalize`` that normalises observations, or else the outermost, if there is one."""
    found = find_normalizers(env)
    return next((normalizer for normalizer in found if normalizer.norm_obs), found[0] if found else None)


def trained_normalizer(policy: object) -> VecNormalize | None:
    """The ``VecNormalize`` under which an SB3 model was trained, and which it needs to read raw observations."""
    outermost = getattr(policy, "get_vec_normalize_env", lambda: None)()
    has_env = getattr(outermost, "__dict__", {}).get("venv") is not None
    return find_normalizer(outermost) if has_env else outermost


def reward_scale(normalizers: list[VecNormalize]) -> float:
    """What rewards are divided by on their way through all of ``normalizers``."""
    scale = 1.0
    for normalizer in normalizers:
        if normalizer.norm_reward:
            scale *= float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
    return scale


def running_moments(normalizer: VecNormalize) -> dict[Key, RunningMeanStd]:
    """The statistics of each part of the observation that is normalised."""
    if not isinstance(normalizer.obs_rms, dict):
        return {None: normalizer.obs_rms}
    return {key: normalizer.obs_rms[key] for key in normalizer.norm_obs_keys or ()}


def space_parts(space: spaces.Space) -> dict[Key, spaces.Space]:
    return {key: part for key, part in space.spaces.items()} if isinstance(space, spaces.Dict) else {None: space}  # noqa: C416


def can_undo(normalizer: VecNormalize | None, space: spaces.Space) -> bool:
    """Whether the statistics fit observations of ``space``, which they do not once a wrapper stacks or reshapes them."""
    if normalizer is None or not normalizer.norm_obs:
        return False
    parts = space_parts(space)
    return all(
        isinstance(parts.get(key), spaces.Box) and parts[key].shape == moments.mean.shape
        for key, moments in running_moments(normalizer).items()
    )


def has_own_formula(normalizer: VecNormalize) -> bool:
    """Whether a subclass normalises observations in another way than its statistics say."""
    kind = type(normalizer)
    return kind.normalize_obs is not VecNormalize.normalize_obs or kind._normalize_obs is not VecNormalize._normalize_obs


def _undo_parts(normalizer: VecNormalize, seen: Observations, undo: Undo) -> Observations:
    """A copy of ``seen``, with ``undo`` applied to each part that is normalised."""
    parts = cast(dict[Key, np.ndarray], seen if isinstance(seen, dict) else {None: seen})
    latest = vars(normalizer).get("old_obs")  # it has none before its first reset
    raw = {key: np.array(part) for key, part in parts.items()}
    for key, moments in running_moments(normalizer).items():
        raw[key] = undo(raw[key], latest[key] if isinstance(latest, dict) else latest, moments)
    return cast(Observations, raw.get(None, raw))


def raw_observations(normalizer: VecNormalize, seen: Observations) -> Observations:
    """
    The latest observations, in raw units.

    They are the normaliser's originals only if nothing else has changed them. Otherwise the normalisation is inverted,
    so that they still stand for what the policy sees.
    """

    def undo(part: np.ndarray, original: np.ndarray | None, moments: RunningMeanStd) -> np.ndarray:
        if original is not None:
            normalized = VecNormalize._normalize_obs(normalizer, original, moments).astype(np.float32)
            if np.array_equal(normalized, part):
                return original.copy()
        return VecNormalize._unnormalize_obs(normalizer, part, moments)

    return _undo_parts(normalizer, seen, undo)


def raw_infos(normalizer: VecNormalize, infos: list[Info], dones: np.ndarray) -> list[Info]:
    """``infos``, with each final observation in raw units."""

    def undo(part: np.ndarray, original: np.ndarray | None, moments: RunningMeanStd) -> np.ndarray:
        raw = VecNormalize._unnormalize_obs(normalizer, part, moments)
        # Whole numbers come back a little off, and a cast would round them down.
        return raw if original is None or original.dtype.kind == "f" else np.rint(raw)

    ended = np.flatnonzero(dones) if len(infos) else ()
    infos = list(infos)
    for i in ended:
        final = infos[i].get("terminal_observation")
        if final is not None:
            infos[i] = {**infos[i], "terminal_observation": _undo_parts(normalizer, final, undo)}
    return infos


class _Unnormalized(VecEnvWrapper):
    """Gives raw observations from outside wrappers that need the normalised ones."""

    def __init__(self, venv: VecEnv, normalizer: VecNormalize) -> None:
        super().__init__(venv)
        self.normalizer = normalizer

    def _raw(self, seen: Any) -> Observations:
        return raw_observations(self.normalizer, seen)

    def reset(self) -> Observations:
        return self._raw(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        seen, rewards, dones, infos = self.venv.step_wait()
        return self._raw(seen), rewards, dones, raw_infos(self.normalizer, infos, dones)


class set_for_now:
    """Give ``owner`` other attributes for the length of a ``with`` block."""

    def __init__(self, owner: object, **attributes: object) -> None:
        self.owner = owner
        self.attributes = attributes

    def __enter__(self) -> None:
        self.kept = {name: getattr(self.owner, name) for name in self.attributes}
        vars(self.owner).update(self.attributes)

    def __exit__(self, *_: object) -> None:
        vars(self.owner).update(self.kept)


def _is_fresh(normalizer: VecNormalize) -> bool:
    return all(moments.count < 1 for moments in running_moments(normalizer).values())


def _passes_unchanged(env: VecEnv, normalizer: VecNormalize) -> bool:
    chain = list(wrappers(env))
    return all(type(wrapper) in TRANSPARENT for wrapper in chain[: chain.index(normalizer)])


@contextmanager
def raw_units(env: Any, trained: Normalizer | None = None) -> Iterator[tuple[Any, Normalizer | None]]:
    """
    Freeze each ``VecNormalize`` of the env, and let raw rewards and observations through.

    :param trained: The statistics that the policy was trained with. They win over the env's, which are often fresh ones.
    :return: The env to step, and what turns its observations into those that the policy expects (None if they already are)
    """
    in_turn = [each for each in find_normalizers(env) if each.norm_obs]
    if trained is not None and len(in_turn) > 1 and _is_fresh(in_turn[0]) and not _is_fresh(in_turn[1]):
        raise ValueError("A new VecNormalize is wrapped around a trained one, which would normalise twice: remove the new one")
    with ExitStack() as stack:
        for each in find_normalizers(env):
            stack.enter_context(set_for_now(each, training=False, norm_reward=False))
        wrapper = find_normalizer(env)
        if wrapper is None or not wrapper.norm_obs:
            yield env, trained
            return
        fits = can_undo(wrapper, env.observation_space)
        if fits and _passes_unchanged(env, wrapper):
            statistics = copy.copy(wrapper) if trained is None or trained is wrapper else trained
            stack.enter_context(set_for_now(wrapper, norm_obs=False))
            yield env, statistics
            return
        # The wrappers outside must go on getting normalised observations.
        if trained is not None and getattr(trained, "norm_obs", True):
            lent = {name: getattr(trained, name) for name in ("obs_rms", "epsilon", "clip_obs")}
            stack.enter_context(set_for_now(wrapper, **lent))
        if not fits:
            yield env, None
            return
        unclipped = object.__new__(VecNormalize)  # the plain class, whose formula is the one that is inverted
        vars(unclipped).update(wrapper.__getstate__(), venv=None)
        unclipped.clip_obs = np.inf  # the wrapper itself has clipped them, and those outside may widen them again
        yield _Unnormalized(env, wrapper), unclipped
