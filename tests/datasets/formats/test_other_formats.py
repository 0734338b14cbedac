"""KITTI, CVAT, LabelMe and CSV, and the choice among formats."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import (
    BOX,
    YOLO_LINE,
    count_images,
    count_problems,
    read_objects,
    write_coco,
    write_image,
    write_labelimg,
    write_text,
)

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.formats import FORMATS, AnnotationFormat
from mmsan.datasets.formats.base import AnnotationFile, LabeledImage
from mmsan.datasets.formats.csv_table import serialize_csv_header, serialize_csv_rows
from mmsan.datasets.splits import read_splits
from mmsan.structures.annotations import RawImage, RawObject, normalize_class_name

KITTI_CAR = "Car 0.00 0 -1.58 10.00 20.00 50.00 60.00 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
KITTI_REGION = "DontCare -1 -1 -10 60 10 90 30 -1 -1 -1 -1000 -1000 -1000 -10\n"
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def test_kitti_official_layout(tmp_path):
    for stem in ("000000", "000001", "000002"):
        for directory in ("training/image_2", "training/image_3", "testing/image_2"):
            write_image(tmp_path / directory / f"{stem}.png")
        write_text(tmp_path / f"training/label_2/{stem}.txt", KITTI_CAR + KITTI_REGION)
        write_text(tmp_path / f"training/calib/{stem}.txt", "P0:" + " 7.0e+02" * 12)
    for split, text in dict(train="000000\n000001", val="000002", test="000000\n000003").items():
        write_text(tmp_path / f"ImageSets/{split}.txt", text)
    (image,) = read_splits(tmp_path, ["val"]).images
    assert image.path == tmp_path / "training/image_2/000002.png"
    assert (image.boxes.tolist(), image.ignore_regions.tolist()) == ([BOX], [[60, 10, 90, 30]])
    report = check(tmp_path)
    assert (count_images(report), report["format"]) == (dict(train=2, val=1), "kitti")
    assert (report["classes"], report["boxes"], report["ignored"]) == ({"Car": 3}, 6, 3)


def test_kitti_reads_multiword_class_and_rejects_short_line(tmp_path):
    write_image(tmp_path / "images/a.png")
    write_text(tmp_path / "labels/a.txt", KITTI_CAR.replace("Car", "traffic light"))
    assert read_objects(tmp_path) == {"a": [("traffic light", BOX)]}
    write_text(tmp_path / "labels/a.txt", KITTI_CAR + "Car 0 0 0 1 2 3 4")
    with pytest.raises(UserError, match=r"line 2.*got 7 numbers"):
        read_objects(tmp_path)


def write_cvat(root, images):
    """``images`` maps a path below images/ to the attributes and the content of its element."""
    elements = ""
    for path, (attributes, shapes) in images.items():
        write_image(root / "images" / path)
        name = path.rpartition("/")[2]
        elements += f'<image name="{name}" width="100" height="80" {attributes}>{shapes}</image>'
    return write_text(root / "annotations.xml", f"<annotations><meta/>{elements}</annotations>")


CVAT_BOX = '<box label="car" xtl="10" ytl="20" xbr="50" ybr="60"/>'


@pytest.mark.parametrize(
    "shape",
    [
        CVAT_BOX + '<tag label="night"/>',
        '<box label="car" xtl="15.86" ytl="25.86" xbr="44.14" ybr="54.14" rotation="45"/>',
        '<polygon label="car" points="10,30;50,20;30,60"/>',
        '<ellipse label="car" cx="30" cy="40" rx="20" ry="20" rotation="30"/>',
        '<mask label="car" rle="0, 1600" left="10" top="20" width="40" height="40"/>',
    ],
)
def test_cvat_shapes_give_enclosing_box(tmp_path, shape):
    path = write_cvat(tmp_path, {"a.jpg": ("", shape), "b.jpg": ("", "")})
    assert read_objects(tmp_path) == read_objects(path) == {"a": [("car", BOX)], "b": []}


def test_cvat_project_subsets_are_splits(tmp_path):
    subsets = {"Train/a.jpg": "Train", "Train/b.jpg": "Train", "Validation/a.jpg": "Validation"}
    shapes = CVAT_BOX + '<points label="wheel" points="1,2"/>'
    write_cvat(tmp_path, {path: (f'subset="{name}"', shapes) for path, name in subsets.items()})
    report = check(tmp_path)
    assert count_images(report) == dict(train=2, val=1)
    assert count_problems(report) == {"points shapes, which define no box, skipped": 3}


def test_cvat_for_video_is_named(tmp_path):
    write_text(tmp_path / "annotations.xml", '<annotations><track id="0"/></annotations>')
    with pytest.raises(UserError, match="CVAT for video"):
        read_objects(tmp_path)


@pytest.mark.parametrize(
    "shapes",
    [
        [dict(shape_type="rectangle", points=[[50, 60], [10, 20]])],
        [dict(points=[[10, 30], [50, 20], [30, 60]])],
        [dict(shape_type="circle", points=[[30, 40], [42, 56]])],
        [
            dict(shape_type="polygon", group_id=0, points=[[10, 20], [15, 20], [15, 25]]),
            dict(shape_type="polygon", group_id=0, points=[[50, 60], [45, 60], [45, 55]]),
            dict(shape_type="point", group_id=0, points=[[90, 70]]),
        ],
    ],
    ids=["rectangle", "polygon", "circle", "group"],
)
def test_labelme_shapes_give_enclosing_box(tmp_path, shapes):
    for stem, entries in dict(a=shapes, b=[]).items():
        write_image(tmp_path / f"{stem}.jpg")
        content = dict(version="5.4.1", shapes=[dict(entry, label="car") for entry in entries])
        content |= dict(imagePath="..\\stale.jpg", imageData=None, imageWidth=100, imageHeight=80)
        write_text(tmp_path / f"{stem}.json", json.dumps(content))
    assert read_objects(tmp_path) == {"a": [("car", BOX)], "b": []}


def test_labelme_unknown_shape_type_is_error(tmp_path):
    write_image(tmp_path / "a.jpg")
    shape = dict(label="car", shape_type="rect", points=[[10, 20], [50, 60]])
    write_text(tmp_path / "a.json", json.dumps(dict(shapes=[shape])))
    with pytest.raises(UserError, match="shape_type 'rect'"):
        read_objects(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        CSV_HEADER + "a.jpg,100,80,car,10,20,50,60\nb.jpg,100,80,,,,,\n",
        '\ufeff"Label","X Min","Y Min","X Max","Y Max","Image"\r\n'
        "car, 10, 20, 50, 60,a.jpg\r\n,,,,,b.jpg",
        "Cars;;\n\nfilename;class;xmin;ymin;xmax;ymax\na.jpg;car;10,0;20;50,00;60\n;;;;;\nb.jpg\n",
        "\tfilename\tclass\txmin\txmax\tymin\tymax\n0\ta.jpg\tcar\t10\t50\t20\t60\n1\tb.jpg\n",
    ],
    ids=["tensorflow", "quoted", "european", "pandas"],
)
def test_csv_dialects_give_same_boxes(tmp_path, text):
    for stem in "ab":
        write_image(tmp_path / f"images/{stem}.jpg")
    write_text(tmp_path / "labels.csv", text)
    assert read_objects(tmp_path) == {"a": [("car", BOX)], "b": []}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.jpg;car;1,234;20;50;60", "line 2.*xmin.*'1,234'"),
        ("a.jpg;car;10;20;50", "line 2.*ymax"),
        ("a.jpg;car;10;20;50;60;70", "line 2.*expected 6 cells"),
        ('a.jpg;"car;10;20;50;60', "not valid CSV"),
        ("a.jpg;car;0.1;0.2;0.5;0.6", "in pixels"),
    ],
)
def test_csv_error_names_line_and_cause(tmp_path, row, message):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "labels.csv", f"filename;class;xmin;ymin;xmax;ymax\n{row}")
    with pytest.raises(UserError, match=message):
        read_objects(tmp_path)


def test_csv_split_column_defines_splits(tmp_path):
    rows = dict(a="TRAIN", b="TRAIN", c="validation", d="test")
    lines = [
        f"{write_image(tmp_path / f'{stem}.jpg').name},car,1,1,9,9,{rows[stem]}" for stem in rows
    ]
    write_text(tmp_path / "labels.csv", "\n".join(["file,label,x1,y1,x2,y2,split", *lines]))
    assert count_images(check(tmp_path)) == dict(train=2, val=1, test=1)


@given(st.text("=+-@'\", aé", min_size=1, max_size=5).filter(normalize_class_name))
def test_csv_round_trip_has_no_formula_cells(tmp_path_factory, name):
    root = tmp_path_factory.mktemp("csv")
    image = LabeledImage("=a.jpg", 100, 80, np.array([BOX]), np.array([0]), np.array([0.5]))
    text = serialize_csv_header() + serialize_csv_rows(image, [name])
    _, row = csv.reader(io.StringIO(text))
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)
    write_image(root / "=a.jpg")
    write_text(root / "labels.csv", text)
    assert read_splits(root, ["all"]).classes == [normalize_class_name(name)]


def test_same_labels_in_two_formats_uses_and_names_one(tmp_path):
    write_labelimg(tmp_path, "ab")
    for stem in "ab":
        write_text(tmp_path / f"{stem}.txt", YOLO_LINE)
    report = check(tmp_path)
    assert (report["format"], report["classes"]) == ("voc", {"car": 2})
    assert count_problems(report) == {"YOLO files beside VOC or LabelImg XML, not read": 2}


def test_image_labeled_only_in_second_format_is_not_background(tmp_path):
    write_labelimg(tmp_path, "ab")
    write_image(tmp_path / "c.jpg")
    write_text(tmp_path / "c.txt", YOLO_LINE)
    write_text(tmp_path / "classes.txt", "bus")
    assert read_objects(tmp_path)["c"] == [("bus", BOX)]


def test_stray_file_does_not_decide_format(tmp_path):
    write_labelimg(tmp_path, "a")
    write_coco(tmp_path / "labels.json", ["a.jpg", "b.jpg", "c.jpg"], categories=["bus"])
    report = check(tmp_path)
    assert (report["format"], report["classes"]) == ("coco", {"bus": 3})


@pytest.mark.parametrize("ground_truth", ["labels.json", "labels.csv"])
def test_detections_beside_ground_truth_are_not_read(tmp_path, ground_truth):
    write_coco(tmp_path / "predicted.json", ["a.jpg"], [dict(score=0.9)], ["bus"])
    if ground_truth == "labels.json":
        write_coco(tmp_path / ground_truth, ["a.jpg"])
    else:
        write_text(tmp_path / ground_truth, CSV_HEADER + "a.jpg,100,80,car,10,20,50,60")
    assert read_objects(tmp_path) == {"a": [("car", BOX)]}


@pytest.mark.parametrize(
    ("file_name", "text", "title"),
    [
        ("cars.tfrecord", "", "TFRecord"),
        (
            "labels.json",
            '[{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}]',
            "Create ML",
        ),
        (
            "labels.json",
            '[{"annotations": [{"result": [{"from_name": "label"}]}]}]',
            "Label Studio",
        ),
        ("via.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', "VIA"),
        ("a.txt", "1 2 30 2 30 40 1 40 ship 0", "DOTA"),
        ("boxes.csv", "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax", "Open Images"),
    ],
)
def test_unsupported_format_is_named(tmp_path, file_name, text, title):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / file_name, text)
    with pytest.raises(UserError, match=f"{file_name} is in an unsupported format: .*{title}"):
        check(tmp_path)


def test_registered_format_gets_matching_and_splits(tmp_path, monkeypatch):
    class CornersFormat(AnnotationFormat):
        name, title, one_file_per_image = "corners", "corner files", True

        def recognize(self):
            return self.listing.get_files(".corners")

        def read(self, file):
            path = self.root / file
            corners = tuple(map(float, path.read_text().split()))
            return AnnotationFile([RawImage(path, file, (0, 0), [RawObject("car", corners)])], {})

    monkeypatch.setattr("mmsan.datasets.directory.FORMATS", [*FORMATS, CornersFormat])
    for split in ("train", "val"):
        write_image(tmp_path / f"images/{split}/a.jpg")
        write_text(tmp_path / f"labels/{split}/a.corners", "10 20 50 60")
    assert read_objects(tmp_path, "val") == {"a": [("car", BOX)]}
