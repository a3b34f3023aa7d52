"""TRPO and MaskablePPO with the Neural TD critic. They need the ``contrib`` extra."""

from typing import Any, ClassVar

from stable_baselines3.common.policies import BasePolicy

from sb3_neural_td.algorithms.on_policy import OnPolicyMixin
from sb3_neural_td.algorithms.policies import ActorCriticMixin
from sb3_neural_td.extras import naming_extras

with naming_extras():
    import sb3_contrib
    from sb3_contrib.common.maskable import policies as maskable

__all__ = ["TRPO", "MaskablePPO", "RecurrentPPO"]


class MaskableMixin(ActorCriticMixin):
    def __init__(self, *args: object, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.critic_type == "Q":
            raise ValueError('MaskablePPO needs critic_type="V": it asks for values without the masks that averaging Q needs')


class NeuralTDMaskablePolicy(MaskableMixin, maskable.MaskableActorCriticPolicy):  # type: ignore[misc]
    """``MaskableActorCriticPolicy`` with a Neural TD critic."""


class NeuralTDMaskableCnnPolicy(MaskableMixin, maskable.MaskableActorCriticCnnPolicy):  # type: ignore[misc]
    """``MaskableActorCriticCnnPolicy`` with a Neural TD critic."""


class NeuralTDMaskableMultiInputPolicy(MaskableMixin, maskable.MaskableMultiInputActorCriticPolicy):  # type: ignore[misc]
    """``MaskableMultiInputActorCriticPolicy`` with a Neural TD critic."""


class TRPO(OnPolicyMixin, sb3_contrib.TRPO):
    """SB3-Contrib's TRPO with a Neural TD critic. It takes the stock arguments, and ``policy_kwargs`` as in ``PPO``."""

    def _setup_model(self) -> None:
        self.n_critic_updates = 1  # the one pass only measures train/value_loss
        super()._setup_model()


class MaskablePPO(OnPolicyMixin, sb3_contrib.MaskablePPO):  # type: ignore[misc]
    """SB3-Contrib's MaskablePPO with a Neural TD critic. It takes the stock arguments, and ``critic_kwargs`` as in ``PPO``."""

    policy_mixin = MaskableMixin
    stock_policy = maskable.MaskableActorCriticPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDMaskablePolicy,
        "CnnPolicy": NeuralTDMaskableCnnPolicy,
        "MultiInputPolicy": NeuralTDMaskableMultiInputPolicy,
    }


class RecurrentPPO:
    """Refused: recurrent values depend on a hidden state that the critic cannot see."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ValueError("RecurrentPPO is not supported: the critic cannot see its hidden state. Use PPO with VecFrameStack.")

    @classmethod
    def load(cls, *args: object, **kwargs: object) -> RecurrentPPO:
        """Refused too, with the same ``ValueError``."""
        return cls()
