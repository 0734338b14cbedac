"""Discovery, image matching and split assignment, which all formats share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import (
    BOX,
    count_images,
    count_problems,
    format_object,
    generate_pixels,
    read_objects,
    write_coco,
    write_image,
    write_labelimg,
    write_text,
    write_voc_tree,
    write_xml,
)
from PIL import Image

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.name_index import NameIndex
from mmsan.datasets.splits import list_training_images, read_splits
from mmsan.visualization.boxes import save_visualization

SPLITS = {"train": "123", "val": "14", "test": "5"}  # Two images are named 1.


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [
        ("{split}/{stem}.jpg", "{split}/{stem}.xml"),
        ("{directory}/{stem}.JPG", "{directory}/{stem}.XML"),
        ("{directory}/images/{stem}.png", "{directory}/annotations/{stem}.xml"),
        ("{split}/pictures/{stem}.png", "{split}/xml_files/{stem}.xml"),
        ("images/{split}/{stem}.jpeg", "labels/{split}/{stem}.xml"),
        ("my set/{split}_images/é {stem}.jpg", "my set/{split}_images/é {stem}.jpg.xml"),
        ("{split}_images/{stem}.jpg", "{split}_labels/{stem}.xml"),
        ("{directory}/{stem}.jpg", "{directory}/_annotations.coco.json"),
        ("{split}2017/{stem}.jpg", "annotations/instances_{split}2017.json"),
        ("images/{split}/{stem}.jpg", "{split}.json"),
    ],
)
def test_layouts_give_each_image_its_labels_and_split(tmp_path, image_pattern, label_pattern):
    expected = {}
    for x2, (split, stems) in enumerate(SPLITS.items(), 40):
        names = dict(split=split, directory={"val": "Valid"}.get(split, split))
        paths = [write_image(tmp_path / image_pattern.format(stem=s, **names)) for s in stems]
        expected[split] = {path: [[10, 20, x2, 60]] for path in paths}
        if label_pattern.endswith("json"):
            rows = [dict(image_id=index, bbox=[10, 20, x2 - 10, 40]) for index in range(len(paths))]
            file_names = [path.name for path in paths]
            write_coco(
                tmp_path / label_pattern.format(**names), file_names, rows, with_images=False
            )
        for stem in stems if not label_pattern.endswith("json") else ():
            body = format_object("car", (11, 21, x2, 60))
            write_xml(tmp_path / label_pattern.format(stem=stem, **names), body)
    for split in SPLITS:
        images = read_splits(tmp_path, [split]).images
        assert {image.path: image.boxes.tolist() for image in images} == expected[split]
    report = check(tmp_path)
    assert (report["images"], report["classes"], report["problems"]) == (6, {"car": 6}, [])


@pytest.mark.parametrize("is_coco", [False, True])
def test_split_lists_beside_data(tmp_path, is_coco):
    if is_coco:
        write_coco(tmp_path / "images/labels.json", [f"{stem}.jpg" for stem in "abcd"])
    else:
        write_labelimg(tmp_path / "images", "abcd")
    write_text(tmp_path / "train.txt", "./images/a.jpg\n/home/someone/set/images/b.jpg\n")
    write_text(tmp_path / "valid.txt", "c")
    write_text(tmp_path / "classes.txt", "car")
    report = check(tmp_path)
    assert count_images(report) == dict(train=2, val=1)
    assert count_problems(report) == {"images with no annotation or in no split, unused": 1}


def test_empty_split_list_is_fatal(tmp_path):
    (write_labelimg(tmp_path, "ab") / "train.txt").touch()
    (problem,) = check(tmp_path)["problems"]
    assert problem["fatal"] and "train.txt names no images" in problem["example"]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["train", "val", "extra"], ["train", "val", "extra"]),
        (["train", "val", "."], ["train", "val", "unassigned"]),
        (["train", "val", "old_train"], ["train", "val", "old_train"]),
        (["train", "val", "train_night"], ["train", "val", "train_night"]),
        (["train", "val", "test", "test-dev"], ["train", "val", "test", "test-dev"]),
        (["train", "Validate", "hold-out"], ["train", "val", "test"]),
        (["set/train", "set/dev", "set/bus"], ["train", "val", "bus"]),
        (["train_day", "eval", "test_night"], ["train", "val", "test"]),
        (["monday", "val", "holdout"], ["all", "val", "test"]),
    ],
)
def test_only_training_directory_is_trained_on(tmp_path, directories, expected):
    for index, directory in enumerate(directories):
        write_labelimg(tmp_path / directory, [f"image{index}"])
    report = check(tmp_path)
    assert count_images(report) == dict.fromkeys(expected, 1)
    assert list_training_images(tmp_path) == [tmp_path / directories[0] / "image0.jpg"]
    unused = [name for name in expected if name not in report["stages"].values()]
    assert list(count_problems(report)) == [
        f"images in the split {name!r}, which no stage uses" for name in unused
    ]


@pytest.mark.parametrize("name", ["train_night", "extra"])
def test_other_coco_file_beside_train_is_unused(tmp_path, name):
    for index, stem in enumerate(["train", "val", name]):
        write_coco(tmp_path / f"instances_{stem}.json", [f"{index}.jpg"])
    write_coco(tmp_path / "instances_everything.json", ["0.jpg", "1.jpg"])
    assert count_images(check(tmp_path)) == {"train": 1, "val": 1, name: 1}


def test_directories_without_split_names_are_pooled(tmp_path):
    for directory in ("Action", "Layout", "SegmentationObjects", "work_dirs", "camera1"):
        write_labelimg(tmp_path / directory, "a")
    assert count_images(check(tmp_path)) == {"all:kept": 4, "all:held-out": 1}


@pytest.mark.parametrize("stray_name", ["best.pth", "last.pth", ".lock", "detections.json"])
@pytest.mark.parametrize("directory", ["val", "annotations"])
def test_stray_output_file_hides_no_directory(tmp_path, stray_name, directory):
    for split in ("train", "val"):
        write_image(tmp_path / f"{split}/a.jpg")
        write_coco(tmp_path / f"annotations/{split}.json", ["a.jpg"], with_images=False)
    write_text(tmp_path / directory / stray_name, "")
    report = check(tmp_path)
    assert (count_images(report), report["problems"]) == (dict(train=1, val=1), [])


def test_masks_hidden_files_and_outputs_are_not_data(tmp_path):
    tree = write_voc_tree(tmp_path / "VOCdevkit/VOC2007", "ab", {"train": "a\nb"})
    for name in ("SegmentationClass/a.png", "__MACOSX/a.jpg", "work_dirs/run/losses.png"):
        write_image(tree / name)
    for name in ("Annotations/._a.xml", ".idea/x.xml", "ImageSets/Layout/train.txt"):
        write_text(tree / name, "<")
    write_text(tree / "work_dirs/run/vis_data/scalars.json", '{"loss": 1}\n{"loss": 2}')
    (tree / "loop").symlink_to(tree)
    report = check(tmp_path)
    assert (report["images"], report["problems"]) == (2, [])


def test_output_of_detect_is_not_ground_truth(tmp_path):
    write_labelimg(tmp_path, "ab")
    write_xml(tmp_path / "out/a.xml")
    write_text(tmp_path / "out/detections.json", "{}")
    save_visualization(Image.fromarray(generate_pixels(0)), tmp_path / "out/a.jpg")
    report = check(tmp_path)
    assert report["images"] == 2
    assert count_problems(report) == {"output directories of mmsan detect, not read": 1}
    with pytest.raises(UserError, match="has boxes drawn on it"):
        read_objects(tmp_path / "out")


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("camera1/a camera1/b", "camera1/a camera2/b"),
        ("camera1/b", "camera2/b"),
        ("a b", "a archive/b"),
        ("labels/north/a labels/north/b", "images/north/a images/south/b"),
        ("north/labels/b", "south/images/b"),
        ("train/north/a train/north/b", "train/north/a train/south/b"),
        ("labels/train/b", "images/val/b"),
    ],
)
def test_label_file_never_attaches_to_namesake(tmp_path, labels, images):
    for stem in labels.split():
        write_xml(tmp_path / f"{stem}.xml")
    for stem in images.split():
        write_image(tmp_path / f"{stem}.jpg")
    (problem,) = check(tmp_path)["problems"]
    assert problem["fatal"] and "b.xml is for the image 'b'" in problem["example"]


def test_coco_entry_never_attaches_to_other_splits_image(tmp_path):
    for name in ("train/a.jpg", "train/b.jpg", "val/a.jpg"):
        write_image(tmp_path / name)
    write_coco(tmp_path / "annotations/val.json", ["a.jpg", "b.jpg"], with_images=False)
    with pytest.raises(UserError, match=r"val\.json is for the image 'b\.jpg'"):
        read_splits(tmp_path, ["val"])


def test_flat_annotation_directory_serves_image_subdirectories(tmp_path):
    for stem, directory in dict(a="images", b="images/more").items():
        write_image(tmp_path / directory / f"{stem}.jpg")
        write_xml(tmp_path / f"annotations/{stem}.xml")
    assert read_objects(tmp_path) == {stem: [("car", BOX)] for stem in "ab"}


def test_unannotated_images_are_background_unless_majority(tmp_path):
    write_image(write_labelimg(tmp_path, "ab") / "c.jpg")
    assert read_objects(tmp_path)["c"] == []
    for stem in "de":
        write_image(tmp_path / f"{stem}.jpg")
    with pytest.raises(UserError, match="not labeled yet"):
        read_objects(tmp_path)


def test_list_training_images_without_annotations_skips_test(tmp_path):
    paths = [write_image(tmp_path / name) for name in ("cars/a.jpg", "cats/a.jpg", "test/a.jpg")]
    assert list_training_images(tmp_path) == paths[:2]


@given(st.sets(st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join), min_size=1))
def test_name_index_distinguishes_namesakes(stems):
    index = NameIndex((f"JPEGImages/{stem}.jpg", stem) for stem in stems)
    assert {stem: index.find(f"Annotations/{stem}.xml") for stem in stems} == {s: s for s in stems}


def test_name_index_rejects_ambiguous_name():
    with pytest.raises(UserError, match=r"could be .*a\.(jpg|png) or .*a\.(jpg|png)"):
        NameIndex([("a.jpg", 1), ("a.png", 2)]).find("a.xml")
