"""The ``sb3-neural-td`` command."""

import argparse
import ast
import contextlib
import functools
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_neural_td.encoding.spaces import is_image
from sb3_neural_td.evaluation import Comparison, Evaluation, compare, evaluate
from sb3_neural_td.extras import naming_extras

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PROGRAM = "sb3-neural-td"
WARNING = "SB3's zip and pickle files can run code when they are loaded: use only files that you trust."
#: Arguments that go to ``evaluate`` and ``compare`` under the same name
SHARED = (
    *("data", "horizon", "gamma", "n_steps", "n_episodes", "precision", "metrics", "n_envs", "use_critic"),
    *("deterministic", "seed", "exploration", "vec_normalize", "progress_bar"),
)
FOR_COMPARE = ("by", "lowest_first", "drop_losers", "n_jobs")
#: The copies inside a ``VecEnv`` wrapper, unless --n-envs is given
N_STACKED = 8

type Wrapper = Callable[..., object]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _shared_arguments() -> _Parser:
    shared = _Parser(add_help=False)
    source = shared.add_mutually_exclusive_group(required=True)
    source.add_argument("--env", metavar="ID", help="a Gymnasium id; MODULE:ID imports the module that registers it")
    source.add_argument(
        "--data", metavar="FILE", help="a replay buffer, a table (CSV, Parquet, HDF5, .npz), or a Minari dataset's id"
    )
    add = shared.add_argument
    add("--env-kwargs", nargs="+", default=[], metavar="NAME=VALUE", help="for gymnasium.make; RL Zoo's NAME:VALUE works too")
    add(
        "--wrapper",
        nargs="+",
        action="append",
        default=[],
        metavar=("MODULE.CLASS", "NAME=VALUE"),
        help="a Gymnasium or VecEnv wrapper and its arguments; repeat it for more, the innermost first",
    )
    add("--n-episodes", type=float, metavar="N", help="how many episodes to run")
    add("--n-steps", type=float, metavar="N", help="about how many steps to run (default: 50000)")
    add("--precision", type=float, metavar="WIDTH", help="run until the episode return's interval has this half-width")
    add("--metrics", nargs="+", default=[], metavar="KEY", help="keys of info to sum over each episode")
    add("--n-envs", type=int, metavar="N", help="the most copies of the env to run side by side")
    add("--use-critic", action=argparse.BooleanOptionalAction, help="whether the critic narrows the intervals")
    add("--horizon", type=int, metavar="N", help="with --data, the time limit in steps (default: none)")
    add("--gamma", type=float, help="the discount (default: the model's)")
    add("--deterministic", action="store_true", help="take the most likely actions")
    add("--exploration", type=float, default=0.0, metavar="P", help="chance of a random action in half of the steps")
    add("--seed", type=int)
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--plots", type=Path, metavar="FOLDER", help="write PNG files here")
    add("--quiet", dest="progress_bar", action="store_false", default=None, help="show no progress")
    add("--no-vec-normalize", action="store_true", help="the model reads raw observations, whatever its zip suggests")
    return shared


def make_parser() -> argparse.ArgumentParser:
    shared = _shared_arguments()
    parser = _Parser(prog=PROGRAM, description="Evaluate saved Stable-Baselines3 models.", epilog=WARNING)
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("evaluate", parents=[shared], help="a model's figures, with 95%% intervals", epilog=WARNING)
    one.add_argument("model", metavar="MODEL.zip")
    one.add_argument("--vec-normalize", metavar="FILE", help="the VecNormalize statistics of training")
    one.add_argument("--save-critic", type=Path, metavar="FILE", help="write the Q critic, for NeuralTDCritic.load")
    one.add_argument("--inputs", type=int, nargs=2, default=(0, 1), metavar=("I", "J"), help="the axes of the value map")
    one.add_argument("--grid", type=int, nargs=2, metavar=("ROWS", "COLUMNS"), help="the shape of a grid world's value map")
    many = commands.add_parser(
        "compare", parents=[shared], help="rank models, with intervals on their differences", epilog=WARNING
    )
    many.add_argument("models", nargs="+", metavar="MODEL.zip")
    many.add_argument(
        "--vec-normalize", nargs="+", metavar="FILE", help="the statistics: one file for all models, or one each"
    )
    many.add_argument("--by", metavar="FIGURE", help="episode_return, episode_length, value, is_success or one of --metrics")
    many.add_argument("--lowest-first", action="store_true", help="count a lower figure as better, as for a cost")
    many.add_argument("--drop-losers", action="store_true", help="give the steps of clear losers to the other models")
    many.add_argument("--n-jobs", type=int, metavar="N", help="processes; -1 for one on each core")
    return parser


def _keywords(pairs: Sequence[str]) -> dict[str, object]:
    """A value is a Python literal, true, false or null, or else plain text. It is never run."""
    keywords = {}
    for pair in pairs:
        name = pair.partition("=")[0].partition(":")[0]
        if not name.isidentifier() or name == pair:
            raise ValueError(f"Expected NAME=VALUE, got {pair!r}")
        text = pair[len(name) + 1 :]
        try:
            keywords[name] = ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
        except ValueError, SyntaxError:
            keywords[name] = text
    return keywords


def _import(path: str) -> Wrapper:
    module, _, name = path.replace(":", ".").rpartition(".")
    found = getattr(importlib.import_module(module), name, None) if module else None
    if not callable(found):
        raise ValueError(f"--wrapper needs the full name of a class, such as gymnasium.wrappers.TimeLimit, got {path!r}")
    return found


@dataclass(frozen=True)
class _EnvMaker:
    """The env of a command line. It holds only text, so that other processes can import what it names."""

    env_id: str
    env_kwargs: Sequence[str]
    wrappers: Sequence[Sequence[str]]
    n_envs: int | None

    def __call__(self) -> gym.Env | VecEnv:
        inner: list[Wrapper] = []
        outer: list[Wrapper] = []
        for path, *pairs in self.wrappers:
            wrapper = _import(path)
            is_vector = isinstance(wrapper, type) and issubclass(wrapper, VecEnvWrapper)
            if outer and not is_vector:
                raise ValueError(f"--wrapper {path} wraps one env, so it must come before the VecEnv wrappers")
            (outer if is_vector else inner).append(functools.partial(wrapper, **_keywords(pairs)))
        try:
            if not outer:
                return self._make_one(inner)
            return _wrap(DummyVecEnv([lambda: self._make_one(inner)] * (self.n_envs or N_STACKED)), outer)
        except gym.error.UnregisteredEnv as error:
            hint = "" if ":" in self.env_id else " For an env of your own, pass --env MODULE:ID."
            raise ValueError(f"{error}{hint}") from error
        except (TypeError, AssertionError) as error:
            raise ValueError(f"The env cannot be made with these --env-kwargs and wrappers: {error}") from error

    def _make_one(self, wrappers: Sequence[Wrapper]) -> gym.Env:
        arguments: dict[str, Any] = _keywords(self.env_kwargs)
        return _wrap(gym.make(self.env_id, **arguments), wrappers)


def _wrap(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _run(args: argparse.Namespace) -> Evaluation | Comparison:
    options = {name: getattr(args, name) for name in SHARED}
    if args.env is not None:
        options["env"] = _EnvMaker(args.env, args.env_kwargs, args.wrapper, args.n_envs)
    elif args.env_kwargs or args.wrapper:
        raise ValueError("--env-kwargs and --wrapper go with --env")
    if args.command == "compare" and args.vec_normalize and len(args.vec_normalize) == 1:
        options["vec_normalize"] = args.vec_normalize[0]
    if args.no_vec_normalize:
        if args.vec_normalize:
            raise ValueError("Give either --vec-normalize or --no-vec-normalize")
        options["vec_normalize"] = False
    if args.command == "evaluate":
        return evaluate(args.model, **options)
    options |= {name: getattr(args, name) for name in FOR_COMPARE}
    return compare(args.models, **options)


def _write_plots(result: Evaluation | Comparison, args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    for name, draw in _plots(result, args).items():
        draw(Figure(layout="constrained").subplots()).savefig(args.plots / f"{name}.png", dpi=150)


def _plots(result: Evaluation | Comparison, args: argparse.Namespace) -> dict[str, Callable[["Axes"], "Figure"]]:
    if isinstance(result, Comparison):
        return {"ranking": result.plot}
    plots: dict[str, Callable[[Axes], Figure]] = {"convergence": result.plot_convergence}
    if (result.n_episodes or 0) > 1:
        plots["returns"] = result.plot_returns
    space = result.actor.observation_space
    if gym.spaces.flatdim(space) > 1 and not is_image(space):
        plots["values"] = lambda ax: result.plot_values(args.inputs, args.grid, ax=ax)
    return plots


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, or 1 after one line about the mistake. A wrong command line exits with 2."""
    args = make_parser().parse_args(argv)
    if ":" in (args.env or "") or args.wrapper:  # as ``python -m`` would, look for their modules in the current folder too
        sys.path.append(str(Path.cwd()))
    try:
        if getattr(args, "save_critic", None) and args.save_critic.is_dir():
            raise ValueError(f"--save-critic needs a file name, and {args.save_critic} is a folder")
        if args.plots:  # before the long part
            args.plots.mkdir(parents=True, exist_ok=True)
            with naming_extras():
                import matplotlib  # noqa: F401
        with contextlib.redirect_stdout(sys.stderr):  # what an env prints must not spoil the JSON
            result = _run(args)
        print(json.dumps(result.to_dict(), indent=2) if args.json else result)
        if isinstance(result, Evaluation) and args.save_critic:
            result.critic.save(args.save_critic)
        if args.plots:
            _write_plots(result, args)
    except (ValueError, OSError, ImportError, gym.error.Error) as error:
        print(f"{PROGRAM}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
