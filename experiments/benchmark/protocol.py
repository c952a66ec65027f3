"""What the two workers share. It imports neither JAX nor PyTorch."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_SECONDS_PER_TURN = 0.5


@dataclass(frozen=True)
class Case:
    model: str
    folder: str
    training: bool
    batch: int
    precision: str
    compile: str  # What torch.compile is given: the "whole" model, its "blocks", or "nothing".

    @property
    def variant(self) -> str:
        return self.model.split("@")[0]

    @property
    def size(self) -> int:
        return int(self.model.split("@")[1])

    def images(self, count: int) -> np.ndarray:
        shape = (count, self.size, self.size, 3)
        return np.random.default_rng(0).standard_normal(shape, np.float32)


def given_case() -> Case:
    return Case(**json.loads(sys.argv[1]))


def per_second(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Calls are queued back to back; the first says how many fill a turn."""
    started = time.perf_counter()
    wait(call())
    once = time.perf_counter() - started
    if once > _SECONDS_PER_TURN:
        return 1 / once
    count, started = round(_SECONDS_PER_TURN / once), time.perf_counter()
    for _ in range(count):
        result = call()
    wait(result)
    return count / (time.perf_counter() - started)


def serve(**answers: Callable[[], Any]) -> None:
    for request in sys.stdin:
        print(json.dumps(answers.get(request.strip(), dict)()), flush=True)
