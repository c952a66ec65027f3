import itertools

import numpy as np
import pytest
from PIL import Image

from cait_jax import data
from cait_jax.errors import CaitError

PREPROCESSING = data.Preprocessing(224)


def evaluate(split, **options):
    with data.eval_batches(split, PREPROCESSING, **options) as batches:
        return list(batches)


@pytest.mark.parametrize(("batch_size", "hosts"), [(1, 1), (7, 1), (32, 4), (103, 1), (256, 4)])
def test_103_images_count_as_103(make_folder, batch_size, hosts):
    split = data.open_split(data.DataConfig(str(make_folder({"a": 50, "b": 53}))))
    share = batch_size // hosts
    per_host = [
        evaluate(split, batch_size=batch_size, rows=slice(host * share, (host + 1) * share))
        for host in range(hosts)
    ]
    batches = list(itertools.chain(*zip(*per_host, strict=True)))
    assert {batch.images.shape for batch in batches} == {(share, 224, 224, 3)}
    images, labels, valid, broken = map(np.concatenate, zip(*batches, strict=True))
    assert labels[valid].tolist() == [0] * 50 + [1] * 53
    assert not broken.any()
    for index in (0, 57, 102):
        np.testing.assert_array_equal(images[valid][index], PREPROCESSING.crop(split[index].image))


def test_a_broken_image_is_named_once_and_never_scored(make_folder, caplog):
    folder = make_folder({"a": 2, "b": 2})
    (folder / "a/1.jpg").write_text("<html>")
    split = data.open_split(data.DataConfig(str(folder)))
    for _ in range(2):
        (batch,) = evaluate(split, batch_size=5)
        assert batch.valid.tolist() == [True, False, True, True, False]
        assert batch.broken.tolist() == [False, True, False, False, False]
    assert caplog.text.count("a/1.jpg") == 1


@pytest.mark.parametrize(("allowed", "total"), [(0, 1), (3, 6), (5, 30), (2504, 50_000)])
def test_how_many_broken_images_are_too_many(allowed, total):
    data.check_broken(allowed, total)
    with pytest.raises(CaitError, match=f"{allowed + 1} of {total}"):
        data.check_broken(allowed + 1, total)


def test_crop_images_keeps_order_and_reports_errors_in_place(picture, tmp_path):
    picture(900, 600, detail=300).save(tmp_path / "a.png")
    unread = Image.open(tmp_path / "a.png")
    items = [unread, unread, tmp_path / "gone.jpg", *(picture(seed=n) for n in range(70))]
    results = list(data.crop_images(items, PREPROCESSING))
    assert all(item is given for (item, _), given in zip(results, items, strict=True))
    _, error = results.pop(2)
    assert isinstance(error, CaitError)
    assert "gone.jpg" in str(error)
    for item, crop in results:
        np.testing.assert_array_equal(crop, PREPROCESSING.crop(item))


def test_crop_images_reads_only_a_little_ahead(picture):
    counter = itertools.count()
    endless = (picture() for _ in counter)
    next(data.crop_images(endless, PREPROCESSING))
    assert next(counter) < 100
