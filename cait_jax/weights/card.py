"""A model described in a small table, which is how a notebook shows it."""

import html

from cait_jax.model import cost
from cait_jax.model.parameters import count_params
from cait_jax.weights.native import Weights

_NAMES_SHOWN = 10


def html_card(weights: Weights) -> str:
    config, names, crop = weights.config, weights.class_names, weights.preprocessing
    attention = "talking heads" if config.talking_heads else "standard"
    readouts = {
        "class_attention": f"class attention of depth {config.class_attention_depth}",
        "insert": f"a class token from block {config.class_token_layer}",
        "average": "the mean of the patches",
    }
    distilled = config.distillation_token != "none"
    rows = {
        "Network": config.summary(),
        "Attention": f"{attention}, in {config.dtype}",
        "Readout": readouts[config.class_token] + ", and a distillation token" * distilled,
        "Parameters": f"{count_params(weights.params):,}",
        "Multiply-adds": f"{cost.multiply_adds(config) / 1e6:,.1f} million an image",
        "Input": f"{crop.interpolation} resize, crop ratio {crop.crop_ratio:g}",
        f"{len(names):,} classes": ", ".join(names[:_NAMES_SHOWN])
        + ", …" * (len(names) > _NAMES_SHOWN),
    }
    # The classes keep MathJax from reading dollar signs in names.
    start = '<td style="text-align: left" class="tex2jax_ignore mathjax_ignore">'
    body = "".join(f"<tr><th>{k}</th>{start}{html.escape(v)}</td></tr>" for k, v in rows.items())
    return f"<table>{body}</table>"
