"""
The per-sample update of Algorithm 1 and the network's output, compiled.

Weights have shape (blocks * d, 64): row ``block * d + i`` holds input i's weights into 64 neurons. ``signs`` has shape
(blocks, 64) and holds b / sqrt(m). An input is a row of ``values`` and a row of ``columns``. The last values belong to
the inputs that ``columns`` names, the others to inputs 0, 1, 2 and so on, so the zeros of a one-hot input cost nothing.
An input may be named in only one position of ``columns``.
"""

import numba
import numpy as np

from sb3_neural_td.core.simd import (
    LANES,
    NARROW_LANES,
    compiled,
    load,
    load_narrow,
    prefetch,
    splat,
    splat_narrow,
    store,
    total,
    vectors,
    where_positive,
)

_inlined = numba.njit(inline="always")
_LOOK_AHEAD = 4
#: The narrow vectors in a block of neurons
_PARTS = LANES // NARROW_LANES


@_inlined
def _activations(weights: np.ndarray, base: int, values: np.ndarray, columns: np.ndarray, row: int) -> np.ndarray:
    """W_j · x for the block of neurons whose weights start at ``base``."""
    dense = values.shape[1] - columns.shape[1]
    z = splat(0)
    for i in range(dense):
        z = z + splat(values[row, i]) * load(weights, base + i)
    for i in range(columns.shape[1]):
        z = z + splat(values[row, dense + i]) * load(weights, base + columns[row, i])
    return z


@_inlined
def _step(
    weights: np.ndarray, base: int, values: np.ndarray, columns: np.ndarray, row: int, gain: np.ndarray, following: int
) -> np.ndarray:
    """W_j += gain_j x for a block of neurons. Returns their new activations at row ``following``, from the same pass."""
    dense = values.shape[1] - columns.shape[1]
    z = splat(0)
    for i in range(dense):
        w = load(weights, base + i) + splat(values[row, i]) * gain
        store(weights, base + i, w)
        z = z + splat(values[following, i]) * w
    for i in range(columns.shape[1]):
        at = base + columns[row, i]
        store(weights, at, load(weights, at) + splat(values[row, dense + i]) * gain)
        z = z + splat(values[following, dense + i]) * load(weights, base + columns[following, i])
    return z


@_inlined
def _narrow(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, NARROW_LANES)


@_inlined
def _fused_step(
    live: np.ndarray,
    initial: np.ndarray,
    average: np.ndarray,
    base: int,
    values: np.ndarray,
    rows: tuple[int, int, int],
    gain: np.ndarray,
    shrink: float,
    rate: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """
    ``_step``, the projection and the average for a part of a block with dense inputs, loading each weight once.

    The weights are cut into rows of ``NARROW_LANES``, and ``base`` is the part's first row.

    :param rows: The row of the step, then x and x' of the following update
    :return: W_j · x, W_j · x', (W_j - W_j(0)) · x and ‖W_j - W_j(0)‖², for the new weights
    """
    previous, row, next_row = rows
    z = next_z = moved = squares = splat_narrow(0)
    for i in range(values.shape[1]):
        at = base + i * _PARTS
        centre = load_narrow(initial, at)
        mean = load_narrow(average, at)
        x = splat_narrow(values[row, i])
        offset = splat_narrow(shrink) * (load_narrow(live, at) - centre + splat_narrow(values[previous, i]) * gain)
        w = centre + offset
        store(live, at, w)
        store(average, at, mean + splat_narrow(rate) * (w - mean))
        z = z + x * w
        next_z = next_z + splat_narrow(values[next_row, i]) * w
        moved = moved + x * offset
        squares = squares + offset * offset
    return z, next_z, moved, squares


@_inlined
def _fused_turn(
    narrow: tuple[np.ndarray, ...],
    next_sums: np.ndarray,
    values: np.ndarray,
    rows: tuple[int, int, int],
    move: float,
    shrink: float,
    rate: float,
) -> tuple[float, float, float, float]:
    """``_fused_step`` for all the parts. Returns Q(x), ‖W - W(0)‖², ∇Q · (W - W(0)) and ‖∇Q‖² / ‖x‖²."""
    live, initial, average, signs, gradient = narrow
    q = next_q = distances = alongs = slopes = splat_narrow(0)
    for part in range(len(signs)):
        gain = splat_narrow(move) * load_narrow(gradient, part)
        sign = load_narrow(signs, part)
        base = part // _PARTS * _PARTS * values.shape[1] + part % _PARTS
        z, next_z, moved, squares = _fused_step(live, initial, average, base, values, rows, gain, shrink, rate)
        gate = where_positive(z, sign)
        store(gradient, part, gate)
        q = q + gate * z
        next_q = next_q + where_positive(next_z, sign) * next_z
        distances = distances + squares
        alongs = alongs + gate * moved
        slopes = slopes + gate * gate
    store(next_sums, 0, splat(0))
    store(next_sums, 0, next_q)
    return total(q), total(distances), total(alongs), total(slopes)


@_inlined
def _project_and_average(
    live: np.ndarray, initial: np.ndarray, average: np.ndarray, base: int, d: int, shrink: float, rate: float
) -> None:
    for at in range(base, base + d):
        w = load(live, at)
        mean = load(average, at)
        if shrink < 1:
            w = load(initial, at) + splat(shrink) * (w - load(initial, at))
            store(live, at, w)
        store(average, at, mean + splat(rate) * (w - mean))


@_inlined
def _squared_distance(live: np.ndarray, initial: np.ndarray, base: int, d: int) -> float:
    squares = splat(0)
    for at in range(base, base + d):
        offset = load(live, at) - load(initial, at)
        squares = squares + offset * offset
    return total(squares)


@_inlined
def _add_output(sums: np.ndarray, at: int, block: int, sign: np.ndarray, z: np.ndarray) -> None:
    """Add a block's share of an output to ``sums[at]``. The first block starts the sum."""
    partial = where_positive(z, sign) * z
    store(sums, at, partial + load(sums, at) if block else partial)


@_inlined
def _look_ahead(
    order: np.ndarray,
    t: int,
    values: np.ndarray,
    columns: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    next_rows: np.ndarray,
    n_next: int,
) -> None:
    """Rows come in random order, so ask for those of a few turns from now."""
    ahead = order[min(t + _LOOK_AHEAD, len(order) - 1)]
    prefetch(values, ahead)
    prefetch(values, ahead + 1)
    prefetch(columns, ahead)
    prefetch(rewards, ahead)
    prefetch(discounts, ahead)
    if n_next:
        prefetch(values, next_rows[ahead, 0])
        prefetch(next_rows, order[min(t + 2 * _LOOK_AHEAD, len(order) - 1)])


@compiled
def outputs(weights: np.ndarray, signs: np.ndarray, values: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Q(x; W) = m^(-1/2) Σ_j b_j relu(W_j · x) at each of ``rows``."""
    d = len(weights) // len(signs)
    result = np.empty(len(rows), np.float32)
    for i, row in enumerate(rows):
        q = splat(0)
        for block in range(len(signs)):
            z = _activations(weights, block * d, values, columns, row)
            q = q + where_positive(z, load(signs, block)) * z
        result[i] = total(q)
    return result


@compiled
def choice_outputs(weights: np.ndarray, signs: np.ndarray, values: np.ndarray, columns: np.ndarray, k: int) -> np.ndarray:
    """(n, k) ``outputs`` of each row with its last one-hot input moved on by 0 to k - 1. The rest is summed only once."""
    d = len(weights) // len(signs)
    sums = vectors(k)
    result = np.empty((len(values), k), np.float32)
    for row in range(len(values)):
        for block in range(len(signs)):
            first = block * d + columns[row, -1]
            size = splat(values[row, -1])
            shared = _activations(weights, block * d, values, columns, row) - size * load(weights, first)
            for choice in range(k):
                _add_output(sums, choice, block, load(signs, block), shared + size * load(weights, first + choice))
        for choice in range(k):
            result[row, choice] = total(load(sums, choice))
    return result


@compiled
def backup(scores: np.ndarray, probabilities: np.ndarray, beta: float) -> float:
    """
    The value of a state from the scores of its candidate actions.

    Their expectation if ``probabilities`` is not empty, else their maximum for β = inf, else log Σ exp(β Q) / β.
    """
    best = scores[0]
    summed = 0.0
    if len(probabilities):
        for k in range(len(scores)):
            summed += probabilities[k] * scores[k]
        return summed
    for score in scores:
        best = max(best, score)
    if beta == np.inf:
        return best
    for score in scores:
        summed += np.exp(beta * (score - best))
    return best + np.log(summed) / beta


@compiled
def backups(scores: np.ndarray, probabilities: np.ndarray, beta: float) -> np.ndarray:
    """``backup`` of each row."""
    result = np.empty(len(scores))
    for row in range(len(scores)):
        result[row] = backup(scores[row], probabilities[row], beta)
    return result


@compiled
def td_updates(
    live: np.ndarray,
    initial: np.ndarray,
    average: np.ndarray,
    signs: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    next_rows: np.ndarray,
    probabilities: np.ndarray,
    beta: float,
    order: np.ndarray,
    step_size: float,
    radius: float,
    largest: float,
    lowest_next: float,
    highest_next: float,
    period: int,
    rates: np.ndarray,
) -> int:
    """
    Make one TD update for each row in ``order``, changing ``live`` and ``average`` in place.

    A row's target is its reward plus its discount times the ``backup`` of the live outputs at its ``next_rows``.
    Each visit to a block of neurons finishes the previous row's update and starts this row's, so the weights cross
    the processor's cache once a row.

    :param largest: A bound on |Q| inside the ball. Outputs are cut there, so that too long a step cannot overflow
        between two projections.
    :param lowest_next: The outputs at ``next_rows`` are also cut here, and at ``highest_next``
    :param period: Project and average after every so many updates, and after the last. 1 is Algorithm 1.
    :param rates: For each projection, the share of the way that the average moves to the live weights
    :return: How many projections found the weights outside the ball
    """
    blocks = len(signs)
    d = len(live) // blocks
    gradient = vectors(blocks)  # row j of ∇Q is gradient[j] times x
    next_sums = vectors(next_rows.shape[1])
    scores = np.zeros(next_rows.shape[1], np.float32)
    # The update that is still to be finished: its row, η δ, and whether it is followed by a projection and by how much
    previous = order[0]
    move = 0.0
    due = False
    shrink = 1.0
    countdown = period
    n_projections = n_bound = 0
    # Algorithm 1 to the letter projects and averages on every turn, so one pass that does everything is faster.
    fused = period == 1 and columns.shape[1] == 0 and values.shape[1] == d and next_rows.shape[1] == 1
    narrow = (_narrow(live), _narrow(initial), _narrow(average), _narrow(signs), _narrow(gradient))

    for t in range(len(order) + 1):
        row = order[min(t, len(order) - 1)]  # the extra turn only finishes the last update
        n_next = next_rows.shape[1] if discounts[row] != 0 else 0
        _look_ahead(order, t, values, columns, rewards, discounts, next_rows, n_next)
        countdown -= 1
        measure = countdown == 0 or t == len(order) - 1
        if due and fused:
            rows = (previous, row, next_rows[row, 0] if n_next else row)
            q, distance, along, slope = _fused_turn(narrow, next_sums, values, rows, move, shrink, rates[n_projections])
        else:
            sums = splat(0)
            distance = along = slope = 0.0
            for block in range(blocks):
                base = block * d
                sign = load(signs, block)
                z = _step(live, base, values, columns, previous, splat(move) * load(gradient, block), row)
                if due:
                    _project_and_average(live, initial, average, base, d, shrink, rates[n_projections])
                    if shrink < 1:
                        z = _activations(live, base, values, columns, row)
                gate = where_positive(z, sign)
                store(gradient, block, gate)
                sums = sums + gate * z
                for k in range(n_next):
                    _add_output(next_sums, k, block, sign, _activations(live, base, values, columns, next_rows[row, k]))
                if measure:
                    distance += _squared_distance(live, initial, base, d)
                    along += total(gate * (z - _activations(initial, base, values, columns, row)))
                    slope += total(gate * gate)
            q = total(sums)

        n_projections += due
        target = rewards[row]
        if n_next:
            for k in range(n_next):
                score = min(max(total(load(next_sums, k)), -largest), largest)
                scores[k] = min(max(score, lowest_next), highest_next)
            target += np.float32(discounts[row] * (scores[0] if n_next == 1 else backup(scores, probabilities[row], beta)))
        previous = row
        move = step_size * (target - min(max(q, -largest), largest))

        due = measure and t < len(order)
        if due:
            # ‖W + move ∇Q - W(0)‖², expanded so that it is known before the step is taken.
            length = 0.0
            for i in range(values.shape[1]):
                length += values[row, i] ** 2
            distance += 2 * move * along + move**2 * slope * length
            shrink = radius / np.sqrt(distance) if distance > radius**2 else 1.0
            n_bound += shrink < 1
            countdown = period
    return n_bound
