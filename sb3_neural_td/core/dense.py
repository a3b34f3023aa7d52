"""
A network of several layers, compiled: its outputs, its gradients and its Adam updates, with no autograd.

``weights`` is flat. It holds each layer's (outputs, inputs) matrix and then its biases, as ``torch.nn.Linear`` has them.
``sizes`` lists the number of inputs, of neurons in each hidden layer, and of outputs. ``activation`` is one of the
three constants below.

Rows go through 64 at a time, one in each lane of a vector. So the work arrays have one vector for each unit of the
network, from the first input to the last output. Columns of ``inputs`` beyond ``sizes[0]`` are not read.
"""

import numpy as np

from sb3_neural_td.core.matmul import multiply
from sb3_neural_td.core.simd import LANES, compiled, load, splat, store, total, vectors, where_positive

RELU = 0
#: Each hidden layer is scaled to a root mean square of 1 before its ReLU
NORMALISED_RELU = 1
TANH = 2
#: Beyond this, tanh is 1 in float32
TANH_LIMIT = 7.9
#: Added to a layer's mean square before it is normalised
NORM_EPSILON = 1e-6
#: Adam's constants in ``updates``
SQUARES_MOMENTUM = 0.999
ADAM_EPSILON = 1e-8
#: Keeps Adam's moments clear of subnormal numbers, which are many times slower
MOMENT_FLOOR = 1e-30


@compiled
def _n_units(sizes: np.ndarray, n_layers: int) -> int:
    count = 0
    for layer in range(n_layers):
        count += sizes[layer]
    return count


@compiled
def _layer(weights: np.ndarray, sizes: np.ndarray, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of a layer's matrix and biases."""
    start = 0
    for earlier in range(layer):
        start += (sizes[earlier] + 1) * sizes[earlier + 1]
    middle = start + sizes[layer] * sizes[layer + 1]
    return weights[start:middle].reshape(sizes[layer + 1], sizes[layer]), weights[middle : middle + sizes[layer + 1]]


@compiled
def _units(work: np.ndarray, sizes: np.ndarray, layer: int) -> np.ndarray:
    """The vectors of one layer of units. Layer 0 is the inputs."""
    start = _n_units(sizes, layer)
    return work[start : start + sizes[layer]]


@compiled
def _transpose(out: np.ndarray, rows: np.ndarray) -> None:
    """Put the first ``len(out)`` columns of up to 64 rows into the lanes of ``out``, and zeros into the other lanes."""
    for unit in range(len(out)):
        if len(rows) < LANES:
            store(out, unit, splat(0))
        for lane in range(len(rows)):
            out[unit, lane] = rows[lane, unit]


@compiled
def _tanh(out: np.ndarray, sums: np.ndarray) -> None:
    """Lambert's continued fraction, cut where it is exact to float32's rounding. Unlike ``np.tanh``, it is vectorised."""
    flat_out, flat = out.reshape(-1), sums.reshape(-1)
    limit = np.float32(TANH_LIMIT)
    for i in range(len(flat)):
        x = limit if flat[i] > limit else -limit if flat[i] < -limit else flat[i]  # a NaN stays one
        numerator, denominator = np.float32(27), np.float32(1)
        for odd in (25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1):
            numerator, denominator = np.float32(odd) * numerator + x * x * denominator, numerator
        flat_out[i] = x * denominator / numerator


@compiled
def _forward(
    weights: np.ndarray, sizes: np.ndarray, activation: int, rows: np.ndarray, active: np.ndarray, summed: np.ndarray
) -> np.ndarray:
    """
    The outputs at up to 64 rows, as (outputs, 64).

    :param active: Receives each unit's value
    :param summed: Receives each unit's weighted sum, and after the last unit the factor that normalised each hidden layer
    """
    _transpose(_units(active, sizes, 0), rows)
    n_layers = len(sizes) - 1
    for layer in range(n_layers):
        matrix, biases = _layer(weights, sizes, layer)
        sums = _units(summed, sizes, layer + 1)
        multiply(sums, matrix, _units(active, sizes, layer))
        squares = splat(0)
        for unit in range(len(sums)):
            z = load(sums, unit) + splat(biases[unit])
            store(sums, unit, z)
            squares = squares + z * z
        if layer == n_layers - 1:
            break
        if activation == TANH:
            _tanh(_units(active, sizes, layer + 1), sums)
            continue
        gains = summed[_n_units(sizes, len(sizes)) + layer :]
        store(gains, 0, squares)
        for lane in range(LANES):
            mean_square = gains[0, lane] / np.float32(len(sums))
            factor = np.float32(1) / np.sqrt(mean_square + np.float32(NORM_EPSILON))
            gains[0, lane] = factor if activation == NORMALISED_RELU else 1
        gain = load(gains, 0)
        values = _units(active, sizes, layer + 1)
        for unit in range(len(sums)):
            z = load(sums, unit) * gain
            store(values, unit, where_positive(z, z))
    return _units(summed, sizes, n_layers)


@compiled
def _backward(
    weights: np.ndarray, sizes: np.ndarray, activation: int, active: np.ndarray, summed: np.ndarray, slopes: np.ndarray
) -> None:
    """From the ``slopes`` of a loss in the outputs, fill in its slopes in the sums of each hidden layer."""
    for layer in range(len(sizes) - 2, 0, -1):
        own, sums = _units(slopes, sizes, layer), _units(summed, sizes, layer)
        multiply(own, _layer(weights, sizes, layer)[0].T, _units(slopes, sizes, layer + 1))
        if activation == TANH:
            values = _units(active, sizes, layer)
            for unit in range(len(own)):
                store(own, unit, load(own, unit) * (splat(1) - load(values, unit) * load(values, unit)))
            continue
        gain = load(summed, _n_units(sizes, len(sizes)) + layer - 1)
        along = splat(0)
        for unit in range(len(own)):
            z = load(sums, unit)
            slope = where_positive(z, load(own, unit)) * gain
            store(own, unit, slope)
            along = along + slope * z
        if activation == NORMALISED_RELU:  # a move along the sums themselves changes nothing
            along = along * gain * gain * splat(1 / len(own))
            for unit in range(len(own)):
                store(own, unit, load(own, unit) - along * load(sums, unit))


@compiled
def _add_gradient(gradient: np.ndarray, sizes: np.ndarray, active: np.ndarray, slopes: np.ndarray, spare: np.ndarray) -> None:
    """Add the gradient in the weights, summed over the lanes."""
    by_row, products = spare[:LANES], spare[LANES:]
    for layer in range(len(sizes) - 1):
        matrix, biases = _layer(gradient, sizes, layer)
        inputs, errors = _units(active, sizes, layer), _units(slopes, sizes, layer + 1)
        for first in range(0, len(inputs), LANES):
            block = inputs[first : first + LANES]
            _transpose(by_row, block)
            multiply(products, errors, by_row)
            for unit in range(len(errors)):
                part, product = matrix[unit, first:], products[unit]
                for i in range(len(block)):
                    part[i] += product[i]
        for unit in range(len(errors)):
            biases[unit] += total(load(errors, unit))


@compiled
def _work(sizes: np.ndarray) -> np.ndarray:
    """A vector for each unit, then one for each layer."""
    return vectors(_n_units(sizes, len(sizes)) + len(sizes))


@compiled
def _spare(sizes: np.ndarray) -> np.ndarray:
    """Room for 64 rows, and for the units of any layer but the inputs."""
    return vectors(LANES + _n_units(sizes, len(sizes)) - sizes[0])


@compiled
def outputs(weights: np.ndarray, sizes: np.ndarray, activation: int, inputs: np.ndarray) -> np.ndarray:
    """The network at (n, inputs) rows, as (n, outputs)."""
    active, summed = _work(sizes), _work(sizes)
    result = np.empty((len(inputs), sizes[-1]), np.float32)
    for first in range(0, len(inputs), LANES):
        rows = inputs[first : first + LANES]
        found = _forward(weights, sizes, activation, rows, active, summed)
        for lane in range(len(rows)):
            for unit in range(len(found)):
                result[first + lane, unit] = found[unit, lane]
    return result


@compiled
def input_slopes(
    weights: np.ndarray, sizes: np.ndarray, activation: int, inputs: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first output at each row, (n,), and its gradient in the inputs from ``start`` to ``stop``, (n, stop - start)."""
    active, summed, slopes = _work(sizes), _work(sizes), _work(sizes)
    store(_units(slopes, sizes, len(sizes) - 1), 0, splat(1))
    values = np.empty(len(inputs), np.float32)
    result = np.empty((len(inputs), stop - start), np.float32)
    for first in range(0, len(inputs), LANES):
        rows = inputs[first : first + LANES]
        found = _forward(weights, sizes, activation, rows, active, summed)
        _backward(weights, sizes, activation, active, summed, slopes)
        multiply(slopes, _layer(weights, sizes, 0)[0].T[start:stop], _units(slopes, sizes, 1))
        for lane in range(len(rows)):
            values[first + lane] = found[0, lane]
            for i in range(stop - start):
                result[first + lane, i] = slopes[i, lane]
    return values, result


@compiled
def weight_gradient(
    gradient: np.ndarray, weights: np.ndarray, sizes: np.ndarray, activation: int, inputs: np.ndarray, errors: np.ndarray
) -> None:
    """Write the gradient of a loss whose slopes in the (n, outputs) outputs are ``errors``."""
    active, summed, slopes = _work(sizes), _work(sizes), _work(sizes)
    spare = _spare(sizes)
    gradient[:] = 0
    for first in range(0, len(inputs), LANES):
        _forward(weights, sizes, activation, inputs[first : first + LANES], active, summed)
        _transpose(_units(slopes, sizes, len(sizes) - 1), errors[first : first + LANES])
        _backward(weights, sizes, activation, active, summed, slopes)
        _add_gradient(gradient, sizes, active, slopes, spare)


@compiled
def adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    n_steps: float,
    step_size: float,
    momentum: float,
    squares_momentum: float,
    epsilon: float,
) -> None:
    """Step number ``n_steps`` of Adam (Kingma and Ba 2015), in place. It also sets ``gradient`` back to 0."""
    length = np.float32(step_size / (1 - momentum**n_steps))
    unbias = np.float32(1 / (1 - squares_momentum**n_steps))
    floor = np.float32(MOMENT_FLOOR)
    for i in range(len(weights)):
        slope = gradient[i]
        gradient[i] = 0
        means[i] += np.float32(1 - momentum) * (slope - means[i]) + floor
        squares[i] = abs(squares[i] + np.float32(1 - squares_momentum) * (slope * slope - squares[i])) + floor
        weights[i] -= length * means[i] / (np.sqrt(squares[i] * unbias) + np.float32(epsilon))


@compiled
def _distance(first: np.ndarray, second: np.ndarray) -> float:
    whole = len(first) - len(first) % LANES
    ends, starts = first[:whole].reshape(-1, LANES), second[:whole].reshape(-1, LANES)
    squares = splat(0)
    for row in range(len(ends)):
        offset = load(ends, row) - load(starts, row)
        squares = squares + offset * offset
    rest = 0.0
    for i in range(whole, len(first)):
        rest += (first[i] - second[i]) ** 2
    return np.sqrt(total(squares) + rest)


@compiled
def _project_and_average(
    live: np.ndarray, initial: np.ndarray, average: np.ndarray, sizes: np.ndarray, radius: float, rate: float
) -> bool:
    """Move each layer to the nearest point of its ball, then the average toward it. Return whether a ball bound."""
    bound, start = False, 0
    for layer in range(len(sizes) - 1):
        stop = start + (sizes[layer] + 1) * sizes[layer + 1]
        weights, centre, mean = live[start:stop], initial[start:stop], average[start:stop]
        distance = _distance(weights, centre)
        if distance > radius:
            bound = True
            shrink = np.float32(radius / distance)
            for i in range(len(weights)):
                weights[i] = centre[i] + shrink * (weights[i] - centre[i])
        for i in range(len(weights)):
            mean[i] += np.float32(rate) * (weights[i] - mean[i])
        start = stop
    return bound


@compiled
def updates(
    live: np.ndarray,
    initial: np.ndarray,
    average: np.ndarray,
    moments: np.ndarray,
    n_steps: float,
    sizes: np.ndarray,
    readouts: np.ndarray,
    inputs: np.ndarray,
    choices: np.ndarray,
    targets: np.ndarray,
    batch_size: int,
    step_size: float,
    momentum: float,
    radius: float,
    rate: float,
) -> int:
    """
    For each batch of consecutive rows: an Adam step on half the mean squared error, the projection and the average.

    The network is normalised. ``live``, ``average`` and ``moments`` change in place.

    :param n_steps: Adam's steps so far
    :param readouts: (k, outputs). The value of row i is ``readouts[choices[i]]`` times its outputs.
    :param rate: The share of the way that the average moves to the live weights after each batch
    :return: How many batches ended outside a ball
    """
    active, summed, slopes = _work(sizes), _work(sizes), _work(sizes)
    spare = _spare(sizes)
    output_slopes = _units(slopes, sizes, len(sizes) - 1)
    gradient = np.zeros_like(live)
    n_bound = 0
    for start in range(0, len(inputs), batch_size):
        stop = min(start + batch_size, len(inputs))
        for first in range(start, stop, LANES):
            rows = inputs[first : min(first + LANES, stop)]
            found = _forward(live, sizes, NORMALISED_RELU, rows, active, summed)
            output_slopes[:] = 0
            for lane in range(len(rows)):
                readout = readouts[choices[first + lane]]
                error = -targets[first + lane]
                for unit in range(len(readout)):
                    error += readout[unit] * found[unit, lane]
                for unit in range(len(readout)):
                    output_slopes[unit, lane] = readout[unit] * error / np.float32(stop - start)
            _backward(live, sizes, NORMALISED_RELU, active, summed, slopes)
            _add_gradient(gradient, sizes, active, slopes, spare)
        n_steps += 1
        adam(live, gradient, moments[0], moments[1], n_steps, step_size, momentum, SQUARES_MOMENTUM, ADAM_EPSILON)
        n_bound += _project_and_average(live, initial, average, sizes, radius, rate)
    return n_bound
