"""TensorFlow Datasets, prepared as ArrayRecord or TFRecord and read without TensorFlow."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from cait_jax.data.class_names import readable
from cait_jax.data.split import Example, Source, Split, digest
from cait_jax.data.tfds_files import check_shards, find_or_prepare
from cait_jax.data.tfrecord import TFRecordSource
from cait_jax.errors import CaitError

_READERS = {
    tfds.core.FileFormat.ARRAY_RECORD: ArrayRecordDataSource,
    tfds.core.FileFormat.TFRECORD: TFRecordSource,
}
_RECORDS_SAMPLED = 32


class TfdsSplit(Split):
    def __init__(self, info: tfds.core.DatasetInfo, split: str) -> None:
        self._name = f"tfds:{info.name} {split}"
        self._image_key = _feature(info, tfds.features.Image, "image")
        self._label_key = _feature(info, tfds.features.ClassLabel, "label")
        self.class_names = readable(info.features[self._label_key].names)
        parts = _file_instructions(info, split)
        self._size = sum(part.take for part in parts)
        if not self._size:
            raise CaitError(f"{self._name} is empty. Choose another split.")
        check_shards(info.data_dir, [part.filename for part in parts])
        self._records = _READERS[info.file_format or tfds.core.FileFormat.TFRECORD](parts)
        # Also proves, before anything is compiled, that the split can be read and has labels.
        glimpses = self.read(range(0, self._size, self._size // _RECORDS_SAMPLED + 1))
        layout = [(part.skip, part.take) for part in parts]
        labels, images = [e.label for e in glimpses], [e.image for e in glimpses]
        self.fingerprint = digest(info.full_name, layout, labels, *images)

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Sequence[int]) -> list[Example]:
        try:
            records = self._records.__getitems__(indices) if indices else []
        except (OSError, RuntimeError) as error:
            raise CaitError(
                f"Cannot read {self._name}: {error}. Check the storage, or copy the files again."
            ) from error
        return [self._parse(i, record) for i, record in zip(indices, records, strict=True)]

    def _parse(self, index: int, record: bytes) -> Example:
        name = f"{self._name}, record {index}"
        try:
            features = tf_example_pb2.Example.FromString(record).features.feature
            image = features[self._image_key].bytes_list.value[0]
            label = features[self._label_key].int64_list.value[0]
        except (DecodeError, IndexError):
            return Example(name, record, 0)  # No decoder accepts this, so it counts as broken.
        if not 0 <= label < len(self.class_names):
            raise CaitError(f"{name} has no label ({label}). Choose a split that has labels.")
        return Example(name, image, label)


class TfdsSource(Source):
    def __init__(self, dataset: str, data_dir: str | None) -> None:
        self.name = f"tfds:{dataset}"
        self._info = find_or_prepare(dataset, data_dir).info
        self.split_names = list(self._info.splits)
        if self._info.file_format not in (None, *_READERS):
            raise CaitError(
                f"{self.name} is stored as {self._info.file_format.value}. "
                "Prepare it as array_record or tfrecord."
            )

    def open(self, split: str) -> Split:
        return TfdsSplit(self._info, split)

    def hold_out(self, split: str, share: float) -> tuple[Split, Split]:
        """The last records, which are a random share: TFDS shuffles a split as it writes it."""
        if split not in self.split_names or self._info.disable_shuffling:
            raise CaitError(
                f"Cannot hold out a random share of {self.name} {split}. Name both splits, as in "
                "data.train_split='train[:90%]' and data.eval_split='train[90%:]'."
            )
        held = max(1, round(share * self._info.splits[split].num_examples))
        return self.open(f"{split}[:-{held}]"), self.open(f"{split}[-{held}:]")

    def overlap(self, first: str, second: str) -> bool:
        parts = (_file_instructions(self._info, split) for split in (first, second))
        return any(
            a.filename == b.filename and max(a.skip, b.skip) < min(a.skip + a.take, b.skip + b.take)
            for a, b in itertools.product(*parts)
        )


def _file_instructions(info: tfds.core.DatasetInfo, split: str) -> list[Any]:
    try:
        return info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise CaitError(
            f"tfds:{info.name} has no split {split!r}. Use one of {', '.join(info.splits)}, "
            "or a part such as 'train[:90%]'."
        ) from error


def _feature(info: tfds.core.DatasetInfo, kind: type, usual_key: str) -> str:
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    supervised = [key for key in info.supervised_keys or () if key in keys]
    if supervised or len(keys) == 1:
        return (supervised or keys)[0]
    if usual_key in keys:
        return usual_key
    raise CaitError(
        f"tfds:{info.name} has no single {usual_key} among its features "
        f"({', '.join(info.features.keys())}). Choose an image classification dataset."
    )
