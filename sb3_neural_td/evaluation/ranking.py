"""Rank several policies."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.evaluation import plots
from sb3_neural_td.evaluation.agent import Agent
from sb3_neural_td.evaluation.result import Evaluation, describe, progress
from sb3_neural_td.evaluation.single import check_source, choose_seed, evaluate
from sb3_neural_td.evaluation.statistics import difference_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Difference(NamedTuple):
    """One policy's value minus another's, and its 95% interval: None if either value has none."""

    value: float
    interval: tuple[float, float] | None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """:param results: Each policy's evaluation by name, in the order given"""

    results: dict[Any, Evaluation]

    def __getitem__(self, name: Any) -> Evaluation:
        if name not in self.results:
            raise KeyError(f"No policy is named {name!r}; the names are {list(self.results)}")
        return self.results[name]

    @property
    def ranking(self) -> list[Any]:
        """The names, from the highest value down."""
        return sorted(self.results, key=lambda name: -self[name].value)

    @property
    def best(self) -> Any:
        return self.ranking[0]

    def difference(self, first: Any, second: Any) -> Difference:
        """The interval holds for this one pair. It makes no allowance for picking the pair after seeing the values."""
        a, b = self[first], self[second]
        paired = a.returns is None or a is b
        interval = difference_interval(a.estimate, b.estimate, paired) if a.trusted and b.trusted else None
        return Difference(a.value - b.value, interval)

    def to_dict(self) -> dict[str, Any]:
        """The figures, best first, ready for JSON."""
        gaps = {name: None if name == self.best else self.difference(name, self.best)._asdict() for name in self.ranking}
        return {"ranking": [{"name": str(name), **self[name].to_dict(), "minus_best": gap} for name, gap in gaps.items()]}

    def __repr__(self) -> str:
        best, table = self[self.best], [("Policy", "Value", "Minus the best")]
        for name in self.ranking:
            gap = "" if name == self.best else describe(*self.difference(name, self.best))
            table.append((str(name), describe(self[name].value, self[name].interval), gap))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        steps = sum(result.n_steps for result in self.results.values())
        source = (
            f"{best.n_steps:,} logged steps; no time limit"
            if best.returns is None
            else f"{steps:,} steps in all; time limit included"
        )
        notes = [f"Note on {name}: {note}" for name in self.ranking for note in self[name].notes]
        return "\n".join([*lines, f"{best.conditions()}, {source}", *notes])

    def plot(self, ax: Any = None) -> "Figure":
        """The values with their intervals, best first."""
        ranked = [self[name] for name in self.ranking]
        return plots.ranking(list(map(str, self.ranking)), [r.value for r in ranked], [r.interval for r in ranked], ax)


def compare(
    policies: Mapping[Any, Any] | Iterable[Any],
    env: Any = None,
    *,
    data: Any = None,
    gamma: float | None = None,
    seed: int | None = None,
    vec_normalize: Any = None,
    n_jobs: int | None = None,
    progress_bar: bool | None = None,
    **options: Any,
) -> Comparison:
    """
    Evaluate each policy, and rank them. The result does not depend on ``n_jobs``.

    :param policies: A dict by name, or a list, in which a file is named by its path and anything else by its place
    :param env: As for ``evaluate``. Other processes need an id, or an env that can be pickled.
    :param gamma: By default the models', which must then agree
    :param vec_normalize: One for all the policies, or a list or dict with one for each
    :param n_jobs: Processes for joblib. Inside ``joblib.parallel_config`` its backend is used, Ray's for example.
    :param options: Other arguments of ``evaluate``; ``n_steps`` is for each policy
    """
    from joblib import Parallel, delayed

    check_source(env, data)
    agents = _make_agents(policies, vec_normalize)
    if gamma is None:
        if len(gammas := {agent.gamma for agent in agents.values() if agent.gamma is not None}) > 1:
            raise ValueError(f"The models have different discounts, {sorted(gammas)}: pass gamma")
        gamma = next(iter(gammas), None)
    options |= {"gamma": gamma, "data": None if data is None else read_logs(data), "progress_bar": False}
    seeds = np.random.default_rng(choose_seed(seed)).integers(2**31, size=len(agents)).tolist()
    jobs = (delayed(evaluate)(agent, env, seed=seed, **options) for agent, seed in zip(agents.values(), seeds, strict=True))
    results = []
    with progress(progress_bar, "Evaluating", len(agents), "policy") as bar:
        try:
            runs = Parallel(n_jobs, return_as="generator")
        except ValueError:  # Ray's backend, among others, returns only whole lists
            runs = Parallel(n_jobs)
        for result in runs(jobs):
            results.append(result)
            bar.update()
    return Comparison(dict(zip(agents, results, strict=True)))


def _make_agents(policies: Any, vec_normalize: Any) -> dict[Any, Agent]:
    """Load every file here, so that mistakes show at once and workers need no shared disk."""
    if isinstance(policies, str) or not isinstance(policies, Iterable):
        raise ValueError(f"policies must be a list or a dict, got {type(policies).__name__}")
    if not isinstance(policies, Mapping):
        listed = list(policies)
        policies = {os.fspath(item) if isinstance(item, str | os.PathLike) else i: item for i, item in enumerate(listed)}
        if len(policies) < len(listed):
            raise ValueError("policies lists the same file twice")
    if not policies:
        raise ValueError("policies is empty")
    if isinstance(vec_normalize, list | tuple) and len(vec_normalize) == len(policies):
        vec_normalize = dict(zip(policies, vec_normalize, strict=True))
    elif not isinstance(vec_normalize, list | tuple | Mapping):
        vec_normalize = dict.fromkeys(policies, vec_normalize)
    if not isinstance(vec_normalize, Mapping) or vec_normalize.keys() != policies.keys():
        raise ValueError(f"vec_normalize must be one for all the policies, or one for each of the {len(policies)}")
    return {name: Agent(policy, vec_normalize[name]) for name, policy in policies.items()}
