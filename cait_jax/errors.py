"""The one error type for mistakes that a user can put right."""


class CaitError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints only that."""
