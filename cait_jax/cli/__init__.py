"""The command line: the only part of the package that changes global settings."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def launch() -> int:
    """The whole of a process: `main.py` and the `cait` program."""
    ask_for_huge_pages()
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    from cait_jax.cli.program import run_command  # JAX is imported only after the restart.

    return run_command(sys.argv[1:] if argv is None else argv)


def ask_for_huge_pages() -> None:
    """Restarts the process with glibc told to ask for huge pages, where Linux waits to be asked.

    On a CPU, XLA maps its scratch memory anew for each step, and touching it in pages of 4 KiB
    takes up to a quarter of the step. glibc reads the setting only at start-up.
    """
    on_request = _HUGE_PAGES.exists() and "[madvise]" in _HUGE_PAGES.read_text()
    # A debugger or a profiler would not survive the restart.
    watched = (
        sys.gettrace() or sys.getprofile() or {"pdb", "cProfile", "debugpy"} & set(sys.modules)
    )
    if on_request and not watched and "GLIBC_TUNABLES" not in os.environ:
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
