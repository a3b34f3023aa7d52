"""The compiled deep network, against autograd in float64."""

import copy
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_neural_td import NeuralTDCritic, Transitions
from sb3_neural_td.core import dense
from sb3_neural_td.core.deep import DeepNetwork
from sb3_neural_td.core.network import ValueUnits
from sb3_neural_td.core.problem import Inputs, Problem
from sb3_neural_td.encoding.arrays import tree_map
from tests.envs import ACTION_SPACES, OBSERVATION_SPACES, PLANE, TWO, decay, decay_values, one_step, relative_error

#: Sizes that leave partial tiles and partial vectors
SIZES = [[3, 1], [5, 64, 1], [70, 130, 37, 6], [17, 128, 128, 128, 2]]


def reference(weights, sizes, activation, x):
    at = 0
    for layer, (n, m) in enumerate(itertools.pairwise(sizes)):
        x = x @ weights[at : at + n * m].view(m, n).T + weights[at + n * m : at + (n + 1) * m]
        at += (n + 1) * m
        if layer < len(sizes) - 2:
            if activation == dense.NORMALISED_RELU:
                x = x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt()
            x = x.tanh() if activation == dense.TANH else x.relu()
    return x


def draw(sizes, n):
    rng = np.random.default_rng(0)
    weights = np.concatenate([rng.normal(0, a**-0.5, (a + 1) * b) for a, b in itertools.pairwise(sizes)])
    return (array.astype(np.float32) for array in (weights, rng.normal(size=(n, sizes[0])), rng.normal(size=(n, sizes[-1]))))


def exact(array):
    return th.tensor(array, dtype=th.float64, requires_grad=True)


@pytest.mark.parametrize("activation", [dense.RELU, dense.NORMALISED_RELU, dense.TANH])
@pytest.mark.parametrize(("sizes", "n"), list(zip(SIZES, [1, 64, 65, 150], strict=True)))
def test_outputs_and_gradients_equal_autograd(sizes, n, activation):
    weights, inputs, errors = draw(sizes, n)
    w, x = exact(weights), exact(inputs)
    expected = reference(w, sizes, activation, x)
    arguments = (weights, np.array(sizes), activation, inputs)
    np.testing.assert_allclose(dense.outputs(*arguments), expected.detach(), atol=1e-5)
    values, slopes = dense.input_slopes(*arguments, 1, 3)
    np.testing.assert_allclose(values, expected[:, 0].detach(), atol=1e-5)
    np.testing.assert_allclose(slopes, th.autograd.grad(expected[:, 0].sum(), x, retain_graph=True)[0][:, 1:3], atol=1e-5)
    gradient = np.ones_like(weights)
    dense.weight_gradient(gradient, *arguments, errors)
    np.testing.assert_allclose(gradient, th.autograd.grad(expected, w, exact(errors))[0], atol=1e-4)


@pytest.mark.parametrize("radius", [100.0, 0.05])
@pytest.mark.parametrize("n_choices", [0, 3])
def test_updates_equal_torch_adam_with_the_projection_and_the_average(n_choices, radius):
    sizes = [6, 40, 24, 1 + n_choices]
    network = DeepNetwork(6, [40, 24], n_choices, 1e-2, radius, 80, th.Generator().manual_seed(0))
    weights, x, _ = draw(sizes, 200)
    for buffer in (network.initial, network.live, network.average):
        buffer.copy_(th.as_tensor(weights))
    choices, targets = np.arange(200) % 3, np.sin(x[:, 0])
    inputs = Inputs(x, np.zeros((200, 0), np.int32))
    if n_choices:
        inputs = Inputs(np.c_[x, np.ones(200, np.float32)], (6 + choices[:, None]).astype(np.int32))
    problem = Problem.regression(inputs, targets)
    problem.targets[:] = targets
    bound_fraction = network.learn(problem, np.arange(200), horizon=240)

    live, centre = exact(weights), exact(weights).detach()
    average, optimizer = centre.clone(), th.optim.Adam([live], 1e-2)
    for rows in np.split(np.arange(200), [80, 160]):
        out = reference(live, sizes, True, exact(x[rows]))
        q = out[:, 0] + (out[np.arange(len(rows)), 1 + choices[rows]] - out[:, 1:].mean(1) if n_choices else 0)
        optimizer.zero_grad()
        ((q - exact(targets[rows])).square().mean() / 2).backward()
        optimizer.step()
        for layer, start in zip(network.balls(live.data), network.balls(centre), strict=True):
            layer.copy_(start + (layer - start) * min(1, radius / (layer - start).norm()))
        average.lerp_(live.data, 0.25)
    np.testing.assert_allclose(network.live, live.data, atol=2e-5)
    np.testing.assert_allclose(network.average, average, atol=2e-5)
    assert bound_fraction == (radius < 1)


def test_the_product_is_right_without_avx512():
    script = (
        "import numpy as np; from sb3_neural_td.core.matmul import multiply;"
        "a, b = np.random.rand(9, 7).astype('f'), np.random.rand(9, 64).astype('f'); out = np.zeros((7, 64), 'f');"
        "multiply(out, a.T, b); assert np.allclose(out, a.T @ b)"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True)


def deep_critic(observation_space=PLANE, action_space=TWO, **options):
    return NeuralTDCritic(observation_space, action_space, 0.9, 0, **{"network": "deep", "width": 32} | options)


@pytest.mark.parametrize(
    ("observed", "acted"), [(name, "discrete") for name in OBSERVATION_SPACES] + [("dict", name) for name in ACTION_SPACES]
)
def test_every_space_is_learned_and_is_the_same_in_torch(observed, acted, tmp_path):
    columns, rewards = [], 0
    for seed, space in enumerate((OBSERVATION_SPACES[observed], ACTION_SPACES[acted])):
        space.seed(seed)
        columns.append([space.sample() for _ in range(200)])
        flat = np.array([spaces.flatten(space, row) for row in columns[-1]], float)
        signal = flat @ np.linspace(1, 3, flat.shape[1])
        rewards = rewards + signal / signal.std()
    data = one_step(columns[0], rewards, columns[1])
    critic = deep_critic(OBSERVATION_SPACES[observed], ACTION_SPACES[acted], max_updates=60_000, step_size=5e-3)
    critic.fit(data)
    values = critic.predict(*columns)
    assert relative_error(values, rewards) < 0.1
    np.testing.assert_allclose(critic(*tree_map(th.as_tensor, (data.observations, data.actions))), values, atol=1e-4)
    if acted == "discrete":
        np.testing.assert_allclose(critic.action_values(columns[0])[np.arange(200), data.actions - 1], values, atol=1e-4)
    critic.save(tmp_path / "critic")
    np.testing.assert_array_equal(NeuralTDCritic.load(tmp_path / "critic").predict(*columns), values)


@pytest.mark.parametrize("td_lambda", [0.0, 0.9])
def test_it_bootstraps_to_known_values(td_lambda):
    data, critic = Transitions(**decay(1000)), deep_critic(td_lambda=td_lambda, max_updates=400_000, fourier_features=0)
    critic.fit(data)
    inputs = data.observations, data.actions
    assert relative_error(critic.predict(*inputs), decay_values(*inputs)) < 0.2


def test_new_units_change_no_value():
    data, critic = Transitions(**decay()), deep_critic(max_updates=5000)
    critic.fit(data)
    before, other = critic.action_values(data.observations), copy.deepcopy(critic)
    other.learner.network.change_units(critic.learner.units, ValueUnits(40.0, 7.0))
    other.learner.set_units(ValueUnits(40.0, 7.0))
    assert before.std() > 0.1
    np.testing.assert_allclose(other.action_values(data.observations), before, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_it_exports_with_a_dynamic_batch(tmp_path):
    import onnxruntime

    data, critic = Transitions(**decay()), deep_critic(max_updates=5000).eval()
    critic.fit(data)
    inputs = {"observations": data.observations, "actions": data.actions}
    example = tuple(th.as_tensor(column[:5]) for column in inputs.values())
    th.onnx.export(
        critic, example, tmp_path / "q.onnx", dynamic_shapes=[{0: th.export.Dim("n")}] * 2, dynamo=True, verbose=False
    )
    (values,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, inputs)
    np.testing.assert_allclose(values, critic.predict(*inputs.values()), atol=1e-4)
