"""Taking the stock value network out of an actor-critic policy, and leaving the rest as its author built it."""

import copy

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_neural_td.acting.normalization import set_for_now

#: A number that no untrained value network gives
PROBE = 12_345.0


class ConstantValues(nn.Module):
    """Stands in for the stock value head. Code that calls it directly gets NaN, not a plausible number."""

    def __init__(self, value: float = np.nan) -> None:
        super().__init__()
        self.value = value

    def forward(self, latent: th.Tensor) -> th.Tensor:
        return latent.new_full((latent.shape[0], 1), self.value)


def remove_value_network(policy: ActorCriticPolicy) -> None:
    """The policy keeps its own optimizer, which loses only the weights that are gone."""
    before = set(policy.parameters())
    policy.value_net = ConstantValues()  # type: ignore[assignment]
    if type(policy.mlp_extractor) is MlpExtractor:
        policy.mlp_extractor.value_net = nn.Sequential()
        policy.share_features_extractor = True
        policy.vf_features_extractor = policy.features_extractor
    gone = before - set(policy.parameters())
    for group in policy.optimizer.param_groups:
        group["params"][:] = [weights for weights in group["params"] if weights not in gone]
    for weights in gone:
        policy.optimizer.state.pop(weights, None)


def own_values_class(policy: ActorCriticPolicy, mixin: type, stock: type) -> type | None:
    """The class, if any, whose ``predict_values`` the critic replaces although it does more than call ``value_net``."""
    owners = [owner for owner in type(policy).__mro__ if "predict_values" in vars(owner)]
    replaced = owners[owners.index(mixin) + 1]
    if replaced is stock:
        return None
    observation = policy.obs_to_tensor(copy.deepcopy(policy.observation_space).sample())[0]
    with th.no_grad(), set_for_now(policy, _modules=policy._modules | {"value_net": ConstantValues(PROBE)}):
        values = vars(replaced)["predict_values"](policy.eval(), observation)
    policy.train()
    return None if (values == PROBE).all() else replaced
