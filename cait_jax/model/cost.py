"""What one image costs in arithmetic and memory, and so how many to process at once."""

import jax

from cait_jax.model.config import ModelConfig
from cait_jax.ops.attention import choose_implementation

ASSUMED_DEVICE_BYTES = 15 * 2**30  # What a "16 GB" accelerator leaves to a program.
_CPU_ACTIVATION_BYTES = 2**28  # More at once only falls out of the caches.
_CPU_TOKENS = 1200  # With far fewer, copying weights and adding up gradients cost more than that.


def multiply_adds(config: ModelConfig) -> int:
    """In one image's forward pass."""
    width, readouts = config.width, 1 + (config.distillation_token != "none")
    per_token = 4 * width**2 + 2 * width * config.mlp_width
    per_pair = 2 * width + 2 * config.heads**2 * config.talking_heads
    late = config.patches + readouts  # Tokens, once all have joined.
    early = late if config.is_vit else config.patches + (config.distillation_token == "early")
    per_block = {
        "blocks": early * per_token + early**2 * per_pair,
        "late_blocks": late * per_token + late**2 * per_pair,
        "class_blocks": 2 * config.patches * width**2 + readouts * (per_token + 2 * late * width),
    }
    return (
        config.patches * 3 * config.patch_size**2 * width
        + sum(length * per_block[stack] for stack, length in config.stacks.items())
        + readouts * width * config.num_classes
    )


def attention_implementation(config: ModelConfig) -> str:
    """The back end that will run; an error if the one named cannot serve this device or shape."""
    if not config.talking_heads:
        return "standard"
    extra = (config.class_token == "insert") + (config.distillation_token == "early")
    return choose_implementation(
        config.attention,
        tokens=config.patches + extra,
        heads=config.heads,
        channels=config.width // config.heads,
        dtype=config.dtype,
    )


def activation_bytes(config: ModelConfig, *, training: bool) -> int:
    """An estimate, per image, of what the pass holds at its peak."""
    itemsize, implementation = config.dtype.itemsize, attention_implementation(config)
    stream = config.patches * config.width
    block = itemsize * (6 * stream + config.patches * config.mlp_width)
    scores = 4 * config.heads * config.patches**2
    if implementation in ("standard", "reference"):  # These keep the attention tensor.
        block += 3 * scores
    working = 3 * block + 5 * scores * (implementation == "xla")
    if not training:
        return working // 2
    return working + config.depth * (4 * stream if config.remat else block)


def device_bytes() -> int | None:
    """An accelerator's usable memory; None on a CPU."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return None
    return (device.memory_stats() or {}).get("bytes_limit", ASSUMED_DEVICE_BYTES)


def microbatch_size(config: ModelConfig, rows: int, free_bytes: int | None) -> int:
    """The largest even split of a device's `rows` that fits in `free_bytes` (None: a CPU)."""
    image_bytes = activation_bytes(config, training=True)
    if free_bytes is not None:
        return _largest_divisor(rows, most=0.7 * free_bytes / image_bytes)
    most = max(_CPU_ACTIVATION_BYTES / image_bytes, _CPU_TOKENS / config.patches)
    size = _largest_divisor(rows, most)
    # A CPU's budget is soft, and image by image it would mostly be adding up gradients.
    return rows if size == 1 and rows * image_bytes <= 6 * _CPU_ACTIVATION_BYTES else size


def _largest_divisor(rows: int, most: float) -> int:
    return max(size for size in range(1, rows + 1) if rows % size == 0 and size <= max(most, 1))


def inference_batch_size(config: ModelConfig) -> int:
    """A power of two, for one device."""
    memory = device_bytes()
    budget = _CPU_ACTIVATION_BYTES // 4 if memory is None else memory // 8
    most = budget // activation_bytes(config, training=False)
    return 1 << (min(max(most, 1), 256).bit_length() - 1)
