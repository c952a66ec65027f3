"""Readable names for ImageNet's classes, and matching one list of classes to another."""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cait_jax.errors import CaitError


def imagenet_class_names() -> tuple[str, ...]:
    """A unique English name for each of ImageNet's 1,000 labels (see assets/README.md)."""
    return tuple(_imagenet_names().values())


def readable(names: Sequence[str]) -> tuple[str, ...]:
    """The English names if every name is one of ImageNet's WordNet ids, else the names as given."""
    english = tuple(_english(name) or "" for name in names)
    return english if all(english) and len(set(english)) == len(names) else tuple(names)


def match_classes(names: Sequence[str], known: Sequence[str], *, problem: str) -> list[int]:
    """The position in `known` of each name. If one has none, the error starts with `problem`."""
    exact = {name: position for position, name in enumerate(known)}
    loose = defaultdict(list)
    for position, name in enumerate(known):
        loose[_key(name)].append(position)

    unmatched = [name for name in names if name not in exact and len(loose[_key(name)]) != 1]
    if unmatched:
        listed = ", ".join(map(repr, unmatched[:10]))
        more = f" and {len(unmatched) - 10} more" if len(unmatched) > 10 else ""
        close = [name for name in known if _key(unmatched[0]) in _key(name)]
        close = (close or difflib.get_close_matches(unmatched[0], known) or list(known))[:3]
        raise CaitError(
            f"{problem}: {listed}{more}. Rename or remove them; the known classes include "
            f"{', '.join(map(repr, close))}."
        )
    return [exact[name] if name in exact else loose[_key(name)][0] for name in names]


def _key(name: str) -> str:
    """One spelling for "n02099601", "Golden_Retriever" and "golden retriever"."""
    name = unicodedata.normalize("NFC", _english(name) or name).casefold()
    return " ".join(re.split(r"[\s_-]+", name))


def _english(name: str) -> str | None:
    """Also reads ids with a description, as in "n02099601-golden_retriever"."""
    return _imagenet_names().get(re.split(r"[\s_-]", name)[0])


@functools.cache
def _imagenet_names() -> dict[str, str]:
    lines = (Path(__file__).parent / "assets/imagenet_classes.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines)
