"""Agreement among the processes of a run. With one process, none of this communicates."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from cait_jax.errors import CaitError


def is_leader() -> bool:
    """Whether this is the process that prints and writes the logs."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, as JSON carries it. All processes must call this together."""
    encoded = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(encoded)]
    length = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
    rows = multihost_utils.process_allgather(np.frombuffer(encoded.ljust(length), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raises on every process an error that any one met, so that none waits for it in vain."""
    try:
        yield
    except CaitError as error:
        gather(str(error))
        raise
    for index, message in enumerate(gather(None)):
        if message is not None:
            raise CaitError(f"Process {index}: {message}")
