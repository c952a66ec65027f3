"""What the user sees while waiting: a bar in a terminal or notebook, plain lines elsewhere."""

import sys
import time
from typing import Self

from tqdm import tqdm

from cait_jax import hosts

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    """Prints above any bar, on one process only."""
    if hosts.is_leader():
        tqdm.write(message, sys.stdout)
        sys.stdout.flush()


class Progress:
    """Counts up to `total`, with the time left and a note."""

    def __init__(self, unit: str, total: int | None, done: int = 0) -> None:
        self._unit, self._total, self._first, self._done = unit, total, done, done
        self._started = self._last_line = time.monotonic()
        self._format = "{unit} {n}{postfix}"
        if total:
            self._format = "{unit} {n}/{total}{postfix}, {remaining} left"
        self._bar = None
        if hosts.is_leader() and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._bar = tqdm(
                total=total,
                initial=done,
                unit=unit,
                bar_format=("{percentage:3.0f}%|{bar}| " if total else "") + self._format,
                dynamic_ncols=True,
                leave=False,
            )

    def advance(self, count: int = 1, note: str = "", *, milestone: bool = False) -> None:
        """Without a bar, prints a line at each milestone, and otherwise now and then."""
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif hosts.is_leader() and (milestone or now - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = now
            line = tqdm.format_meter(
                self._done,
                self._total,
                now - self._started,
                unit=self._unit,
                bar_format=self._format,
                postfix=note,
                initial=self._first,
            )
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
