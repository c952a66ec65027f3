"""Compiles the GPU attention kernels, and training steps with and without them, for an H100.

Needs `jax[cuda13]` but no GPU. It shows that the kernels fit the chip, not that they are right or
fast. Run it from the repository's root: `python -m experiments.compile_for_h100`.
"""

import functools
import os
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

import cait_jax as cait
from cait_jax import sharding
from cait_jax.ops import mosaic_gpu
from cait_jax.ops.check import SHAPES, random_problem, with_gradients
from cait_jax.training.config_files import freeze
from cait_jax.training.plan import make_plan
from cait_jax.training.step import trace_step

# Config, image size and batch.
STEPS = [
    ("cait_xxs24", 224, 256),
    ("cait_s24", 224, 256),
    ("cait_s24", 384, 64),
    ("cait_m48", 448, 16),
]


def absent_h100() -> Mesh:
    jax.devices()  # Loads the CUDA plug-in.
    description = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return Mesh(np.reshape(topology.devices, (1, 1)), sharding.AXES)


def report_kernels(mesh: Mesh, heads: int, tokens: int) -> None:
    """Prints what each kernel takes. Too much shared memory is an error when lowering."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        function = functools.partial(with_gradients, mosaic_gpu.attend)
        problem = jax.eval_shape(lambda: random_problem(2, tokens, heads, "bfloat16"))
        jax.jit(function, in_shardings=sharding.replicated(mesh)).lower(*problem).compile()
        del os.environ["MOSAIC_GPU_DUMP_TO"]
        for kernel in ("forward", "d_queries", "d_keys"):
            files = Path(folder).glob(f"talking_heads_{kernel}_*")
            log = "".join(file.read_text() for file in files if file.suffix in (".ptxas", ".txt"))
            registers, spilled, shared = (
                max(map(int, re.findall(pattern, log)))
                for pattern in (r"(\d+) registers", r"(\d+) bytes spill", r"smem_\w+=(\d+)")
            )
            print(
                f"{heads:5}  {tokens:6}  {kernel:9}  {registers:9}  {spilled:7}  {shared >> 10:10}"
            )


def step_gibibytes(mesh: Mesh, name: str, image_size: int, batch: int, attention: str) -> float:
    """The working memory of a training step, beyond its state and its batch."""
    settings = {
        "precision": "bfloat16",
        "model.image_size": image_size,
        "model.attention": attention,
        "train.batch_size": batch,
        "train.microbatch_size": batch,
    }
    classes = tuple(map(str, range(1000)))
    plan, _ = make_plan(freeze(cait.get_config(name, settings)), mesh, classes, batch, None)
    memory = trace_step(plan).lower().compile().memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes / 2**30


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    # Tuning needs the GPU, and Triton's matrix products cannot do without tuning.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    mesh = absent_h100()
    print("heads  tokens  kernel     registers  spilled  shared KiB")
    for heads, tokens in SHAPES:
        report_kernels(mesh, heads, tokens)
    print("\nconfig      pixels  batch  GiB with xla  GiB with mosaic_gpu")
    for name, size, batch in STEPS:
        plain, fused = (step_gibibytes(mesh, name, size, batch, a) for a in ("xla", "mosaic_gpu"))
        print(f"{name:10}  {size:6}  {batch:5}  {plain:12.2f}  {fused:19.2f}", flush=True)


if __name__ == "__main__":
    main()
