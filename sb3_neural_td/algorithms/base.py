"""What all the algorithms share."""

import functools
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_neural_td.acting.normalization import set_for_now
from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.algorithms.with_critic import WithCritic
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.signatures import parameters_of
from sb3_neural_td.storage.files import atomic_write
from sb3_neural_td.storage.models import State, upgrade_parameters

__all__ = ["NeuralTDAlgorithm", "WithCritic"]

#: What ``get_parameters`` gives: state dicts, by the name of their owner
type Parameters = dict[str, Any]
type PolicyKwargs = dict[str, Any]

#: What fits our model of a stock model's parameters
ACTOR_PARAMETERS = ("policy", "actor.optimizer", "ent_coef_optimizer")


@functools.cache
def _mixed(mixin: type, stock: type) -> type[WithCritic]:
    """A user's policy class with our critic. It has no importable name, so its instances pickle as a call to make it again."""

    def reduce(policy: WithCritic, _: int) -> tuple:
        return _blank, (mixin, stock), vars(policy)

    return type(f"NeuralTD{stock.__name__}", (mixin, stock), {"__module__": __name__, "__reduce_ex__": reduce})


def _blank(mixin: type, stock: type) -> WithCritic:
    return object.__new__(_mixed(mixin, stock))


class NeuralTDAlgorithm(BaseAlgorithm):
    """A mixin for an SB3 algorithm: it swaps in our policy, opens stock checkpoints, and saves atomically."""

    #: The mixin that turns a stock policy class into ours
    policy_mixin: ClassVar[type]
    #: The class from which the stock algorithm's policies derive
    stock_policy: ClassVar[type[BasePolicy]]
    policy: WithCritic
    gamma: float
    #: The policy's critic, or the first of its twins. Its ``predict`` takes and gives the env's raw units. In SAC, TD3 and
    #: DDPG, calling it works as in stock, on normalised observations and on actions in [-1, 1].
    critic: NeuralTDCritic
    #: What ``_default_policy_kwargs`` gave when the model was new. It is saved, beside the user's ``policy_kwargs``.
    policy_defaults: PolicyKwargs
    #: The arguments that the script gave. A file that does not say counts as having given them all.
    given_arguments: list[str] | None = None
    #: Set by ``load``
    _from_file = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        misplaced = sorted(kwargs.keys() & {"critic_kwargs", "critic_type", "temperature"})
        if misplaced:
            raise TypeError(f"{misplaced[0]} is an argument of the policy: pass policy_kwargs=dict({misplaced[0]}=...)")
        if kwargs.get("_init_setup_model", True):
            stock_arguments = list(parameters_of(super().__init__))
            self.given_arguments = [*stock_arguments[: len(args)], *kwargs]
        super().__init__(*args, **kwargs)

    def _is_silent_on(self, name: str, stock_default: object) -> bool:
        """Whether the script neither gave an argument nor set the attribute later."""
        return self.given_arguments is not None and name not in self.given_arguments and getattr(self, name) == stock_default

    def _default_policy_kwargs(self) -> PolicyKwargs:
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
        self._link_critics()

    def _link_critics(self) -> None:
        """Take hold of the policy's critics. ``set_parameters`` calls it again, because a saved state may rebuild them."""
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

    def set_parameters(
        self, load_path_or_dict: str | Parameters, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """
        As in SB3.

        Of a stock model's parameters it takes the actor, and leaves the critic as it is. A stock DQN has no actor, and is
        refused.
        """
        if isinstance(load_path_or_dict, dict):
            parameters = load_path_or_dict
        else:
            parameters = load_from_zip_file(load_path_or_dict, device=device, load_data=False)[1]
        if "policy" in parameters:
            self._match_actor(parameters["policy"])
            if self._is_stock(parameters["policy"], exact_match):
                parameters = self._actor_part(parameters, exact_match)
                exact_match = False
        options = [critic.options for critic in self.policy.critics]
        super().set_parameters(upgrade_parameters(parameters, self.policy), exact_match, device)
        if options != [critic.options for critic in self.policy.critics]:
            self._link_critics()
        self._share_gamma()

    def _is_stock(self, state: State, exact_match: bool) -> bool:
        """Stock parameters hold nothing of our critics or units. Part of ours holds nothing else either."""
        own = self.policy.state_dict().keys()
        if "units.reward_scale" in state or (own - self.policy.actor_shapes().keys()) & state.keys():
            return False
        return exact_match or not state.keys() <= own

    def _actor_part(self, parameters: Parameters, exact_match: bool) -> Parameters:
        actor = self.policy.actor_shapes().keys() & dict(self.policy.named_parameters()).keys()
        if not actor:
            raise ValueError("A stock DQN has no actor to keep: load it with stable_baselines3.DQN")
        missing = actor - parameters["policy"].keys()
        if exact_match and missing:
            raise ValueError(f"The parameters lack {sorted(missing)}")
        kept = {name: part for name, part in parameters.items() if name in ACTOR_PARAMETERS}
        # Our policy has one extractor under two names, and the stock value network's would overwrite the actor's.
        kept["policy"] = {name: part for name, part in kept["policy"].items() if not name.startswith("vf_features_extractor.")}
        return kept

    def _match_actor(self, state: State) -> None:
        """Where the script is silent, stock models and older ones have stock's actor and new ones have ours. Take theirs."""

        def fits(policy: WithCritic) -> bool:
            shapes = policy.actor_shapes()
            modules = {name.partition(".")[0] for name in shapes}
            return shapes == {name: entry.shape for name, entry in state.items() if name.partition(".")[0] in modules}

        if fits(self.policy):
            return
        defaults = {} if self.policy_defaults else self._default_policy_kwargs()
        if defaults == self.policy_defaults:
            return
        policy_class = cast(type[WithCritic], self.policy_class)
        with seeded(0):  # so that the run's generators are left as they are
            other = policy_class(self.observation_space, self.action_space, self.lr_schedule, **defaults | self.policy_kwargs)
            if not fits(other):
                return
            # The critics stay, in case the state brings none.
            critics = self.policy.state_dict()
            for name in self.policy.actor_shapes():
                del critics[name]
            self.policy_defaults = defaults
            with set_for_now(self, seed=None):
                self._setup_model()
            self.policy.load_state_dict(critics, strict=False)
        self._link_critics()

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Self:
        """
        As in SB3. Keyword arguments override the saved settings, and are then kept as if they had been given to a new model.

        A stock model's file gives its actor and its settings, with a new critic. A stock DQN has no actor, and is refused.
        """
        try:
            model = super().load(*args, _from_file=True, **kwargs)
        except (AttributeError, KeyError) as error:
            # SB3 takes any ValueError for an old optimizer's state, and trips over the optimizers that we lack.
            raise (error.__context__ if isinstance(error.__context__, ValueError) else error) from None
        if model.given_arguments is not None:
            model.given_arguments = sorted({*model.given_arguments, *kwargs, *(kwargs.get("custom_objects") or ())})
        return model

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
