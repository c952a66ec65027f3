"""`metrics.jsonl`: one JSON object a line, for each step at which something was measured."""

import contextlib
import json
import math
from typing import Any

from etils import epath

HISTORY_FILE = "metrics.jsonl"

Row = dict[str, Any]


def read_history(path: epath.Path) -> list[Row]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # A crash can tear the last line.
            rows.append(json.loads(line))
    return rows


def encode(row: Row) -> bytes:
    """JSON has no NaN, so a value that is not finite becomes null."""
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in row.items()}
    return json.dumps(finite).encode() + b"\n"
