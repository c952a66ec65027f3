"""Finds the images in a folder, and remembers the answer for large ones."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped

from cait_jax.data import cache
from cait_jax.data.decoding import looks_like_image
from cait_jax.errors import CaitError

CACHE_FROM = 100_000  # files; a smaller folder is scanned in under a second

# A file with one of these endings is meant to be an image, and is reported if it is not.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".avif", ".heic"),
    *(".heif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".jp2"),
)
_CLUTTER = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "desktop.ini"),
}


class Listing(NamedTuple):
    """Arrays rather than lists: a million paths load, pickle and hash in a moment."""

    paths: Shaped[np.ndarray, " images"]  # bytes, relative to the folder, sorted
    sizes: Int64[np.ndarray, " images"]


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """The given files, and the images at any depth in the given folders, one at a time."""
    roots = [Path(path).expanduser() for path in paths]
    for root in roots:
        if not root.exists():
            raise CaitError(f"There is no file or folder {root}. Check the path.")
    return (
        Path(file) for root in roots for file in (_walk(str(root)) if root.is_dir() else [root])
    )


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(str(folder)) if entry.is_dir()]


def list_images(folder: Path) -> Listing:
    """Every image under `folder`."""
    root = os.path.join(folder.resolve(), "")
    key = ("listing", root, _SUFFIXES, sorted(_CLUTTER))
    # Adding, removing or renaming a file changes the time of the folder that holds it.
    known = cache.load(key)
    if known and [_modified(f) for f in known["folders"]] == known["times"].tolist():
        return Listing(known["paths"], known["sizes"])

    started = time.time_ns()
    times: dict[str, int] = {}
    files = list(_walk(root, on_folder=lambda path: times.update({path: _modified(path)})))
    paths = np.array([os.fsencode(file[len(root) :]) for file in files], dtype=bytes)
    sizes = np.array([_size(file) for file in files], np.int64)
    order = np.argsort(paths, kind="stable")
    listing = Listing(paths[order], sizes[order])

    # File systems round their times, so a folder changed just now could change again unnoticed.
    if len(files) >= CACHE_FROM and max(times.values()) < started - 2e9:
        folders, stamps = np.array(list(times)), np.array(list(times.values()))
        cache.store(key, folders=folders, times=stamps, **listing._asdict())
    return listing


def _walk(
    folder: str, on_folder: Callable[[str], None] = lambda _: None, above: tuple[str, ...] = ()
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return
    on_folder(folder)
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, on_folder, (*above, real))
        elif entry.name.lower().endswith(_SUFFIXES):
            if entry.is_file() or entry.is_symlink():  # a dead link is reported when it is read
                yield entry.path
        elif entry.is_file() and looks_like_image(entry.path):
            yield entry.path


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise CaitError(
            f"Cannot list {folder}: {error.strerror}. Make it readable or move it away."
        ) from error
    return sorted(kept, key=lambda entry: entry.name)


def _modified(folder: str) -> int:
    return os.stat(folder).st_mtime_ns if os.path.isdir(folder) else -1


def _size(file: str) -> int:
    try:
        return os.path.getsize(file)
    except OSError:
        return -1
