"""The documented code runs as written, and the public names are documented."""

import inspect
import math
import re
import runpy
import statistics
import sys
from functools import cached_property
from pathlib import Path
from types import FunctionType

import pytest

import sb3_neural_td
from sb3_neural_td import contrib, evaluation, paper

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert "sb3_neural_td" in "".join(blocks(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


PUBLIC = {name: getattr(module, name) for module in (sb3_neural_td, contrib, evaluation, paper) for name in module.__all__}


def own_members(cls):
    """The public methods and properties that this package defines for a class, in the class or in a base."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("sb3_neural_td")]
    kinds = FunctionType | classmethod | staticmethod | property | cached_property
    return {name for base in bases for name, member in vars(base).items() if isinstance(member, kinds) and name[0] != "_"}


def test_every_public_name_has_a_docstring():
    # Dataclasses and named tuples make up a docstring from their signature.
    missing = [name for name, value in PUBLIC.items() if not value.__doc__ or value.__doc__.startswith(f"{name}(")]
    for name, value in PUBLIC.items():
        if inspect.isclass(value):
            missing += [f"{name}.{member}" for member in own_members(value) if not inspect.getdoc(getattr(value, member))]
    assert not missing, ", ".join(missing)


def test_every_public_signature_can_be_read():
    for cls in filter(inspect.isclass, PUBLIC.values()):
        members = (getattr(cls, name) for name in own_members(cls))
        assert all(isinstance(inspect.signature(member), inspect.Signature) for member in (cls, *filter(callable, members)))


def test_every_public_name_is_in_the_api_reference():
    reference = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "api").glob("*.rst"))
    listed = re.findall(r"^\.\. auto\w+:: (?:\w+\.)*(\w+)", reference, re.MULTILINE)
    assert PUBLIC.keys() <= {*listed, *paper.__all__}  # the paper's page lists all of its module


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run_example(name, arguments=""):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_demo(run, tmp_path):
    results = re.findall(r"steps: (\S+) \[(\S+), (\S+)\]", run("demo.py", "--seconds 0.2"))
    assert len(results) == 4 and all(float(low) <= float(value) <= float(high) < 0 for value, low, high in results)
    assert (tmp_path / "out" / "demo.png").stat().st_size > 1000


def test_swap_critic(run):
    upright, hanging = map(float, re.search(r"\[ *(\S+) +(\S+)\]", run("swap_critic.py", "--steps 4000")).groups())
    assert -1630 < min(upright, hanging) <= max(upright, hanging) < 0  # the range of Pendulum's values


@pytest.mark.learning
def test_fit_q(run):
    rows = re.findall(r"(?:left|right) +(\S+) +(\S+)", run("fit_q.py"))
    predicted, observed = ([float(value) for value in column] for column in zip(*rows, strict=True))
    assert len(rows) == 6 and max(observed) - min(observed) > 1.5
    assert math.dist(predicted, observed) / 6**0.5 < 0.6 * statistics.pstdev(observed)  # no constant comes below 1


def test_own_loop_improves_its_actor(run):
    assert float(run("own_loop.py", "--total-timesteps 8192").split()[-1]) > 120


def test_rl_zoo(run, tmp_path, monkeypatch):
    import rl_zoo3

    from sb3_neural_td import PPO

    for name, algorithm in rl_zoo3.ALGOS.items():  # to be put back afterwards
        monkeypatch.setitem(rl_zoo3.ALGOS, name, algorithm)
    run("rl_zoo.py", "--algo ppo --env CartPole-v1 -n 512 --eval-freq -1 --seed 0")
    assert PPO.load(tmp_path / "logs/ppo/CartPole-v1_1/CartPole-v1.zip").critic.predict([0, 0, 0, 0]) > 5
    run("rl_zoo.py", "train --algo ppo --env CartPole-v1 -n 256 --eval-freq -1 -i logs/ppo/CartPole-v1_1/CartPole-v1.zip")
    first, resumed = (PPO.load(tmp_path / f"logs/ppo/CartPole-v1_{i}/CartPole-v1.zip").critic for i in (1, 2))
    assert resumed.n_updates > first.n_updates
    run("rl_zoo.py", "--algo dqn --env CartPole-v1 -n 50 --eval-freq -1")
    assert "Mean reward" in run("rl_zoo.py", "enjoy --algo dqn --env CartPole-v1 -f logs -n 520 --no-render")


@pytest.mark.learning
@pytest.mark.parametrize(("name", "steps", "good"), [("cleanrl_dqn.py", 3500, 150), ("cleanrl_sac.py", 3000, -400)])
def test_the_off_policy_examples_learn(run, name, steps, good):
    assert max(map(float, re.findall(r"return (\S+)", run(name, f"--total-timesteps {steps}"))[-4:])) > good
