"""Keeps the results of slow scans between runs. Deleting them is always safe."""

import contextlib
import os
import uuid
import zipfile
from pathlib import Path

import numpy as np

from cait_jax.data.split import digest


def load(key: object) -> dict[str, np.ndarray] | None:
    """The arrays stored under `key`, or None if they are missing or damaged."""
    try:
        with _path(key).open("rb") as file, np.load(file) as arrays:
            return dict(arrays)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):
        return None


def store(key: object, **arrays: np.ndarray) -> None:
    """Stores the arrays if it can: a read-only home or a full disk only costs the next run time."""
    path = _path(key)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.npz")  # hosts may share a home
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            np.savez(partial, **arrays)  # type: ignore[arg-type]
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def root() -> Path:
    """The folder of all this package's caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cait-jax").expanduser()


def _path(key: object) -> Path:
    return root() / "data" / f"{digest(key)}.npz"
