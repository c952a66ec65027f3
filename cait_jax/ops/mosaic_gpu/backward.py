"""The backward kernels: one whose rows are queries, then one whose rows are keys.

Every sweep recomputes the probabilities from q, k and the denominators. No block adds to what
another writes, so the gradients are the same on every run.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.mosaic_gpu.block import Sum, using
from cait_jax.ops.mosaic_gpu.memory import Heads, Rows, global_shape
from cait_jax.ops.mosaic_gpu.mixer import Mixer, Tables
from cait_jax.ops.mosaic_gpu.plan import MOST_HEADS, Plan
from cait_jax.ops.mosaic_gpu.products import Correlation, Dots, WeightedSum
from cait_jax.ops.mosaic_gpu.statistics import ColumnStatistic, RowStatistic, RowSum, statistic_type
from cait_jax.ops.mosaic_gpu.tiles import CHANNELS, ROWS, Index, PerHead, Ref, Stream

# Each warpgroup writes its share of the maps' gradients to these pages of one array.
_WEIGHTS, _LOGITS = range(2)


@functools.partial(jax.jit, static_argnums=0)  # Traced once, however often it is used.
def backward(
    plan: Plan,
    qkv: Float[Array, "batch tokens all_heads channels"],
    mixing: HeadMixing,
    log_norms: Float[Array, "batch heads padded_tokens"],
    d_out: Float[Array, "batch tokens heads channels"],
) -> tuple[Float[Array, "batch tokens all_heads channels"], HeadMixing]:
    """Returns the gradients of `qkv` and `mixing`."""

    def talking_heads_d_queries(*refs: Ref) -> None:
        _QueryKernel(plan, *refs).run()

    def talking_heads_d_keys(*refs: Ref) -> None:
        _KeyKernel(plan, *refs).run()

    block, batch = plan.block, len(qkv)
    flat_qkv, flat_d_out = (x.reshape(global_shape(block, batch)) for x in (qkv, d_out))
    inputs = flat_qkv, flat_d_out, Tables.of(mixing), log_norms
    pages = _LOGITS + pl.cdiv(plan.key_heads, MOST_HEADS)
    shares = (batch, block.tiles, block.warpgroups, pages, plan.softmax_heads, ROWS)
    out_type = (
        jax.ShapeDtypeStruct(flat_qkv.shape, qkv.dtype),
        statistic_type(block, batch, plan.softmax_heads),
        jax.ShapeDtypeStruct(shares, jnp.float32),
    )
    begun, means, d_maps = block.launch(talking_heads_d_queries, batch, out_type)(*inputs)
    d_qkv = jax.new_ref(begun)  # The second kernel fills in the rest.
    block.launch(talking_heads_d_keys, batch, ())(*inputs, d_qkv, means)

    d_maps = d_maps.sum(axis=(0, 1, 2))
    d_logits = [Correlation.traces(page)[: plan.key_heads] for page in d_maps[_LOGITS:]]
    # The second bias adds a multiple of the sum of an image's values to each of its outputs.
    values, d_outs = (x.sum(1, dtype=jnp.float32) for x in (qkv[:, :, -plan.value_heads :], d_out))
    d_mixing = HeadMixing(
        logits_kernel=jnp.concatenate(d_logits) * CHANNELS**-0.5,
        logits_bias=jnp.zeros_like(mixing.logits_bias),  # It cancels in the softmax.
        weights_kernel=Correlation.traces(d_maps[_WEIGHTS])[
            : plan.softmax_heads, : plan.value_heads
        ],
        weights_bias=(values * d_outs).sum(axis=(0, 2)),
    )
    return jax.freeze(d_qkv).reshape(qkv.shape), d_mixing


class _Kernel:
    rows_are_keys = False

    def __init__(
        self, plan: Plan, qkv: Ref, d_out: Ref, tables: Tables, log_norms: Ref, d_qkv: Ref
    ) -> None:
        self.plan, self.d_out, self.log_norms = plan, Heads(d_out, 0, plan.value_heads), log_norms
        self.q, self.k, self.v = plan.split(qkv)
        self.d_q, self.d_k, self.d_v = plan.split(d_qkv)
        self.mixer = Mixer(plan.block, tables, plan.softmax_heads, self.rows_are_keys)


class _QueryKernel(_Kernel):
    """Finds the gradients of the queries and of both maps."""

    def __init__(self, plan: Plan, *refs: Ref) -> None:
        *shared, means, d_maps = refs
        super().__init__(plan, *shared)
        block = plan.block
        self.queries, self.d_outs = Rows(block, self.q), Rows(block, self.d_out)
        self.log_norm, self.mean = RowStatistic(block, self.log_norms), RowStatistic(block, means)
        self.d_maps = d_maps.at[block.image, block.tile, block.warpgroup]

    def run(self) -> None:
        @using(self.mixer, self.queries, self.d_outs, self.log_norm, self.mean)
        def _() -> None:
            self.find_means()
            if self.plan.correlates_with_d_queries:
                self.pass_back(to_map=True, query_heads=(0, self.q.size))
                return
            self.pass_back(to_map=True)
            self.plan.in_groups(self.q.size)(lambda *heads: self.pass_back(query_heads=heads))

    def find_means(self) -> None:
        """Also finds the second map's gradient, which needs no mean."""
        block, mixer = self.plan.correlating, self.mixer
        dots, d_weights = Dots(block, self.queries, self.k), Dots(block, self.d_outs, self.v)
        d_kernel = Correlation(block, self.d_maps.at[_WEIGHTS])

        def terms(step: Index) -> list[PerHead]:
            p = mixer.probabilities(dots(step), self.log_norm.at(block.columns), jnp.float32)
            d_kernel.set_x(p)
            d_w = d_weights(step)
            return [list(map(operator.mul, p, mixer.d_probabilities(d_w))), d_w]

        first = [self.log_norm.load, mixer.wait, self.queries.wait, self.d_outs.wait]
        block.sweep(terms, [RowSum(self.mean), d_kernel], [dots, d_weights], first)

    def pass_back(self, to_map: bool = False, query_heads: tuple[Index, int] | None = None) -> None:
        """Goes back through the softmax to the first map, to some queries, or to both."""
        block, mixer = self.plan.block if query_heads else self.plan.correlating, self.mixer
        dots, d_weights = Dots(block, self.queries, self.k), Dots(block, self.d_outs, self.v)
        pages = range(_LOGITS, self.d_maps.shape[0]) if to_map else ()
        d_kernels = [Correlation(block, self.d_maps.at[page]) for page in pages]
        sums: list[Sum] = [*d_kernels]
        if query_heads:
            sums.append(d_q := WeightedSum(block, self.k, self.d_q, *query_heads))

        def products(step: Index) -> PerHead | Stream:
            if not to_map:
                return dots.for_mixing(step)
            found = dots(step)
            for page, d_kernel in enumerate(d_kernels):
                d_kernel.set_x(found[page * MOST_HEADS :][:MOST_HEADS])
            return found

        def terms(step: Index) -> list[PerHead]:
            probabilities = mixer.probabilities(products(step), self.log_norm.at(block.columns))
            d_logits = mixer.d_logits(probabilities, d_weights(step), self.mean.at(block.columns))
            return [
                d_logits if isinstance(s, Correlation) else mixer.d_dots(d_logits, d_q.heads)
                for s in sums
            ]

        block.sweep(terms, sums, [dots, d_weights])


class _KeyKernel(_Kernel):
    """Finds the gradients of the keys and values. Its tiles are the other's, transposed."""

    rows_are_keys = True

    def __init__(self, plan: Plan, *refs: Ref) -> None:
        *shared, self.means = refs
        super().__init__(plan, *shared)
        self.keys, self.values = Rows(plan.block, self.k), Rows(plan.block, self.v)

    def run(self) -> None:
        @using(self.mixer, self.keys, self.values)
        def _() -> None:
            self.find_d_values()
            self.values.wait()
            self.plan.in_groups(self.k.size)(self.find_d_keys)

    def find_d_values(self) -> None:
        block, mixer = self.plan.light, self.mixer
        dots, log_norm = Dots(block, self.keys, self.q), ColumnStatistic(block, self.log_norms)
        d_v = WeightedSum(block, self.d_out, self.d_v, 0, self.v.size)

        def terms(step: Index) -> list[PerHead]:
            probabilities = mixer.probabilities(dots.for_mixing(step), log_norm.at(step))
            return [mixer.weights(probabilities, d_v.heads)]

        block.sweep(terms, [d_v], [dots, log_norm], first=[mixer.wait, self.keys.wait])

    def find_d_keys(self, first_head: Index, heads: int) -> None:
        block, mixer = self.plan.block, self.mixer
        dots, d_weights = Dots(block, self.keys, self.q), Dots(block, self.values, self.d_out)
        log_norm, mean = ColumnStatistic(block, self.log_norms), ColumnStatistic(block, self.means)
        d_k = WeightedSum(block, self.q, self.d_k, first_head, heads)

        def terms(step: Index) -> list[PerHead]:
            probabilities = mixer.probabilities(dots.for_mixing(step), log_norm.at(step))
            d_logits = mixer.d_logits(probabilities, d_weights(step), mean.at(step))
            return [mixer.d_dots(d_logits, d_k.heads)]

        block.sweep(terms, [d_k], [dots, d_weights, log_norm, mean])
