"""The sample, and folders as people keep them."""

import collections
import os
import shutil
import unicodedata
from pathlib import Path

import pytest

from cait_jax import data
from cait_jax.data import listing
from cait_jax.errors import CaitError


def splits(folder, **options):
    return data.open_splits(data.DataConfig(str(folder), **options))


def single(folder, class_names=None, **options):
    return data.open_split(data.DataConfig(str(folder), **options), class_names)


def names(split):
    return {example.name for example in split}


def counts(split):
    return collections.Counter(split.class_names[example.label] for example in split)


def test_the_sample_is_the_start_of_fashion_mnist():
    train, test = splits("sample")
    assert (len(train), len(test), train.class_names[9]) == (6000, 1000, "Ankle boot")
    assert [e.label for e in train.read(range(8))] == [9, 0, 0, 3, 0, 2, 7, 2]
    assert [e.label for e in test.read(range(8))] == [9, 2, 1, 1, 6, 1, 4, 6]
    assert [len(s) for s in splits("sample", eval_split="holdout")] == [5401, 599]
    with pytest.raises(CaitError, match="no split 'val'"):
        single("sample", eval_split="val")


@pytest.mark.parametrize(
    ("train", "evaluation"),
    [("train", "val"), ("Train", "VALID"), ("TRAIN", "Validation"), ("training", "test")],
)
def test_splits_are_found_and_share_one_class_list(make_folder, train, evaluation):
    folder = make_folder({f"{train}/{name}": 2 for name in "abc"} | {f"{evaluation}/c": 3})
    first, second = splits(folder)
    assert first.class_names == second.class_names == single(folder).class_names == ("a", "b", "c")
    assert (len(first), [e.label for e in second]) == (6, [2, 2, 2])


def test_validation_is_preferred_and_any_split_can_be_named(make_folder):
    folder = make_folder({"train/a": 1, "train/b": 1, "val/a": 2, "test/a": 3, "extra/b": 4})
    lengths = [len(splits(folder, eval_split=name)[1]) for name in (None, "TEST", "extra")]
    assert lengths == [2, 3, 4]


def test_clutter_is_neither_an_image_nor_a_class(make_folder):
    clutter = {".ipynb_checkpoints": 1, "__MACOSX/a": 1, "a/@eaDir": 1, "a/.hidden": 1, "empty": 0}
    folder = make_folder({"a": 1, "a/summer/beach": 1, "b": 2} | clutter)
    for name in ("a/._0.jpg", "a/Thumbs.db", "a/.DS_Store", "b/notes.txt", "README.md"):
        (folder / name).write_text("not a picture")
    (folder / "b/0.jpg").rename(folder / "b/no extension")
    (folder / "b/1.jpg").rename(folder / "b/1.JPEG")
    (folder / "b/loop").symlink_to(folder)
    os.mkfifo(folder / "b/pipe.jpg")
    expected = ["a/0.jpg", "a/summer/beach/0.jpg", "b/1.JPEG", "b/no extension"]
    assert [Path(e.name) for e in single(folder)] == [folder / name for name in expected]
    assert list(data.find_images([folder])) == [folder / name for name in expected]
    assert single(folder).class_names == ("a", "b")


def test_find_images_checks_paths_first_and_trusts_named_files(make_folder):
    folder = make_folder({"a": 1})
    (folder / "notes.txt").touch()
    assert list(data.find_images([folder / "notes.txt"])) == [folder / "notes.txt"]
    with pytest.raises(CaitError, match="nowhere"):
        data.find_images([folder, folder / "nowhere"])


def test_class_names_keep_their_text_and_timms_order(make_folder):
    expected = ("9", "10", '=SUM(1,"$")', "apple", "Bus", "café", "train")
    folder = make_folder({unicodedata.normalize("NFD", name): 2 for name in expected})
    train, _ = splits(folder)
    assert train.class_names == expected
    for example in train:
        name = unicodedata.normalize("NFC", Path(example.name).parent.name)
        assert expected[example.label] == name


def test_the_holdout_is_stratified_stable_and_never_trained_on(make_folder, picture):
    folder = make_folder({"a": 50, "b": 20, "c": 2, "d": 1})
    train, held = splits(folder)
    assert counts(held) == {"a": 5, "b": 2, "c": 1}
    assert not names(train) & names(held)
    assert names(train) | names(held) == names(single(folder))
    assert names(single(folder, eval_split="holdout")) == names(held)
    picture().save(folder / "a/00.jpg")
    assert len(names(held) - names(splits(folder)[1])) <= 1


def test_an_unlabelled_test_folder_gives_way_to_a_holdout(make_folder):
    folder = make_folder({"train/a": 10, "train/b": 10, "test": 3})
    assert [len(split) for split in splits(folder)] == [18, 2]
    assert names(single(folder)) == names(splits(folder)[1])


def test_loose_images_are_skipped_with_a_warning(make_folder, caplog):
    assert len(single(make_folder({"a": 2, "b": 2, ".": 3}))) == 4
    assert "3 images" in caplog.text


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ({"train/a": 1, "train/b": 1, "val/zebra": 1}, {}, "'zebra'"),
        ({"train/a": 2, "train/b": 2, "val": 0}, {}, "val has no images"),
        ({"train": 0, "val/a": 2}, {}, "train has no images"),
        ({"train": 2, "test": 2}, {}, "train has no images in class folders"),
        ({".": 3}, {}, "no images in class folders"),
        ({"a": 3}, {}, "only the class 'a'"),
        ({"a": 1, "b": 1}, {}, "too few images"),
        ({"val/a": 1, "test/a": 1}, {}, "data.train_split"),
        ({"a": 2, "b": 2}, {"eval_split": "val"}, "no split 'val'"),
        ({"train/a": 2, "train/b": 2}, {"eval_split": "Train"}, "in common"),
        ({"a": 2, "b": 2}, {"eval_split": "a"}, "in common"),
        ({"seg_train/a": 2, "seg_test/a": 2}, {}, "a split or a class"),
        ({"bus": 2, "train/steam": 2, "train/diesel": 2}, {}, "a split or a class"),
    ],
)
def test_an_unusable_folder_is_explained(make_folder, layout, options, message):
    with pytest.raises(CaitError, match=message):
        splits(make_folder(layout), **options)


def test_a_doubtful_layout_can_be_settled(make_folder):
    folder = make_folder({"bus": 2, "train/steam": 2, "train/diesel": 2})
    assert splits(folder, train_split=".")[0].class_names == ("bus", "train")
    assert splits(folder, train_split="train")[0].class_names == ("diesel", "steam")


def test_a_missing_folder_is_explained(tmp_path):
    with pytest.raises(CaitError, match=r"no folder .*nowhere.*'sample'"):
        splits(tmp_path / "nowhere")


def test_classes_match_a_models_by_name_or_wordnet_id(make_folder):
    imagenet = data.imagenet_class_names()
    assert len({name.casefold() for name in imagenet}) == 1000
    classes = ["Golden_Retriever", "n01440764", "n02012849-crane", "n03126707", "toilet tissue"]
    folder = make_folder(dict.fromkeys(classes, 1))
    assert [e.label for e in single(folder, imagenet)] == [207, 0, 134, 517, 999]
    with pytest.raises(CaitError, match=r"'crane'.*crane \(bird\)"):
        single(make_folder({"crane": 1, "tench": 1}, "other"), imagenet)


def test_imagenet_works_as_extracted(make_folder):
    folder = make_folder(
        {"train/n01751748": 1, "train/n09193705": 1, "train/n01440764": 1, "val": 2}
    )
    for number in (0, 1):
        (folder / f"val/{number}.jpg").rename(folder / f"val/ILSVRC2012_val_{number + 1:08}.JPEG")
    train, validation = splits(folder)
    assert train.class_names == ("tench", "sea snake", "alp")
    assert [e.label for e in validation] == [1, 2]


@pytest.mark.parametrize("change", ["add", "remove", "relabel", "rename", "overwrite", "retouch"])
def test_the_fingerprint_follows_the_content_not_the_place(make_folder, tmp_path, picture, change):
    folder = make_folder({"a": 3, "b": 3})
    before = single(folder).fingerprint
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert single(copy).fingerprint == before
    file = copy / "a/2.jpg"
    {
        "add": lambda: picture().save(copy / "a/3.jpg"),
        "remove": file.unlink,
        "relabel": lambda: file.rename(copy / "b/!.jpg"),
        "rename": lambda: file.rename(copy / "a/!.jpg"),
        "overwrite": lambda: picture(seed=99).save(file),
        "retouch": lambda: file.write_bytes(file.read_bytes()[:-9] + bytes(9)),
    }[change]()
    assert single(copy).fingerprint != before


@pytest.fixture
def scans(monkeypatch):
    """Treats every folder as large and settled, and notes the files that are looked at."""
    seen, size = [], listing._size
    monkeypatch.setattr(listing, "CACHE_FROM", 1)
    monkeypatch.setattr(listing, "SETTLED_NS", -(10**9))
    monkeypatch.setattr(listing, "_size", lambda file: seen.append(file) or size(file))
    return seen


def test_a_large_folder_is_listed_again_only_when_it_changes(make_folder, scans):
    folder = make_folder({"a": 2, "b/deep": 2})
    assert single(folder).fingerprint == single(folder).fingerprint
    assert len(scans) == 4
    stamp = (folder / "b/deep").stat().st_ctime_ns
    while (folder / "b/deep").stat().st_ctime_ns == stamp:  # until the file system's clock ticks
        (folder / "b/deep/new.jpg").unlink(missing_ok=True)
        (folder / "b/deep/new.jpg").touch()
    assert len(single(folder)) == 5


def test_a_folder_that_has_just_changed_is_not_trusted(make_folder, scans, monkeypatch):
    monkeypatch.setattr(listing, "SETTLED_NS", 10**12)
    folder = make_folder({"a": 2, "b": 2})
    assert len(single(folder)) + len(single(folder)) == len(scans) == 8


def test_a_damaged_or_unwritable_cache_is_harmless(make_folder, scans, monkeypatch):
    folder = make_folder({"a": 2, "b": 2})
    expected = single(folder).fingerprint
    (cached,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:300])
    assert single(folder).fingerprint == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cached))  # a file, where a folder is needed
    assert single(folder).fingerprint == expected
