"""Optional dependencies, imported when they are first needed."""

from collections.abc import Iterator
from contextlib import contextmanager

EXTRAS = {
    "h5py": "tables",
    "matplotlib": "plot",
    "minari": "minari",
    "pandas": "tables",
    "pyarrow": "tables",
    "sb3_contrib": "contrib",
}


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turn the failed import of an optional dependency into advice on how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (module := (error.name or "").partition(".")[0]) not in EXTRAS:
            raise
        raise ModuleNotFoundError(
            f"This needs {module}: pip install 'sb3_neural_td[{EXTRAS[module]}]'", name=module
        ) from error
