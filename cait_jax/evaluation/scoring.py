"""Exact evaluation over all devices: every image counts once, at any batch size."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from clu import metrics
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from cait_jax import console, data, sharding, storage
from cait_jax.classifier import Classifier, load
from cait_jax.compilation import tuned_jit
from cait_jax.errors import require
from cait_jax.evaluation.splits import data_config, open_for
from cait_jax.model.config import ModelConfig
from cait_jax.model.cost import inference_batch_size
from cait_jax.model.folding import fast_forward, fast_params
from cait_jax.model.parameters import Params


@flax.struct.dataclass
class _ClassCounts(metrics.Metric):
    right: Int[Array, " classes"]
    seen: Int[Array, " classes"]
    broken: Int[Array, ""]

    @classmethod
    def from_model_output(
        cls,
        *,
        label: Bool[Array, "batch classes"],
        top1: Array,
        mask: Array,
        broken: Array,
        **_: Any,
    ) -> "_ClassCounts":
        seen = label & mask[:, None]
        return cls((seen & top1[:, None]).sum(axis=0), seen.sum(axis=0), broken.sum())

    def merge(self, other: "_ClassCounts") -> "_ClassCounts":
        return jax.tree.map(jnp.add, self, other)


_Metrics = metrics.Collection.create(
    top5=metrics.Average.from_output("top5"),
    loss=metrics.Average.from_output("loss"),
    classes=_ClassCounts,
)


def evaluate(
    model: Classifier | storage.PathLike,
    source: storage.PathLike | None = None,
    *,
    split: str | None = None,
    data_dir: str | None = None,
    batch_size: int | None = None,
    per_class: bool = False,
    exif: bool | None = None,
    precision: str | None = None,
) -> dict[str, Any]:
    """`top1`, `top5`, `loss`, `count`, the number of `broken` images, and `per_class` if asked.

    The data's classes are matched to the model's by name or WordNet id. A workdir needs no
    `source`. `exif` and `precision` override the model's own.
    """
    require(batch_size is None or batch_size > 0, f"The batch size is {batch_size}; use 1 or more.")
    config = data_config(model, source, split, data_dir)
    model = model if isinstance(model, Classifier) else load(model)
    if precision is not None:
        model = model.replace(config=replace(model.config, precision=precision))
    if exif is not None:
        model = model.replace(preprocessing=replace(model.preprocessing, exif=exif))
    images = open_for(model, config)

    mesh = sharding.make_mesh()
    params = model.params
    if mesh.size > 1:
        params = sharding.to_devices(params, sharding.fsdp_shardings(params, mesh))
    with console.Progress("image", len(images)) as progress:
        scores = score(
            model.config, params, model.preprocessing, images, mesh, batch_size, progress.advance
        )
    return scores if per_class else {k: v for k, v in scores.items() if k != "per_class"}


def score(
    config: ModelConfig,
    params: Params,
    preprocessing: data.Preprocessing,
    split: data.Split,
    mesh: Mesh,
    batch_size: int | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> dict[str, Any]:
    """All processes must call this together, with `params` on the mesh."""
    wanted = min(batch_size or inference_batch_size(config) * mesh.size, len(split))
    batch_size = math.ceil(wanted / mesh.size) * mesh.size
    prepare, step = _compile(config, preprocessing, mesh)
    params, total = prepare(params), None
    rows = sharding.host_rows(batch_size, mesh)
    with data.eval_batches(split, preprocessing, batch_size=batch_size, rows=rows) as batches:
        for index, batch in enumerate(batches):
            batch = sharding.to_global(batch, mesh)
            jax.block_until_ready(total)  # One batch ahead of the devices is enough.
            update = step(params, batch)
            total = update if total is None else _merge(total, update)
            advance(min(batch_size, len(split) - index * batch_size))

    total = jax.device_get(total)
    right, seen = total.classes.right, total.classes.seen
    data.check_broken(int(total.classes.broken), len(split))
    count = int(seen.sum())
    return {
        "top1": int(right.sum()) / count,
        "top5": float(total.top5.total) / count,
        "loss": float(total.loss.total) / count,
        "count": count,
        "broken": int(total.classes.broken),
        "per_class": {
            split.class_names[i]: float(right[i] / seen[i]) for i in np.flatnonzero(seen)
        },
    }


@jax.jit
def _merge(total: metrics.Collection, update: metrics.Collection) -> metrics.Collection:
    return total.merge(update)


@functools.lru_cache(maxsize=8)
def _compile(config: ModelConfig, preprocessing: data.Preprocessing, mesh: Mesh) -> tuple[Any, Any]:
    def forward(params: Params, images: Array) -> Array:
        return fast_forward(config, params, preprocessing.normalize(images)).logits

    def step(params: Params, batch: data.EvalBatch) -> metrics.Collection:
        logits = sharding.on_each_device(forward, mesh, rows_out=True)(params, batch.images)
        classes, labels = jnp.arange(config.num_classes)[None], batch.labels[:, None]
        own = jnp.take_along_axis(logits, labels, axis=1)
        # Ties go to the earlier class, as in `predict`; a NaN is never right.
        rank = (~(logits <= own) | ((logits == own) & (classes < labels))).sum(axis=1)
        rank = jnp.where(jnp.isnan(own[:, 0]), config.num_classes + 5, rank)
        return _Metrics.single_from_model_output(
            top1=rank == 0,
            top5=(rank < 5).astype(jnp.float32),
            loss=jax.nn.logsumexp(logits, axis=1) - own[:, 0],
            label=classes == labels,
            mask=batch.valid,
            broken=batch.broken,
        )

    whole = sharding.replicated(mesh)
    prepare = jax.jit(functools.partial(fast_params, config), out_shardings=whole)
    return prepare, tuned_jit(step, out_shardings=whole)


def format_scores(scores: dict[str, Any]) -> str:
    broken = f" ({scores['broken']} more were broken)" if scores["broken"] else ""
    return (
        f"top-1 {scores['top1']:.2%}, top-5 {scores['top5']:.2%}, loss {scores['loss']:.4f} "
        f"on {scores['count']} images{broken}"
    )
