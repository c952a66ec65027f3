"""The one error type for mistakes that a user can put right."""

import difflib
import math
from collections.abc import Collection


class CaitError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints only that."""


def require(condition: object, message: str) -> None:
    """Raises `message` unless `condition` holds."""
    if not condition:
        raise CaitError(message)


def require_choice(setting: str, value: object, choices: Collection[str]) -> None:
    """Raises an error that lists the choices, and the nearest one, unless `value` is among them."""
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), list(choices), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise CaitError(f"Unknown {setting} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def require_range(prefix: str, settings: object, **ranges: tuple[float, float]) -> None:
    """Checks that each named attribute of `settings` is unset or within its closed range."""
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise CaitError(f"{prefix}{name} is {value}; it must be {allowed}.")
