"""Process-wide set-up: logging, the compilation cache, and joining the other hosts."""

import glob
import importlib.util
import logging
import os
import signal
import sys
import threading
from typing import Any

import jax
from tqdm.contrib import DummyTqdmFile

from cait_jax.data import cache
from cait_jax.errors import require

STARTUP_SECONDS = 300


def configure_process() -> None:
    handler = logging.StreamHandler(DummyTqdmFile(sys.stderr))  # Prints above a progress bar.
    handler.setFormatter(logging.Formatter("%(message)s"))
    ours = logging.getLogger("cait_jax")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
    # What goes wrong in these reaches the user as an error of ours.
    for library in ("absl", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.CRITICAL)

    os.environ.setdefault("EPATH_USE_TF", "0")  # Else a gs:// path imports TensorFlow, if present.

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache.root() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def simulate_devices(count: int) -> None:
    require(1 <= count <= 4096, f"--dry_run is {count}; give a number of devices from 1 to 4096.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def join_hosts(
    address: str | None = None,
    count: int | None = None,
    index: int | None = None,
    seconds: int = STARTUP_SECONDS,
) -> None:
    """Joins the other processes, if the flags or the environment say that there are any."""
    flags = (address, count, index)
    if flags == (None, None, None):
        if not (_under_slurm() or _on_tpu_pod()):
            return
        options: dict[str, Any] = {}
    else:
        require(
            address and ":" in address and count and index in range(count),
            "Several hosts need --coordinator_address=HOST:PORT, --num_processes=N and "
            "--process_id, from 0 to N - 1, all three.",
        )
        options = {"cluster_detection_method": "deactivate"}
        if str(address).startswith(("localhost:", "127.", "[::1]:")):  # Else it listens everywhere.
            options["coordinator_bind_address"] = address

    # When its own time runs out, JAX aborts the process with a stack trace.
    message = (
        f"Error: not every host joined within {seconds} s. Start the same command on each, check "
        "that all can reach the coordinator, or raise --startup_timeout."
    )
    watchdog = threading.Timer(seconds, _abort, (message, os.EX_TEMPFAIL))
    watchdog.start()
    try:
        jax.distributed.initialize(*flags, initialization_timeout=seconds + 60, **options)
    finally:
        watchdog.cancel()
    # JAX would swallow a SIGTERM that comes before the loop listens, when nothing is unsaved.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def leave(message: str, status: int) -> int:
    """Prints the last word. One process of many must not wait at exit for those still running."""
    if jax.distributed.is_initialized():
        watchdog = threading.Timer(15, os._exit, (status,))
        watchdog.daemon = True
        watchdog.start()
    print(message, file=sys.stderr, flush=True)
    return status


def _abort(message: str, status: int) -> None:
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def _under_slurm() -> bool:
    """Only `srun` sets the step's variables; a batch script alone is one process."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def _on_tpu_pod() -> bool:
    """A TPU VM learns of its fellows from its own metadata, unless the environment lists them."""
    chips = glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
    is_tpu = bool(chips) and importlib.util.find_spec("libtpu") is not None
    return is_tpu and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ",")
