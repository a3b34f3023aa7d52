"""Small tasks of the kinds that users write. Importing this module registers them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import DtypeObservation, FlattenObservation


class Trading(gym.Env):
    """Hold a position from -1 to 1. Two of 40 indicators predict a return that is mostly noise; the best policy earns 38."""

    N_INDICATORS = 40
    observation_space = spaces.Box(-np.inf, np.inf, (N_INDICATORS + 1,))
    action_space = spaces.Discrete(3)

    def _observe(self) -> np.ndarray:
        self.indicators = self.np_random.standard_normal(self.N_INDICATORS)
        return np.append(self.indicators, self.position).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self._observe(), {}

    def step(self, action):
        position = int(action) - 1
        change = 0.18 * (self.indicators[0] - self.indicators[1]) + self.np_random.standard_normal()
        fee = 0.02 * abs(position - self.position)
        self.position = position
        return self._observe(), position * change - fee, False, False, {}


class Inventory(gym.Env):
    """Order goods that arrive in two days. Demand follows the week, and what is not in stock is lost."""

    observation_space = spaces.Box(-5, 5, (5,))
    action_space = spaces.Discrete(11)

    def _observe(self) -> np.ndarray:
        angle = 2 * np.pi * self.day / 7
        return np.float32([self.stock / 20, self.orders[0] / 10, self.orders[1] / 10, np.sin(angle), np.cos(angle)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        self.stock = 10
        self.orders = [0, 0]
        return self._observe(), {}

    def step(self, action):
        order = int(action)
        self.stock = min(self.stock + self.orders.pop(0), 60)
        self.orders.append(order)
        demand = self.np_random.poisson(4 + 2 * np.sin(2 * np.pi * self.day / 7))
        sold = min(demand, self.stock)
        self.stock -= sold
        self.day += 1
        profit = 4 * sold - 2 * order - 2 * (order > 0) - 0.2 * self.stock - (demand - sold)
        return self._observe(), profit / 10, False, False, {}


class HiddenOrders(gym.Env):
    """Inventory whose orders are paid at once, arrive in seven days, and are not observed."""

    observation_space = spaces.Box(-5, 5, (2,))
    action_space = spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 10
        self.orders = [4] * 7
        return np.float32([0.5, 0.4]), {}

    def step(self, action):
        self.stock = min(self.stock + self.orders.pop(0), 60)
        self.orders.append(int(action))
        demand = self.np_random.poisson(4)
        sold = min(demand, self.stock)
        self.stock -= sold
        profit = 5 * sold - 2 * int(action) - 0.1 * self.stock
        return np.float32([self.stock / 20, demand / 10]), profit / 10, False, False, {}


class Battery(gym.Env):
    """Charge when power is cheap, and sell at the morning's and the evening's peaks."""

    observation_space = spaces.Box(-5, 5, (3,))
    action_space = spaces.Box(-1, 1, (1,))

    def _observe(self) -> np.ndarray:
        hour = self.hours % 24
        shape = 0.5 * np.exp(-((hour - 8) ** 2) / 4) + np.exp(-((hour - 19) ** 2) / 5) - 0.4 * np.exp(-((hour - 3) ** 2) / 8)
        self.price = 1 + shape + 0.15 * self.np_random.standard_normal()
        return np.float32([self.charge, hour / 24, self.price - 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hours = 0
        self.charge = 0.0
        return self._observe(), {}

    def step(self, action):
        change = float(np.clip(0.25 * action[0], -self.charge, 1 - self.charge))
        cost = 4 * self.price * (change / 0.95 if change > 0 else change * 0.95)
        self.charge += change
        self.hours += 1
        return self._observe(), -cost, False, False, {}


for task, limit in ((Trading, 200), (Inventory, 100), (HiddenOrders, 100), (Battery, 72)):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=limit)


def door_key() -> gym.Env:
    """MiniGrid's 5 x 5 DoorKey, with the agent's view as a vector. The only reward is at the goal."""
    from minigrid.wrappers import ImgObsWrapper

    view = FlattenObservation(ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")))
    return DtypeObservation(view, np.float32)  # stock's buffer would round normalised observations to bytes


gym.register("DoorKey-v0", lambda **_: door_key())
