"""Naming and counting the images that cannot be used."""

import logging
from collections.abc import Mapping

from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)


def check_broken(broken: int, total: int) -> None:
    """Raises if so many of `total` images are broken that a result would not be worth having."""
    if broken > min(0.05 * total + 4, total / 2):
        raise CaitError(
            f"{broken} of {total} images cannot be used, which is too many. "
            "Repair or remove the ones named in the warnings."
        )


def report_broken(reasons: Mapping[str, str], reported: set[str]) -> None:
    """Warns of each image that is not yet in `reported`, and adds it."""
    for name, reason in reasons.items():
        if name not in reported:
            reported.add(name)
            logger.warning("Skipping %s: %s (%d broken so far).", name, reason, len(reported))
