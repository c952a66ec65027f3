"""Linear layers, the norm and the MLP, with the authors' initialisation."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from cait_jax import ops
from cait_jax.model.config import ModelConfig
from cait_jax.ops.precision import product_precision

# The authors truncate at ±2, a hundred deviations out, so this is a plain normal.
normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    """A linear layer, or several side by side: one for each of `roles`.

    The residual scheme sets each role's starting values.
    """

    config: ModelConfig
    features: int
    roles: tuple[str, ...]
    dtype: jnp.dtype | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "*leading inputs"]) -> Float[Array, "*leading outputs"]:
        if self.config.scheme.scalar_biases and self.config.norm == "none":
            x = x + self.param("input_bias", nn.initializers.zeros, ())
        kernel = self.param("kernel", self._draw, x.shape[-1])
        bias = self.param("bias", nn.initializers.zeros, kernel.shape[1:])
        return ops.linear(x, kernel, bias, self.dtype or self.config.dtype)

    def _draw(self, key: PRNGKeyArray, inputs: int) -> Float[Array, "inputs outputs"]:
        scheme, shape = self.config.scheme, (inputs, len(self.roles), self.features)
        if scheme.xavier and self.roles != ("head",):
            kernel = nn.initializers.xavier_uniform(in_axis=0, out_axis=2, batch_axis=1)(key, shape)
        else:
            kernel = normal(key, shape)
        gains = jnp.array([scheme.gains(self.config).get(role, 1.0) for role in self.roles])
        return (kernel * gains[None, :, None]).reshape(inputs, -1)


class Norm(nn.Module):
    """LayerNorm; or, by `kind`, LayerNorm without parameters, or nothing."""

    kind: str
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: Float[Array, "*leading width"]) -> Float[Array, "*leading width"]:
        if self.kind == "none":
            return x
        x = ops.standardize(x, self.dtype)
        if self.kind == "folded":
            return x
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return x * ops.per_channel(scale, x) + ops.per_channel(bias, x)


class Mlp(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "*leading width"]) -> Float[Array, "*leading width"]:
        config = self.config
        hidden = Linear(config, config.mlp_width, ("mlp_in",), name="hidden")
        out = Linear(config, config.width, ("mlp_out",), name="out")
        # GELU costs less to redo in the backward pass than its result does to keep.
        return nn.remat(lambda out, x: out(ops.gelu(x)), prevent_cse=False)(out, hidden(x))


class PatchEmbedding(nn.Module):
    """Cuts an image into patches, embeds each linearly and adds its learned position."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch size size 3"]
    ) -> Float[Array, "batch patches width"]:
        config = self.config
        grid, patch, width = config.grid, config.patch_size, config.width
        pixels = patch * patch * 3
        gain = config.scheme.gains(config).get("embedding", 1.0)

        def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:  # PyTorch's default
            return gain * (nn.initializers.uniform(2.0)(key, shape) - 1) * pixels**-0.5

        kernel = self.param("kernel", uniform, (pixels, width))
        bias = self.param("bias", uniform, (width,))
        positions = self.param("positions", normal, (config.patches, width))

        patches = images.reshape(-1, grid, patch, grid, patch, 3).swapaxes(2, 3)
        patches = patches.reshape(-1, config.patches, pixels)
        # Rounding pixels to bfloat16 would cost as much accuracy as all the blocks' rounding.
        embedded = jnp.dot(patches, kernel, precision=product_precision(config.dtype))
        return embedded + (positions + bias[None])[None]
