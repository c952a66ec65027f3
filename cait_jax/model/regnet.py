"""RegNetY, the paper's teacher (Radosavovic et al., 2020), for inference only.

Each BatchNorm is folded into the convolution before it when the weights are loaded.
"""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.ops.precision import operand_dtype, product_precision


@dataclass(frozen=True)
class RegNetConfig:
    """RegNetY-16GF by default."""

    num_classes: int = 1000
    image_size: int = 224
    stem_width: int = 32
    widths: tuple[int, ...] = (224, 448, 1232, 3024)
    depths: tuple[int, ...] = (2, 4, 11, 1)
    group_width: int = 112
    precision: str = "auto"


class RegNetY(nn.Module):
    config: RegNetConfig

    @nn.compact
    def __call__(self, images: Float[Array, "batch size size 3"]) -> Float[Array, "batch classes"]:
        config = self.config
        x = nn.relu(self._conv("stem", images, config.stem_width, size=3, stride=2))
        for stage, (width, depth) in enumerate(zip(config.widths, config.depths, strict=True), 1):
            for block in range(1, depth + 1):
                x = self._bottleneck(f"s{stage}.b{block}", x, width, stride=2 if block == 1 else 1)
        pooled = x.mean(axis=(1, 2), dtype=jnp.float32)
        return nn.Dense(config.num_classes, precision="highest", name="head.fc")(pooled)

    @nn.nowrap
    def _bottleneck(self, name: str, x: Array, width: int, stride: int) -> Array:
        groups = width // self.config.group_width
        y = nn.relu(self._conv(f"{name}.conv1", x, width))
        y = nn.relu(self._conv(f"{name}.conv2", y, width, size=3, stride=stride, groups=groups))
        squeezed = y.mean(axis=(1, 2), keepdims=True)
        squeezed = nn.relu(self._conv(f"{name}.se.fc1", squeezed, x.shape[-1] // 4))
        y = y * nn.sigmoid(self._conv(f"{name}.se.fc2", squeezed, width))
        y = self._conv(f"{name}.conv3", y, width)
        if stride > 1:
            x = self._conv(f"{name}.downsample", x, width, stride=stride)
        return nn.relu(x + y)

    @nn.nowrap
    def _conv(
        self, name: str, x: Array, width: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> Array:
        dtype = operand_dtype(self.config.precision)
        return nn.Conv(
            width,
            (size, size),
            stride,
            padding=size // 2,
            feature_group_count=groups,
            dtype=dtype,
            precision=product_precision(dtype),
            name=name,
        )(x)
