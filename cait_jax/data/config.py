"""Where the images come from, and how they are augmented."""

import dataclasses
import math

from cait_jax.errors import CaitError, require_range


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The `data` section of a config."""

    source: str = "sample"  # "sample", "tfds:<name>" or a folder
    data_dir: str | None = None  # where TFDS keeps its datasets
    train_split: str | None = None  # None: find it
    eval_split: str | None = None  # None: find it; "holdout": a share of the training images
    exif: bool = True  # turn photos upright
    holdout: float = 0.1  # the share held out when there is no evaluation split
    workers: int | None = None  # processes that load training images; 0: threads; None: choose

    def __post_init__(self) -> None:
        if not self.source:
            raise CaitError("data.source is empty. Give 'sample', 'tfds:<name>' or a folder.")
        if not 0 < self.holdout < 1:
            raise CaitError(f"data.holdout must lie strictly between 0 and 1, not {self.holdout}.")
        require_range("data.", self, workers=(0, math.inf))


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment` section of a config. The defaults are the paper's; zero turns a part off."""

    min_crop_area: float = 0.08  # 1 takes the evaluation crop instead of a random one
    crop_padding: int = 4  # at 32 px or less, pad-and-crop replaces the resized crop
    flip: bool = True
    randaugment_ops: int = 2
    randaugment_magnitude: float = 9.0
    erase_probability: float = 0.25
    mixup: float = 0.8  # α of the Beta(α, α) that the weight is drawn from
    cutmix: float = 1.0  # likewise
    label_smoothing: float = 0.1
    repeats: int = 3  # differently augmented copies of each image in a batch; 1 is off

    def __post_init__(self) -> None:
        require_range("augment.", self, **_RANGES)


_RANGES = {
    "min_crop_area": (0, 1),
    "crop_padding": (0, 32),
    "randaugment_ops": (0, math.inf),
    "randaugment_magnitude": (0, 10),
    "erase_probability": (0, 1),
    "mixup": (0, math.inf),
    "cutmix": (0, math.inf),
    "label_smoothing": (0, 1),
    "repeats": (1, math.inf),
}
