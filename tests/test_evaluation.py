import jax
import numpy as np
import pytest

import cait_jax as cait
from cait_jax.data import imagenet_class_names
from tests.helpers import random_model, write_folder

NAMES = tuple("gfedcba")  # Not the folder's order.


@pytest.mark.parametrize("batch_size", [None, 1, 50])
def test_103_images_count_as_103(batch_size, tmp_path):
    write_folder(tmp_path, {"a": 50, "c": 3, "f": 50})
    (tmp_path / "c/broken.png").write_bytes(b"")
    model = random_model(NAMES, depth=1)
    files = [file for file in sorted(tmp_path.glob("*/*")) if file.stem != "broken"]
    logits = np.asarray(jax.nn.log_softmax(model(np.stack([model.preprocess(f) for f in files]))))
    own = logits[range(103), [NAMES.index(file.parent.name) for file in files]]
    rank = (logits > own[:, None]).sum(axis=1)

    scores = cait.evaluate(model, tmp_path, batch_size=batch_size, per_class=True)
    assert (scores["count"], scores["broken"]) == (103, 1)
    assert (scores["top1"], scores["top5"]) == ((rank < 1).mean(), (rank < 5).mean())
    assert scores["loss"] == pytest.approx(-own.mean(), rel=1e-5)
    hits = dict(zip("acf", np.split(rank < 1, [50, 53]), strict=True))
    assert scores["per_class"] == {name: hit.mean() for name, hit in hits.items()}


def test_a_subset_of_imagenet_is_matched_by_wordnet_id(tmp_path):
    write_folder(tmp_path, {"n02099601": 3, "goldfish": 1})
    model = random_model(imagenet_class_names(), depth=1)
    model.params["head"]["bias"] = model.params["head"]["bias"].at[207].set(100)
    assert cait.evaluate(model, tmp_path)["top1"] == 0.75
    write_folder(tmp_path, {"dodo": 1})
    with pytest.raises(cait.CaitError, match="dodo"):
        cait.evaluate(model, tmp_path)
