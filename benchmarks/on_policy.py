"""PPO and A2C with only the import changed, against stock SB3 and against a carefully set up stock SB3."""

from dataclasses import replace

from benchmarks.learning import OURS, STOCK, Run

CUSTOM = "benchmarks.custom_tasks:"
STEPS = {
    "CartPole-v1": 40_000,
    "Acrobot-v1": 40_000,
    "Pendulum-v1": 150_000,
    "LunarLander-v3": 150_000,
    "Hopper-v5": 150_000,
    "HalfCheetah-v5": 150_000,
    "Walker2d-v5": 150_000,
} | {f"{CUSTOM}{name}-v0": 60_000 for name in ("Trading", "Inventory", "HiddenOrders", "Battery", "DoorKey")}
LONG_TASKS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
LONG_STEPS = 1_000_000
N_ENVS = 8
#: The defaults were tuned on seeds below 10
SEEDS = range(100, 105)
#: The control's settings are chosen on these, and the long runs use them
FIRST_SEEDS = SEEDS[:2]
#: Stock's rollouts. PPO's has the 2,048 rows of its default, which with 8 envs would be 8 times longer and learn more slowly.
STOCK_ROLLOUT = {"PPO": {"n_steps": 256}, "A2C": {}}
#: What the control may take in place of its own settings
OUR_ROLLOUT = {"PPO": {"n_steps": 64}, "A2C": {"n_steps": 16}}
SHORT_LAMBDA = {"gae_lambda": 0.8}
#: The aggregate counts no task's speed-up as more than this, or as less than its inverse
MOST_SPEED_UP = 8.0


def ours(algorithm: str, env_id: str) -> Run:
    return Run(OURS, algorithm, env_id, STEPS[env_id], N_ENVS)


def stock(algorithm: str, env_id: str) -> Run:
    return replace(ours(algorithm, env_id), library=STOCK, kwargs=STOCK_ROLLOUT[algorithm])


def control(algorithm: str, env_id: str) -> Run:
    """Stock with VecNormalize. It takes the short gae_lambda, and then our rollout, where that raises its mean return."""
    best = replace(stock(algorithm, env_id), normalize=True)
    for change in (SHORT_LAMBDA, OUR_ROLLOUT[algorithm]):
        candidates = (best, replace(best, kwargs=best.kwargs | change))
        best = max(candidates, key=lambda run: run.curves(FIRST_SEEDS).per_seed().mean())
    return best
