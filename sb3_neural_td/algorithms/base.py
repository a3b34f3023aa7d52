"""What all the policies share, and what all the algorithms share."""

import functools
import io
import os
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_neural_td.acting.normalization import set_for_now
from sb3_neural_td.algorithms.units import Units
from sb3_neural_td.core.options import OPTION_NAMES
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.defaults import Use
from sb3_neural_td.encoding.spaces import categories, is_categorical, subspaces
from sb3_neural_td.storage.files import atomic_write
from sb3_neural_td.storage.migrations import upgrade_critic_state
from sb3_neural_td.storage.models import upgrade_units

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="NeuralTDAlgorithm")


class WithCritic(BasePolicy):
    """
    A mixin for an SB3 policy that holds Neural TD critics.

    :param critic_kwargs: Options of ``NeuralTDCritic``
    """

    critic: NeuralTDCritic
    #: Whether the critics learn from SB3's replay buffer, which sees through the outermost ``VecNormalize`` alone
    learns_from_replay: ClassVar[bool] = True

    def __init__(self, *args: Any, critic_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self.critic_options = dict(critic_kwargs or {})
        if "gamma" in self.critic_options:
            raise ValueError("The critic uses the algorithm's gamma: pass it there, not in critic_kwargs")
        try:
            super().__init__(*args, **kwargs)
        except TypeError as error:  # only now, because a user's own policy may take a width or a depth
            if named := [name for name in OPTION_NAMES if name in kwargs and repr(name) in str(error)]:
                raise TypeError(f"{named[0]} is an option of the critic: put it in policy_kwargs' critic_kwargs") from error
            raise
        for space in [*subspaces(self.observation_space), self.action_space]:
            if is_categorical(space) and categories(space)[0].any():
                raise ValueError(f"SB3 ignores the start of {space}: wrap the env so that the space starts at 0")
        self.units = Units(self.observation_space, outermost_only=self.learns_from_replay)

    @property
    def critics(self) -> list[NeuralTDCritic]:
        return [self.critic]

    def new_critic(self, action_space: spaces.Space | None, index: int = 0, use: Use = "values") -> NeuralTDCritic:
        """A critic seeded by the model's seed, without drawing from the generators that the actor uses."""
        kwargs: dict[str, Any] = {"seed": th.initial_seed() % 2**63, "use": use} | self.critic_options
        if kwargs["seed"] is not None:
            kwargs["seed"] += index
        return NeuralTDCritic(self.observation_space, action_space, **kwargs)

    def new_optimizer(self, actor: th.nn.Module, learning_rate: float) -> th.optim.Optimizer:
        """The stock optimizer. Plain Adam runs fused, which makes the same steps in less time."""
        fused = {"fused": True} if self.optimizer_class is th.optim.Adam and set(self.optimizer_kwargs) <= {"eps"} else {}
        kwargs: dict[str, Any] = {"lr": learning_rate} | self.optimizer_kwargs | fused
        return self.optimizer_class(actor.parameters(), **kwargs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"critic_kwargs": self.critic_options}

    def _load_from_state_dict(self, state: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        if "units.reward_scale" in state and not any(name.startswith("units.statistics_") for name in state):
            upgrade_units(state, Units(self.observation_space).state_dict(prefix="units."), self.observation_space)
        for name, module in self.named_modules():
            if isinstance(module, NeuralTDCritic):
                upgrade_critic_state(state, f"{prefix}{name}.", module)
        super()._load_from_state_dict(state, prefix, *args)

    def save(self, path: str | os.PathLike | IO[bytes]) -> None:
        """As in SB3, but a save that fails leaves the old file whole."""
        with atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            super().save(file)  # type: ignore[arg-type]


@functools.cache
def _mixed(mixin: type, stock: type) -> Any:
    """A user's policy class with our critic. It has no importable name, so its instances pickle as a call to make it again."""

    def reduce(policy: Any, _: int) -> tuple:
        return _blank, (mixin, stock), vars(policy)

    return type(f"NeuralTD{stock.__name__}", (mixin, stock), {"__module__": __name__, "__reduce_ex__": reduce})


def _blank(mixin: type, stock: type) -> Any:
    return object.__new__(_mixed(mixin, stock))


class NeuralTDAlgorithm(BaseAlgorithm):
    """A mixin for an SB3 algorithm: it swaps in our policy, opens stock checkpoints, and saves atomically."""

    #: The mixin that turns a stock policy class into ours
    policy_mixin: ClassVar[type]
    #: The class from which the stock algorithm's policies derive
    stock_policy: ClassVar[type[BasePolicy]]
    policy: WithCritic
    gamma: float
    #: The policy's critic, in the env's raw units
    critic: NeuralTDCritic
    #: What ``_default_policy_kwargs`` gave when the model was new. It is saved, beside the user's ``policy_kwargs``.
    policy_defaults: dict[str, Any]
    #: Set by ``load``
    _from_file = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if misplaced := sorted(kwargs.keys() & {"critic_kwargs", "critic_type", "temperature"}):
            raise TypeError(f"{misplaced[0]} is an argument of the policy: pass policy_kwargs=dict({misplaced[0]}=...)")
        super().__init__(*args, **kwargs)

    def _default_policy_kwargs(self) -> dict[str, Any]:
        """
        The policy's arguments where ``policy_kwargs`` is silent. Only a new model is asked, never a loaded one.

        It may read ``policy_kwargs``, the spaces and ``policy_class``, which is then still the class that the user gave.
        """
        return {}

    def _setup_model(self) -> None:
        if not hasattr(self, "policy_defaults"):
            self.policy_defaults = {} if self._from_file else self._default_policy_kwargs()
        self.policy_class = self._with_critic(self.policy_class)
        with set_for_now(self, policy_kwargs=self.policy_defaults | self.policy_kwargs):
            super()._setup_model()  # type: ignore[safe-super]
        self.critic = self.policy.critic
        self._share_gamma()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "critic", "_from_file"]

    def _share_gamma(self) -> None:
        for critic in self.policy.critics:
            critic.gamma = self.gamma

    @classmethod
    def _with_critic(cls, stock: type[BasePolicy]) -> type[BasePolicy]:
        if cls.policy_mixin in stock.__mro__:
            return stock
        if "Recurrent" in stock.__name__:
            raise ValueError("Recurrent policies are not supported: the critic cannot see their hidden state")
        if not issubclass(stock, cls.stock_policy):
            raise ValueError(f"{cls.__name__} needs a policy derived from {cls.stock_policy.__name__}, got {stock.__name__}")
        for ours in cls.policy_aliases.values():
            if stock in ours.__bases__:
                return ours
        return _mixed(cls.policy_mixin, stock)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. From a stock model's parameters, take the actor and leave the critic as it is."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        if "policy" not in parameters or "units.reward_scale" in parameters["policy"]:
            return super().set_parameters(parameters, exact_match, device)
        actor = {name for name, _ in self.policy.named_parameters()}
        if not actor:
            raise ValueError("A stock DQN has no actor to keep: load it with stable_baselines3.DQN")
        if exact_match and (missing := actor - parameters["policy"].keys()):
            raise ValueError(f"The parameters lack {sorted(missing)}")
        kept = {name: part for name, part in parameters.items() if name in ("policy", "actor.optimizer", "ent_coef_optimizer")}
        # Our policy has one extractor under two names, and the stock value network's would overwrite the actor's.
        kept["policy"] = {name: part for name, part in kept["policy"].items() if not name.startswith("vf_features_extractor.")}
        return super().set_parameters(kept, False, device)

    @classmethod
    def load(cls: type[SelfAlgorithm], *args: Any, **kwargs: Any) -> SelfAlgorithm:
        """As in SB3. A stock model's file gives its actor and settings, with a new critic."""
        try:
            return super().load(*args, _from_file=True, **kwargs)
        except (AttributeError, KeyError) as error:
            # SB3 takes any ValueError for an old optimizer's state, and trips over the optimizers that we lack.
            raise (error.__context__ if isinstance(error.__context__, ValueError) else error) from None

    def save(
        self, path: str | Path | io.BufferedIOBase, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As in SB3, but a save that fails leaves the old file whole."""
        if not isinstance(path, str | os.PathLike):
            return super().save(path, exclude, include)
        contents = io.BytesIO()
        super().save(contents, exclude, include)
        with atomic_write(path if Path(path).suffix else f"{path}.zip") as file:
            file.write(contents.getbuffer())
