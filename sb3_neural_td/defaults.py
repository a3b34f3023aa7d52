"""Every tuned default of the critic, in one table. docs/options.md describes each option."""

from dataclasses import dataclass
from typing import Literal, TypedDict

#: "wide" is the paper's layer on the per-sample kernel, and "deep" is a compiled network of normalised layers.
#: "torch" trains by autograd, which images and GPUs need.
type NetworkKind = Literal["wide", "deep", "torch"]
#: What the critic serves. "values" is a critic on its own or under PPO, and "td3" includes DDPG.
type Use = Literal["values", "a2c", "dqn", "sac", "td3"]
#: What an observation holds: few or many real numbers, only categories, or images
type Trait = Literal["few numbers", "many numbers", "finite", "images"]

OFF_POLICY: tuple[Use, ...] = ("dqn", "sac", "td3")
#: An observation has "few numbers" up to the first count, and "many numbers" above the second
FEW_NUMBERS = 8
MANY_NUMBERS = 64


class GivenOptions(TypedDict, total=False):
    """The keyword options of ``NeuralTDCritic``. One that is missing or None is taken from ``DEFAULTS``."""

    network: NetworkKind | None
    width: int | None
    depth: int | None
    radius: float | None
    radius_growth: float | None
    step_size: float | None
    td_lambda: float | None
    averaging: float | None
    tolerance: float | None
    max_updates: int | None
    updates_per_step: float | None
    window: int | None
    batch_size: int | None
    fourier_features: int | None


@dataclass(frozen=True)
class Rule:
    """Defaults for the critics that meet every condition given."""

    options: GivenOptions
    network: NetworkKind | None = None
    trait: Trait | None = None
    uses: tuple[Use, ...] = ()

    def applies(self, network: NetworkKind | None, traits: frozenset[Trait], use: Use) -> bool:
        if self.network is not None and self.network != network:
            return False
        if self.trait is not None and self.trait not in traits:
            return False
        return not self.uses or use in self.uses


#: A later rule overrides an earlier one. The rules that name no network as a condition also choose the network.
DEFAULTS: tuple[Rule, ...] = (
    Rule({"network": "wide", "width": 256, "depth": 1, "fourier_features": 0, "batch_size": None}),
    Rule({"radius": 400, "radius_growth": 0, "step_size": 1, "td_lambda": 0.9, "averaging": 0.25}),
    Rule({"tolerance": 0.01, "max_updates": None, "updates_per_step": 50, "window": 4096}),
    Rule({"radius_growth": 1.25}, network="wide"),
    # The data is dense enough to resolve sharp features.
    Rule({"step_size": 2, "fourier_features": 16}, trait="few numbers"),
    # An update costs more, and repeating a row mostly fits its noise.
    Rule({"width": 128, "updates_per_step": 10}, trait="many numbers"),
    # The network can hold any table, and on a table the TD(0) solution has the least variance.
    Rule({"td_lambda": 0, "radius_growth": 0}, trait="finite"),
    Rule({"radius": 100, "step_size": 1e-3, "batch_size": 256, "updates_per_step": 10}, network="torch"),
    Rule(
        {"width": 128, "depth": 2, "radius": 15, "step_size": 1e-3, "batch_size": 128, "updates_per_step": 10}, network="deep"
    ),
    Rule({"network": "deep"}, uses=OFF_POLICY),
    # A table needs no features, and the wide network skips the zeros of its one-hot codes.
    Rule({"network": "wide"}, trait="finite"),
    Rule({"network": "torch", "width": 128, "batch_size": 64, "updates_per_step": 2}, trait="images"),
    # A2C's own step is cheap, so the critic's cost counts for more.
    Rule({"width": 64}, trait="images", uses=("a2c",)),
    Rule({"updates_per_step": 128}, uses=("dqn",)),
    Rule({"updates_per_step": 256}, uses=("sac", "td3")),
    # A greedy policy would seek out the noise of longer steps.
    Rule({"step_size": 0.5}, network="wide", uses=("dqn", "td3")),
    Rule({"updates_per_step": 64}, network="torch", uses=OFF_POLICY),
    Rule({"updates_per_step": 8}, trait="images", uses=OFF_POLICY),
)

#: The network that ``depth`` above 1 or a ``batch_size`` selects, where the table would choose the wide one
MINI_BATCH_NETWORK: NetworkKind = "deep"
#: A ``step_size`` above this is far too long for Adam, so it is meant for the wide network and selects that
LARGEST_ADAM_STEP = 0.05
#: DQN's critics. A second one allows double Q-learning, at twice the cost.
DQN_CRITICS: dict[NetworkKind, int] = {"wide": 2, "deep": 2, "torch": 1}
#: With many envs, one of SB3's gradient steps pays for so many env steps of the critic's work
STEPS_PER_GRADIENT_STEP: dict[Use, int] = {"dqn": 8, "sac": 16}


@dataclass(frozen=True)
class ReplayDefaults:
    """How critics learn from a replay buffer. Lengths of time are in env steps."""

    #: A compiled network backs up the rows for so many steps at a time
    block_steps: int = 8
    #: Beyond what SB3's gradient steps pay for, up to so many envs share one step's work
    most_envs_sharing: int = 16
    #: This share of the rows is drawn from the newest part of the buffer, which holds at least so many
    recent_share: float = 0.5
    recent_part: float = 1 / 8
    fewest_recent: int = 1000
    #: Traces are this long if all the episodes that ended in the latest steps terminated, and 1 if none did
    longest_trace: int = 3
    trace_memory: int = 10_000
    #: The average of the weights spans ``averaging`` times this share of the work so far, within these limits.
    #: It is short at first so that values travel fast, and longer later so that they are less noisy.
    memory_share: float = 0.02
    memory_limits: tuple[int, int] = (30, 400)
    #: In shares of the targets' variance: a harmless error at new rows, and a harmless excess over that at old rows.
    #: Once both are passed, work falls with their cube, down to the last share.
    harmless_noise: float = 0.125
    harmless_excess: float = 0.02
    least_work: float = 1 / 32
    #: While all rewards are equal, novelty earns this share of one, or this much if they are 0
    novelty_bonus: float = 1e-3
    #: The scales are checked at this interval. Statistics that slide then move this share of the way to those of so many rows.
    check_every: int = 500
    slide: float = 0.3
    slide_rows: int = 1024
    #: After a resume without the buffer, work is at its usual pace once the buffer holds so many rows at most
    refill: int = 20_000


@dataclass(frozen=True)
class ActorDefaults:
    """The actor of SAC, TD3 and DDPG, where the script is silent."""

    layers: tuple[int, ...] = (128, 128)
    batch_size: int = 128
    learning_rate: float = 5e-4
    #: Env steps for each of the actor's steps
    delay: int = 2
    #: Its steps are taken so many at a time, while its weights are in the processor's cache
    steps_together: int = 4
    entropy_per_action: float = -0.5
    #: Inputs of a deterministic actor's tanh beyond this one, which gives 0.987, are pulled back.
    #: The pull's weight is in units of the values' spread.
    saturated: float = 2.5
    pull: float = 0.01


REPLAY = ReplayDefaults()
ACTOR = ActorDefaults()


def traits_of(n_numbers: int, has_images: bool) -> frozenset[Trait]:
    """:param n_numbers: The real numbers in an observation, outside of images"""
    found: dict[Trait, bool] = {
        "few numbers": 0 < n_numbers <= FEW_NUMBERS,
        "many numbers": n_numbers > MANY_NUMBERS,
        "finite": n_numbers == 0 and not has_images,
        "images": has_images,
    }
    return frozenset(trait for trait, holds in found.items() if holds)


def defaults_for(network: NetworkKind | None, traits: frozenset[Trait], use: Use) -> GivenOptions:
    """What the table says for a network. With None, only the rules that hold for every network are read."""
    options: GivenOptions = {}
    for rule in DEFAULTS:
        if rule.applies(network, traits, use):
            options.update(rule.options)
    return options
