"""Finds the images in a folder, and remembers the answer for large ones."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int64, Shaped

from cait_jax.data import cache
from cait_jax.data.decoding import looks_like_image
from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)

CACHE_FROM = 100_000  # files; a smaller folder is listed in about a second
# File systems round their times, so a folder that has just changed could do so again unnoticed.
SETTLED_NS = 2 * 10**9
_UNSETTLED = -2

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

    def select(self, chosen: Bool[np.ndarray, " images"]) -> "Listing":
        return Listing(self.paths[chosen], self.sizes[chosen])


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
    if known and [_changed(f) for f in known["folders"]] == known["times"].tolist():
        return Listing(known["paths"], known["sizes"])

    times: dict[str, int] = {}

    def note_time(path: str) -> None:
        changed = _changed(path)
        times[path] = changed if time.time_ns() - changed > SETTLED_NS else _UNSETTLED

    names, sizes = [], []
    for file in _walk(root, note_time):
        names.append(os.fsencode(file[len(root) :]))
        sizes.append(_size(file))
        if len(names) == CACHE_FROM:
            logger.info("Listing the images in %s. Later runs will start faster.", folder)
    paths = np.array(names, bytes)
    order = np.argsort(paths, kind="stable")
    listing = Listing(paths[order], np.array(sizes, np.int64)[order])
    if len(names) >= CACHE_FROM:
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


def _changed(folder: str) -> int:
    """Not the modification time, which archives and copying tools set as they please."""
    return os.stat(folder).st_ctime_ns if os.path.isdir(folder) else -1


def _size(file: str) -> int:
    try:
        return os.path.getsize(file)
    except OSError:
        return -1
