"""A run's metrics: in memory on every process, and from the leader to JSONL and TensorBoard."""

import io
import time

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from cait_jax import hosts, storage
from cait_jax.history import HISTORY_FILE, Row, encode, read_history

_SECONDS_BETWEEN_UPLOADS = 60


def _encode_event(row: Row) -> bytes:
    event = Event(step=row["step"], wall_time=time.time())
    for tag, value in row.items():
        if tag != "step" and value is not None:
            event.summary.value.add(tag=tag, simple_value=value)
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


_ENCODERS = {HISTORY_FILE: encode, "events.out.tfevents.0.cait": _encode_event}


class Logbook:
    """Starts from the rows up to `step`; later ones are about to be measured again."""

    def __init__(self, workdir: epath.Path, step: int) -> None:
        self._workdir, self._uploaded = workdir, time.monotonic()
        saved = read_history(workdir / HISTORY_FILE) if hosts.is_leader() else []
        self.rows: list[Row] = [row for row in hosts.gather(saved)[0] if row["step"] <= step]
        self._files = {
            workdir / name: (encoder, bytearray().join(map(encoder, self.rows)))
            for name, encoder in _ENCODERS.items()
            if hosts.is_leader()
        }

    def add(self, row: Row) -> None:
        self.rows.append(row)
        in_bucket = storage.is_bucket(self._workdir)  # Its objects cannot be appended to.
        for path, (encoder, content) in self._files.items():
            addition = encoder(row)
            content.extend(addition)
            if not in_bucket:
                with storage.writing(path), open(path, "ab") as file:
                    file.write(addition)
        if in_bucket and time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.rewrite()

    def rewrite(self) -> None:
        """Makes the files hold exactly the rows so far, durably."""
        self._uploaded = time.monotonic()
        for path, (_, content) in self._files.items():
            storage.write(path, bytes(content))
