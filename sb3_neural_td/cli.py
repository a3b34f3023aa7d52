"""The ``sb3-neural-td`` command."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym

from sb3_neural_td.encoding.spaces import is_image
from sb3_neural_td.evaluation import Comparison, Evaluation, compare, evaluate
from sb3_neural_td.extras import naming_extras

PROGRAM = "sb3-neural-td"
WARNING = "SB3's zip and pickle files can run code when they are loaded: use only files that you trust."
#: Arguments that go to ``evaluate`` and ``compare`` under the same name
SHARED = ("env", "data", "gamma", "n_steps", "deterministic", "seed", "exploration", "vec_normalize", "progress_bar")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def make_parser() -> argparse.ArgumentParser:
    shared = _Parser(add_help=False)
    source = shared.add_mutually_exclusive_group(required=True)
    source.add_argument("--env", metavar="ID", help="a Gymnasium id; MODULE:ID imports the module that registers it")
    source.add_argument(
        "--data", metavar="FILE", help="a replay buffer, an .npz of transitions, or a local Minari dataset's id"
    )
    shared.add_argument("--gamma", type=float, help="the discount (default: the model's)")
    shared.add_argument(
        "--n-steps", type=float, default=50_000, metavar="N", help="about how many steps to run in --env (default: 50000)"
    )
    shared.add_argument("--deterministic", action="store_true", help="take the most likely actions")
    shared.add_argument(
        "--exploration", type=float, default=0.0, metavar="P", help="chance of a random action in half of the steps"
    )
    shared.add_argument("--seed", type=int)
    shared.add_argument("--json", action="store_true", help="print JSON in place of the summary")
    shared.add_argument("--plots", type=Path, metavar="FOLDER", help="write PNG files here")
    shared.add_argument("--quiet", dest="progress_bar", action="store_false", default=None, help="show no progress")

    parser = _Parser(prog=PROGRAM, description="Evaluate saved Stable-Baselines3 models.", epilog=WARNING)
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("evaluate", parents=[shared], help="a model's value, with a 95%% interval", epilog=WARNING)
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
    many.add_argument("--n-jobs", type=int, metavar="N", help="processes; -1 for one on each core")
    return parser


def _run(args: argparse.Namespace) -> Evaluation | Comparison:
    options = {name: getattr(args, name) for name in SHARED}
    if args.command == "evaluate":
        return evaluate(args.model, **options)
    if args.vec_normalize and len(args.vec_normalize) == 1:
        options["vec_normalize"] = args.vec_normalize[0]
    return compare(args.models, n_jobs=args.n_jobs, **options)


def _write_plots(result: Evaluation | Comparison, args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    plots: dict[str, Any]
    if isinstance(result, Comparison):
        plots = {"ranking": result.plot}
    else:
        plots = {"convergence": result.plot_convergence}
        if result.held_out is not None:
            plots["returns"] = result.plot_returns
        if gym.spaces.flatdim(space := result.actor.observation_space) > 1 and not is_image(space):
            plots["values"] = lambda ax: result.plot_values(args.inputs, args.grid, ax=ax)
    for name, draw in plots.items():
        draw(Figure(layout="constrained").subplots()).savefig(args.plots / f"{name}.png", dpi=150)


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, or 1 after one line about the mistake. A wrong command line exits with 2."""
    args = make_parser().parse_args(argv)
    if args.env and ":" in args.env:  # as ``python -m`` would, look for the env's module in the current folder too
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
