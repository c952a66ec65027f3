"""Pictures of attention, of a run's curves, of a network's residual branches and of a sweep.

Each function returns a matplotlib figure, which a notebook shows, and saves it if given a `path`.
"""

import functools
import io
import os
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from cait_jax import storage
from cait_jax.classifier import Classifier, Images
from cait_jax.data import ImageSource
from cait_jax.errors import require, require_choice
from cait_jax.history import HISTORY_FILE, read_history
from cait_jax.model.inspection import BRANCHES, gamma_statistics

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_LAYERS = 3  # A ViT's token attends in every block; the last ones tell the most.
_CURVES = {"loss": ("train/loss", "eval/loss"), "accuracy": ("eval/top1", "eval/top5")}


def plot_attention(
    model: Classifier, image: ImageSource, path: storage.PathLike | None = None
) -> "Figure":
    """A row for each layer: the crop, its saliency (the mean over heads), and each head."""
    crop = model.crop(image)
    inputs = model.preprocessing.normalize(crop[None])
    maps = np.asarray(model.attention_maps(inputs))[0]
    layers = range(len(maps))[-_MOST_LAYERS:]
    figure, axes = _panels(len(layers), 2 + maps.shape[1], 1.7, 1.9)
    # One extent lays each patch of a map over the pixels that it came from.
    show: dict[str, Any] = {"extent": (0, 1, 1, 0), "interpolation": "bilinear"}
    for layer, (plain, saliency, *heads) in zip(layers, axes, strict=True):
        plain.imshow(crop, **show)
        plain.set_title(f"layer {layer}", fontsize=9)
        mean = maps[layer].mean(axis=0)
        shade = np.zeros((*mean.shape, 4))
        shade[..., 3] = 0.9 * (1 - np.sqrt(mean / mean.max()))
        saliency.imshow(crop, **show)
        saliency.imshow(shade, **show)
        saliency.set_title("saliency", fontsize=9)
        for index, (panel, weights) in enumerate(zip(heads, maps[layer], strict=True)):
            panel.imshow(crop.mean(axis=-1), cmap="gray", vmin=0, vmax=255, **show)
            panel.imshow(weights, cmap="inferno", vmin=0, alpha=0.65, **show)
            panel.set_title(f"head {index}", fontsize=9)
    for panel in axes.flat:
        panel.set_axis_off()
    (best,) = model.likeliest(np.asarray(model(inputs))[0], 1)
    figure.suptitle(f"{best.name} ({best.probability:.0%})", parse_math=False, usetex=False)
    return _finish(figure, path)


def plot_history(run: Any, path: storage.PathLike | None = None) -> "Figure":
    """Loss and accuracy by step, of a run, of its `history`, or of a workdir."""
    rows = getattr(run, "history", run)
    if isinstance(rows, str | os.PathLike):
        rows = read_history(storage.absolute(rows) / HISTORY_FILE)
    require(rows, f"There are no metrics in {run}. Give a run or the workdir of one.")
    figure, axes = _panels(1, len(_CURVES), 4.5, 3.2)
    for panel, (title, keys) in zip(axes.flat, _CURVES.items(), strict=True):
        for key in keys:
            points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            panel.plot(*np.reshape(points, (-1, 2)).T, ".-", label=key, markersize=4)
        _label(panel, "step", title)
    return _finish(figure, path)


def plot_layerscale(model: Classifier, path: storage.PathLike | None = None) -> "Figure":
    """By block, each branch's mean |γ|, and the mean, deviation and range of γ."""
    statistics = gamma_statistics(model.config, model.params)
    gamma = {key.removeprefix("gamma_"): np.asarray(value) for key, value in statistics.items()}
    blocks = np.arange(model.config.total_depth)
    figure, ((size, spread),) = _panels(1, 2, 4.5, 3.2)
    for index, branch in enumerate(BRANCHES):
        mean, std, low, high = (gamma[key][:, index] for key in ("mean", "std", "min", "max"))
        size.plot(blocks, gamma["abs_mean"][:, index], ".-", label=branch)
        spread.errorbar(blocks, mean, std, fmt=".-", label=branch)
        spread.fill_between(blocks, low, high, alpha=0.15, color=f"C{index}")
    _label(size, "block", "mean |γ|")
    _label(spread, "block", "γ: mean, deviation, range")
    return _finish(figure, path)


def plot_branch_ratios(
    model: Classifier, images: Images, path: storage.PathLike | None = None
) -> "Figure":
    """By block, the norm of each branch over the norm of the stream, on normalised `images`."""
    figure, ((panel,),) = _panels(1, 1, 5.5, 3.2)
    panel.plot(model.diagnostics(images)["branch_ratio"], ".-", label=BRANCHES)
    _label(panel, "block", "‖branch‖ / ‖stream‖")
    return _finish(figure, path)


def plot_sweep(
    table: "pd.DataFrame",
    x: str,
    by: str | None = None,
    path: storage.PathLike | None = None,
    *,
    y: str = "eval/top1",
    floor: float | None = None,
) -> "Figure":
    """The seeds' mean and standard deviation for each value of `x`, in a colour for each of `by`.

    Each run is a dot. On the lower edge, × is a run that diverged, and ▼ one below `floor`.
    """
    axes = [x] if by is None else [x, by]
    for column in (*axes, y):
        require_choice("column", column, list(table))
    require(
        not table.duplicated([*axes, "seed"]).any(),
        f"Runs with the same {' and '.join(axes)} differ in more than their seed. "
        "Name the other setting as `by`, or select one of its values from the table.",
    )
    places, values = table[x].factorize(use_na_sentinel=False)
    table = table.assign(place=places)
    groups = list(table.groupby(by, sort=False, dropna=False)) if by else [(None, table)]
    figure, ((panel,),) = _panels(1, 1, 8, 3.8)
    edge = {"transform": panel.get_xaxis_transform(), "clip_on": False, "linestyle": ""}
    bars = []
    for index, (_, runs) in enumerate(groups):
        color, shift = f"C{index}", 0.7 * ((index + 0.5) / len(groups) - 0.5)
        scores = runs.groupby("place")[y].agg(["mean", "std"])
        bars.append(
            panel.errorbar(
                scores.index + shift, scores["mean"], scores["std"], fmt="o", color=color, capsize=3
            )
        )
        panel.plot(runs.place + shift, runs[y], ".", color=color, alpha=0.4, markersize=4)
        for marker, lost in (("x", runs.diverged), ("v", runs[y] < (floor or -np.inf))):
            panel.plot(
                runs.place[lost] + shift, [0] * lost.sum(), marker=marker, color=color, **edge
            )

    plain = {"parse_math": False, "usetex": False}
    ticks = [textwrap.fill(_short(value), 60 // len(values) + 2) for value in values]
    panel.set_xticks(range(len(values)), ticks, **plain)
    panel.set_xlabel(x, **plain)
    panel.set(ylabel=y, xlim=(-0.5, len(values) - 0.5))
    if floor is not None:
        panel.set_ylim(floor, floor + 1.05 * (table[y].max() - floor))
    panel.grid(axis="y", alpha=0.3)
    if by:
        names = [_short(name) for name, _ in groups]
        legend = figure.legend(bars, names, title=by, loc="outside right upper")
        for text in (*legend.get_texts(), legend.get_title()):
            text.set(**plain)
    return _finish(figure, path)


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _panels(rows: int, columns: int, width: float, height: float) -> tuple["Figure", Any]:
    figure = _figure_class()(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


@functools.cache
def _figure_class() -> type["Figure"]:
    """Figures stay out of pyplot, which would keep every one alive, so they display themselves."""
    from matplotlib.figure import Figure

    return type("Figure", (Figure,), {"_repr_png_": lambda figure: _encode(figure, "png")})


def _label(panel: Any, x: str, y: str) -> None:
    panel.set(xlabel=x, ylabel=y)
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.grid(alpha=0.3)
    panel.legend()


def _encode(figure: "Figure", extension: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=extension)
    return buffer.getvalue()


def _finish(figure: "Figure", path: storage.PathLike | None) -> "Figure":
    if path is not None:
        file = storage.absolute(path)
        storage.write(file, _encode(figure, file.suffix[1:] or "png"))
    return figure
