"""Models from their zips, and the ``VecNormalize`` statistics that belong to them."""

import importlib
import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_neural_td.acting.agent import SETTINGS, Agent, detach
from sb3_neural_td.acting.policies import Policy
from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.extras import naming_extras
from sb3_neural_td.storage.files import NewerFormatError, reading
from sb3_neural_td.storage.models import State, rebuild_policy

#: A model, a function, or the path of a model's zip
type PolicySource = Policy | Agent | str | os.PathLike
#: A ``VecNormalize`` or its file. None looks for the model's own, and False says that it needs none.
type StatisticsSource = VecNormalize | str | os.PathLike | Literal[False] | None

#: The entries of a zip that are unpickled. The others, such as schedules, often belong to another version of Python.
NEEDED = {
    *SETTINGS,
    "policy_class",
    "policy_kwargs",
    "policy_defaults",
    "observation_space",
    "action_space",
    "exploration_rate",
}
#: How ``CheckpointCallback`` names a model
CHECKPOINT = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+_steps)")


def make_agent(source: PolicySource, vec_normalize: StatisticsSource = None) -> Agent:
    path = _find_zip(source) if isinstance(source, str | os.PathLike) else None
    agent = Agent.of(source) if path is None else load_policy(path)  # type: ignore[arg-type]
    if vec_normalize is False:
        return replace(agent, statistics=None, needs_statistics=False, last_steps=())
    if vec_normalize is not None:
        return replace(agent, statistics=_load_statistics(vec_normalize))
    beside = None if path is None or agent.statistics is not None else statistics_beside(path)
    if beside is None:
        return agent
    return replace(agent, statistics=_load_statistics(beside), notes=(f"The VecNormalize statistics are from {beside}.",))


def _find_zip(path: str | os.PathLike) -> Path:
    for file in (Path(path), Path(f"{os.fspath(path)}.zip")):
        if file.is_file():
            return file
    raise FileNotFoundError(f"There is no model file {path}")


def statistics_file(model: Path) -> Path:
    """Where ``CheckpointCallback`` and ``NeuralTDEvalCallback`` put the statistics of a model."""
    checkpoint = CHECKPOINT.fullmatch(model.stem)
    if checkpoint:
        return model.with_name(f"{checkpoint['prefix']}_vecnormalize_{checkpoint['steps']}.pkl")
    return model.with_name(f"{model.stem}_vecnormalize.pkl")


def statistics_beside(model: Path) -> Path | None:
    """The model's own file of statistics, or else the one that RL Zoo keeps beside its ``config.yml``."""
    if statistics_file(model).is_file():
        return statistics_file(model)
    runs = [config.parent for config in model.parent.glob("*/config.yml")]
    found = [run / "vecnormalize.pkl" for run in runs if (run / "vecnormalize.pkl").is_file()]
    return found[0] if len(found) == 1 else None


def _load_statistics(source: object) -> VecNormalize:
    if isinstance(source, str | os.PathLike):
        with reading(source, "a saved VecNormalize") as file:
            source = pickle.load(file)
    if not isinstance(source, VecNormalize):
        raise ValueError(f"vec_normalize must be a VecNormalize, its file or False, got {type(source).__name__}")
    return detach(source)


def load_policy(path: Path) -> Agent:
    """
    Rebuild the policy in a model's zip, whatever algorithm wrote it.

    Unlike ``load`` it needs no algorithm class, allocates no buffer and does not reseed the global generators.
    """
    with reading(path, "a zip from an SB3 model's save") as file, zipfile.ZipFile(file) as archive:
        entries = json.loads(archive.read("data"))
        module = str(entries["policy_class"].get("__module__"))
        damaged = archive.testzip()
        if damaged:
            raise ValueError(f"{damaged} fails its checksum")
    with _rebuilding(path), seeded(0):
        if module.startswith("sbx."):
            return Agent.of(_load_sbx(path, module))
        unused = {name: None for name, entry in entries.items() if isinstance(entry, dict) and name not in NEEDED}
        settings, weights, _ = load_from_zip_file(io.BytesIO(path.read_bytes()), custom_objects=unused, device="cpu")
        assert settings is not None
        return Agent.from_settings(_rebuild(settings, cast(State, weights["policy"])), settings)


@contextmanager
def _rebuilding(path: Path) -> Iterator[None]:
    """The file is whole, so whatever fails here is the code that it refers to."""
    try:
        with naming_extras():
            yield
    except NewerFormatError, MemoryError:
        raise
    except ImportError as error:
        raise ImportError(f"{path} was saved with a module that cannot be imported here: {error}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"The policy in {path} cannot be rebuilt here ({type(error).__name__}: {cause}). "
            "Load it with its algorithm's own load, and pass the model."
        ) from error


def _load_sbx(path: Path, module: str) -> Policy:
    """SBX keeps its weights in JAX objects that only its algorithms put back. ``module`` is as in "sbx.sac.policies"."""
    sbx = importlib.import_module("sbx")
    algorithms = {name.lower(): name for name in sbx.__all__}
    return getattr(sbx, algorithms[module.split(".")[1]]).load(path, buffer_size=1)


def _rebuild(settings: dict[str, Any], weights: State) -> BasePolicy:
    """With the allowances that SB3's ``load`` makes for files of its own earlier versions."""
    arguments = {name: value for name, value in settings["policy_kwargs"].items() if name != "device"}
    layers = arguments.get("net_arch")
    if layers and isinstance(layers, list) and isinstance(layers[0], dict):
        arguments["net_arch"] = layers[0]
    converted = {name: _convert_space(settings[name]) for name in ("observation_space", "action_space")}
    has_aliases = any(name.startswith("pi_features_extractor.") for name in weights)
    if issubclass(settings["policy_class"], ActorCriticPolicy) and not has_aliases:  # they came with 1.7
        shared = {name: entry for name, entry in weights.items() if name.startswith("features_extractor.")}
        weights.update({f"{role}_{name}": entry for role in ("pi", "vf") for name, entry in shared.items()})
    policy = rebuild_policy({**settings, **converted, "policy_kwargs": arguments}, weights)
    vars(policy)["exploration_rate"] = settings.get("exploration_rate") or 0.0  # where a DQN model has it
    return policy


@contextmanager
def naming_policy(name: Hashable) -> Iterator[None]:
    """Say which of several policies an error concerns. A lone policy has the name None."""
    try:
        yield
    except ValueError as error:
        if name is not None and type(error) is ValueError:  # a subclass may read its arguments in its own way
            error.args = (f"Policy {name!r}: {error}",)
        raise
