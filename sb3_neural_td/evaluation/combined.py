"""
The estimator for most logs: the policy's return in the model and its value by the critic, each checked on logged rows.

The model's episodes show where the policy goes, and so how much weight w each logged row should have. With a critic's V,

    the critic's bias is Σ w (r + γ V(s') - Q(s, a)), and
    the model's bias is  Σ w (r + γ V(s') - the same with the model's r and s'),

where the model's come from a member that has not seen the row. The two values are averaged by how small these are.
"""

from typing import NamedTuple

import numpy as np

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.encoding.arrays import Tree, n_rows, take
from sb3_neural_td.evaluation import reasons
from sb3_neural_td.evaluation.dynamics import N_MEMBERS
from sb3_neural_td.evaluation.estimator import VALUE, Findings, Settings
from sb3_neural_td.evaluation.fitting import MIN_UPDATES, fit_critic, possible_values
from sb3_neural_td.evaluation.logged import Logged, some_starts
from sb3_neural_td.evaluation.rollouts import N_EPISODES, NEGLIGIBLE, Rollouts, roll_out, steps_needed
from sb3_neural_td.evaluation.survey import World
from sb3_neural_td.evaluation.weights import action_ratios

#: Each member runs from more starts than ``N_EPISODES`` if that takes no more than so many steps
START_STEPS = 50_000
#: Draws of a random policy's action, for V
N_DRAWS = 4
#: The interval is withheld if a smaller share of the policy's steps have a logged row nearby
MIN_COVERAGE = 0.98
#: The critic's error is taken to be so many times what the logged rows show of it
CRITIC_DOUBT = 2.0
#: Gaps between the two values, in their joint errors: the interval widens beyond the first, and is lost beyond the second
USUAL_GAP = 1.0
LARGEST_GAP = 4.0
#: A gap below this share of the values' range never withholds it
SMALL_GAP = 0.05


class Opinion(NamedTuple):
    """
    :param terms: Each logged row's part in its bias
    :param risk: Its expected squared error, as far as the logs show
    """

    value: float
    terms: np.ndarray
    risk: float


class Verdict(NamedTuple):
    """:param allowance: For the bias that may be left"""

    value: float
    terms: np.ndarray
    allowance: float
    doubts: list[str]
    opinions: dict[str, float]


def model_and_critic(logged: Logged, world: World, actor: BatchPolicy, settings: Settings) -> Findings:
    starts, rollouts = _run_model(logged, world, actor, settings)
    returns = rollouts.total(rollouts.rewards, settings.gamma, settings.horizon)
    by_model = float(returns.mean())
    variance = _model_variance(returns)
    matches = world.neighbours.match(rollouts.visits)
    n_steps = rollouts.total(rollouts.alive, settings.gamma, settings.horizon).mean()
    if logged.survey.has_hidden_state:  # the model reads the history, and a critic cannot
        verdict = Verdict(by_model, np.zeros(len(logged.data)), 0.0, [], {"model": by_model})
    else:
        ratios = action_ratios(logged.data, actor, logged.is_random)
        critic, has_diverged = fit_critic(logged.data, ratios, actor, settings, most_updates=MIN_UPDATES)
        judge = _Judge(logged, world, actor, critic, n_steps * matches.shares)
        model = judge.of_model(by_model, variance, settings.seed)
        verdict = _weigh(model, judge.of_critic(starts, rollouts, settings), has_diverged, judge.value_range)
        verdict = verdict._replace(allowance=verdict.allowance + (1 - matches.coverage) * judge.value_range)
    start_values = np.bincount(rollouts.starts, returns.mean(0)) / np.bincount(rollouts.starts)
    estimate = logged.estimate(verdict.value, start_values, verdict.terms, variance, verdict.allowance)
    doubts = reasons.poor_coverage(matches.coverage, MIN_COVERAGE) + reasons.far_steps(matches.far_share * n_steps)
    doubts += verdict.doubts
    return Findings({VALUE: estimate}, tuple(doubts[:1]), coverage=matches.coverage, opinions=verdict.opinions)


def _run_model(logged: Logged, world: World, actor: BatchPolicy, settings: Settings) -> tuple[Tree, Rollouts]:
    """As many of the starts as are affordable, and the episodes from them."""
    n_steps = steps_needed(settings.gamma, settings.horizon)
    usual_length = min(n_steps, len(logged.data) / max(logged.data.terminated.sum(), 1))
    most_starts = max(N_EPISODES, int(START_STEPS / usual_length))
    starts = take(logged.survey.starts, some_starts(n_rows(logged.survey.starts), most_starts))
    rollouts = roll_out(world.model, actor, starts, settings.gamma ** np.arange(n_steps), settings.seed)
    if settings.gamma == 1 and settings.horizon is None and rollouts.last_alive.mean() > NEGLIGIBLE:
        raise ValueError(reasons.NEVER_ENDS)
    return starts, rollouts


def _weigh(model: Opinion, critic: Opinion, has_diverged: bool, value_range: float) -> Verdict:
    """A gap that neither risk explains is put down to the critic, which can fit every logged row and still be far off."""
    gap = abs(model.value - critic.value)
    joint_error = (model.risk + critic.risk) ** 0.5
    share = 0.0 if has_diverged else model.risk / max(joint_error**2, gap**2, 1e-300)
    doubts = []
    if has_diverged:
        doubts.append(reasons.DIVERGED)
    elif gap > max(LARGEST_GAP * joint_error, SMALL_GAP * value_range):
        doubts.append(reasons.disagreement(model.value, critic.value))
    return Verdict(
        value=model.value + share * (critic.value - model.value),
        terms=(1 - share) * model.terms + share * critic.terms,
        allowance=max(gap - USUAL_GAP * joint_error, 0) + (1 - share) * abs(model.terms.sum()),
        doubts=doubts,
        opinions={"model": model.value, "critic": critic.value},
    )


def _model_variance(returns: np.ndarray) -> float:
    """
    The jackknife's, since each member lacks one share of the logs, and the luck of the model's own episodes.

    :param returns: (members, episodes)
    """
    luck = (returns - returns.mean(0)).var(1).mean() * N_MEMBERS / (N_MEMBERS - 1) / returns.shape[1]
    between = max(returns.mean(1).var(ddof=1) - luck, 0)
    return float((N_MEMBERS - 1) ** 2 / N_MEMBERS * between + luck / N_MEMBERS)


class _Judge:
    """
    Measures errors by the critic, on the logged rows that are near the policy's way.

    :param weights: For each row that the model knows, how often the policy comes by it
    """

    def __init__(self, logged: Logged, world: World, actor: BatchPolicy, critic: NeuralTDCritic, weights: np.ndarray) -> None:
        data = logged.data
        self.model = world.model
        self.actor = actor
        self.critic = critic
        self.n_draws = N_DRAWS if logged.is_random else 1
        self.data = data
        self.groups = logged.groups()
        self.known = np.flatnonzero(weights)
        self.rows = world.rows[self.known]
        self.weights = weights[self.known]
        self.q = critic.predict(take(data.observations, self.rows), data.actions[self.rows])
        self.value_range = float(np.ptp(np.r_[self.q, 0]))
        onward = critic.gamma * ~data.terminated[self.rows] * self._v(take(data.next_observations, self.rows))
        self.targets = data.rewards[self.rows] + onward

    def _v(self, observations: Tree) -> np.ndarray:
        return self.actor.expectation(self.critic.predict, Situations(observations), self.n_draws)

    def _weighted(self, errors: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows, self.weights * errors, len(self.data))

    def _squared_bias(self, terms: np.ndarray) -> float:
        """The square of the terms' sum, and its variance between episodes."""
        return float(terms.sum() ** 2 + np.sum(np.bincount(self.groups, terms - terms.mean()) ** 2))

    def of_model(self, value: float, variance: float, seed: int) -> Opinion:
        step = self.model.replay(self.known, np.random.default_rng(seed))
        onward = self.critic.gamma * (1 - step.ends) * self._v(self.model.observations.decode(step.states))
        terms = self._weighted(self.targets - step.mean_rewards - onward)
        return Opinion(value, terms, variance + self._squared_bias(terms))

    def of_critic(self, starts: Tree, rollouts: Rollouts, settings: Settings) -> Opinion:
        terms = self._weighted(self.targets - self.q)
        value = self._start_value(starts, rollouts, settings) + terms.sum()
        possible = np.clip(value, *possible_values(self.data, settings.gamma))
        return Opinion(float(possible), terms, CRITIC_DOUBT**2 * self._squared_bias(terms))

    def _start_value(self, starts: Tree, rollouts: Rollouts, settings: Settings) -> float:
        """
        The critic's value of the starts, less that of where the model's episodes stand at the horizon.

        Where the critic has a smaller discount than the value, the difference is made up at every step.
        """
        value = self._v(take(starts, rollouts.starts)).mean()
        if settings.horizon is not None:
            last_values = rollouts.last_alive * self._v(self.model.observations.decode(rollouts.last_states))
            value -= settings.gamma**settings.horizon * last_values.mean()
        if self.critic.gamma == settings.gamma:
            return float(value)
        visited = self._v(self.model.observations.decode(rollouts.visits))
        return float(self.critic.gamma * value + (1 - self.critic.gamma) * self.weights.sum() * visited.mean())
