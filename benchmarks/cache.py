"""Results of training runs on disk. One of ours counts only for the code and the libraries that made it."""

import ast
import functools
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import sb3_neural_td

FOLDER = Path(__file__).parent / "curves"
PACKAGE = Path(sb3_neural_td.__file__).parent
LIBRARIES = ("gymnasium", "numba", "numpy", "stable-baselines3", "torch")
#: The parts of the package that training runs
LEARNING = (
    "acting/buffer.py",
    "acting/normalization.py",
    "acting/policies.py",
    "advantages.py",
    "algorithms/*.py",
    "core/*.py",
    "critic.py",
    "data/transitions.py",
    "defaults.py",
    "encoding/*.py",
    "trainer.py",
    "training/*.py",
)
#: The files among those that only some algorithms run, or only the critic of images
ONLY_FOR = {
    "a2c.py": {"A2C"},
    "credit.py": {"A2C", "PPO"},
    "epochs.py": {"PPO"},
    "input_scales.py": {"A2C", "PPO"},
    "minibatch.py": {"images"},
    "on_policy.py": {"A2C", "PPO"},
    "ppo.py": {"PPO"},
    "real_values.py": {"A2C", "PPO"},
    "silent.py": {"A2C", "PPO"},
}


def code_of(path: Path) -> str:
    """A file's source without its comments, docstrings, signatures' annotations and layout."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree)


@functools.cache
def fingerprint(algorithm: str, package: Path = PACKAGE, has_images: bool = False) -> dict[str, str]:
    """A hash of the algorithm's learning code, and the libraries' versions."""
    uses = {algorithm, "images"} if has_images else {algorithm}
    digest = hashlib.sha256()
    for pattern in LEARNING:
        for path in sorted(package.glob(pattern)):
            if uses & ONLY_FOR.get(path.name, uses):
                digest.update(code_of(path).encode())
    return {"code": digest.hexdigest()[:16]} | {name: version(name) for name in LIBRARIES}


class Cache:
    """
    The results of one run's seeds, in one file.

    :param made_by: What must be the same for a stored result to count, or None for a baseline, whose code is not ours
    """

    def __init__(self, path: Path, description: str, made_by: dict[str, str] | None) -> None:
        self.path = path
        self.header = {"run": description} | ({} if made_by is None else {"made_by": made_by})

    def _read(self) -> dict:
        stored = json.loads(self.path.read_text()) if self.path.exists() else {}
        is_current = stored.get("made_by") == self.header.get("made_by")
        return self.header | (stored if is_current else {})

    def get(self, seed: int) -> dict | None:
        return self._read().get(str(seed))

    def put(self, seed: int, result: dict) -> None:
        """Store a result, and drop any that are stale."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self._read() | {str(seed): result}, separators=(",", ":")) + "\n")
