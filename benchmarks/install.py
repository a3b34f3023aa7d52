"""Install the committed package into bare environments, use it there, and time its start-up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
OLDEST = ["stable-baselines3==2.7.0", "gymnasium==1.1.0"]
START_UP = """
import time, stable_baselines3, gymnasium
start = time.process_time()
import sb3_neural_td as ntd
imported = time.process_time()
data = ntd.collect(lambda _: 0, "CartPole-v1", 100)
critic = ntd.NeuralTDCritic(gymnasium.make("CartPole-v1").observation_space, max_updates=100)
critic.fit(data)
print(f"import {imported - start:.2f} s, first fit {time.process_time() - imported:.2f} s")
"""
SWAP = "from sb3_neural_td import PPO; PPO('MlpPolicy', 'CartPole-v1', n_steps=256).learn(512).save('model')"


@contextmanager
def read_only(folder: str) -> Iterator[None]:
    """Remove the compiled kernels, and forbid writing for a while."""
    for path in Path(folder).rglob("*.nb[ic]"):
        path.unlink()
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        if os.access(folder, os.W_OK):
            raise PermissionError("This user can write to read-only folders: run the benchmark without root's rights")
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        home = {"HOME": folder, "XDG_CACHE_HOME": folder}
        python, command = (str(Path(folder, "env", "bin", name)) for name in ("python", "sb3-neural-td"))

        def run(*arguments: str) -> None:
            subprocess.run(arguments, cwd=folder, env=environment | ({} if "pip" in arguments else home), check=True)

        run(sys.executable, "-m", "venv", "env")
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", f"git+{ROOT.as_uri()}")
        sources = {
            "wheel": [str(next(Path(folder).glob("*.whl")))],
            "git URL, oldest versions": [f"git+{ROOT.as_uri()}", *OLDEST],
        }
        for name, requirements in sources.items():
            print(f"\nFrom the {name}: start-up twice, the swap, the command", flush=True)
            run(python, "-m", "pip", "install", "-q", *requirements)
            for script in (START_UP, START_UP, SWAP):
                run(python, "-c", script)
            run(command, "evaluate", "model.zip", "--env", "CartPole-v1", "--n-steps", "2000")
            if name == "wheel":
                with read_only(folder):
                    print("Read-only, the home folder too", flush=True)
                    run(python, "-c", START_UP)
                    run(python, "-c", SWAP.removesuffix(".save('model')"))
                    run(command, "evaluate", "model.zip", "--env", "CartPole-v1", "--n-steps", "2000")
            run(python, "-m", "pip", "uninstall", "-qy", "sb3_neural_td")


if __name__ == "__main__":
    main()
