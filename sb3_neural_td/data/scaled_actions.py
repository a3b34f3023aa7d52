"""SB3 stores the actions of a policy that ends in a tanh scaled to [-1, 1], and its buffers do not say so."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy

#: So many raw numbers hardly ever lie within ±1 by chance. Fewer say nothing about their units.
FEWEST_TELLING = 32
#: Scaled actions pass this on both sides, because SB3's off-policy algorithms begin with uniform ones
NEAR_BOUND = 0.9
#: The attribute by which the buffers of our SAC, TD3 and DDPG do say so. It is pickled with them.
MARK = "holds_scaled_actions"


def mark_scaled(buffer: ReplayBuffer | None) -> None:
    setattr(buffer, MARK, True)


def is_marked_scaled(buffer: object) -> bool:
    return getattr(buffer, MARK, False)


def unscale(actions: np.ndarray, space: spaces.Box) -> np.ndarray:
    """From [-1, 1] to the space, with shape (n, *space.shape)."""
    return space.low + (actions.reshape(-1, *space.shape) + 1) / 2 * (space.high - space.low)


def may_be_scaled(actions: np.ndarray, space: spaces.Box) -> bool:
    """Whether the range of some (n, *space.shape) actions suggests that they are not in the space's units."""
    if not space.is_bounded() or actions.size < FEWEST_TELLING or np.abs(actions).max() > 1:
        return False
    is_wider = space.low.min() < -1 or space.high.max() > 1
    return bool(is_wider or (actions < space.low).any() or (actions > space.high).any())


def seem_scaled(actions: np.ndarray, space: spaces.Box) -> bool:
    """``may_be_scaled``, and they fill [-1, 1] too."""
    return may_be_scaled(actions, space) and bool(actions.min() < -NEAR_BOUND and actions.max() > NEAR_BOUND)


def refuse_scaled(buffer: ReplayBuffer, space: spaces.Box) -> None:
    """Raise if a buffer that is to be read in the space's units seems to have been filled by stock SAC, TD3 or DDPG."""
    if seem_scaled(buffer.actions[: buffer.size()].reshape(-1, *space.shape), space):
        raise ValueError(
            f"The buffer's actions fill [-1, 1] and not {space}, so they seem to be scaled, as SB3's SAC and TD3 store them. "
            "Give the trainer a Box from -1 to 1 as its action space, or pass the rows as Transitions in the env's units."
        )


def rollout_actions(actions: np.ndarray, space: spaces.Box, policy: BasePolicy | None) -> np.ndarray:
    """What the env received for the actions in a ``RolloutBuffer``."""
    if policy is None and may_be_scaled(actions, space):
        raise ValueError(
            f"The buffer's actions all lie in [-1, 1], so they may be squashed ones and not in the units of {space}. "
            "Pass the policy too: Transitions.from_rollout_buffer(model.rollout_buffer, model.policy)"
        )
    if policy is not None and policy.squash_output:
        actions = unscale(actions, space)
    return actions.clip(space.low, space.high)
