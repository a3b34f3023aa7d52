"""What all the policies share: their critics, their units, and how both are saved."""

import os
from contextlib import nullcontext
from typing import IO, Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_neural_td.algorithms.units import Units
from sb3_neural_td.core.options import OPTION_NAMES
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.defaults import Use
from sb3_neural_td.encoding.spaces import categories, is_categorical, subspaces
from sb3_neural_td.storage.files import FORMAT_VERSION, atomic_write
from sb3_neural_td.storage.models import HEADER, Header, State, critic_prefixes, read_header, upgrade_policy_state


class WithCritic(BasePolicy):
    """
    A mixin for an SB3 policy that holds Neural TD critics.

    Its state dict carries their options. Loading one builds the critics that it was saved from, whatever today's defaults are.

    :param critic_kwargs: Options of ``NeuralTDCritic``
    """

    critic: NeuralTDCritic
    #: Whose defaults the critics take
    critic_use: Use
    #: Whether the critics learn from SB3's replay buffer, which sees through the outermost ``VecNormalize`` alone
    learns_from_replay: ClassVar[bool] = True

    def __init__(self, *args: object, critic_kwargs: dict[str, object] | None = None, **kwargs: Any) -> None:
        self.critic_options = dict(critic_kwargs or {})
        if "gamma" in self.critic_options:
            raise ValueError("The critic uses the algorithm's gamma: pass it there, not in critic_kwargs")
        try:
            super().__init__(*args, **kwargs)
        except TypeError as error:  # only now, because a user's own policy may take a width or a depth
            named = [name for name in OPTION_NAMES if name in kwargs and repr(name) in str(error)]
            if named:
                raise TypeError(f"{named[0]} is an option of the critic: put it in policy_kwargs' critic_kwargs") from error
            raise
        for space in [*subspaces(self.observation_space), self.action_space]:
            if is_categorical(space) and categories(space)[0].any():
                raise ValueError(f"SB3 ignores the start of {space}: wrap the env so that the space starts at 0")
        self.units = Units(self.observation_space, outermost_only=self.learns_from_replay)

    @property
    def critics(self) -> list[NeuralTDCritic]:
        """The policy's critics, each in the env's raw units. An on-policy policy has one."""
        return [self.critic]

    def new_critic(self, action_space: spaces.Space | None, index: int = 0, use: Use = "values") -> NeuralTDCritic:
        """A critic seeded by the model's seed, without drawing from the generators that the actor uses."""
        self.critic_use = use
        return self._make_critic(action_space, index, self.critic_options)

    def _make_critic(self, action_space: spaces.Space | None, index: int, options: dict[str, object]) -> NeuralTDCritic:
        kwargs: dict[str, Any] = {"seed": th.initial_seed() % 2**63, "use": self.critic_use} | options
        if kwargs["seed"] is not None:
            kwargs["seed"] += index
        return NeuralTDCritic(self.observation_space, action_space, **kwargs)

    def actor_shapes(self) -> dict[str, th.Size]:
        """The entries of the state dict that belong to neither the critics nor the units."""
        others = ("units.", *critic_prefixes(len(self.critics)))
        return {name: entry.shape for name, entry in self.state_dict().items() if not name.startswith(others)}

    def _get_constructor_parameters(self) -> dict[str, object]:
        return super()._get_constructor_parameters() | {"critic_kwargs": self.critic_options}

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        options = dict(self.critic.options.as_kwargs())
        metadata[HEADER] = Header(
            format=FORMAT_VERSION, gamma=float(self.critic.gamma), n_critics=len(self.critics), options=options
        )

    def _load_from_state_dict(self, state: State, prefix: str, metadata: dict[str, object], *args: Any) -> None:
        header = read_header(state, prefix, metadata, self.critic_options, self.observation_space, self.critic_use)
        if header is not None:
            critics = self._critics_for(header)
            upgrade_policy_state(state, prefix, self, list(critics), Units(self.observation_space).state_dict())
            if critics != self.critics:
                self._take_critics(critics, state, prefix)
            for critic in self.critics:
                critic.gamma = header["gamma"]
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _critics_for(self, header: Header) -> list[NeuralTDCritic]:
        """The policy's own critics if they are as the header says, and otherwise new ones."""
        # Only DQN's number of critics is a default of ours. That of the others is an argument of SB3's.
        n_critics = header["n_critics"] if self.critic_use == "dqn" else len(self.critics)
        own = self.critic.options.as_kwargs().items()
        if n_critics == len(self.critics) and all(header["options"].get(name, value) == value for name, value in own):
            return self.critics
        action_space = self.critic.action_space
        return [self._make_critic(action_space, i, header["options"]).to(self.critic.device) for i in range(n_critics)]

    def _take_critics(self, critics: list[NeuralTDCritic], state: State, prefix: str) -> None:
        """Nothing changes unless the state fits the new critics. Whoever holds an old one then holds its replacement."""
        for critic, name in zip(critics, critic_prefixes(len(critics), prefix), strict=True):
            critic.load_state_dict({key.removeprefix(name): entry for key, entry in state.items() if key.startswith(name)})
        kept = self.critics[: len(critics)]
        for old, new in zip(kept, critics, strict=False):
            vars(old).update(vars(new))
        if len(critics) != len(self.critics):
            self.twins = th.nn.ModuleList([*kept[1:], *critics[len(kept) :]])

    def save(self, path: str | os.PathLike | IO[bytes]) -> None:
        """As in SB3, but a save that fails leaves the old file whole."""
        with atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            super().save(file)  # type: ignore[arg-type]
