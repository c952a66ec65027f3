"""The `predict` command: files in; names, a CSV file and attention pictures out."""

import argparse
import contextlib
import csv
import io
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from cait_jax import console, data, storage
from cait_jax.classifier import Prediction, load
from cait_jax.errors import CaitError, require
from cait_jax.plotting import plot_attention

_log = logging.getLogger(__name__)


def predict_files(arguments: argparse.Namespace) -> None:
    # The list is fixed first, so that pictures drawn into an input folder are not taken for input.
    files = [os.fspath(path) for path in data.find_images(arguments.paths)]
    require(files, f"There are no images in {', '.join(arguments.paths)}.")
    model = load(arguments.model, precision=arguments.precision)
    top_k, broken = min(arguments.top_k, len(model.class_names)), 0
    pictures: set[str] = set()

    with _table(arguments.output, top_k) as record, console.Progress("image", len(files)) as bar:
        for file, (_, result) in zip(files, model.predict_each(files, top_k), strict=True):
            record(file, result)
            if isinstance(result, CaitError):
                broken += 1
                _log.warning("%s", result)
            else:
                ranking = ", ".join(f"{name} {probability:.1%}" for name, probability in result)
                console.say(f"{_printable(file)}: {ranking}")
                if arguments.attention:
                    plot_attention(model, file, Path(arguments.attention, _unused(file, pictures)))
            bar.advance()
    if broken:
        _log.warning("%d of %d images could not be used.", broken, len(files))
    data.check_broken(broken, len(files))


@contextlib.contextmanager
def _table(
    path: str | None, top_k: int
) -> Iterator[Callable[[str, list[Prediction] | CaitError], None]]:
    """A row for each file. It replaces an older table only once it is complete."""
    if path is None:
        yield lambda file, result: None
        return
    require(path.lower().endswith(".csv"), f"--output is {path}; give a name that ends in .csv.")
    with storage.replacing(storage.absolute(path)) as binary:
        file = io.TextIOWrapper(binary, "utf-8", "backslashreplace", "", write_through=True)
        writer = csv.writer(file)
        ranks = [f"{kind}_{k + 1}" for k in range(top_k) for kind in ("class", "probability")]
        writer.writerow(["file", *ranks, "error"])

        def record(name: str, result: list[Prediction] | CaitError) -> None:
            if isinstance(result, CaitError):
                writer.writerow([_as_text(name), *[""] * len(ranks), str(result)])
            else:
                cells = [cell for n, p in result for cell in (_as_text(n), f"{p:.6f}")]
                writer.writerow([_as_text(name), *cells, ""])

        yield record
        file.detach()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _printable(file: str) -> str:
    return file if file.isprintable() else ascii(file)


def _unused(file: str, taken: set[str]) -> str:
    """Files of one name in different folders each get a picture of their own."""
    stem = f"{Path(file).stem[:200]}-attention"
    name = f"{stem}.png" if f"{stem}.png".casefold() not in taken else f"{stem}-{len(taken)}.png"
    taken.add(name.casefold())
    return name
