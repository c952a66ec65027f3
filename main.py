"""Train, evaluate, predict or export. `python main.py --help` lists the commands."""

import sys

from cait_jax.cli import launch

if __name__ == "__main__":
    sys.exit(launch())
