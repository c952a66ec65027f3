import collections
import threading
import time

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cait_jax import data
from cait_jax.data.sampling import batch_indices
from cait_jax.errors import CaitError


class Spy(data.Split):
    """Notes what is read. Image `i` is plain grey at level `i`."""

    class_names, fingerprint = ("even", "odd"), ""

    def __init__(self, size, broken=()):
        self.size, self.broken, self.reads = size, broken, collections.Counter()

    def __len__(self):
        return self.size

    def read(self, indices):
        self.reads.update(indices)
        pixels = [np.full((9, 9, 3), i % 256, np.uint8) for i in indices]
        return [
            data.Example(f"image-{i}", b"junk" if i in self.broken else image, i % 2)
            for i, image in zip(indices, pixels, strict=True)
        ]


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        for name in a._fields:
            np.testing.assert_array_equal(getattr(a, name), getattr(b, name), name, strict=True)


@pytest.fixture(scope="module")
def sample():
    return data.open_splits(data.DataConfig())[0]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(2, 150), st.integers(1, 4), st.integers(0, 10**6), st.integers(), st.data())
def test_rows_depend_on_seed_and_step_alone(sample, take, batch_size, repeats, step, seed, draw):
    options = {"augmentation": data.Augmentation(repeats=repeats), "batch_size": batch_size}
    whole = take(sample, 2, start_step=step, seed=seed, **options)[1]
    edge = draw.draw(st.integers(1, batch_size - 1))
    hosts = [
        take(sample, 1, start_step=step + 1, seed=seed, rows=rows, **options)[0]
        for rows in (slice(0, edge), slice(edge, batch_size))
    ]
    assert_same([whole], [data.TrainBatch(*map(np.concatenate, zip(*hosts, strict=True)))])


def test_processes_and_threads_agree(make_folder, take):
    folder = make_folder({"a": 15, "b": 15})
    (folder / "a/broken.jpg").touch()
    split = data.open_split(data.DataConfig(str(folder)))
    options = {"size": 224, "batch_size": 61, "rows": slice(7, 61)}  # several pieces
    assert_same(take(split, 3, workers=0, **options), take(split, 3, workers=2, **options))


def test_seeds_steps_and_copies_differ(sample, take):
    batches = take(sample, 2, batch_size=12) + take(sample, 2, batch_size=12, seed=1)
    assert len({row.tobytes() for batch in batches for row in batch.images}) == 48


def test_the_spec_describes_the_batch(sample, take):
    (batch,) = take(sample, 1, batch_size=7, size=28)
    spec = data.train_batch_spec(7, 28)
    assert [(x.shape, x.dtype) for x in batch] == [(x.shape, x.dtype) for x in spec]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 130), st.integers(1, 4))
def test_every_image_is_drawn_once_before_any_is_drawn_again(size, batch_size, repeats):
    drawn, step = [], 0
    first_copies = np.arange(batch_size) % (2 * repeats) < 2
    while len(drawn) < 2 * size:
        indices = batch_indices(size, batch_size=batch_size, repeats=repeats, seed=0, step=step)
        drawn += indices[first_copies].tolist()
        step += 1
    assert sorted(drawn[:size]) == sorted(drawn[size : 2 * size]) == list(range(size))
    assert size < 10 or drawn[:size] != drawn[size : 2 * size]


def test_copies_come_in_threes_and_are_not_neighbours():
    indices = batch_indices(10**5, batch_size=1024, repeats=3, seed=0, step=5)
    assert collections.Counter(collections.Counter(indices).values()) == {3: 340, 2: 2}
    assert (indices != np.roll(indices, 1)).all()


def test_a_host_reads_its_own_images_once_and_starts_on_entry():
    split, settings = Spy(10**5), (data.Preprocessing(224), data.Augmentation())
    with data.train_batches(
        split, *settings, batch_size=120, seed=0, rows=slice(60, 120), workers=0
    ) as batches:
        while not split.reads:
            time.sleep(0.01)
        batch = next(batches)
    steps = [batch_indices(10**5, batch_size=120, repeats=3, seed=0, step=s) for s in range(20)]
    own = {index for indices in steps for index in indices[60:].tolist()}
    assert set(batch.indices) <= set(split.reads) <= own
    assert set(split.reads.values()) == {1}


def test_tiny_images_are_read_once_and_the_batches_are_as_if_read_anew(take):
    split = Spy(12)
    later = take(split, 8, size=8, batch_size=12)[-1]
    assert set(split.reads.values()) == {1}
    assert_same([later], take(Spy(12), 1, size=8, batch_size=12, start_step=7))


def test_a_broken_image_is_named_once_and_replaced_with_its_label(take, caplog):
    plain = data.Augmentation(randaugment_ops=0)
    batches = take(Spy(30, broken={4, 7}), 12, batch_size=64, augmentation=plain)
    for batch in batches:
        assert not {4, 7} & set(batch.indices)
        np.testing.assert_array_equal(batch.images[:, 0, 0, 0], batch.indices)
        np.testing.assert_array_equal(batch.labels, batch.indices % 2)
    assert [caplog.text.count(name) for name in ("image-4", "image-7", "2 broken")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("size", "broken", "message"),
    [
        (30, range(10), "too many"),
        (10**6, range(0, 10**6, 5), "too many"),
        (30, range(30), "in a row.*image-"),
    ],
)
def test_too_many_broken_images_stop_the_run(take, size, broken, message):
    with pytest.raises(CaitError, match=message):
        take(Spy(size, broken), 40, batch_size=64)


def test_opencv_is_not_reconfigured_under_running_threads(sample, take, monkeypatch):
    take(sample, 1, batch_size=8)
    monkeypatch.delattr(cv2, "setNumThreads")
    take(sample, 1, batch_size=8)
    assert cv2.getNumThreads() == 1


def test_no_thread_is_left_behind(sample, take):
    before = set(threading.enumerate())
    take(sample, 1, batch_size=8)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
