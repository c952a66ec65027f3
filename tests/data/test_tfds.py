"""Datasets that TFDS itself prepares, in both file formats."""

import io
import pickle
import resource
import shutil
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import _registry
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow_datasets.core import file_adapters

from cait_jax import data
from cait_jax.data import tfds_files, tfrecord
from cait_jax.errors import CaitError

SIZES = {"train": 40, "validation": 11, "test": 3}


def write_tfrecord(path, examples):
    """TFDS needs TensorFlow to write this format; TensorBoard has a writer of its own."""
    with open(path, "wb") as file:
        for _, example in examples:
            RecordWriter(file).write(example)


@pytest.fixture(scope="module")
def images(picture):
    def jpeg(seed):
        file = io.BytesIO()
        picture(seed=seed).save(file, "JPEG")
        return file.getvalue()

    return {s: [jpeg(100 * size + n) for n in range(size)] for s, size in SIZES.items()}


@pytest.fixture(scope="module", params=["array_record", "tfrecord"])
def prepared(request, tmp_path_factory, images):
    with tfds.core.registered.skip_registration():

        class Toy(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            pkg_dir_path = epath.Path(__file__).parent
            code_path = None  # To find it, TFDS needs a package that it does not declare.

            def _info(self):
                label = tfds.features.ClassLabel(names=["n01443537", "n01440764"])
                features = {"photo": tfds.features.Image(), "label": label}
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features)
                )

            def _split_generators(self, _):
                return {split: self._generate_examples(split) for split in SIZES}

            def _generate_examples(self, split):
                for n, image in enumerate(images[split]):
                    yield n, {"photo": image, "label": -1 if split == "test" else n % 2}

    folder = tmp_path_factory.mktemp(request.param)
    options = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_adapters.TfRecordFileAdapter, "write_examples", write_tfrecord)
        builder = Toy(data_dir=folder, file_format=request.param)
        builder.download_and_prepare(download_config=options)
    return folder


def splits(folder, **options):
    return data.open_splits(data.DataConfig("tfds:toy", str(folder), **options))


def contents(split):
    return sorted((e.image, e.label) for e in split.read(range(len(split))))


def test_every_record_is_read_without_tensorflow(prepared, images):
    for name, split in zip(("train", "validation"), splits(prepared), strict=True):
        assert split.class_names == ("goldfish", "tench")
        assert contents(split) == sorted((image, n % 2) for n, image in enumerate(images[name]))
    assert "tensorflow" not in sys.modules


def test_it_trains_and_can_be_sent_to_workers(prepared, take):
    train, _ = splits(prepared)
    here, there = (
        take(s, 9, batch_size=16)[-1] for s in (train, pickle.loads(pickle.dumps(train)))
    )
    assert here.labels.tolist() == [train[i].label for i in here.indices]
    np.testing.assert_array_equal(here.images, there.images)


@pytest.mark.parametrize(
    "options",
    [{"eval_split": "holdout"}, {"train_split": "train[:90%]", "eval_split": "train[90%:]"}],
)
def test_a_share_of_the_training_split_can_evaluate(prepared, options):
    (rest, held), (whole, _) = splits(prepared, **options), splits(prepared)
    assert (len(rest), len(held)) == (36, 4)
    assert sorted(contents(rest) + contents(held)) == contents(whole)
    assert len({rest.fingerprint, held.fingerprint, whole.fingerprint}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_split": "train[50%:]"}, "in common"),
        ({"eval_split": "dev"}, "no split 'dev'.*validation"),
        ({"eval_split": "validation[:0]"}, "empty|no split"),
        ({"eval_split": "test"}, "has no label"),
    ],
)
def test_an_unusable_split_is_explained(prepared, options, message):
    with pytest.raises(CaitError, match=message):
        splits(prepared, **options)


def test_a_copy_has_the_same_fingerprint_and_a_bad_copy_is_noticed(prepared, tmp_path):
    copy = shutil.copytree(prepared, tmp_path / "copy")
    assert splits(copy)[0].fingerprint == splits(prepared)[0].fingerprint
    (shard,) = copy.rglob("*-train.*00001-of-*")
    shard.write_bytes(shard.read_bytes()[:-5000] if "tfrecord" in shard.name else b"")
    with pytest.raises(CaitError, match=r"again\."):
        splits(copy)
    shard.unlink()
    with pytest.raises(CaitError, match=f"{shard.name} is missing"):
        splits(copy)


@pytest.mark.parametrize("prepared", ["tfrecord"], indirect=True)
def test_a_bucket_is_read_and_indexed_once(prepared, monkeypatch):
    class Bucket(DirFileSystem):
        protocol = ("gs", "gcs")

        def __init__(self, **_):
            super().__init__(str(prepared), LocalFileSystem())

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("gs://").removeprefix("bucket").lstrip("/")

    monkeypatch.setitem(_registry, "gs", Bucket)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda _: Bucket())
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    expected = contents(splits(prepared)[0])
    assert contents(splits("gs://bucket")[0]) == expected
    monkeypatch.delattr(tfrecord.TFRecordSource, "_scan")
    assert contents(splits("gs://bucket")[0]) == expected


def test_there_may_be_more_shards_than_the_limit_on_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    (tmp_path / "shard").touch()
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        tfds_files.check_shards(str(tmp_path), ["shard"] * 1024)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(9 * 1024, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("imagenet2012", "image-net.org"), ("mnist", r"\.\[prepare\]"), ("nope", "the name")],
)
def test_a_missing_dataset_says_what_to_do(tmp_path, monkeypatch, name, remedy):
    monkeypatch.setattr(
        tfds_files, "find_spec", lambda _: None
    )  # so that nothing can be downloaded
    with pytest.raises(CaitError, match=f"(?s){remedy}.*--config.data.source=sample"):
        data.open_splits(data.DataConfig(f"tfds:{name}", str(tmp_path)))
