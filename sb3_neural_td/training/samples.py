"""Fixed data that is encoded a sample at a time, so that neither memory nor a round's work follows its size."""

import numpy as np

from sb3_neural_td.core.problem import Problem
from sb3_neural_td.encoding.encoder import MAX_TABLE, Encoder
from sb3_neural_td.training.rows import Rows, tabulate

#: About the bytes of one sample, raw and encoded
MAX_SAMPLE = 2**26
#: The mean number of consecutive steps that are drawn together. λ-returns end where such a stretch does.
STRETCH = 32
#: The whole table is made if it takes at most two samples' memory, plus this many times that of the rows
TABLE_SHARE = 1.25


def too_large(rows: Rows, encoder: Encoder) -> bool:
    """Whether the table of all the rows would take much more memory than they do."""
    n_numbers = (len(rows.rewards) + len(rows.unshared()) * rows.n_next) * encoder.row_size
    held = sum(part.nbytes for part in (*rows.parts, *rows.next_parts, rows.rewards, rows.successors))
    return n_numbers > MAX_TABLE or 4 * n_numbers > 2 * MAX_SAMPLE + TABLE_SHARE * held


class Samples:
    """Cuts episodes into stretches at random. Every row is as likely to be drawn as any other."""

    def __init__(self, rows: Rows, encoder: Encoder) -> None:
        self.rows = rows
        self.encoder = encoder
        n = len(rows.rewards)
        self.most = max(MAX_SAMPLE // rows.bytes_each(encoder), 1)
        #: Which rows carry a stretch on. The extra entry answers for the successor -1.
        self.inner = np.zeros(n + 1, bool)
        self.inner[rows.successors] = np.random.default_rng(0).random(n, np.float32) > 1 / STRETCH
        self.inner[-1] = False
        self.heads = np.flatnonzero(~self.inner[:n])

    def outline(self) -> Problem:
        """All the transitions, without their inputs."""
        rows = self.rows
        inputs = self.encoder.encode([part[:1] for part in rows.parts])
        next_rows = np.broadcast_to(np.int32(0), (len(rows.rewards), rows.n_next))
        return Problem(inputs, rows.rewards, rows.discounts, next_rows, rows.probabilities, rows.successors, rows.beta)

    def draw(self, rng: np.random.Generator, size: int) -> tuple[Problem, np.ndarray]:
        """Whole stretches with about ``size`` rows, or with as many as fit in a sample; and the places of those rows."""
        share = min(min(size, self.most) / len(self.rows.rewards), 1)
        steps = [rng.choice(self.heads, int(np.ceil(share * len(self.heads))), replace=False)]
        while len(steps[-1]):
            following = self.rows.successors[steps[-1]]
            steps.append(following[self.inner[following]])
        places = np.unique(np.concatenate(steps))
        return tabulate(self.rows.take(places), self.encoder), places
