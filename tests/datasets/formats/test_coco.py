import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import BOX, build_coco, read_objects, write_coco, write_image, write_text

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.splits import read_splits


def read_edited_coco(directory, edit, encoding="utf-8"):
    rows = [dict(category_id=2), dict(category_id=1), dict(image_id=1, category_id=2)]
    content = build_coco(["a.jpg", "b.jpg", "c.jpg"], rows, ["animals", "dog", "Car"])
    for name in "abc":
        write_image(directory / f"{name}.jpg")
    edit(content)
    write_text(directory / "labels.json", json.dumps(content), encoding)
    return read_splits(directory, ["all"])


def edit_entries(section, **edits):
    """Return an edit of every entry in ``section``. Each value is a function of the entry."""
    return lambda content: [
        entry.update({key: edit(entry) for key, edit in edits.items()})
        for entry in content[section]
    ]


@pytest.mark.parametrize(
    ("edit", "encoding"),
    [
        (len, "utf-8-sig"),
        (len, "utf-16"),
        (lambda content: content["categories"].reverse(), "utf-8"),
        (edit_entries("images", id=lambda image: str(image["id"])), "utf-8"),
        (edit_entries("images", width=lambda _: 100.0, height=lambda _: None), "utf-8"),
        (edit_entries("images", file_name=lambda image: "D:\\old\\" + image["file_name"]), "utf-8"),
        (edit_entries("annotations", iscrowd=lambda _: False, area=lambda _: 0), "utf-8"),
        (edit_entries("annotations", bbox=lambda row: list(map(str, row["bbox"]))), "utf-8"),
        (edit_entries("annotations", id=lambda _: None, area=lambda _: -1), "utf-8"),
        (edit_entries("categories", name=lambda category: category["name"] + "\0"), "utf-8"),
    ],
)
def test_read_accepts_equivalent_spellings(tmp_path, edit, encoding):
    annotations = read_edited_coco(tmp_path, edit, encoding)
    assert annotations.classes == ["Car", "dog"]
    assert annotations.get_labels(["dog", "CAR"]) == [[1, 0], [1], []]
    assert (annotations.images[1].boxes.tolist(), annotations.images[1].areas) == ([BOX], 1600)
    assert annotations.problems == {}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_entries("images", id=lambda _: 7), "image id 7 is a duplicate"),
        (edit_entries("annotations", id=lambda _: 7), "annotation id 7 is a duplicate"),
        (edit_entries("categories", id=lambda _: 7), "category id 7 is a duplicate"),
        (edit_entries("annotations", image_id=lambda _: 99), "no image has that id"),
        (edit_entries("annotations", category_id=lambda _: 99), "no category has that id"),
        (edit_entries("categories", name=lambda _: None), "has no name"),
        (edit_entries("annotations", bbox=lambda _: []), "bbox must be"),
        (edit_entries("annotations", bbox=lambda _: [0.1, 0.2, 0.4, 0.4]), "in pixels"),
        (edit_entries("annotations", iscrowd=lambda _: 1), "crowd or difficult"),
        (edit_entries("images", width=lambda _: 50), "resized or rotated"),
        (edit_entries("images", file_name=lambda _: "a.jpg"), "Remove the duplicate"),
        (lambda content: content.pop("categories"), "no 'categories'"),
        (lambda content: content.update(images=[], annotations=[]), "names no images"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, edit, message):
    with pytest.raises(UserError, match=rf"labels\.json.*{message}"):
        read_edited_coco(tmp_path, edit)


JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("id"), inner),
    max_leaves=5,
)
FIELDS = ["images", "categories.0", "categories.1.name", "images.0.width", "images.0.file_name"]
FIELDS += [f"annotations.0.{key}" for key in ("id", "image_id", "bbox", "area", "iscrowd")]


@pytest.mark.parametrize("field", FIELDS)
@settings(max_examples=20)
@given(value=JSON_VALUES)
def test_arbitrary_value_is_read_or_raises_user_error(tmp_path_factory, field, value):
    def edit(content):
        *path, last = (int(key) if key.isdigit() else key for key in field.split("."))
        for key in path:
            content = content[key]
        content[last] = value

    try:
        annotations = read_edited_coco(tmp_path_factory.mktemp("coco"), edit)
    except UserError as error:
        assert "labels.json" in str(error)
    else:
        areas = np.concatenate([image.areas for image in annotations.images])
        assert (areas > 0).all() and np.isfinite(areas).all()


@pytest.mark.parametrize("text", ['{"images": [', "[" * 100_000, ""], ids=["cut", "deep", "empty"])
def test_invalid_json_is_fatal(tmp_path, text):
    write_coco(tmp_path / "train.json", ["a.jpg"])
    write_text(tmp_path / "val.json", text)
    (problem,) = check(tmp_path)["problems"]
    assert problem["fatal"] and "val.json is not valid JSON" in problem["example"]


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [(0, [30, 35, 70, 45]), (270, [45, 20, 55, 60]), (45, [32.32, 22.32, 67.68, 57.68])],
)
def test_read_applies_cvat_rotation(tmp_path, degrees, expected):
    row = dict(bbox=[30, 35, 40, 10], attributes=dict(occluded=False, rotation=degrees))
    write_coco(tmp_path / "labels.json", ["a.jpg"], [row])
    assert read_objects(tmp_path) == {"a": [("car", expected)]}


@pytest.mark.parametrize(
    ("names", "expected"), [(["K", "k"], ["K", "k"]), (["crane", "crane "], ["crane", "crane (1)"])]
)
def test_declared_categories_stay_separate(tmp_path, names, expected):
    path = write_coco(tmp_path / "labels.json", ["a.jpg"], [{}, dict(category_id=1)], names)
    annotations = read_splits(path, ["all"])
    assert annotations.classes == expected
    assert annotations.get_labels(expected[::-1]) == [[1, 0]]
    with pytest.raises(UserError, match="not among the model's classes"):
        annotations.get_labels(expected[:1])


def test_roboflow_parent_category_does_not_rename_class(tmp_path):
    content = build_coco(["a.jpg"], [dict(category_id=1)], ["car", "car"])
    content["categories"][0]["supercategory"] = "none"
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "_annotations.coco.json", json.dumps(content))
    assert check(tmp_path)["classes"] == {"car": 1}
