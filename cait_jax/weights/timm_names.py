"""The table between timm's tensor names and our parameters. It serves both directions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from cait_jax.model.config import ModelConfig
from cait_jax.model.parameters import Params, flatten, param_shapes, unflatten
from cait_jax.weights.tensors import Tensors, require_exactly

# Our name, then timm's. A layer has a kernel or a scale, which timm calls `weight`, and a bias.
_LAYERS = {
    "embedding": "patch_embed.proj",
    "norm": "norm",
    "head": "head",
    "distillation_head": "head_dist",
    "norm_1": "norm1",
    "norm_2": "norm2",
    "attention/qkv": "attn.qkv",
    "attention/query": "attn.q",
    "attention/key": "attn.k",
    "attention/value": "attn.v",
    "attention/out": "attn.proj",
    "mlp/hidden": "mlp.fc1",
    "mlp/out": "mlp.fc2",
}
_NAMES = {
    f"{ours}/{leaf}": f"{theirs}.{'bias' if leaf == 'bias' else 'weight'}"
    for ours, theirs in _LAYERS.items()
    for leaf in ("kernel", "scale", "bias")
} | {
    "attention/logits_kernel": "attn.proj_l.weight",
    "attention/logits_bias": "attn.proj_l.bias",
    "attention/weights_kernel": "attn.proj_w.weight",
    "attention/weights_bias": "attn.proj_w.bias",
    "gamma_1": "gamma_1",
    "gamma_2": "gamma_2",
    "class_token": "cls_token",
    "distillation_token": "dist_token",
}
_STACKS = {"blocks": "blocks", "class_blocks": "blocks_token_only"}
# timm keeps these as consecutive rows of `pos_embed`.
_POSITIONS = ("class_token_position", "distillation_token_position", "embedding/positions")


class _Layout(NamedTuple):
    to_timm: Callable[[np.ndarray], np.ndarray]
    from_timm: Callable[[np.ndarray], np.ndarray]


def to_timm(config: ModelConfig, params: Params) -> Tensors:
    flat = {path: np.asarray(value) for path, value in flatten(params).items()}
    tensors = {"pos_embed": np.vstack([flat.pop(p) for p in _POSITIONS if p in flat])[None]}
    for path, value in flat.items():
        parts = value if _stack_of(path) else [value]
        layout = _layout(config, path)
        tensors.update(zip(_timm_names(config, path), map(layout.to_timm, parts), strict=True))
    return tensors


def from_timm(config: ModelConfig, tensors: Tensors, source: str) -> Params:
    shapes = param_shapes(config)
    blank = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), shapes)
    require_exactly(tensors, to_timm(config, blank), source)

    paths = flatten(shapes)
    *tokens, patches = (path for path in _POSITIONS if path in paths)
    rows = tensors["pos_embed"][0]
    flat = dict(zip(tokens, rows, strict=False)) | {patches: rows[len(tokens) :]}
    for path in paths.keys() - flat.keys():
        parts = [_layout(config, path).from_timm(tensors[n]) for n in _timm_names(config, path)]
        flat[path] = np.stack(parts) if _stack_of(path) else parts[0]
    return unflatten(flat)


def _stack_of(path: str) -> str | None:
    return _STACKS.get(path.partition("/")[0])


def _timm_names(config: ModelConfig, path: str) -> Iterator[str]:
    if prefix := _stack_of(path):
        stack, _, inner = path.partition("/")
        yield from (f"{prefix}.{block}.{_NAMES[inner]}" for block in range(config.stacks[stack]))
    else:
        yield _NAMES[path]


def _layout(config: ModelConfig, path: str) -> _Layout:
    if path == "embedding/kernel":  # A convolution's [out, colour, row, column] in timm.
        shape = (config.patch_size, config.patch_size, 3, config.width)
        return _Layout(
            lambda x: x.reshape(shape).transpose(3, 2, 0, 1),
            lambda x: x.transpose(2, 3, 1, 0).reshape(-1, config.width),
        )
    if path.endswith("kernel"):  # The square mixing matrices too.
        return _Layout(np.transpose, np.transpose)
    if path.endswith("_token"):
        return _Layout(lambda x: x[None, None], np.ravel)
    return _Layout(np.asarray, np.asarray)
