"""
Settings for all the tests, and a check on the tests themselves.

``pytest --sabotage=learning`` switches learning off and runs the tests marked ``learning``. It passes only if each of them
fails. The same goes for ``averaging`` and ``projection``.
"""

import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch as th

from sb3_neural_td.core.learner import Learner
from sb3_neural_td.core.minibatch import TorchNetwork
from sb3_neural_td.core.network import Network, WideNetwork

th.set_num_threads(1)


def without_learning(patch):
    def only_count(learner, problem, order, span):
        learner.work.add_(len(order))
        return 0.0

    patch.setattr(Learner, "learn", only_count)


def without_averaging(patch):
    """The critic is told so by its option. The paper's algorithms give their networks rates of their own."""
    build, run, step = Learner.__init__, WideNetwork.run, TorchNetwork.step

    def run_without(network, problem, order, beta, rates, *others, **named):
        return run(network, problem, order, beta, np.ones_like(rates), *others, **named)

    patch.setattr(
        Learner, "__init__", lambda self, network, options, seed: build(self, network, replace(options, averaging=0), seed)
    )
    patch.setattr(WideNetwork, "run", run_without)
    patch.setattr(TorchNetwork, "step", lambda self, problem, rows, _, **named: step(self, problem, rows, 1.0, **named))


def without_projection(patch):
    patch.setattr(Network, "radius", property(lambda _: math.inf, lambda *_: None), raising=False)


SABOTAGES = {"learning": without_learning, "averaging": without_averaging, "projection": without_projection}


def pytest_addoption(parser):
    parser.addoption("--sabotage", choices=SABOTAGES, help="switch this off, and expect the tests marked with it to fail")
    parser.addoption("--gpu", action="store_true", help="leave a GPU visible, which only test_gpu.py expects")


def pytest_configure(config):
    if not config.getoption("gpu"):  # SB3 would put every model on it
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for part in SABOTAGES:
        config.addinivalue_line("markers", f"{part}: the test claims that {part} works, so it must fail without it")


def pytest_collection_modifyitems(config, items):
    part = config.getoption("sabotage")
    if part is None:
        return
    config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker(part)])
    items[:] = [item for item in items if item.get_closest_marker(part)]
    for item in items:
        item.add_marker(pytest.mark.xfail(reason=f"{part} is off", raises=AssertionError, strict=True))


@pytest.fixture(scope="session", autouse=True)
def sabotage(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        part = pytestconfig.getoption("sabotage")
        if part is not None:
            SABOTAGES[part](patch)
        yield
