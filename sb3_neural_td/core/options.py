"""The critic's options: their ranges, and how those that were given become a full set."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from typing import Literal, cast, get_args, overload

from sb3_neural_td.defaults import LARGEST_ADAM_STEP, MINI_BATCH_NETWORK, GivenOptions, NetworkKind, Trait, Use, defaults_for

#: name: (type, lowest, highest)
_RANGES: dict[str, tuple[type, float, float]] = {
    "gamma": (Real, 0, 1),
    "seed": (Integral, 0, 2**64 - 1),
    "width": (Integral, 2, 2**16),
    "depth": (Integral, 1, 16),
    "radius": (Real, 1e-9, 1e9),
    "radius_growth": (Real, 0, 1e9),
    "step_size": (Real, 1e-12, 1e6),
    "td_lambda": (Real, 0, 1),
    "gae_lambda": (Real, 0, 1),
    "averaging": (Real, 0, 1),
    "tolerance": (Real, 0, 1),
    "max_updates": (Integral, 1, math.inf),
    "updates_per_step": (Real, 1e-3, 1e6),
    "window": (Integral, 1, 2**26),
    "batch_size": (Integral, 1, 2**26),
    "fourier_features": (Integral, 0, 4096),
    "temperature": (Real, 1e-30, 1e30),
}


@overload
def checked(name: Literal["seed"], value: object) -> int: ...  # type: ignore[overload-overlap]
@overload
def checked(name: str, value: object, allowed: tuple[type, float, float] | None = None) -> float: ...
def checked(name: str, value: object, allowed: tuple[type, float, float] | None = None) -> float:
    """Return ``value`` as a Python number, or raise if it is outside ``allowed`` (by default, the option's range)."""
    kind, low, high = allowed or _RANGES[name]
    number = cast(float, value)
    if kind is Integral and isinstance(value, float) and value.is_integer():  # as in 1e5
        number = int(value)
    if isinstance(value, bool) or not isinstance(number, kind) or not low <= number <= high:
        noun = "an integer" if kind is Integral else "a number"
        raise ValueError(f"{name} must be {noun} from {low:g} to {high:g}, got {value!r}")
    return int(number) if kind is Integral else float(number)


def count(name: str, value: object) -> int:
    """A positive whole number."""
    return int(checked(name, value, (Integral, 1, 2**31 - 1)))


@dataclass(frozen=True)
class Options:
    """A critic's options with every default filled in. docs/options.md describes each."""

    network: NetworkKind
    width: int
    depth: int
    radius: float
    radius_growth: float
    step_size: float
    td_lambda: float
    averaging: float
    tolerance: float
    #: None lets the limit follow the size of the data
    max_updates: int | None
    updates_per_step: float
    window: int
    #: None for the wide network, which takes one row at a time
    batch_size: int | None
    fourier_features: int

    def __post_init__(self) -> None:
        if self.width % 2:
            raise ValueError(f"width must be even, because neurons come in pairs, got {self.width}")

    def as_kwargs(self) -> GivenOptions:
        """Keyword options, in plain numbers and strings, that give these options again whatever the defaults are."""
        return cast(GivenOptions, asdict(self))


OPTION_NAMES = tuple(field.name for field in fields(Options))


def resolve(given: GivenOptions, traits: frozenset[Trait], use: Use = "values") -> Options:
    """Check the options that were given, and take the others from the table of defaults."""
    if use not in get_args(Use.__value__):
        raise ValueError(f"use must be one of {get_args(Use.__value__)}, got {use!r}")
    given = _checked(given)
    network = _choose_network(given, traits, use)
    options = _checked(defaults_for(network, traits, use))
    if "radius" in given:
        options["radius_growth"] = 0.0
    options.update(given)
    options["network"] = network
    return Options(**{name: options.get(name) for name in OPTION_NAMES})  # type: ignore[arg-type]


def _checked(options: Mapping[str, object]) -> GivenOptions:
    """The options that are not None, in Python's own numbers."""
    present = {name: value for name, value in options.items() if value is not None}
    numbers = {name: checked(name, value) for name, value in present.items() if name != "network"}
    return cast(GivenOptions, present | numbers)


def _choose_network(given: GivenOptions, traits: frozenset[Trait], use: Use) -> NetworkKind:
    needs_batches = "batch_size" in given or given.get("depth", 1) != 1
    network = given.get("network")
    if network is None:
        network = defaults_for(None, traits, use)["network"]
        if network == "wide" and needs_batches:
            network = MINI_BATCH_NETWORK
        elif network == "deep" and not needs_batches and (given.get("step_size") or 0) > LARGEST_ADAM_STEP:
            network = "wide"
    if network is None or network not in get_args(NetworkKind.__value__):
        raise ValueError(f"network must be one of {get_args(NetworkKind.__value__)}, got {network!r}")
    if network == "wide" and needs_batches:
        raise ValueError('network="wide" has one layer and takes one row at a time: give it no depth or batch_size')
    if network != "torch" and "images" in traits:
        raise ValueError(f'Images need network="torch", got {network!r}')
    return network
