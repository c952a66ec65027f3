"""The learned maps across heads that make attention "talking heads"."""

from typing import NamedTuple

from jaxtyping import Array, Float


class HeadMixing(NamedTuple):
    """Two affine maps across heads, before and after the softmax. Kernels are [from, to]."""

    logits_kernel: Float[Array, "heads heads"]
    logits_bias: Float[Array, " heads"]
    weights_kernel: Float[Array, "heads heads"]
    weights_bias: Float[Array, " heads"]
