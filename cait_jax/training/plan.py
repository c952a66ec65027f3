"""From a config to everything that the run is built on. All checks come before any compiling."""

import math
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from cait_jax import data, sharding
from cait_jax.errors import require
from cait_jax.model import cost
from cait_jax.model.config import RUNTIME_SETTINGS, ModelConfig
from cait_jax.model.parameters import Params, count_params, param_shapes
from cait_jax.training.config import Config
from cait_jax.training.teacher import Teacher, load_teacher
from cait_jax.weights import adaptation
from cait_jax.weights.locate import read_weights
from cait_jax.weights.native import Provenance, Weights

# What may differ from the weights that a run starts from.
_ADAPTABLE = ("image_size", "drop_path", "layerscale_init", *RUNTIME_SETTINGS)


@dataclass(frozen=True)
class Plan:
    """A config with every automatic choice made."""

    config: Config
    model: ModelConfig
    class_names: tuple[str, ...]
    preprocessing: data.Preprocessing
    mesh: Mesh
    microbatch_size: int
    steps: int
    warmup_steps: int
    eval_every: int
    learning_rate: float
    teacher: Teacher | None
    fingerprint: str = ""  # Of the training split.

    def weights(self, params: Params) -> Weights:
        splits = self.config.data
        origin = Provenance(splits.train_split, splits.eval_split, splits.holdout, self.fingerprint)
        return Weights(self.model, params, self.class_names, self.preprocessing, origin)


@dataclass
class Given:
    """The parameters that a run is handed."""

    start: Params | None
    teacher: Params | None


def check(config: Config) -> Mesh:
    """What can be refused without opening any data or weights."""
    require(
        config.init_from or "depth" in config.model,
        "This config takes its architecture from trained weights. Name them, for example with "
        "--config.init_from=timm/cait_xxs24_224.fb_dist_in1k.",
    )
    require(
        config.distill.teacher or config.distill.token in (None, "none"),
        f"distill.token={config.distill.token} needs a teacher. Set distill.teacher.",
    )
    require(
        config.init_from or not config.train.freeze_backbone,
        "train.freeze_backbone would freeze random weights. Set init_from as well.",
    )
    if not config.init_from:
        cost.attention_implementation(new_model(config))
    mesh, batch = sharding.make_mesh(config.mesh.fsdp), config.train.batch_size
    require(
        batch % mesh.size == 0,
        f"train.batch_size ({batch}) cannot be split across {mesh.size} devices. "
        f"Use a multiple of {mesh.size}, such as {math.ceil(batch / mesh.size) * mesh.size}.",
    )
    rows, microbatch = batch // mesh.size, config.train.microbatch_size or 1
    require(
        rows % min(microbatch, rows) == 0,
        f"train.microbatch_size ({microbatch}) must divide each device's share of the batch, "
        f"which is {rows}. Leave it unset to have it chosen.",
    )
    return mesh


def make_plan(
    config: Config, mesh: Mesh, class_names: tuple[str, ...], images: int, device_bytes: int | None
) -> tuple[Plan, Given]:
    """`images` is the size of the training split; `device_bytes` is None for a CPU."""
    train, given, teacher = config.train, Given(None, None), None
    if config.init_from:
        model, given.start, _, preprocessing, _ = _adapted(config, class_names)
    else:
        model = replace(new_model(config), num_classes=len(class_names))
        preprocessing = data.Preprocessing(model.image_size)
    if config.distill.teacher:
        teacher, given.teacher = load_teacher(config.distill.teacher, class_names, config.precision)

    rows = train.batch_size // mesh.size
    if device_bytes is not None:
        device_bytes -= _resident_bytes(config, model, rows, given.teacher)
    microbatch = train.microbatch_size or cost.microbatch_size(model, rows, device_bytes)

    epoch = images / train.batch_size
    steps = train.steps or max(math.ceil(train.epochs * epoch), train.min_steps)
    warmup_epochs = train.warmup_epochs
    if warmup_epochs is None:
        warmup_epochs = 0 if model.norm == "none" else 5
    paper_rate = 5e-4 * train.batch_size / 512
    plan = Plan(
        config,
        model,
        class_names,
        replace(preprocessing, exif=config.data.exif),
        mesh,
        microbatch_size=min(microbatch, rows),
        steps=steps,
        warmup_steps=min(round(warmup_epochs * epoch), steps // 2),
        eval_every=train.eval_every or max(math.ceil(epoch), 100),
        learning_rate=paper_rate if train.learning_rate is None else train.learning_rate,
        teacher=teacher,
    )
    return plan, given


def new_model(config: Config) -> ModelConfig:
    token = config.distill.token or "none"
    return ModelConfig(**config.model, precision=config.precision, distillation_token=token)


def _adapted(config: Config, class_names: tuple[str, ...]) -> Weights:
    weights = read_weights(config.init_from or "")
    for name, value in config.model.items():
        require(
            name in _ADAPTABLE or value == getattr(weights.config, name),
            f"model.{name} is {value}, but {config.init_from} has {getattr(weights.config, name)}. "
            "Use configs/finetune.py, which takes the architecture from the weights.",
        )
    if config.distill.token not in (None, weights.config.distillation_token):
        weights = adaptation.with_distillation_token(weights, config.distill.token or "")
    weights = adaptation.with_classes(weights, class_names, config.seed)
    if "image_size" in config.model:
        weights = adaptation.with_image_size(weights, config.model["image_size"])
    return weights._replace(
        config=replace(weights.config, **config.model, precision=config.precision)
    )


def _resident_bytes(config: Config, model: ModelConfig, rows: int, teacher: Params | None) -> int:
    """What a device holds whatever the micro-batch size."""
    state = (3 + bool(config.train.ema_decay)) / config.mesh.fsdp
    working = 4  # The folded copy, one micro-batch's gradient, their sum, and the update.
    floats = (state + working) * count_params(param_shapes(model)) + count_params(teacher or {})
    return int(4 * (floats + 2 * rows * 3 * model.image_size**2))
