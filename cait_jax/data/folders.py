"""A folder as a source: either its subfolders are the classes, or they are splits."""

import re
from pathlib import Path

from cait_jax.data.folder_split import FolderSplit, is_imagenet_validation
from cait_jax.data.listing import find_images, subfolders
from cait_jax.data.split import EVAL_NAMES, TRAIN_NAMES, WHOLE, Source, Split
from cait_jax.errors import CaitError

_SPLIT_WORDS = {*TRAIN_NAMES, *EVAL_NAMES}


class FolderSource(Source):
    def __init__(self, folder: str, *, splits_named: bool) -> None:
        self.name = folder
        self._root = Path(folder).expanduser().absolute()
        if not self._root.is_dir():
            raise CaitError(
                f"There is no folder {folder}. A data source is 'sample', 'tfds:<name>' or a local "
                "folder with a subfolder of images for each class."
            )
        self._children = subfolders(self._root)
        named = [name for name in self._children if name.lower() in _SPLIT_WORDS]
        # Among "bus" and "car", a "train" that holds only images is a class.
        if named and (named == self._children or any(map(self._has_classes, named))):
            self.split_names = [name for name in named if not self._is_unlabelled_test(name)]
        else:
            self.split_names, named = [WHOLE], []
        if not splits_named and len(named) < 2:
            self._refuse_to_guess(named)

    def open(self, split: str) -> Split:
        return FolderSplit.scan(self._find(split))

    def hold_out(self, split: str, share: float) -> tuple[Split, Split]:
        return FolderSplit.scan(self._find(split)).hold_out(share)

    def overlap(self, first: str, second: str) -> bool:
        a, b = self._find(first).resolve(), self._find(second).resolve()
        return a.is_relative_to(b) or b.is_relative_to(a)

    def _find(self, split: str) -> Path:
        for name in [split, *(c for c in self._children if c.casefold() == split.casefold())]:
            if (self._root / name).is_dir():
                return self._root / name
        raise CaitError(
            f"{self.name} has no split {split!r}. Leave the split unset, or name one of its "
            f"folders: {', '.join(self._children[:10])}."
        )

    def _refuse_to_guess(self, splits: list[str]) -> None:
        """A lone train/ beside other images, or a seg_train/, could be a split or a class."""
        others = [name for name in self._children if name not in splits]
        if splits:
            doubtful = splits if any(find_images(self._root / name for name in others)) else []
        else:
            hinted = (n for n in others if _SPLIT_WORDS & set(re.split("[^a-z]+", n.lower())))
            doubtful = [name for name in hinted if self._has_classes(name)]
        if doubtful:
            raise CaitError(
                f"Cannot tell whether {doubtful[0]!r} in {self.name} is a split or a class. Name "
                "the splits with data.train_split and data.eval_split (to evaluate, --split), or "
                f"give {WHOLE!r} as the split if every subfolder is a class."
            )

    def _has_classes(self, name: str) -> bool:
        return is_imagenet_validation(self._root / name) or bool(subfolders(self._root / name))

    def _is_unlabelled_test(self, name: str) -> bool:
        """Competitions hand out their test images without labels."""
        folder = self._root / name
        is_flat_test = name.lower().startswith("test") and not self._has_classes(name)
        return is_flat_test and any(find_images([folder]))
