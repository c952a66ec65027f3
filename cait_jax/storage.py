"""Files on a disk or in a `gs://` bucket, written so that a crash leaves no half of one."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from cait_jax.errors import CaitError

PathLike = str | os.PathLike[str]


def absolute(path: PathLike) -> epath.Path:
    if not is_bucket(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    # gcsfs trusts a listing for ever, and would miss what Orbax and the other hosts write.
    epath.backend.fsspec_backend.fs(path).dircache.use_listings_cache = False
    return epath.Path(path)


def is_bucket(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except Exception as error:
        refused = isinstance(error, OSError) or is_bucket(path)  # Its client has errors of its own.
        if isinstance(error, CaitError) or not refused:
            raise
        raise CaitError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            "Make room there, or choose a place you can write to."
        ) from error


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[IO[bytes]]:
    """Gives a file that takes the place of `path`, all at once, when the block succeeds."""
    with writing(path):
        if is_bucket(path):  # An upload is atomic there, and a rename is not.
            buffer = io.BytesIO()
            yield buffer
            path.write_bytes(buffer.getvalue())
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def write(path: epath.Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def move_folder(source: epath.Path, target: epath.Path) -> None:
    if not is_bucket(source):
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
        return
    for child in list(source.iterdir()):  # A bucket has no folders to rename, only objects.
        if child.is_dir():
            move_folder(child, target / child.name)
        else:
            child.copy(target / child.name, overwrite=True)
    source.rmtree(missing_ok=True)


def write_json(path: epath.Path, value: dict[str, Any]) -> None:
    write(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CaitError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def require_version(record: dict[str, Any], supported: int, path: PathLike) -> None:
    if (version := record.get("format_version")) != supported:
        raise CaitError(
            f"{path} has format version {version}, and this cait-jax reads version {supported}. "
            "Upgrade cait-jax."
        )
