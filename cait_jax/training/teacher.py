"""The frozen model that a student is distilled from."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cait_jax.data import Preprocessing
from cait_jax.data.class_names import match_classes
from cait_jax.data.split import digest
from cait_jax.errors import require
from cait_jax.model.config import ModelConfig
from cait_jax.model.folding import fast_forward, fast_params
from cait_jax.model.parameters import Params
from cait_jax.model.regnet import RegNetConfig, RegNetY
from cait_jax.weights.locate import read_teacher
from cait_jax.weights.native import match_by_position


@dataclass(frozen=True)
class Teacher:
    """Its parameters travel apart from it, as an argument of the step and not of its state."""

    config: ModelConfig | RegNetConfig
    preprocessing: Preprocessing
    order: tuple[int, ...]  # For each of the data's classes, the teacher's index of it.
    fingerprint: str  # Of its parameters.

    def logits(
        self, params: Params, images: Float[Array, "batch size size 3"], student: Preprocessing
    ) -> Float[Array, "batch classes"]:
        """On the student's images, brought to the teacher's own size and normalisation."""
        own, size = self.preprocessing, self.preprocessing.image_size
        scale = np.divide(student.std, own.std, dtype=np.float32)
        shift = np.divide(np.subtract(student.mean, own.mean), own.std, dtype=np.float32)
        images = images * scale[None, None, None] + shift[None, None, None]
        images = jax.image.resize(images, (len(images), size, size, 3), "bicubic")
        if isinstance(self.config, RegNetConfig):
            logits = jnp.asarray(RegNetY(self.config).apply({"params": params}, images))
        else:
            logits = fast_forward(self.config, params, images).logits
        return logits[:, np.array(self.order)]


def load_teacher(name: str, class_names: tuple[str, ...], precision: str) -> tuple[Teacher, Params]:
    config, params, known, preprocessing, _ = read_teacher(name)
    require(
        len(known) == len(class_names),
        f"The teacher {name} has {len(known)} classes and the data has {len(class_names)}. "
        "Fine-tune the teacher on this data first (configs/finetune.py), or choose another.",
    )
    order = list(range(len(known)))
    if not match_by_position(known, class_names):
        problem = f"The data has classes that the teacher {name} lacks"
        order = match_classes(class_names, known, problem=problem)
    config = replace(config, precision=precision)
    fingerprint = digest(*map(np.asarray, jax.tree.leaves(params)))
    if isinstance(config, ModelConfig):
        params = fast_params(config, params)
    return Teacher(config, preprocessing, tuple(order), fingerprint), params
