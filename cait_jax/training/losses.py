"""The loss on labels, and on a teacher."""

import jax
import optax
from jaxtyping import Array, Float

from cait_jax.model.network import Outputs
from cait_jax.training.config import DistillConfig

PerClass = Float[Array, "batch classes"]


def training_loss(
    outputs: Outputs, targets: PerClass, teacher_logits: PerClass | None, distill: DistillConfig
) -> Float[Array, " batch"]:
    """With a distillation token, its head answers to the teacher; otherwise one head does both."""
    if teacher_logits is None:
        return optax.softmax_cross_entropy(outputs.logits, targets)
    on_labels = optax.softmax_cross_entropy(outputs.readout_logits[:, 0], targets)
    on_teacher = distillation_loss(outputs.readout_logits[:, -1], teacher_logits, distill)
    return (1 - distill.weight) * on_labels + distill.weight * on_teacher


def distillation_loss(
    logits: PerClass, teacher_logits: PerClass, distill: DistillConfig
) -> Float[Array, " batch"]:
    if distill.loss == "hard":
        return optax.softmax_cross_entropy_with_integer_labels(logits, teacher_logits.argmax(-1))
    student, teacher = (
        jax.nn.log_softmax(x / distill.temperature) for x in (logits, teacher_logits)
    )
    return distill.temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher)
