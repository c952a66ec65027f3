"""The settings of a run. The defaults are the paper's recipe."""

from dataclasses import dataclass, field
from math import inf
from typing import Any

from cait_jax.data import Augmentation, DataConfig
from cait_jax.errors import require_choice, require_range
from cait_jax.ops.precision import PRECISIONS


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = 1024  # Over all devices, counting repeated copies.
    microbatch_size: int | None = None  # Images at once on one device. None: as many as fit.
    epochs: float = 400
    steps: int | None = None  # Overrides `epochs`.
    min_steps: int = 1  # A floor under `epochs`, for tiny datasets.

    optimizer: str = "adamw"  # Or "muon", which is not the paper's.
    learning_rate: float | None = None  # The peak. None: 5e-4 * batch_size / 512.
    warmup_epochs: float | None = None  # None: 5, or 0 without normalisation. At most half the run.
    start_learning_rate: float = 1e-6
    final_learning_rate: float = 1e-5
    weight_decay: float = 0.05
    clip_norm: float | None = None
    ema_decay: float | None = 0.99996
    layer_decay: float = 1.0  # Each block's rate is this times the next one's.
    last_layer_rate: float = 1.0  # A factor on the rate of each branch's last layer.
    gamma_rate: float = 1.0  # A factor on γ's rate; 0 freezes it.
    freeze_backbone: bool = False

    # The rest never changes the result.
    log_every: int = 100
    eval_every: int | None = None  # None: each epoch, but at least 100 steps apart.
    checkpoint_every: int | None = None  # On top of the timer.
    checkpoint_minutes: float = 10
    keep_checkpoints: int = 3
    diagnostics: bool = False  # Log γ and the branch ratios with each evaluation.
    profile_start: int | None = None
    profile_steps: int = 5
    extend: bool = False  # Lets a resumed run have more `epochs` or `steps` than it had.

    def __post_init__(self) -> None:
        require_choice("train.optimizer", self.optimizer, ("adamw", "muon"))
        counts = (
            *("batch_size", "microbatch_size", "steps", "min_steps", "log_every", "eval_every"),
            *("checkpoint_every", "keep_checkpoints", "profile_steps"),
        )
        amounts = (
            *("learning_rate", "warmup_epochs", "start_learning_rate", "final_learning_rate"),
            *("weight_decay", "clip_norm", "last_layer_rate", "gamma_rate", "checkpoint_minutes"),
            "profile_start",
        )
        ranges = dict.fromkeys(counts, (1.0, inf)) | dict.fromkeys(amounts, (0.0, inf))
        ranges |= {"batch_size": (1, 2**17), "epochs": (1e-6, inf)}
        require_range("train.", self, **ranges, ema_decay=(0, 1), layer_decay=(0, 1))


@dataclass(frozen=True)
class MeshConfig:
    fsdp: int = 1  # How many devices share one copy of the parameters and optimizer state.

    def __post_init__(self) -> None:
        require_range("mesh.", self, fsdp=(1, inf))


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | None = None
    loss: str = "hard"
    token: str | None = None  # "none", "early" or "late". None: as `init_from` has it, else none.
    weight: float = 0.5  # The teacher's share of the loss.
    temperature: float = 1.0  # For the soft loss.

    def __post_init__(self) -> None:
        require_choice("distill.loss", self.loss, ("hard", "soft"))
        require_range("distill.", self, weight=(0, 1), temperature=(1e-3, inf))


@dataclass(frozen=True)
class Config:
    name: str = "run"  # The default workdir is runs/<name>.
    seed: int = 0
    init_from: str | None = None
    precision: str = "auto"
    # The ModelConfig settings that were given. The data and `init_from` supply the others.
    model: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    augment: Augmentation = field(default_factory=Augmentation)
    train: TrainConfig = field(default_factory=TrainConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)

    def __post_init__(self) -> None:
        require_range("", self, seed=(0, 2**31 - 1))
        require_choice("precision", self.precision, PRECISIONS)
