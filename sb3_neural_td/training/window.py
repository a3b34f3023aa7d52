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

        table = encoder.empty(capacity * (1 + like.n_next))  # first, because it refuses a window that is too large
        self.capacity = capacity
        self.size = 0
        #: Where the next row goes
        self.position = 0
        #: How far back the sweep of ``next_stale`` has come
        self.age = 0
        self.candidates = like.candidates
        self.n_next = like.n_next
        #: Row ``capacity + i`` of a store is the s' of row i
        self.stores = [ring(part, 2) for part in like.parts]
        frames = np.r_[:capacity, capacity + np.repeat(np.arange(capacity), self.n_next)]
        self.problem = Problem(
            inputs=table._replace(frames=frames),
            rewards=ring(like.rewards),
            discounts=ring(like.discounts),
            next_rows=capacity + np.arange(capacity * self.n_next, dtype=np.int32).reshape(-1, self.n_next),
            probabilities=ring(like.probabilities),
            successors=np.full(capacity, -1),
            beta=like.beta,
        )
        self.unfinished = np.zeros(0, np.int64)
        self.encoded_with = encoder.fingerprint()

    def accepts(self, rows: Rows, encoder: Encoder) -> bool:
        """Whether the rows fit, and would be encoded and backed up as the stored ones are."""
        same_backup = rows.n_next == self.n_next and rows.probabilities.shape[1] == self.problem.probabilities.shape[1]
        return same_backup and len(rows.rewards) <= self.capacity and encoder.fingerprint() == self.encoded_with

    @property
    def rewards(self) -> np.ndarray:
        """The stored rewards, in the order of the ring."""
        return self.problem.rewards[: self.size]

    def parts(self) -> list[np.ndarray]:
        """The stored (s, a), in the order of the ring."""
        return [store[: self.size] for store in self.stores]

    def oldest_first(self) -> np.ndarray:
        return np.arange(self.position - self.size, self.position) % self.capacity

    def rows(self) -> Rows:
        """A copy of the stored rows, oldest first."""
        problem = self.problem
        order = self.oldest_first()
        links = problem.successors[order]
        return Rows(
            parts=[store[order] for store in self.stores],
            next_parts=[store[self.capacity + order] for store in self.stores],
            candidates=self.candidates,
            rewards=problem.rewards[order],
            discounts=problem.discounts[order],
            probabilities=problem.probabilities[order],
            successors=np.where(links < 0, -1, (links - order[0]) % self.capacity),
            unfinished=np.isin(order, self.unfinished),
            beta=problem.beta,
        )

    def add(self, rows: Rows, encoder: Encoder) -> np.ndarray:
        """Store and encode the rows; return where they went."""
        problem = self.problem
        n = len(rows.rewards)
        places = (self.position + np.arange(n)) % self.capacity
        waiting = self.unfinished[(self.unfinished - self.position) % self.capacity >= n]
        self._store(rows.parts, places)
        self._store(rows.next_parts, self.capacity + places)
        problem.rewards[places] = rows.rewards
        problem.discounts[places] = rows.discounts
        problem.probabilities[places] = rows.probabilities
        problem.successors[places] = np.where(rows.successors < 0, -1, places[rows.successors])
        problem.beta = rows.beta
        self.position = (self.position + n) % self.capacity
        self.size = min(self.size + n, self.capacity)
        self.encode(places, encoder)
        if 0 < len(waiting) <= MAX_ENVS:
            starts = np.delete(places, rows.successors[rows.successors >= 0])
            self._link(waiting, starts[:MAX_ENVS])
        self.unfinished = places[rows.unfinished]
        return places

    def _store(self, parts: list[np.ndarray], at: np.ndarray) -> None:
        for i, part in enumerate(parts):
            if part.dtype != self.stores[i].dtype:  # whole numbers in one batch must not round those of the next
                self.stores[i] = self.stores[i].astype(np.result_type(self.stores[i], part), copy=False)
            self.stores[i][at] = part

    def _link(self, waiting: np.ndarray, starts: np.ndarray) -> None:
        """Join episodes that the previous batch left unfinished to the new rows that start at their (s', a')."""

        def key(row: int) -> bytes:
            return b"".join(store[row].tobytes() for store in self.stores)

        free: dict[bytes, list[int]] = {}
        for row in starts[::-1]:
            free.setdefault(key(row), []).append(row)
        for row in waiting:
            matches = free.get(key(self.capacity + row))
            if matches:
                self.problem.successors[row] = matches.pop()

    def encode(self, places: np.ndarray, encoder: Encoder) -> None:
        """Encode the inputs and the next inputs of some stored rows with the encoder's present scales."""
        problem = self.problem
        states = np.concatenate([places, self.capacity + np.repeat(places, self.n_next)])
        actions = [store[states] for store in self.stores[encoder.n_parts :]]
        if self.candidates is not None:
            actions[0][len(places) :] = np.tile(self.candidates, len(places))
        at = np.concatenate([places, problem.next_rows[places].ravel()])
        encoder.write(problem.inputs, at, self.stores[: encoder.n_parts] + actions, states)
        problem.inputs = encoder.with_images(problem.inputs, encoder.channels_first(self.stores), problem.inputs.frames)
        self.encoded_with = encoder.fingerprint()

    def next_stale(self, n: int) -> np.ndarray:
        """The next ``n`` rows, oldest first, of a sweep that goes back in time through the window, again and again."""
        if n >= self.size:
            return self.oldest_first()
        newest = self.position - self.age
        n = min(n, self.size - self.age)
        self.age = (self.age + n) % self.size
        return np.arange(newest - n, newest) % self.capacity
