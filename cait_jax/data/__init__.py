"""Images in, batches out: sources, decoding, the training recipe and the evaluation transform."""

from typing import TYPE_CHECKING, Any

from cait_jax.data.batches import EvalBatch, TrainBatch, train_batch_spec
from cait_jax.data.broken import check_broken
from cait_jax.data.class_names import imagenet_class_names
from cait_jax.data.config import Augmentation, DataConfig
from cait_jax.data.decoding import ImageSource
from cait_jax.data.evaluation import crop_images, eval_batches
from cait_jax.data.listing import find_images
from cait_jax.data.preprocessing import Preprocessing
from cait_jax.data.sources import open_split, open_splits
from cait_jax.data.split import Example, Split
from cait_jax.data.training import train_batches

if TYPE_CHECKING:
    from cait_jax.data.mixing import finish_batch

__all__ = [
    "Augmentation",
    "DataConfig",
    "EvalBatch",
    "Example",
    "ImageSource",
    "Preprocessing",
    "Split",
    "TrainBatch",
    "check_broken",
    "crop_images",
    "eval_batches",
    "find_images",
    "finish_batch",
    "imagenet_class_names",
    "open_split",
    "open_splits",
    "train_batch_spec",
    "train_batches",
]


def __getattr__(name: str) -> Any:
    """`finish_batch` alone needs JAX, which every worker process would otherwise import."""
    if name != "finish_batch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cait_jax.data.mixing import finish_batch

    return finish_batch
