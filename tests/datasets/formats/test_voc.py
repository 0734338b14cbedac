import pytest
from label_files import (
    BOX,
    count_images,
    format_object,
    read_objects,
    write_image,
    write_labelimg,
    write_text,
    write_voc_tree,
    write_xml,
)

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.splits import read_splits

CAR = format_object()
WHEEL = format_object("wheel", (12.5, 0, 20, 60)).replace("object", "part")
OFFICIAL_SOURCE = "<source><database>The VOC2012 Database</database></source>"


@pytest.mark.parametrize(
    "body",
    [
        CAR,
        "<size><width>100.0</width><height>80</height></size>" + CAR,
        "<size><width>0</width><height/></size>" + CAR,
        "<filename>stale.png</filename><!-- comment -->" + CAR,
        format_object("car", ("11.0", " 21 ", "5e1", 60), "<difficult>Unspecified</difficult>"),
        format_object(extra=WHEEL),
        "<origin>0</origin>" + format_object("car", BOX),
    ],
)
def test_read_accepts_equivalent_spellings(tmp_path, body):
    annotations = read_splits(write_labelimg(tmp_path, "a", body), ["all"])
    (image,) = annotations.images
    assert (image.width, image.height, image.names, annotations.problems) == (100, 80, ("car",), {})
    assert (image.boxes.tolist(), image.ignore.tolist()) == ([BOX], [False])


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("GBK", "汽车"), ("Shift_JIS", "車"), ("windows-1251", "кот"), ("UTF-16", "é")],
)
def test_read_uses_declared_encoding(tmp_path, encoding, name):
    write_image(tmp_path / "a.jpg")
    text = (
        f'<?xml version="1.0" encoding="{encoding}"?><annotation>{format_object(name)}</annotation>'
    )
    write_text(tmp_path / "a.xml", text, encoding)
    assert read_objects(tmp_path) == {"a": [(name, BOX)]}


@pytest.mark.parametrize("corners", [(0, 5, 9, 9), (5, 0, 9, 9), (5, 5, 9.5, 9)])
def test_zero_based_origin_applies_to_every_split(tmp_path, corners):
    write_labelimg(tmp_path / "train", "a", format_object("car", corners))
    write_labelimg(tmp_path / "val", "b", format_object("car", BOX))
    assert read_objects(tmp_path, "val") == {"b": [("car", BOX)]}
    assert check(tmp_path)["format_description"].startswith("VOC XML, 0-based (train/a.xml")


def test_official_voc_stays_one_based_despite_fraction(tmp_path):
    write_labelimg(
        tmp_path, ["2011_003353"], OFFICIAL_SOURCE + format_object("car", (11, 21.5, 50, 60))
    )
    assert read_objects(tmp_path) == {"2011_003353": [("car", [10, 20.5, 50, 60])]}
    assert check(tmp_path)["format_description"] == "VOC XML, 1-based"


def test_copied_official_header_does_not_force_one_based(tmp_path):
    write_labelimg(tmp_path, ["street"], OFFICIAL_SOURCE + format_object("car", (0, 20, 50, 60)))
    assert read_objects(tmp_path) == {"street": [("car", [0, 20, 50, 60])]}


def test_placeholder_box_does_not_imply_zero_based(tmp_path):
    write_labelimg(tmp_path, "a", CAR + format_object("car", (0, 0, 0, 0)))
    assert read_objects(tmp_path) == {"a": [("car", BOX)]}


def test_read_applies_cvat_rotation(tmp_path):
    rotation = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    write_labelimg(tmp_path, "a", format_object("car", (20.5, 35, 60.5, 45), rotation))
    assert read_objects(tmp_path) == {"a": [("car", [35.5, 20, 45.5, 60])]}


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"default": "a\nb\nc\nd\ne\n"}, {"all:kept": 4, "all:held-out": 1}),
        ({"Train": "a\nb\nc", "Validation": "d", "default": "e"}, dict(train=3, val=1, default=1)),
        (
            {
                "bus_train": "a.jpg 1\nb.jpg -1\nc.jpg 1",
                "bus_val": "d.jpg 1\ne.jpg -1",
                "car_train": "a.jpg 1\nd.jpg 1\ne.jpg 1",
                "car_val": "b.jpg 1\nc.jpg 1",
            },
            dict(train=3, val=2),
        ),
        (
            {"train": "a\nb\nc", "val": "d\ne", "trainval": "a\nb\nc\nd\ne", "car_val": "a -1"},
            dict(train=3, val=2),
        ),
    ],
    ids=["cvat-task", "cvat-project", "vott", "official"],
)
def test_split_lists_of_labeling_tools(tmp_path, lists, expected):
    report = check(write_voc_tree(tmp_path, "abcde", lists))
    assert (count_images(report), report["boxes"]) == (expected, 5)
    assert all("no stage uses" in problem["kind"] for problem in report["problems"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<object>", "mismatch"),
        (format_object("car", (1, 2, "3,5", 4)), "xmax.*'3,5'"),
        (format_object("car", (1, 2, "nan", 4)), "finite"),
        (format_object(""), "name"),
        ("<object><name>car</name></object>", "xmin"),
        (format_object(extra="<difficult>maybe</difficult>"), "maybe"),
        ("<size><width>80</width><height>100</height></size>", "resized or rotated"),
    ],
)
def test_invalid_xml_error_names_file_and_cause(tmp_path, body, message):
    with pytest.raises(UserError, match=rf"a\.xml.*{message}"):
        read_objects(write_labelimg(tmp_path, "a", body))


@pytest.mark.parametrize("definition", ['"car"', 'SYSTEM "name.txt"'])
def test_entities_are_refused(tmp_path, definition):
    write_image(tmp_path / "a.jpg")
    body = format_object("&x;")
    write_text(
        tmp_path / "a.xml",
        f"<!DOCTYPE a [<!ENTITY x {definition}>]><annotation>{body}</annotation>",
    )
    with pytest.raises(UserError, match="declares entities"):
        read_objects(tmp_path)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("Annotations/a.xml", "names 'a', which has no annotation"),
        ("JPEGImages/a.jpg", "image 'a', and there is none"),
        ("ImageSets/Main/train.txt", "no split 'train'"),
    ],
)
def test_missing_file_is_error(tmp_path, missing, message):
    (write_voc_tree(tmp_path, "ab", {"train": "a\nb"}) / missing).unlink()
    with pytest.raises(UserError, match=message):
        read_splits(tmp_path, ["train"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_split_list_saved_on_windows(tmp_path, encoding):
    write_voc_tree(tmp_path, ["my image", "café.1"], {})
    (tmp_path / "JPEGImages/my image.jpg").rename(tmp_path / "JPEGImages/my image.JPG")
    text = "\ufeffmy image \r\n\r\nC:\\photos\\cafe\u0301.1.jpg\r\nmy image\r\n"
    write_text(tmp_path / "ImageSets/Main/train.txt", text, encoding)
    annotations = read_splits(tmp_path, ["train"])
    assert [image.path.name for image in annotations.images] == ["my image.JPG", "café.1.jpg"]
    assert list(annotations.problems) == ["images listed twice, used once"]


def test_undeclared_spellings_are_one_class(tmp_path):
    write_xml(write_labelimg(tmp_path, "ab") / "b.xml", format_object(" CAR "))
    assert check(tmp_path)["classes"] == {"car": 2}
