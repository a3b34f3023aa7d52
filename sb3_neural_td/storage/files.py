"""Files that carry a format version, are written atomically, and load without running code."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

#: docs/architecture.md lists the formats
FORMAT_VERSION = 2


@contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[IO[bytes]]:
    """Write beside ``path`` and rename at the end, so that a failure leaves the old file whole."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        with open(draft := Path(folder, target.name), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


class NewerFormatError(ValueError):
    """A later release wrote the file."""


def check_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{source} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade sb3_neural_td"
        )


@contextmanager
def reading(path: str | os.PathLike, kind: str) -> Iterator[IO[bytes]]:
    """Open a file, and turn whatever a damaged or foreign one raises into one clear error."""
    with open(path, "rb") as file:
        try:
            yield file
        except (NewerFormatError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"{path} is not {kind}, or it is damaged ({type(error).__name__}: {cause})") from error
