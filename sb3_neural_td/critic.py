"""The one class that users hold."""

import copy
import math
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, Unpack, overload

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.advantages import Actor, GaeLambda, estimate_advantages
from sb3_neural_td.core.build import make_network
from sb3_neural_td.core.deep import DeepNetwork
from sb3_neural_td.core.learner import Learner, Report
from sb3_neural_td.core.options import OPTION_NAMES, checked, resolve
from sb3_neural_td.core.problem import Array, Inputs
from sb3_neural_td.data.rollouts import RolloutTransitions
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.defaults import GivenOptions, Use, traits_of
from sb3_neural_td.encoding.arrays import Tree, leaves
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.encoding.extractor import SmallCNN
from sb3_neural_td.encoding.spaces import (
    SIMPLE,
    arrange,
    count_numbers,
    describe,
    is_image,
    read,
    rebuild,
    select_keys,
    subspaces,
)
from sb3_neural_td.encoding.standard import StandardEncoder
from sb3_neural_td.storage.files import FORMAT_VERSION, atomic_write, check_archive, check_version, reading
from sb3_neural_td.storage.migrations import upgrade_critic_file, upgrade_critic_state
from sb3_neural_td.training.credit import USUAL_LAMBDA
from sb3_neural_td.training.fixed import Fit
from sb3_neural_td.training.rows import Rows, check_rows, tabulate
from sb3_neural_td.training.samples import Samples, too_large
from sb3_neural_td.training.screening import screen
from sb3_neural_td.training.sliding import scales_of
from sb3_neural_td.training.stream import Stream

#: Predictions are made in passes of about so many numbers, or of so many images, so that memory stays small
PASS_NUMBERS = 2**20
PASS_IMAGES = 256


class NeuralTDCritic(nn.Module):
    """
    A value function learned by Neural TD (Cai, Yang, Lee and Wang 2019, https://arxiv.org/abs/1905.10027).

    It takes and gives the caller's units, and it has no parameters for an optimizer: ``fit`` and ``update`` train it.

    Observations, actions and rewards are raw, as the env has them. A batch of n observations has shape
    ``(n, *observation_space.shape)``, or is a dict or a tuple of such batches, in arrays, tensors or lists.

    :param observation_space: Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them
    :param action_space: Discrete, Box, MultiDiscrete or MultiBinary for Q(s, a); None for V(s)
    :param gamma: The discount. 1 needs episodes that terminate.
    :param seed: Seeds the initial weights and the order of updates. Global random state is never used.
    :param observation_keys: The keys of a Dict observation to read; all by default
    :param features_extractor_class: For images: an SB3 feature extractor, which the critic trains with its own weights
    :param features_extractor_kwargs: Its arguments
    :param use: Whose defaults to take: "values", or those of "a2c", "dqn", "sac" or "td3"
    :param options: ``network``, ``width``, ``depth``, ``radius``, ``step_size``, ``td_lambda``, ``averaging``,
        ``max_updates``, ``updates_per_step`` and the others on the manual's page of options
    """

    #: Whether you passed ``updates_per_step``. If not, a ``ReplayTrainer`` makes fewer updates while the rewards are noisy.
    is_work_given = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space | None = None,
        gamma: float = 0.99,
        seed: int | None = None,
        *,
        observation_keys: Sequence[str] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] = SmallCNN,
        features_extractor_kwargs: Mapping[str, object] | None = None,
        use: Use = "values",
        **options: Unpack[GivenOptions],
    ) -> None:
        super().__init__()
        if action_space is not None and (not isinstance(action_space, SIMPLE) or is_image(action_space)):
            raise ValueError(f"action_space must be a Discrete, Box, MultiDiscrete or MultiBinary space, got {action_space!r}")
        unknown = sorted(options.keys() - set(OPTION_NAMES))
        if unknown:
            known = [*OPTION_NAMES, "observation_keys", "features_extractor_class", "features_extractor_kwargs"]
            raise ValueError(f"Unknown critic options {unknown}; the options are {known}")
        self.observation_space = select_keys(observation_space, observation_keys)
        self.action_space: spaces.Space | None = action_space
        self.gamma = checked("gamma", gamma)
        seed = int(np.random.default_rng().integers(2**63)) if seed is None else checked("seed", seed)
        observed = subspaces(self.observation_space)
        self.options = resolve(options, traits_of(count_numbers(observed), any(map(is_image, observed))), use)

        self.is_work_given = options.get("updates_per_step") is not None

        generator = th.Generator().manual_seed(seed)
        encoder_class = StandardEncoder if self.options.network == "deep" else Encoder
        self.encoder = encoder_class(self.observation_space, action_space, self.options.fourier_features, generator)
        extractors = self._make_extractors(features_extractor_class, features_extractor_kwargs or {}, seed)
        self.extractor_name = features_extractor_class.__qualname__ if extractors else None
        n_features = sum(extractor.features_dim for extractor in extractors)
        n_inputs = self.encoder.n_inputs + n_features
        n_active = self.encoder.n_active + n_features
        n_choices = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
        network = make_network(self.options, n_inputs, n_active, n_choices, extractors, generator)
        self.learner = Learner(network, self.options, seed)
        #: What the schedules in ``training`` work on
        self.scales = scales_of(self.encoder, self.learner)
        self.stream = Stream(self.scales)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        ForkingPickler.register(cls, _by_value)

    def _make_extractors(
        self, extractor_class: Callable[..., BaseFeaturesExtractor], kwargs: Mapping[str, object], seed: int
    ) -> tuple[BaseFeaturesExtractor, ...]:
        """One for each image."""
        if not self.reads_images:
            if extractor_class is not SmallCNN:
                raise ValueError(f"The critic's features_extractor_class is for images, and {self.observation_space} has none")
            return ()
        if extractor_class is CombinedExtractor:
            raise ValueError("The critic's features_extractor_class reads one image, as NatureCNN does, and not a Dict")
        with seeded(seed):
            return tuple(extractor_class(space, **kwargs) for space in self.encoder.image_spaces())

    @property
    def n_updates(self) -> int:
        """The rows trained on since the last ``fit`` began, repeats counted."""
        return self.learner.n_updates

    @property
    def value_scale(self) -> float:
        """The spread of the values, in reward units."""
        return self.learner.units.scale

    @property
    def reward_range(self) -> tuple[float, float]:
        """The range (low, high) of the rewards in training, in raw units and widened to hold 0. It bounds the values."""
        return self.learner.bound.reward_range

    @property
    def device(self) -> th.device:
        """Where the weights are."""
        return self.learner.network.average.device

    @property
    def gae_lambda(self) -> float:
        """The ``gae_lambda`` that ``advantages`` chose when it was last given "auto", from 0.8 to 0.98. It starts at 0.95."""
        return self.stream.credit.gae_lambda(USUAL_LAMBDA)

    @property
    def reads_images(self) -> bool:
        """Whether a part of the observation is an image."""
        return bool(self.encoder.images)

    def train(self, mode: bool = True) -> Self:
        """The critic is the same in both modes. SB3 switches at every step, so its parts are not visited."""
        self.training = mode
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.stream = Stream(self.scales)  # the old window belongs to other weights

    def _check(self, data: Transitions, backup: str, temperature: float) -> Rows:
        return check_rows(data, self.observation_space, self.action_space, checked("gamma", self.gamma), backup, temperature)

    def fit(self, data: Transitions, backup: str = "policy", temperature: float = 1.0) -> Report:
        """
        Forget what was learned, and train on fixed data until the values have converged.

        :param data: The rows, in the env's units. A Q critic reads their ``actions`` and ``next_actions`` too.
        :param backup: "policy" evaluates the policy behind ``next_actions``. With Discrete actions, "greedy" is Q-learning
            and "soft" is soft Q-learning.
        :param temperature: 1/β of the soft backup, in reward units
        :return: The work done, the errors that remain, and whether the values converged
        """
        rows = self._check(data, backup, temperature)
        if rows.discounts.min() == 1:
            raise ValueError("gamma = 1 needs episodes that end, but terminated is false in every row")
        encoder = copy.deepcopy(self.encoder)  # until the table is made, a refusal or Ctrl-C changes nothing
        encoder.fit(rows.parts, screen(rows, encoder, np.ones(encoder.n_observed, bool)))
        sampled = self.learner.network.fits_on_samples or too_large(rows, encoder)
        samples = Samples(rows, encoder) if sampled else None
        problem = samples.outline() if samples else tabulate(rows, encoder)
        self.stream = Stream(self.scales)
        self.encoder.load_state_dict(encoder.state_dict())
        return Fit(self.learner, problem, samples).run()

    def update(self, data: Transitions, backup: str = "policy", temperature: float = 1.0) -> Report:
        """
        Learn from new rows and a window of recent ones, with work in proportion to the new.

        :param data: The rows since the last call, in the env's units
        :param backup: As for ``fit``
        :param temperature: As for ``fit``
        :return: The work done, and the errors at the new rows before it
        """
        return self.stream.update(self._check(data, backup, temperature))

    def _require_actions(self, actions: Tree) -> None:
        if self.action_space is None and actions is not None:
            raise ValueError("This critic gives V(s): pass no actions")
        if self.action_space is not None and actions is None:
            raise ValueError("This critic gives Q(s, a): pass actions too")

    def predict(self, observations: Tree, actions: Tree = None) -> np.ndarray:
        """
        V(s) or Q(s, a) for one sample or a batch.

        :param observations: One raw observation, or a batch of n
        :param actions: For a Q critic, one action for each observation, in the env's units and within its space
        :return: Values in reward units, shape ``(n,)``, where n is 1 for one sample
        """
        self._require_actions(actions)
        parts = leaves(read(self.observation_space, observations, "observations"))
        if self.action_space is not None:
            parts.append(read(self.action_space, actions, "actions", bounded=True))
            if len(parts[-1]) != len(parts[0]):
                raise ValueError(f"actions has {len(parts[-1])} rows, but observations has {len(parts[0])}")
        return self.values(parts)

    def action_values(self, observations: Tree) -> np.ndarray:
        """
        Q(s, a) for every Discrete action.

        :param observations: One raw observation, or a batch of n
        :return: Values in reward units, shape ``(n, number of actions)``
        """
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"action_values needs a Q critic with Discrete actions, got {self.action_space}")
        parts = leaves(read(self.observation_space, observations, "observations"))
        k = int(self.action_space.n)
        tables = self._encoded([*parts, np.full(len(parts[0]), self.action_space.start)], k)
        return np.concatenate([self.learner.choice_values(inputs, k) for inputs in tables])

    def values(self, parts: list[np.ndarray]) -> np.ndarray:
        """``predict`` without its checks, for arrays laid out as ``Encoder.write`` takes them."""
        tables = self._encoded(parts)
        return np.concatenate(
            [self.learner.values(inputs, np.arange(len(inputs.values), dtype=np.int32)) for inputs in tables]
        )

    def action_slopes(self, parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """``values`` for Box actions, and their gradient in the action, shape (n, actions)."""
        n = len(parts[0])
        network = self.learner.network
        if isinstance(network, DeepNetwork) and isinstance(self.encoder, StandardEncoder):
            outputs, slopes = network.slopes(self.encoder.encode(parts), self.encoder.action_inputs)
            units = self.learner.units
            return units.values(outputs), slopes * (units.scale * self.encoder.action_gains())
        tensors = [th.as_tensor(part, device=self.device) for part in parts]
        with th.enable_grad():
            values = self._forward([*tensors[:-1], tensors[-1].requires_grad_()], n)
            (gradient,) = th.autograd.grad(values.sum(), tensors[-1])
        return values.numpy(force=True), gradient.reshape(n, -1).numpy(force=True)

    def _encoded(self, parts: list[np.ndarray], n_outputs: int = 1) -> Iterator[Inputs]:
        """The rows in small tables."""
        size = 1 + PASS_NUMBERS // (self.encoder.n_active * n_outputs)
        return (self.encoder.encode([part[at : at + size] for part in parts]) for at in range(0, len(parts[0]), size))

    def forward(self, observations: Tree, actions: th.Tensor | None = None) -> th.Tensor:
        """
        ``predict`` for tensors: differentiable in the inputs, and free of checks so that it exports.

        :param observations: A batch of n raw observations, on the critic's device
        :param actions: For a Q critic, ``(n, *action_space.shape)`` in the env's units
        :return: Values in reward units, shape ``(n,)``
        """
        self._require_actions(actions)
        parts = arrange(self.observation_space, observations)
        if not isinstance(parts[0], th.Tensor):
            raise ValueError(f"Calling the critic takes tensors, got {type(parts[0]).__name__}: use predict")
        n = parts[0].numel() // math.prod(self.encoder.spaces[0].shape)
        parts += [] if actions is None else [actions]
        size = PASS_IMAGES if self.encoder.images else 1 + PASS_NUMBERS // max(self.options.width, self.encoder.n_active)
        if th.compiler.is_compiling() or th.jit.is_tracing() or n <= size:
            return self._forward(parts, n)
        batches = zip(*(part.split(size) for part in parts), strict=True)  # so that the activations stay small
        return th.cat([self._forward(list(batch), len(batch[0])) for batch in batches])

    def _forward(self, parts: list[th.Tensor], n: int) -> th.Tensor:
        values, columns = self.encoder(parts, n)
        frames = th.arange(n, device=values.device) if self.encoder.images else None
        return self.learner(Inputs(values, columns, self.encoder.channels_first(parts), frames, self.encoder.pixels))

    @overload
    def advantages(self, data: RolloutTransitions, gae_lambda: GaeLambda = ..., policy: Actor | None = ...) -> Array: ...
    @overload
    def advantages(self, data: Transitions, gae_lambda: GaeLambda = ..., policy: Actor | None = ...) -> np.ndarray: ...
    def advantages(self, data: Transitions, gae_lambda: GaeLambda = USUAL_LAMBDA, policy: Actor | None = None) -> Array:
        """
        Generalized advantage estimates. They bootstrap at time limits and where the data stops.

        :param data: The rows, in the env's units
        :param gae_lambda: From 0, which gives the one-step TD errors, to 1, which gives the returns minus the values.
            "auto" chooses it from the rows of this call and of earlier ones, so pass each rollout once.
        :param policy: For a Q critic, the policy under which V is the expectation of Q
        :return: Advantages in reward units, as an array of shape ``(len(data),)``. For data from
            ``Transitions.from_rollout`` the shape is ``(steps, envs)``, with 0 at the steps that only reset an env, and
            they are a float32 tensor on the device of the rewards if those were a tensor.
        """
        advantages = estimate_advantages(self, data, gae_lambda, policy)
        return data.unflatten(advantages) if isinstance(data, RolloutTransitions) else advantages

    def save(self, path: str | os.PathLike) -> None:
        """Write one file with the spaces, options, scales and weights. The window of ``update`` is not kept."""
        contents = {
            "format_version": FORMAT_VERSION,
            "spaces": [describe(self.observation_space), describe(self.action_space)],
            "gamma": checked("gamma", self.gamma),
            "options": self.options.as_kwargs(),
            "extractor": self.extractor_name,
            "state": self.state_dict(),
        }
        with atomic_write(path) as file:
            th.save(contents, file)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        device: th.device | str = "cpu",
        *,
        features_extractor_class: type[BaseFeaturesExtractor] = SmallCNN,
        features_extractor_kwargs: Mapping[str, object] | None = None,
    ) -> Self:
        """
        Read a file from ``save``. No code in it is run, so a critic with its own extractor needs that again.

        :param path: The file
        :param device: Where to put the weights
        :param features_extractor_class: The class that the saved critic was built with
        :param features_extractor_kwargs: The arguments that it was built with
        """
        with reading(path, "a saved NeuralTDCritic") as file:
            check_archive(file)
            contents = th.load(file, map_location="cpu", weights_only=True)
            check_version(contents["format_version"], path)
            observation_space, action_space = map(rebuild, contents["spaces"])
            contents |= upgrade_critic_file(contents["state"], contents["options"], observation_space)
            critic = cls(
                observation_space,
                action_space,
                contents["gamma"],
                seed=0,
                features_extractor_class=features_extractor_class,
                features_extractor_kwargs=features_extractor_kwargs,
                **contents["options"],
            )
            state = contents["state"]
            upgrade_critic_state(state, "", critic)
            same_size = state["learner.network.initial"].shape == critic.learner.network.initial.shape
            if contents["extractor"] is None or (critic.extractor_name == contents["extractor"] and same_size):
                critic.load_state_dict(state)
                return critic.to(device)
        raise ValueError(
            f"{path} was saved with another extractor: pass features_extractor_class={contents['extractor']} "
            "and the same features_extractor_kwargs"
        )


def _by_value(critic: NeuralTDCritic) -> tuple[Callable[[bytes], NeuralTDCritic], tuple[bytes]]:
    """Torch gives tensors to other processes in shared memory, where a worker's training would overwrite the sender's."""
    return pickle.loads, (pickle.dumps(critic),)


ForkingPickler.register(NeuralTDCritic, _by_value)
