"""Worker processes that cannot outlive their parent.

Grain's own workers, like all that `multiprocessing` spawns, run the user's script again, die of a
Ctrl-C meant for the training loop and survive a parent that is killed. These are plain children
that answer requests on a pipe, and exit when it closes, which it does however the parent ends.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Request = TypeVar("Request")
Reply = TypeVar("Reply")

# Slurm and systemd signal every process of a job; the parent decides when the workers stop.
_START = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from cait_jax.data.workers import serve
serve()
"""
_ONE_THREAD = {"OPENCV_FOR_THREADS_NUM": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def in_processes(
    function: Callable[[Request], Reply], count: int
) -> Iterator[Callable[[Request], Reply]]:
    """A stand-in for `function` that `count` threads can call at once, each using one process."""
    pickled = pickle.dumps(function, pickle.HIGHEST_PROTOCOL)
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def call(request: Request) -> Reply:
        worker = idle.get()
        try:
            return worker.call(request)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(contextlib.closing(_Worker(pickled))))
        yield call


class _Worker:
    def __init__(self, pickled_function: bytes) -> None:
        self._unsent = pickled_function  # Sending waits for the process to start, so it is put off.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,
        )

    def call(self, request: Any) -> Any:
        message, self._unsent = self._unsent + pickle.dumps(request), b""
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
            reply, error = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as lost:
            raise RuntimeError(
                f"A data worker died (exit status {self._process.wait()}). "
                "If memory ran out, lower data.workers."
            ) from lost
        if error:
            raise error
        return reply

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes and waits
            pass


def serve() -> None:
    """A worker's life: receive a function, then answer requests with it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not end up among the replies.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        while True:
            request = pickle.load(sys.stdin.buffer)
            answer: tuple[Any, Exception | None]
            try:
                answer = function(request), None
            except Exception as error:
                error.add_note(f"In a data worker:\n{traceback.format_exc()}")
                answer = None, error
            pickle.dump(answer, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    os._exit(0)  # An orderly exit would try to flush the broken pipe again, and complain.
