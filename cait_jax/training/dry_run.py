"""Compiling a config without data, to see what it would need."""

import jax
from ml_collections import ConfigDict

from cait_jax.data import imagenet_class_names
from cait_jax.model import cost
from cait_jax.training.config_files import freeze
from cait_jax.training.plan import check, make_plan
from cait_jax.training.run import introduce
from cait_jax.training.step import trace_step

_IMAGENET_IMAGES = 1_281_167


def dry_run(config: ConfigDict, device_bytes: int) -> str:
    """Compiles the step for the present devices, as if for ImageNet's size and classes."""
    settings = freeze(config)
    plan, given = make_plan(
        settings, check(settings), imagenet_class_names(), _IMAGENET_IMAGES, device_bytes
    )
    memory = trace_step(plan, given.teacher).lower().compile().memory_analysis()
    assert memory is not None
    held, working = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
    # XLA's own count sees a loop's body once. The backward pass costs two forward passes.
    flops = 2 * (3 + plan.model.remat) * cost.multiply_adds(plan.model) * settings.train.batch_size
    return (
        f"{introduce(plan)}\n"
        f"Memory per device: {held + working:.2f} GiB ({held:.2f} state and batch, {working:.2f} "
        f"working), as compiled for {jax.default_backend()}\n"
        f"FLOPs per step: {flops:.3e} ({flops / plan.mesh.size:.3e} per device), "
        "not counting a teacher"
    )
