"""Files that carry a format version, are written atomically, and load without running code."""

import os
import secrets
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

#: docs/architecture.md lists the formats
FORMAT_VERSION = 4
DRAFT_PREFIX = ".saving-"
#: Seconds after which a draft that nobody writes to is taken for what a killed save left behind
ABANDONED = 3600


@contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[IO[bytes]]:
    """
    Write beside ``path`` and rename at the end, so that a failure leaves the old file whole.

    Where the system allows, the draft has no name until it is complete, so even a killed process leaves nothing behind.
    Elsewhere, a later save in the same folder removes it.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(DRAFT_PREFIX + secrets.token_hex(8))
    unnamed = _open_unnamed(target.parent)
    try:
        with open(draft if unnamed is None else unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # The path is absolute, so ``src_dir_fd`` only makes Python use the call that follows links.
                os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> int | None:
    """A file in ``folder`` that can be given a name later. Only Linux has them, and not on every file system."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        return None


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(DRAFT_PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):  # another process may have renamed it, or own it
            if time.time() - draft.stat().st_mtime > ABANDONED:
                draft.unlink()


class NewerFormatError(ValueError):
    """A later release wrote the file."""


def check_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{source} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade sb3_neural_td"
        )


def check_archive(file: IO[bytes]) -> None:
    """Raise if a member of a zip file fails its checksum, which torch does not test. The file is rewound."""
    with zipfile.ZipFile(file) as archive:
        damaged = archive.testzip()
    if damaged:
        raise ValueError(f"{damaged} fails its checksum")
    file.seek(0)


@contextmanager
def reading(path: str | os.PathLike, kind: str) -> Iterator[IO[bytes]]:
    """Open a file, and turn whatever a damaged or foreign one raises into one clear error."""
    with open(path, "rb") as file:
        try:
            yield file
        except NewerFormatError, MemoryError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"{path} is not {kind}, or it is damaged ({type(error).__name__}: {cause})") from error
