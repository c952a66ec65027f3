"""One run to a workdir. A crashed run never blocks its own restart."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

import jax
from etils import epath

from cait_jax import hosts, storage
from cait_jax.errors import CaitError, require

HEARTBEAT_SECONDS = 5.0  # A bucket allows one write a second to an object.


@contextlib.contextmanager
def locked(workdir: epath.Path) -> Iterator[None]:
    """The leader holds the lock for all processes, which must see the same folder."""
    with contextlib.ExitStack() as stack:
        with hosts.together(), storage.writing(workdir):
            if hosts.is_leader():
                hold = _lease if storage.is_bucket(workdir) else _file_lock
                stack.enter_context(hold(workdir / ".lock"))
        if jax.process_count() > 1:
            _require_shared(workdir)
        yield


@contextlib.contextmanager
def _file_lock(path: epath.Path) -> Iterator[None]:
    """The operating system lets go of this when the process ends, however it ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(path) from None
        yield


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting an object; one left alone has lapsed."""
    if (seen := _read(path)) is not None:
        for _ in range(4):
            time.sleep(HEARTBEAT_SECONDS)
            if _read(path) not in (seen, None):
                raise _in_use(path)
    name, released = uuid.uuid4().hex, threading.Event()
    path.write_text(name)
    time.sleep(HEARTBEAT_SECONDS / 2)  # Of two that start together, the later writer stays.
    if _read(path) != name:
        raise _in_use(path)

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                path.write_text(f"{name} {time.time()}")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        path.unlink(missing_ok=True)


def _require_shared(workdir: epath.Path) -> None:
    probe = workdir / hosts.gather(f".probe-{uuid.uuid4().hex}")[0]
    with hosts.together():
        if hosts.is_leader():
            storage.write(probe, b"")
    blind = [index for index, seen in enumerate(hosts.gather(probe.exists())) if not seen]
    if hosts.is_leader():
        probe.unlink()
    require(
        not blind,
        f"Processes {blind} do not see the same workdir as process 0. "
        "Put --workdir in a gs:// bucket or on a file system that all hosts share.",
    )


def _read(path: epath.Path) -> str | None:
    try:
        return path.read_text()
    except FileNotFoundError:
        return None


def _in_use(path: epath.Path) -> CaitError:
    return CaitError(
        f"Another run is using {path.parent}. Wait for it, stop it, or choose another --workdir."
    )
