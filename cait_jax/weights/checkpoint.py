"""The model inside a training checkpoint, so that an unfinished run can be used too."""

import jax
import numpy as np
from etils import epath

from cait_jax import storage
from cait_jax.errors import CaitError
from cait_jax.model.parameters import flatten, unflatten
from cait_jax.weights import native

FORMAT_VERSION = 1


def finished_checkpoints(folder: epath.Path) -> list[epath.Path]:
    """Newest first. Orbax commits by a rename on a disk, and by a marker file in a bucket."""
    paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    if storage.is_bucket(folder):
        paths = [path for path in paths if (path / "commit_success.txt").exists()]
    return sorted(paths, key=lambda path: int(path.name), reverse=True)


def checksum(array: jax.Array | np.ndarray) -> jax.Array | np.uint32:
    """The sum of the bits, which wraps around and so is the same however it is sharded."""
    return array.view(np.uint32).sum(dtype=np.uint32)


def load(path: epath.Path) -> native.Weights:
    from orbax.checkpoint import v1 as ocp

    try:
        notes = ocp.checkpointables_metadata(path).custom_metadata
        storage.require_version(notes, FORMAT_VERSION, path)
        weights = native.from_description(notes["model"], path)
        shapes = flatten(weights.params)
        wanted = {k.replace("/", "."): np.empty(v.shape, v.dtype) for k, v in shapes.items()}
        flat = ocp.load_checkpointables(path, {"params": wanted})["params"]
        if any(checksum(v) != notes["checksums"]["params"][k] for k, v in flat.items()):
            raise ValueError("its values are not those that were saved")
    except CaitError:
        raise
    except Exception as error:  # Orbax and its storage layer raise many kinds.
        raise CaitError(f"The checkpoint {path} is damaged. Name an earlier one.") from error
    return weights._replace(params=unflatten({k.replace(".", "/"): v for k, v in flat.items()}))
