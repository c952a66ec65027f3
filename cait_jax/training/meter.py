"""Averages over the steps between two rows of the log."""

import math
from dataclasses import dataclass

from cait_jax.history import Row
from cait_jax.training.step import Report


@dataclass
class Meter:
    """Saved in each checkpoint, so that a resumed run logs what an unbroken one would."""

    steps: int = 0
    skipped: int = 0
    loss: float = 0.0
    gradient_norm: float = 0.0
    seconds: float = 0.0
    waiting: float = 0.0

    def add(self, report: Report, seconds: float, waiting: float) -> None:
        self.steps += 1
        self.seconds += seconds
        self.waiting += waiting
        if report.failures:
            self.skipped += 1
        else:
            self.loss += float(report.loss)
            self.gradient_norm += float(report.gradient_norm)

    def row(self, batch_size: int) -> Row:
        taken = (self.steps - self.skipped) or math.nan
        return {
            "train/loss": self.loss / taken,
            "train/gradient_norm": self.gradient_norm / taken,
            "train/images_per_second": self.steps * batch_size / self.seconds,
            "train/input_wait": self.waiting / self.seconds,
        } | ({"train/skipped_steps": self.skipped} if self.skipped else {})
