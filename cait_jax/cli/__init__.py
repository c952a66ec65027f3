"""The command line: the only part of the package that changes global settings."""

from cait_jax.cli.main import main

__all__ = ["main"]
