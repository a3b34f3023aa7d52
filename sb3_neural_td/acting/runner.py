"""A policy and a pool of envs, stepped together and recorded."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.agent import Agent
from sb3_neural_td.acting.batches import Situations, readable
from sb3_neural_td.acting.memory import Memory
from sb3_neural_td.acting.normalization import find_normalizer
from sb3_neural_td.acting.opening import EnvSource, check_n_envs, make_env, open_pool, restore_units
from sb3_neural_td.acting.player import Player, switching_modes_once
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.acting.pools import Pool, Step, declared_time_limit
from sb3_neural_td.acting.recorder import Recorder, Recording
from sb3_neural_td.acting.seeding import derive, seeded
from sb3_neural_td.data.envs import describe_env
from sb3_neural_td.encoding.arrays import Tree, check_finite, concatenate
from sb3_neural_td.encoding.spaces import read

#: The most copies that are made of an env
MAX_ENVS = 64
#: What a seed is derived for
POLICY, EPISODES, MAKING = range(3)

#: Given the policy's actions and where it chose them, gives those that the envs get
type Override = Callable[[np.ndarray, Situations], np.ndarray]


class Runner:
    """
    ``running`` makes one.

    :param keys: The keys of a Dict observation that are checked
    """

    def __init__(self, player: Player, pool: Pool, keys: Collection[str] | None) -> None:
        self.player = player
        self.policy = player.policy
        self.pool = pool
        self.checked_space = readable(pool.observation_space, keys)
        self.recorder = Recorder()
        self._first = np.ones(pool.n_envs, bool)
        self._masks: np.ndarray | None = None

    @property
    def can_replay(self) -> bool:
        """Whether the policy can be asked again about a recorded step, and would choose as it chose then."""
        return not self.player.has_memory and not self.player.memory.sees_env

    def begin(self, env: int) -> int:
        """Begin an episode in a fresh copy, and return its key."""
        self._first[env] = True
        return self.pool.begin(env)

    def refresh(self) -> None:
        """Give up every episode."""
        self.pool.refresh()
        self._first[:] = True

    def step(self, wanted: np.ndarray, override: Override | None = None) -> Step:
        """Step the copies in the mask ``wanted``, and any that cannot stand still."""
        envs = self.pool.stepping(wanted)
        everywhere = self._situations(envs)
        situations = everywhere.take(envs)
        intended = self.player.act(everywhere, envs, situations)
        actions = intended if override is None else override(intended.copy(), situations)
        step = self.pool.step(envs, actions, situations.masks)
        self._check(step.observations, "the env's observations")
        self._first[envs] = step.terminated | step.truncated
        self.recorder.add(situations, intended, actions, step)
        return step

    def _check(self, observations: Tree, name: str) -> None:
        if isinstance(self.checked_space, spaces.Box):
            check_finite(observations, name)  # a pool gives them their shape, so nothing else can be wrong
        else:
            read(self.checked_space, observations, name)

    def _situations(self, envs: np.ndarray) -> Situations:
        if np.count_nonzero(self._first[envs]):
            self._check(self.pool.observations, "the env's first observations")
        if self.policy.uses_masks:
            masks = self.pool.action_masks(envs)
            if self._masks is None:
                self._masks = np.repeat(masks[:1], self.pool.n_envs, axis=0)
            self._masks[envs] = masks
        return Situations(self.pool.observations, self._masks, self._first)

    def recording(self) -> Recording:
        """The steps so far."""
        return self.recorder.get(None if self.player.has_memory else self.policy.act)

    def sample_starts(self, n: int) -> Situations:
        """Give up every episode, and draw at least ``n`` first observations."""
        envs = np.arange(1 if self.pool.can_idle else self.pool.n_envs)
        drawn = []
        for _ in range(-(-n // len(envs))):
            self.pool.draw_starts()
            masks = self.pool.action_masks(envs) if self.policy.uses_masks else None
            drawn.append(Situations(self.pool.observations, None, self._first).take(envs)._replace(masks=masks))
        self.refresh()
        observations, masks, first = concatenate(drawn)
        return Situations(observations, masks, np.ones_like(first))


@contextmanager
def running(
    agent: Agent,
    source: EnvSource,
    deterministic: bool,
    seed: int | None,
    n_envs: int | None = None,
    choose_n_envs: Callable[[int | None], int] = lambda _: MAX_ENVS,
    keys: Collection[str] | None = None,
) -> Iterator[Runner]:
    """
    A ``Runner`` whose copies are all fresh. Leaving undoes all that it changed in the policy and in the wrappers.

    :param choose_n_envs: Without ``n_envs``, gives the most copies to make from the env's time limit
    :param keys: The keys of a Dict observation that are checked
    """
    making_seed, policy_seed, env_seed = (None if seed is None else derive(seed, use) for use in (MAKING, POLICY, EPISODES))
    with ExitStack() as stack:
        stack.enter_context(seeded(making_seed))
        given = make_env(source, stack)
        n_envs = check_n_envs(source, given, n_envs)
        env, normalizer = restore_units(given, agent, stack)
        observation_space, action_space = describe_env(env)[:2]
        agent.check_spaces(observation_space, action_space, "env")
        normalize = None if normalizer is None else normalizer.normalize_obs
        policy = BatchPolicy(agent.policy, observation_space, action_space, deterministic, normalize)
        stack.enter_context(policy.borrowed(policy_seed, given, *getattr(given.unwrapped, "envs", [])[:1]))
        memory = Memory(agent.policy)
        if n_envs is None:
            n_envs = 1 if memory.is_sealed else min(choose_n_envs(declared_time_limit(given)), MAX_ENVS)
        pool = open_pool(source, env, agent, n_envs, env_seed, stack)
        if memory.is_sealed and pool.n_envs > 1 and not policy.takes_state:
            raise ValueError("The policy draws on an iterator, which cannot be copied for each env: pass a single env")
        player = Player(policy, memory, pool.n_envs)
        stack.enter_context(switching_modes_once(policy.network))
        runner = Runner(player, pool, keys)
        try:
            yield runner
        finally:
            player.forget()
        if agent.last_steps and find_normalizer(given) is None:
            agent.check_raw_units(runner.recorder.get(None).data)
        player.keep_logs()
