"""Random access to TFRecord files, without TensorFlow.

A record is its length (8 bytes), a checksum (4), its data and another checksum (4). The files have
no index, so one is built by hopping from length to length, once per machine.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fsspec
import numpy as np
from jaxtyping import Int64

from cait_jax.data import cache
from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)

_HEADER, _FOOTER = 12, 4


class TFRecordSource:
    """Reads the records that TFDS file instructions name, as ArrayRecordDataSource does."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        # fsspec is what epath uses for gs://, and unlike epath it can fetch a range of bytes.
        self._storage, _ = fsspec.url_to_fs(instructions[0].filename)
        self._files = [part.filename for part in instructions]
        if sum(part.take for part in instructions) > 100_000:
            logger.info("Indexing TFRecord files. The first time, this reads all of them.")
        with ThreadPoolExecutor(32) as pool:
            bounds = list(pool.map(self._bounds, instructions))
        self._shards = np.repeat(
            np.arange(len(bounds), dtype=np.int32), [len(b) - 1 for b in bounds]
        )
        self._starts = np.concatenate([b[:-1] + _HEADER for b in bounds])
        self._ends = np.concatenate([b[1:] - _FOOTER for b in bounds])

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        rows = list(indices)
        files = [self._files[shard] for shard in self._shards[rows]]
        starts, ends = self._starts[rows].tolist(), self._ends[rows].tolist()
        records = self._storage.cat_ranges(files, starts, ends)
        for record in records:
            if isinstance(record, Exception):  # Not every fsspec back end heeds on_error="raise".
                raise record
        return records

    def _bounds(self, part: Any) -> Int64[np.ndarray, " records+1"]:
        size = self._storage.size(part.filename)
        key = ("tfrecord", part.filename, size, self._storage.ukey(part.filename))
        if known := cache.load(key):
            offsets = known["offsets"]
        else:
            offsets = self._scan(part.filename, size)
            cache.store(key, offsets=offsets)
        if offsets[-1] != size or len(offsets) - 1 != part.examples_in_shard:
            raise CaitError(f"{part.filename} is damaged or incomplete. Copy or prepare it again.")
        return offsets[part.skip : part.skip + part.take + 1]

    def _scan(self, filename: str, size: int) -> Int64[np.ndarray, " records+1"]:
        offsets = [0]
        # From a bucket, streaming a file is far quicker than a request for each record's length.
        with self._storage.open(filename, "rb", block_size=2**23, cache_type="readahead") as file:
            while offsets[-1] < size:
                file.seek(offsets[-1])
                length = min(int.from_bytes(file.read(8), "little"), size)
                offsets.append(offsets[-1] + _HEADER + length + _FOOTER)
        return np.array(offsets, np.int64)
