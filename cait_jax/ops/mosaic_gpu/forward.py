"""The forward kernel: one sweep for the softmax's denominators, and one for the output.

Flash attention needs only one because it can normalise last. Here the second map adds up heads
with different denominators, so those must be known first.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.mosaic_gpu import tiles
from cait_jax.ops.mosaic_gpu.block import using
from cait_jax.ops.mosaic_gpu.memory import Heads, Rows, global_shape
from cait_jax.ops.mosaic_gpu.mixer import Mixer, Tables
from cait_jax.ops.mosaic_gpu.plan import Plan
from cait_jax.ops.mosaic_gpu.products import Dots, WeightedSum
from cait_jax.ops.mosaic_gpu.statistics import MASKED, LogSumExp, RowStatistic, statistic_type
from cait_jax.ops.mosaic_gpu.tiles import Index, PerHead, Ref


@functools.partial(jax.jit, static_argnums=0)  # Traced once, however often it is used.
def forward(
    plan: Plan, qkv: Float[Array, "batch tokens all_heads channels"], mixing: HeadMixing
) -> tuple[Float[Array, "batch tokens heads channels"], Float[Array, "batch heads padded_tokens"]]:
    """Returns the output, and the base-2 logarithms of the denominators."""

    def talking_heads_forward(*refs: Ref) -> None:
        _Kernel(plan, *refs).run()

    shape = global_shape(plan.block, len(qkv))
    out_type = (
        jax.eval_shape(lambda x: x[:, :, : plan.value_heads].reshape(shape), qkv),
        statistic_type(plan.block, len(qkv), plan.softmax_heads),
    )
    kernel = plan.block.launch(talking_heads_forward, len(qkv), out_type)
    out, log_norms = kernel(qkv.reshape(shape), Tables.of(mixing))
    return out.reshape(*qkv.shape[:2], plan.value_heads, -1), log_norms


class _Kernel:
    def __init__(self, plan: Plan, qkv: Ref, tables: Tables, out: Ref, log_norms: Ref) -> None:
        self.plan, self.out = plan, Heads(out, 0, plan.value_heads)
        q, self.k, self.v = plan.split(qkv)
        self.queries = Rows(plan.block, q)
        self.mixer = Mixer(plan.block, tables, plan.softmax_heads)
        self.log_norm = RowStatistic(plan.block, log_norms)

    def run(self) -> None:
        @using(self.mixer, self.queries, self.log_norm)
        def _() -> None:
            self.find_denominators()
            self.plan.in_groups(self.v.size)(self.find_output)

    def find_denominators(self) -> None:
        block = self.plan.light
        dots = Dots(block, self.queries, self.k)

        def terms(step: Index) -> list[PerHead]:
            keys = tiles.indices(block.columns, 1) + block.first_column(step, block.warpgroup)
            mask = jnp.where(keys < block.tokens, 0.0, MASKED)
            return [self.mixer.logits(dots.for_mixing(step), lambda _: mask)]

        first = [self.mixer.wait, self.queries.wait]
        block.sweep(terms, [LogSumExp(self.log_norm)], [dots], first)

    def find_output(self, first_head: Index, heads: int) -> None:
        block = self.plan.light
        dots = Dots(block, self.queries, self.k)
        out = WeightedSum(block, self.v, self.out, first_head, heads)

        def terms(step: Index) -> list[PerHead]:
            found = dots.for_mixing(step)
            probabilities = self.mixer.probabilities(found, self.log_norm.at(block.columns))
            return [self.mixer.weights(probabilities, out.heads)]

        block.sweep(terms, [out], [dots])
