"""Rollouts in (steps, envs) tensors, as CleanRL's ``ppo.py`` stores them."""

from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium.vector import AutoresetMode

from sb3_neural_td.data.envs import Env, describe_env
from sb3_neural_td.data.transitions import Transitions, renumbered
from sb3_neural_td.encoding.arrays import Array, Tree, as_array, as_flags, as_tree, named_leaves, take, tree_map

DONES = "dones[t] must be the flag that came with observations[t], which step t - 1 returned"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RolloutTransitions(Transitions):
    """
    ``Transitions`` that remember the rollout from which ``Transitions.from_rollout`` took them.

    :param kept: Booleans of shape ``(steps, envs)``, false where a step only reset its env and so became no row. They are
        a tensor on the device of the rewards if those were a tensor, and otherwise an array.
    """

    kept: Array

    def unflatten(self, column: np.ndarray) -> Array:
        """One number a row, laid out like ``kept`` and on its device, with 0 for the steps that are no rows."""
        kept = as_array(self.kept, "kept")
        table = np.zeros(kept.shape)
        table[kept] = column
        if isinstance(self.kept, th.Tensor):
            return th.as_tensor(table, dtype=th.float32, device=self.kept.device)
        return table


@dataclass(frozen=True)
class Grid:
    """The shape of a rollout. It reads arguments of that shape as rows, step by step and env by env within a step."""

    n_steps: int
    n_envs: int

    def rows(self, data: Tree, name: str) -> Tree:
        tree = as_tree(data, name, self.n_steps)
        for label, leaf in named_leaves(tree, name):
            if leaf.shape[:2] != (self.n_steps, self.n_envs):
                raise ValueError(
                    f"{label} has shape {leaf.shape}, but it must begin with (steps, envs) = ({self.n_steps}, {self.n_envs})"
                )
        return tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)

    def shifted(self, rows: Tree, last: Tree, name: str) -> Tree:
        """``rows`` from their second step on, followed by ``last``."""
        last = as_tree(last, name, self.n_envs)
        expected = {label: (self.n_envs, *leaf.shape[1:]) for label, leaf in named_leaves(rows, name)}
        found = {label: leaf.shape for label, leaf in named_leaves(last, name)}
        if found != expected:
            raise ValueError(f"{name} must hold one step of all the envs: expected the shapes {expected}, got {found}")
        return tree_map(lambda earlier, step: np.concatenate([earlier[self.n_envs :], step]), rows, last)

    def refuse(self, bad: np.ndarray, message: str) -> None:
        """Raise for the first true row, and name its step and env."""
        if bad.any():
            step, env = divmod(int(bad.argmax()), self.n_envs)
            raise ValueError(f"At step {step} of env {env}, {message}")


def read_rollout(env: Env | AutoresetMode, given: dict[str, Tree]) -> RolloutTransitions:
    """:param given: The other arguments of ``Transitions.from_rollout``, by name"""
    n_envs, mode = (None, env) if isinstance(env, AutoresetMode) else describe_env(env)[2:]
    shape = as_array(given["rewards"], "rewards").shape
    if len(shape) < 2 or 0 in shape or n_envs not in (None, shape[1]):
        raise ValueError(f"rewards must have shape (steps, {n_envs or 'envs'}), with a column for each env, got {shape}")
    grid = Grid(*shape[:2])
    fields = {name: grid.rows(given[name], name) for name in ("observations", "actions", "rewards")}
    dones = as_flags(grid.rows(given["dones"], "dones"), "dones")
    ended = grid.shifted(dones, as_flags(given["next_done"], "next_done"), "next_done")
    fields["terminated"] = as_flags(grid.rows(given["terminated"], "terminated"), "terminated")
    fields["truncated"] = ended & ~fields["terminated"]
    fields["next_observations"] = grid.shifted(fields["observations"], given["next_observation"], "next_observation")
    grid.refuse(
        fields["terminated"] & ~ended,
        f"terminated is true, but the following done flag is not. terminated[t] is what step t returned, and {DONES}.",
    )
    if mode == AutoresetMode.NEXT_STEP:
        kept = ~dones
        _check_resets(grid, dones, ended, fields["rewards"])
    else:
        kept = np.ones_like(dones)
        _put_final_observations(grid, fields, given["final_observations"])
    following = np.arange(len(kept)) + grid.n_envs
    following[ended | (following >= len(kept))] = -1
    fields["successors"] = renumbered(following, kept)
    mask = kept.reshape(grid.n_steps, grid.n_envs)
    is_tensor = isinstance(given["rewards"], th.Tensor)
    # Choosing rows copies them, so the loop may go on to overwrite its tensors.
    return RolloutTransitions(
        **take(fields, kept), kept=th.as_tensor(mask, device=given["rewards"].device) if is_tensor else mask
    )


def _check_resets(grid: Grid, resets: np.ndarray, ended: np.ndarray, rewards: np.ndarray) -> None:
    """A step that only resets its env pays nothing and ends nothing. If one does, the flags mean something else."""
    pays = rewards.reshape(len(resets), -1).any(1)
    grid.refuse(
        resets & (pays | ended),
        "dones is true, so in next-step autoreset mode this step only reset the env. But it has a reward or ends an episode. "
        f"{DONES}, and 0 after env.reset. If you add a bonus to the rewards, multiply it by 1 - dones.",
    )


def _put_final_observations(grid: Grid, fields: dict[str, Tree], final_observations: Tree) -> None:
    """After an episode's end, the next observation belongs to the next episode. Only at a time limit has s' a value."""

    def put(rows: np.ndarray, source: Tree) -> None:
        parts = dict(named_leaves(source))
        for label, batch in named_leaves(fields["next_observations"]):
            batch[rows] = parts[label][rows]

    put(fields["terminated"], fields["observations"])
    if final_observations is None:
        grid.refuse(
            fields["truncated"],
            "a time limit cut the episode, and the env was reset at once, so the observation to bootstrap from is missing. "
            'Pass final_observations, filled from info["final_obs"], or use an env in next-step autoreset mode.',
        )
        return
    finals = grid.rows(final_observations, "final_observations")
    if tree_map(np.shape, finals) != tree_map(np.shape, fields["observations"]):
        raise ValueError("final_observations must have the shape of observations")
    put(fields["truncated"], finals)
