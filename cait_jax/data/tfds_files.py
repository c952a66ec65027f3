"""Finds a prepared TFDS dataset, and prepares a missing one if the `prepare` extra is installed."""

import logging
import os
import resource
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec

import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.core.read_only_builder import builder_from_files

from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)

_TRY_INSTEAD = (
    "To try the same config without it, add --config.data.source=sample, or give a folder of "
    "class folders as the source."
)


def find_or_prepare(dataset: str, data_dir: str | None) -> tfds.core.DatasetBuilder:
    """Reads only the dataset's own files, so nothing is contacted unless they are in a bucket."""
    data_dir = os.path.expanduser(data_dir or tfds.core.constants.DATA_DIR)
    try:
        return builder_from_files(dataset, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        pass
    except ValueError as error:
        raise CaitError(f"Cannot open tfds:{dataset} in {data_dir}: {error}") from error

    missing = f"tfds:{dataset} is not prepared in {data_dir} (data.data_dir)."
    command = ["-m", __name__, dataset, data_dir]
    if dataset.startswith("imagenet2012"):  # hours of work, which no pod should start by accident
        raise CaitError(
            f"{missing}\nDownload ILSVRC2012_img_train.tar and ILSVRC2012_img_val.tar from "
            f"https://image-net.org into {data_dir}/downloads/manual, then run\n"
            f"  pip install '.[prepare]'\n  python {' '.join(command)}\n"
            f"An extracted ImageNet works as it is: --config.data.source=FOLDER.\n{_TRY_INSTEAD}"
        )
    if find_spec("tensorflow") is None:
        raise CaitError(
            f"{missing} Check the name, or run `pip install '.[prepare]'` to have it "
            f"downloaded. {_TRY_INSTEAD}"
        )
    logger.warning("%s Downloading and preparing it.", missing)
    # In its own process, so that TensorFlow never shares memory or a GPU with training.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if subprocess.run([sys.executable, *command], env=env, check=False).returncode:
        raise CaitError(f"Preparing tfds:{dataset} failed; the reason is above. {_TRY_INSTEAD}")
    return builder_from_files(dataset, data_dir=data_dir)


def check_shards(folder: str, shards: Sequence[str]) -> None:
    """Makes sure that a split's files exist, and that they can all be open at once."""
    present = {path.name for path in epath.Path(folder).iterdir()}
    for shard in shards:
        if os.path.basename(shard) not in present:
            raise CaitError(f"{shard} is missing. Copy or prepare the dataset again.")
    # ArrayRecord keeps every shard open, and one in a bucket takes about eight descriptors.
    # ImageNet has 1,024 shards, which is also Linux's usual limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 12 * len(shards) + 512):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )


def _prepare(dataset: str, data_dir: str) -> None:
    builder = tfds.builder(dataset, data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


if __name__ == "__main__":
    _prepare(*sys.argv[1:])
