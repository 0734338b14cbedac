import numpy as np
import pytest
from label_files import (
    count_images,
    format_object,
    generate_pixels,
    write_coco,
    write_image,
    write_voc_tree,
    write_xml,
)

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.image_labels import read_examples, read_one_class
from mmsan.datasets.splits import read_splits


def write_class_directories(root, counts):
    for name, count in counts.items():
        for index in range(count):
            write_image(root / name / f"{index}.png")
    return root


def count_examples(root, split, positive="car", negatives=None):
    return list(map(len, read_one_class(root, split, positive, negatives, 0.2)))


def test_hold_out_partitions_positives_and_negatives(tmp_path):
    write_class_directories(tmp_path, {"Car": 10, "cat": 10, "train": 5, ".cache": 3})
    train, val = (read_one_class(tmp_path, split, "car", None, 0.2) for split in ("train", "val"))
    assert [list(map(len, split)) for split in (train, val)] == [[8, 12, 0], [2, 3, 0]]
    assert len({*train.positives, *train.negatives, *val.positives, *val.negatives}) == 25
    assert count_examples(tmp_path, "train", negatives=["CAT"]) == [8, 8, 0]
    with pytest.raises(UserError, match="no test split"):
        count_examples(tmp_path, "test")


def test_hold_out_keeps_near_duplicates_together(tmp_path):
    write_class_directories(tmp_path, {"cat": 5})
    for clip in range(5):
        for frame in range(4):
            write_image(tmp_path / f"car/{clip}_{frame}.png", generate_pixels(clip) + frame)
    positives = read_one_class(tmp_path, "val", "car", None, 0.2).positives
    assert (len(positives), len({example.path.name[0] for example in positives})) == (4, 1)


def test_version_1_reproduces_hold_out_of_release_0_3_0(tmp_path):
    write_class_directories(tmp_path, {"car": 12, "cat": 6})
    split = read_one_class(tmp_path, "val", "car", None, 0.2, {"version": 1})
    # Release 0.3.0 gave these values for this data.
    assert [example.path.stem for example in split.positives + split.negatives] == ["4", "9", "5"]


def test_given_splits_are_kept_and_other_directory_is_unused(tmp_path):
    for split, count in {"Train": 5, "valid": 2, "test": 3, "extra": 1}.items():
        write_class_directories(tmp_path / split, {"car": count, "cat": count + 1})
    assert [count_examples(tmp_path, split)[0] for split in ("train", "val", "test")] == [5, 2, 3]
    report = check(tmp_path)
    assert count_images(report) == dict(train=11, val=5, test=7, extra=3)
    assert (report["format"], report["classes"]) == ("class-directories", dict(car=11, cat=15))


def test_box_reader_rejects_class_directories(tmp_path):
    with pytest.raises(UserError, match="has no box annotations"):
        read_splits(write_class_directories(tmp_path, {"car": 2, "cat": 2}), ["all"])


def test_unlabeled_split_directories_are_not_classes(tmp_path):
    with pytest.raises(UserError, match="has no box annotations"):
        check(write_class_directories(tmp_path, {"train": 2, "val": 2}))


@pytest.mark.parametrize(
    ("positive", "negatives", "message"),
    [
        ("cra", None, "'cra'.*bus, car, cat"),
        ("car", ["dgo"], "'dgo'"),
        ("car", ["Car"], "both"),
        ("bus", None, "at least 2"),
    ],
)
def test_invalid_class_is_named(tmp_path, positive, negatives, message):
    write_class_directories(tmp_path, {"car": 3, "cat": 3, "bus": 1})
    with pytest.raises(UserError, match=message):
        count_examples(tmp_path, "train", positive, negatives)


def test_undecodable_image_is_error(tmp_path):
    write_class_directories(tmp_path, {"car": 3, "cat": 3})
    (tmp_path / "car/phone.HEIC").write_bytes(b"....ftyp")
    with pytest.raises(UserError, match=r"phone\.HEIC"):
        count_examples(tmp_path, "train")


def test_stl10_matches_torchvision(tmp_path):
    from torchvision.datasets import STL10

    directory = tmp_path / "stl10_binary"
    directory.mkdir()
    (directory / "train_X.bin").write_bytes(np.random.default_rng(0).bytes(3 * 3 * 96 * 96))
    (directory / "train_y.bin").write_bytes(bytes([3, 10, 1]))
    oracle = STL10.__new__(STL10)
    oracle.root = str(tmp_path)
    images, _ = oracle._STL10__loadfile("train_X.bin")
    examples = read_examples(tmp_path, "train")
    assert [example.classes for example in examples] == [{"car"}, {"truck"}, {"airplane"}]
    for example, image in zip(examples, images, strict=True):
        np.testing.assert_array_equal(example.read_pixels()[..., ::-1], image.transpose(1, 2, 0))
    (directory / "train_X.bin").write_bytes(bytes(50_000))
    with pytest.raises(UserError, match="truncated"):
        read_examples(tmp_path, "train")


def test_voc_tree_gives_boxes_only_for_testing(tmp_path):
    car, difficult = (format_object(extra=f"<difficult>{flag}</difficult>") for flag in "01")
    bodies = dict(a=car, b=car + difficult, c=difficult, d="", e=format_object("cat"), f="")
    lists = dict(trainval="\n".join(bodies), test="\n".join(bodies), train="a", val="b")
    tree = write_voc_tree(tmp_path / "VOCdevkit/VOC2007", bodies, lists)
    for stem, body in bodies.items():
        write_xml(tree / f"Annotations/{stem}.xml", body)
    assert [example.ground_truth for example in read_examples(tmp_path, "train")] == [None] * 6
    assert count_examples(tmp_path, "test") == [2, 3, 1]
    assert len(read_examples(tmp_path, "test")[1].ground_truth.boxes) == 2


def test_any_box_format_gives_image_level_labels(tmp_path):
    rows = [{}, dict(image_id=1, category_id=1)]
    write_coco(tmp_path / "train.json", ["a.jpg", "b.jpg", "c.jpg"], rows, ["Car", "cat"])
    classes = [example.classes for example in read_examples(tmp_path, "train")]
    assert classes == [{"car"}, {"cat"}, set()]
