"""Getting each step's arguments onto the devices before the step needs them."""

import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from cait_jax import data, sharding
from cait_jax.training.plan import Plan


@contextlib.contextmanager
def device_batches(plan: Plan, split: data.Split, step: int) -> Iterator[Iterator[data.TrainBatch]]:
    """The global batches from `step` to the end; each is sent while the step before it runs."""
    config = plan.config
    with (
        data.train_batches(
            split,
            plan.preprocessing,
            config.augment,
            batch_size=config.train.batch_size,
            seed=config.seed,
            start_step=step,
            rows=sharding.host_rows(config.train.batch_size, plan.mesh),
            workers=config.data.workers,
        ) as rows,
        ThreadPoolExecutor(1) as sender,
    ):

        def fetch() -> data.TrainBatch:
            return sharding.to_global(next(rows), plan.mesh)

        def one_ahead() -> Iterator[data.TrainBatch]:
            upcoming = sender.submit(fetch)
            for _ in range(step + 1, plan.steps):
                current, upcoming = upcoming, sender.submit(fetch)
                yield current.result()
            yield upcoming.result()

        yield one_ahead()


def device_votes(plan: Plan) -> dict[tuple[bool, ...], Any]:
    """Each pair of answers that this host may give to "stop?" and "save?"."""
    return {
        answers: sharding.to_global(np.array([answers] * jax.local_device_count()), plan.mesh)
        for answers in itertools.product((False, True), repeat=2)
    }
