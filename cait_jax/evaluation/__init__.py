"""Scoring a model on labelled images."""

from cait_jax.evaluation.scoring import evaluate, format_scores, score

__all__ = ["evaluate", "format_scores", "score"]
