import pytest
from label_files import (
    BOX,
    YOLO_LINE,
    count_images,
    count_problems,
    read_objects,
    write_image,
    write_text,
)

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.directory import DataDirectory

SPLITS = {"train": "abc", "val": "ad"}  # Both have an image named a.


def write_yolo(root, image_pattern, label_pattern):
    for split, stems in SPLITS.items():
        for stem in stems:
            names = dict(split=split, stem=stem, other={"train": "day", "val": "night"}[split])
            write_image(root / image_pattern.format(**names))
            label = str(int(split == "val" or stem == "c"))
            write_text(root / label_pattern.format(**names), label + YOLO_LINE[1:])


def write_single(root, line, config="names: [car]"):
    write_image(root / "a.jpg")
    write_text(root / "a.txt", line)
    write_text(root / "data.yaml", config)
    return root


ULTRALYTICS = ("images/{split}/{stem}.jpg", "labels/{split}/{stem}.txt")
ROBOFLOW = ("{split}/images/{stem}.jpg", "{split}/labels/{stem}.txt")
NAMES = "names: [car, bus]\n"


@pytest.mark.parametrize(
    ("patterns", "files"),
    [
        (
            ULTRALYTICS,
            {"data.yaml": "train: images/train\nval: images/val\nnames: {1: bus, 0: car}"},
        ),
        (ROBOFLOW, {"data.yaml": NAMES + "train: ../train/images\nval: ../val/images"}),
        (ROBOFLOW, {"set.yml": NAMES + "path: /gone\ntrain: /gone/x/train/images\nval: [val]"}),
        (ROBOFLOW, {"data.yaml": NAMES + "train: D:\\x\\train\\images\nval: val\ntest:"}),
        (ULTRALYTICS, {"classes.txt": "car\r\nbus\r\n"}),
        (("{split}/{stem}.png", "{split}/{stem}.txt"), {"obj.names": "car\nbus"}),
        (
            ("obj_{split}_data/{stem}.jpg", "obj_{split}_data/{stem}.txt"),
            {
                "obj.names": "car\nbus",
                "train.txt": "".join(f"data/obj_train_data/{stem}.jpg\n" for stem in "abc"),
            },
        ),
        (
            ("images/{other}/{stem}.jpg", "labels/{other}/{stem}.txt"),
            {"data.yaml": NAMES + "train: images/day\nval: images/night"},
        ),
        (
            ("images/{other}/{stem}.jpg", "labels/{other}/{stem}.txt"),
            {
                "data.yaml": NAMES + "train: first.txt\nval: second.txt",
                "first.txt": "".join(f"./images/day/{stem}.jpg\n" for stem in "abc"),
                "second.txt": "./images/night/a.jpg\n./images/night/d.jpg",
            },
        ),
    ],
)
def test_layouts_give_each_image_its_labels_and_split(tmp_path, patterns, files):
    write_yolo(tmp_path, *patterns)
    paths = [write_text(tmp_path / name, text) for name, text in files.items()]
    for data in (tmp_path, *(path for path in paths if path.suffix in (".yaml", ".yml"))):
        assert read_objects(data, "train") == dict(
            a=[("car", BOX)], b=[("car", BOX)], c=[("bus", BOX)]
        )
        assert read_objects(data, "val") == {stem: [("bus", BOX)] for stem in "ad"}
        report = check(data)
        assert (report["format"], report["problems"]) == ("yolo", [])


@pytest.mark.parametrize(
    "paths",
    [
        "path: ../set\ntrain: train/images\nval: val/images",
        "train: ../set/train/images\nval: ../set/val/images",
    ],
)
def test_config_outside_data_directory(tmp_path, paths):
    write_yolo(tmp_path / "set", *ROBOFLOW)
    config = write_text(tmp_path / "configs/cars.yaml", NAMES + paths)
    assert count_images(check(config)) == dict(train=3, val=2)


def test_missing_declared_split_is_reported(tmp_path):
    write_yolo(tmp_path, *ROBOFLOW)
    write_text(tmp_path / "data.yaml", NAMES + "train: train\nval: val\ntest: ../test/images")
    (problem,) = check(tmp_path)["problems"]
    assert "declared test paths that are missing" in problem["kind"] and not problem["fatal"]


def test_val_equal_to_train_is_not_validated_on(tmp_path):
    write_yolo(tmp_path, "images/{split}{stem}.jpg", "labels/{split}{stem}.txt")
    write_text(tmp_path / "data.yaml", NAMES + "train: images\nval: images")
    assert count_images(check(tmp_path)) == {"all:kept": 4, "all:held-out": 1}


def test_undeclared_train_directory_is_not_trained_on(tmp_path):
    write_yolo(tmp_path, *ULTRALYTICS)
    write_text(tmp_path / "data.yaml", NAMES + "train: images/val")
    assert set(read_objects(tmp_path, "train")) == set("ad")


def test_empty_and_absent_label_files_are_background(tmp_path):
    write_yolo(tmp_path, *ULTRALYTICS)
    write_text(tmp_path / "classes.txt", "car\nbus")
    (tmp_path / "labels/train/a.txt").unlink()
    for stem in "ad":
        write_text(tmp_path / f"labels/val/{stem}.txt", "\n")
    report = check(tmp_path)
    assert (count_images(report), report["background"]) == (dict(train=3, val=2), 3)
    assert count_problems(report) == {"images without an annotation file, used as background": 1}


def test_listed_image_without_labels_does_not_take_namesakes(tmp_path):
    write_yolo(tmp_path, *ULTRALYTICS)
    write_text(tmp_path / "classes.txt", "car\nbus")
    write_text(tmp_path / "train.txt", "images/train/a.jpg\nimages/train/b.jpg")
    (tmp_path / "labels/train/a.txt").unlink()
    assert read_objects(tmp_path, "train") == {"a": [], "b": [("car", BOX)]}


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("\ufeff0.0\t0.3 0.5  4e-1 .5 \r\n\r\n", "names: [car]"),
        ("0 0.3 0.5 0.4 0.5 0.87", "names: [car]"),
        ("0 0.1 0.25 0.5 0.3 0.2 0.75", "names: [car]"),
        ("0 0.3 0.25 0.5 0.5 0.3 0.75 0.1 0.5", "names: [car]"),
        ("0 0.3 0.5 0.4 0.5 0.9 0.9 2 0.1 0.1 2", "kpt_shape: [2, 3]\nnames: [car]"),
    ],
    ids=["spacing", "score", "polygon", "oriented", "keypoints"],
)
def test_line_variants_give_enclosing_box(tmp_path, line, config):
    assert read_objects(write_single(tmp_path, line, config)) == {"a": [("car", BOX)]}


@pytest.mark.parametrize("name", ["no", "010", "null", "1e3"])
def test_yaml_class_names_stay_text(tmp_path, name):
    assert check(write_single(tmp_path, YOLO_LINE, f"names: [{name}]"))["classes"] == {name: 1}


def test_yaml_tags_construct_no_objects(tmp_path):
    config = f"names: [car]\ndownload: !!python/object/apply:os.mkdir ['{tmp_path}/created']"
    assert check(write_single(tmp_path, YOLO_LINE, config))["boxes"] == 1
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0.3 0.5 0.4 0.5", "no class with the index 1"),
        ("0 30 40 40 40", "normalized"),
        ("0 0,3 0,5 0,4 0,5", "'0,3'"),
        ("0 0.3 0.5 0.4", "got 3 numbers"),
        ("0 0.3 0.5 0.4 0.5 0.1 0.1 1", "kpt_shape"),
    ],
)
def test_invalid_line_error_names_line_and_cause(tmp_path, line, message):
    with pytest.raises(UserError, match=rf"a\.txt, line 2.*{message}"):
        read_objects(write_single(tmp_path, YOLO_LINE + line))


def test_nearest_class_list_applies(tmp_path):
    for directory, names in {"monday": "car\nbus", "tuesday": "bus\ncar"}.items():
        write_image(tmp_path / directory / f"{directory}.jpg")
        write_text(tmp_path / directory / f"{directory}.txt", YOLO_LINE)
        write_text(tmp_path / directory / "classes.txt", names)
    assert read_objects(tmp_path) == {"monday": [("car", BOX)], "tuesday": [("bus", BOX)]}


def test_conflicting_configs_need_explicit_choice(tmp_path):
    write_single(tmp_path, YOLO_LINE).joinpath("data.yaml").rename(tmp_path / "cars.yaml")
    write_text(tmp_path / "buses.yaml", "names: [bus]")
    with pytest.raises(UserError, match="different datasets"):
        check(tmp_path)
    assert check(tmp_path / "buses.yaml")["classes"] == {"bus": 1}


def test_evaluation_reads_size_from_image(tmp_path):
    directory = DataDirectory(write_single(tmp_path, YOLO_LINE), need_images=False)
    assert directory.read("all").images[0].boxes.round(3).tolist() == [BOX]
    (tmp_path / "a.jpg").unlink()
    with pytest.raises(UserError, match="its image is needed"):
        DataDirectory(tmp_path, need_images=False).read("all").require_no_errors()
