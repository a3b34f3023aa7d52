"""Run a policy in an env, many copies at a time."""

import numpy as np

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.opening import EnvSource
from sb3_neural_td.acting.policies import Policy
from sb3_neural_td.acting.runner import running
from sb3_neural_td.core.options import checked, count
from sb3_neural_td.data.transitions import Transitions

#: The steps of an episode that are assumed where the env declares no time limit
USUAL_LENGTH = 1000


def collect(
    policy: Policy,
    env: EnvSource,
    n_steps: int,
    deterministic: bool = False,
    seed: int | None = None,
    n_envs: int | None = None,
) -> Transitions:
    """
    Reset the env, run the policy, and record its steps.

    :param policy: Anything with SB3's batched ``predict``, or a function from one observation to one action. It may keep
        state.
    :param env: An id or a function that makes an env (the fastest, because many copies run at once), a Gymnasium env or vector
        env, or an SB3 ``VecEnv``. ``VecNormalize`` is frozen and applied to what the policy sees.
    :param n_steps: The number of rows to return, over all the copies
    :param deterministic: Passed to ``predict``
    :param seed: Seeds the env and, for the length of the call, the generators that the policy draws from
    :param n_envs: How many copies to make from an id or a function. By default there are as many as leave each two whole
        episodes, and 64 at most.
    :return: Exactly ``n_steps`` rows with ``next_actions``, in the env's raw units. Observations have the shape ``(n_steps,
        *observation_space.shape)``. The rows of the copies alternate, and ``successors`` links them.
    """
    n_steps = count("n_steps", n_steps)
    seed = None if seed is None else checked("seed", seed)

    def choose_n_envs(time_limit: int | None) -> int:
        """As many as leave each env two whole episodes, so that late states are seen too."""
        return max(n_steps // (2 * (time_limit or USUAL_LENGTH)), 1)

    with running(Agent.of(policy), env, deterministic, seed, n_envs, choose_n_envs) as runner:
        everywhere = np.ones(runner.pool.n_envs, bool)
        while runner.recorder.n_rows < n_steps:
            for fresh in np.flatnonzero(runner.pool.fresh).tolist():
                runner.begin(fresh)
            runner.step(everywhere)
        return runner.recording().data[:n_steps]
