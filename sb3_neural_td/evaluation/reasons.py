"""Why logs give no interval, or no value at all."""

#: The interval is withheld below this number of effective episodes
MIN_EPISODES = 10
#: Or if an episode has more steps than this, on average, that are like nothing in the logs
MOST_FAR_STEPS = 0.02

_SO = "so the value is an extrapolation and has no interval."
DIVERGED = f"The critic diverged on these logs and had to be restrained, {_SO}"
NEVER_ENDS = "With a gamma of 1 or very near it, episodes must end, and by these logs they do not: pass horizon="


def poor_coverage(coverage: float, least: float) -> list[str]:
    return [f"The logs cover only {int(100 * coverage)}% of what the policy does, {_SO}"] if coverage < least else []


def few_episodes(n_effective: float) -> list[str]:
    if n_effective >= MIN_EPISODES:
        return []
    return [f"For this policy the logs are worth only about {n_effective:.1f} episodes, {_SO}"]


def far_steps(n_steps: float) -> list[str]:
    """One such step can change all that follows, however small a share of the episode it is."""
    if n_steps <= MOST_FAR_STEPS:
        return []
    return [f"An episode of this policy has about {n_steps:.2g} steps that are like nothing in the logs, {_SO}"]


def avoided_actions(chance: float) -> str:
    return (
        f"In {min(100 * chance, 100):.2g}% of its episodes the policy takes an action that the logger kept clear of in that "
        f"state. What follows may be worse than anything in the logs, {_SO}"
    )


def hidden_state(share: float) -> str:
    return (
        f"The observation is not the whole state: earlier steps explain {share:.0%} of the variance of what comes next, "
        "which it does not. The value has no interval. Add what is missing to the observation, or stack frames."
    )


def disagreement(by_model: float, by_critic: float) -> str:
    return f"The model gives {by_model:.4g} and the critic {by_critic:.4g}, further apart than their errors allow, {_SO}"
