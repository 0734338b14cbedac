import shutil

import pytest
from helpers import format_voc_object, write_image, write_voc

from mmsan.datasets import tagged_images
from mmsan.utils.errors import UserError

EXPECTED = {"a.jpg": {"cat", "sea lion"}, "b.jpg": {"cat"}, "c.jpg": set()}


@pytest.fixture(autouse=True)
def allow_one_image(monkeypatch):
    monkeypatch.setattr(tagged_images, "MIN_IMAGES", 1)


def read_tags(data, classes=None):
    tagged = tagged_images.read_tagged_images(data, classes)
    return {image.path.name: tags for image, tags in zip(tagged.images, tagged.tags, strict=True)}


def write_table(directory, text):
    for name in EXPECTED:
        write_image(directory / "images" / name)
    (directory / "tags.csv").write_bytes(text.encode())
    return directory / "tags.csv"


@pytest.mark.parametrize(
    "text",
    [
        'filename,tags\na.jpg,"cat, sea lion"\nb.jpg,cat\nc.jpg,\n',
        "\ufeffImage;Label\r\na.jpg;cat\r\nb.jpg;cat\r\na.jpg;sea lion\r\nc.jpg\r\n\r\n",
        "image_id\tlabels\na\tcat|sea lion\nb\tcat\nc\t\n",
        "path,labels\nimages/a.jpg,\"['cat', 'sea lion']\"\nimages/b.jpg,['cat']\nc.jpg,[]\n",
        ",filename, cat, sea lion\n0,a.jpg, 1, 1\n1,b.jpg, TRUE, 0\n2,c.jpg, 0,\n",
    ],
)
def test_table_layouts_give_the_same_tags(tmp_path, text):
    assert read_tags(write_table(tmp_path, text)) == read_tags(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,tags\na.jpg,cat\nd.jpg,\n", "'d.jpg', and there is none"),
        ("filename,tags\na.jpg,cat,dog\n", "line 2.*expected 2 cells, got 3"),
        ("filename,cat\na.jpg,1\nb.jpg,maybe\n", "line 3.*maybe"),
        ("filename,cat\na.jpg,N/A\nb.jpg,1\nc.jpg,0\n", "line 2.*N/A"),
        ("filename,cat,dog,notes\na.jpg,1,0,blurry\n", "notes must be 0 or 1"),
        ("filename,tags\n", "no row"),
        ("filename,tags\na.jpg,cat\nb.jpg,cat\n", "2 images with 'cat' and 0 without"),
        ("filename,tags\na.jpg,\n", "Expected 1 to 200 classes"),
    ],
)
def test_invalid_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_tags(write_table(tmp_path, text))


def test_table_overrides_directory_names_and_assigns_splits(tmp_path):
    for name in ("left/a.jpg", "right/b.jpg", "right/c.jpg"):
        write_image(tmp_path / name)
    text = "file,tags,split\na.jpg,cat,train\nb.jpg,,val\nc.jpg,cat,test\n"
    (tmp_path / "tags.csv").write_text(text)
    assert read_tags(tmp_path) == {"a.jpg": {"cat"}, "b.jpg": set()}


@pytest.mark.parametrize("negative", ["background", "no_cats", "Not cat"])
def test_class_directories_merge_copies_and_have_negatives(tmp_path, negative):
    for name in ("cat/a.jpg", "cat/b.jpg", f"{negative}/c.jpg"):
        write_image(tmp_path / name)
    (tmp_path / "sea lion").mkdir()
    shutil.copy(tmp_path / "cat/a.jpg", tmp_path / "sea lion")
    assert read_tags(tmp_path) == EXPECTED
    assert read_tags(tmp_path, ["Sea Lion"])["b.jpg"] == set()
    with pytest.raises(UserError, match="--classes has 'dog'"):
        read_tags(tmp_path, ["dog"])


def test_boxes_give_tags_and_the_test_split_is_left_out(tmp_path):
    cat, dog = (format_voc_object(name, (1, 1, 9, 9)) for name in ("cat", "dog"))
    write_voc(tmp_path, {"a": cat + cat, "b": dog}, splits=["trainval"])
    write_voc(tmp_path, {"c": cat}, splits=["test"])
    assert read_tags(tmp_path) == {"a.jpg": {"cat"}, "b.jpg": {"dog"}}


def test_table_with_a_long_header_is_recognized(tmp_path):
    others = [f"a class with a rather long name {index}" for index in range(198)]
    flags = ",0" * len(others)
    text = f"filename,cat,sea lion,{','.join(others)}\n"
    text += f"a.jpg,1,1{flags}\nb.jpg,1,0{flags}\nc.jpg,0,0{flags}\n"
    assert read_tags(write_table(tmp_path, text)) == EXPECTED
