"""The most recent transitions of a stream, kept both raw and encoded."""

import numpy as np

from sb3_neural_td.core.problem import Problem
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.training.rows import Rows

#: A batch is linked to the one before it if that left at most this many episodes unfinished
MAX_ENVS = 1024


class Window:
    """A ring of transitions. Adding to it costs only what the new rows cost."""

    def __init__(self, capacity: int, like: Rows, encoder: Encoder) -> None:
        def ring(array: np.ndarray, copies: int = 1) -> np.ndarray:
            return np.zeros((copies * capacity, *array.shape[1:]), array.dtype)

        self.capacity, self.size, self.position, self.age = capacity, 0, 0, 0
        self.candidates, self.n_next = like.candidates, like.n_next
        k, table = like.n_next, encoder.empty(capacity * (1 + like.n_next))
        #: Row ``capacity + i`` of a store is the s' of row i
        self.stores = [ring(part, 2) for part in like.parts]
        table = table._replace(frames=np.r_[:capacity, capacity + np.repeat(np.arange(capacity), k)])
        next_rows = capacity + np.arange(capacity * k, dtype=np.int32).reshape(-1, k)
        columns = (ring(like.rewards), ring(like.discounts), next_rows, ring(like.probabilities), np.full(capacity, -1))
        self.problem = Problem(table, *columns, beta=like.beta)
        self.unfinished = np.zeros(0, np.int64)

    def accepts(self, rows: Rows) -> bool:
        """Whether the rows fit, and are backed up as the stored ones are."""
        same = (rows.n_next, rows.probabilities.shape[1]) == (self.n_next, self.problem.probabilities.shape[1])
        return same and len(rows.rewards) <= self.capacity

    def parts(self) -> list[np.ndarray]:
        """The stored (s, a), in the order of the ring."""
        return [store[: self.size] for store in self.stores]

    def oldest_first(self) -> np.ndarray:
        return np.arange(self.position - self.size, self.position) % self.capacity

    def add(self, rows: Rows, encoder: Encoder) -> np.ndarray:
        """Store and encode the rows; return where they went."""
        problem, n = self.problem, len(rows.rewards)
        places = (self.position + np.arange(n)) % self.capacity
        waiting = self.unfinished[(self.unfinished - self.position) % self.capacity >= n]
        for parts, at in ((rows.parts, places), (rows.next_parts, self.capacity + places)):
            for i, part in enumerate(parts):
                if part.dtype != self.stores[i].dtype:  # whole numbers in one batch must not round those of the next
                    self.stores[i] = self.stores[i].astype(np.result_type(self.stores[i], part), copy=False)
                self.stores[i][at] = part
        problem.rewards[places], problem.discounts[places] = rows.rewards, rows.discounts
        problem.probabilities[places], problem.beta = rows.probabilities, rows.beta
        problem.successors[places] = np.where(rows.successors < 0, -1, places[rows.successors])
        self.position, self.size = (self.position + n) % self.capacity, min(self.size + n, self.capacity)
        self.encode(places, encoder)
        if 0 < len(waiting) <= MAX_ENVS:
            self._link(waiting, np.delete(places, rows.successors[rows.successors >= 0])[:MAX_ENVS])
        self.unfinished = places[rows.unfinished]
        return places

    def _link(self, waiting: np.ndarray, starts: np.ndarray) -> None:
        """Join episodes that the previous batch left unfinished to the new rows that start at their (s', a')."""

        def key(row: int) -> bytes:
            return b"".join(store[row].tobytes() for store in self.stores)

        free: dict[bytes, list[int]] = {}
        for row in starts[::-1]:
            free.setdefault(key(row), []).append(row)
        for row in waiting:
            if matches := free.get(key(self.capacity + row)):
                self.problem.successors[row] = matches.pop()

    def encode(self, places: np.ndarray, encoder: Encoder) -> None:
        """Encode the inputs and the next inputs of some stored rows with the encoder's present scales."""
        problem, n_parts = self.problem, encoder.n_parts
        states = np.concatenate([places, self.capacity + np.repeat(places, self.n_next)])
        actions = [store[states] for store in self.stores[n_parts:]]
        if self.candidates is not None:
            actions[0][len(places) :] = np.tile(self.candidates, len(places))
        at = np.concatenate([places, problem.next_rows[places].ravel()])
        encoder.write(problem.inputs, at, self.stores[:n_parts] + actions, states)
        problem.inputs = encoder.with_images(problem.inputs, encoder.channels_first(self.stores), problem.inputs.frames)

    def next_stale(self, n: int) -> np.ndarray:
        """The next ``n`` rows, oldest first, of a sweep that goes back in time through the window, again and again."""
        if n >= self.size:
            return self.oldest_first()
        newest, n = self.position - self.age, min(n, self.size - self.age)
        self.age = (self.age + n) % self.size
        return np.arange(newest - n, newest) % self.capacity
