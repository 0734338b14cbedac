"""``mmsan convert`` and ``mmsan browse``."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import (
    YOLO_LINE,
    format_object,
    write_coco,
    write_image,
    write_labelimg,
    write_text,
    write_voc_tree,
)
from PIL import Image
from pycocotools.coco import COCO

from mmsan import UserError
from mmsan.apis import browse, check, convert
from mmsan.cli import main
from mmsan.datasets.splits import read_splits

TARGETS = ["coco", "yolo", "voc"]
CLASSES = ["Q", "q", "no", "010", "a: b", "# c", "<&>", "{{x}}", "梨", "traffic light"]
# In sixteenths of a pixel, so that boxes range from sub-pixel ones to the whole image.
INTERVALS = [
    st.lists(st.integers(0, 16 * side), min_size=2, max_size=2, unique=True) for side in (100, 80)
]
OBJECTS = st.tuples(
    st.integers(0, len(CLASSES) - 1), *INTERVALS, st.sampled_from(["", "difficult", "crowd"])
)
STEMS = st.sampled_from(["a", "A b", "é.1", "x/a", "y/a", "0", "train", "classes"])
SPLITS = st.dictionaries(STEMS, st.lists(OBJECTS, max_size=3), min_size=1, max_size=3)
DATASETS = st.fixed_dictionaries(
    {"train": SPLITS}, optional=dict.fromkeys(["val", "test", "extra"], SPLITS)
)


def write_source(root, dataset):
    for split, images in dataset.items():
        rows = [dict(image_id=0, bbox=[1, 2, 30, 40])]  # Every split needs a trainable box.
        for image_id, objects in enumerate(images.values()):
            for label, xs, ys, flag in objects:
                (x1, x2), (y1, y2) = np.sort([xs, ys]) / 16
                row = dict(image_id=image_id, category_id=label, bbox=[x1, y1, x2 - x1, y2 - y1])
                rows.append(dict(row, iscrowd=int(bool(flag)), difficult=int(flag == "difficult")))
        write_coco(root / split / "labels.json", [f"{stem}.png" for stem in images], rows, CLASSES)


def read_by_content(root, split, keep_ignored):
    """Return image content -> its objects' classes and flags, and their boxes."""
    objects = {}
    for image in read_splits(root, [split]).images:
        (indices,) = np.nonzero(~image.ignore | keep_ignored)
        labels = [
            (image.names[index], image.ignore[index], image.crowd[index]) for index in indices
        ]
        objects[image.path.read_bytes()] = labels, image.boxes[indices]
    return objects


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=15)
@given(dataset=DATASETS)
def test_round_trip_keeps_splits_classes_and_boxes(tmp_path_factory, target, dataset):
    root = tmp_path_factory.mktemp("convert")
    write_source(root / "source", dataset)
    convert(root / "source", target, root / "there")
    convert(root / "there", "coco", root / "back")
    splits = {name.partition(":")[0] for name in check(root / "source")["splits"]}
    for copy in (root / "there", root / "back"):
        assert {name.partition(":")[0] for name in check(copy)["splits"]} == splits
        for split in splits:
            expected = read_by_content(root / "source", split, keep_ignored=target != "yolo")
            actual = read_by_content(copy, split, keep_ignored=True)
            assert actual.keys() == expected.keys()
            for content, (labels, boxes) in expected.items():
                assert actual[content][0] == labels
                np.testing.assert_allclose(actual[content][1], boxes, atol=0.002)


def test_written_coordinates_follow_each_formats_convention(tmp_path):
    body = format_object() + format_object("bus", extra="<difficult>1</difficult>")
    source = write_voc_tree(tmp_path / "source", "ab", dict(train="a", val="b"), body)
    for target in TARGETS:
        assert main(["convert", str(source), "--to", target, "--out", str(tmp_path / target)]) == 0
    assert (tmp_path / "yolo/labels/val/b.txt").read_text() == "1" + YOLO_LINE[1:]
    assert "<xmin>11</xmin>" in (tmp_path / "voc/Annotations/b.xml").read_text()
    coco = COCO(tmp_path / "coco/annotations/instances_val.json")
    rows = [
        (coco.cats[r["category_id"]]["name"], r["bbox"], r["iscrowd"]) for r in coco.anns.values()
    ]
    assert rows == [("car", [10, 20, 40, 40], 0), ("bus", [10, 20, 40, 40], 1)]


@pytest.mark.parametrize("target", TARGETS)
def test_unsplit_data_keeps_its_hold_out(tmp_path, target):
    source = write_labelimg(tmp_path / "source", map(str, range(10)))
    expected, actual = (
        {image.path.name for image in read_splits(root, ["all:held-out"]).images}
        for root in (source, convert(source, target, tmp_path / "out"))
    )
    assert actual == expected


@pytest.mark.parametrize("target", ["coco", "voc"])
def test_ignore_regions_survive_conversion(tmp_path, target):
    rows = [{}, dict(category_id=1, iscrowd=1, bbox=[60, 10, 30, 20])]
    source = write_coco(tmp_path / "source/labels.json", ["a.jpg"], rows, ["car", "DontCare"])
    (image,) = read_splits(convert(source, target, tmp_path / "out"), ["all"]).images
    assert (image.names, image.ignore_regions.tolist()) == (("car",), [[60, 10, 90, 30]])


@pytest.mark.parametrize(
    ("out", "message"), [("source/new", "inside the data"), ("used", "not empty")]
)
def test_convert_overwrites_nothing(tmp_path, out, message):
    write_text(tmp_path / "used/data.yaml", "mine")
    with pytest.raises(UserError, match=message):
        convert(write_labelimg(tmp_path / "source", "ab"), "yolo", tmp_path / out)
    assert (tmp_path / "used/data.yaml").read_text() == "mine"


def test_failed_conversion_leaves_no_output(tmp_path, monkeypatch):
    def fail_copy(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("shutil.copyfile", fail_copy)
    with pytest.raises(OSError, match="No space"):
        convert(write_labelimg(tmp_path / "source", "ab"), "voc", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def find_colored_extent(sheet):
    """Return x1, x2 and y2 of the saturated pixels. A caption lies above its box."""
    ys, xs = np.nonzero(np.ptp(np.asarray(Image.open(sheet)).astype(int), axis=2) > 60)
    return [xs.min(), xs.max() + 1, ys.max() + 1]


def write_gray_split(directory):
    write_labelimg(directory, "a")
    write_image(directory / "a.jpg", np.full((80, 100, 3), 90, np.uint8))


def test_browse_draws_boxes_at_tile_scale(tmp_path):
    write_gray_split(tmp_path / "data/train")
    (sheet,) = browse(tmp_path / "data", tmp_path / "out")
    # The image is enlarged 4.5 times, below a title of 20 pixels.
    np.testing.assert_allclose(find_colored_extent(sheet), [45, 225, 290], atol=2)


def test_browse_with_config_draws_augmented_boxes(tmp_path):
    write_gray_split(tmp_path / "data/train")
    write_labelimg(tmp_path / "data/val", "b")
    pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations", with_bbox=True),
        dict(type="RandomFlip", prob=1.0),
        dict(type="PackDetInputs"),
    ]
    text = "_base_ = 'mmsan::san/rfcn_tiny_scenes.py'\n"
    text += f"train_dataloader = dict(dataset=dict(pipeline={pipeline}))"
    (sheet,) = browse(tmp_path / "data", tmp_path / "out", write_text(tmp_path / "flip.py", text))
    np.testing.assert_allclose(find_colored_extent(sheet), [225, 405, 290], atol=2)


def test_browse_replaces_its_sheets_and_never_becomes_data(tmp_path):
    write_labelimg(tmp_path, map(str, range(13)))
    expected = json.dumps(check(tmp_path))
    assert len(browse(tmp_path, tmp_path)) == 2
    assert main(["browse", str(tmp_path), "--out", str(tmp_path), "--max-images", "3"]) == 0
    assert [path.name for path in tmp_path.glob("contact*")] == ["contact-sheet-all-001.jpg"]
    assert json.dumps(check(tmp_path)) == expected
