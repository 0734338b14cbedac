import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import BOX, count_problems, format_object, write_image, write_labelimg, write_text

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets.sanitization import build_image_record
from mmsan.datasets.splits import read_splits
from mmsan.structures.annotations import Annotations, RawImage, RawObject, match_classes

DIFFICULT = "<difficult>1</difficult>"


def sanitize(objects, one_based=True):
    log, raw = Annotations(), RawImage(Path("a.xml"), "a", (0, 0), objects, one_based)
    record = build_image_record(Path("a.jpg"), (100, 80), raw, log)
    return record, {kind: len(cases) for kind, cases in log.problems.items()}


@pytest.mark.parametrize(
    ("corners", "expected", "problem"),
    [
        ((50, 60, 11, 21), [BOX], "swapped"),
        ((-5, 21, 120, 60), [[0, 20, 100, 60]], "clipped"),
        ((30, 21, 30, 60), [], "zero-size"),
        ((101, 21, 150, 60), [], "outside"),
    ],
)
def test_sanitized_box_is_reported(corners, expected, problem):
    record, problems = sanitize([RawObject("car", corners)])
    assert (record.boxes.tolist(), record.was_sanitized) == (expected, True)
    assert [(problem in kind, count) for kind, count in problems.items()] == [(True, 1)]


@given(st.lists(st.tuples(*[st.floats(-50, 150)] * 4), max_size=6), st.booleans())
def test_every_box_is_inside_image_or_reported(boxes, one_based):
    record, problems = sanitize([RawObject("car", box) for box in boxes], one_based)
    assert ((record.boxes >= 0) & (record.boxes <= [100, 80, 100, 80])).all()
    assert (record.boxes[:, 2:] > record.boxes[:, :2]).all()
    removed = [count for kind, count in problems.items() if kind.endswith(("dropped", "merged"))]
    assert len(record.boxes) + sum(removed) == len(boxes)


def test_only_exact_duplicates_are_merged():
    box, shifted = (11, 21, 50, 60), (11, 21, 50, 61)
    objects = [("car", box), ("Car ", box), ("bus", box), ("car", shifted)]
    record, problems = sanitize([RawObject(*fields) for fields in objects])
    assert (record.names, problems) == (("car", "bus", "car"), {"duplicate boxes, merged": 1})


def test_split_with_only_ignored_boxes_is_fatal(tmp_path):
    write_labelimg(tmp_path / "train", "ab", format_object(extra=DIFFICULT))
    write_labelimg(tmp_path / "val", "c")
    with pytest.raises(UserError, match="Every box of the train split"):
        read_splits(tmp_path, ["train"])


def test_check_reports_classes_without_trainable_boxes(tmp_path):
    write_labelimg(
        tmp_path / "train", "ab", format_object() + format_object("bus", extra=DIFFICULT)
    )
    write_labelimg(tmp_path / "val", "c", format_object("van"))
    assert count_problems(check(tmp_path)) == {
        "images of the class 'bus', which has only crowd or difficult boxes": 2,
        "images of the class 'van', which no training image has": 1,
    }


def test_check_finds_every_invalid_file(tmp_path):
    write_labelimg(tmp_path, "abcdef")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-200])
    noise = np.random.default_rng(0).integers(0, 256, (80, 100, 3), dtype=np.uint8)
    content = write_image(tmp_path / "b.jpg", noise).read_bytes()
    (tmp_path / "b.jpg").write_bytes(content[:1500] + content[3500:])  # It keeps its end marker.
    write_text(tmp_path / "c.xml", "<annotation>")
    (tmp_path / "d.jpg").unlink()
    expected = {"unmatched names": 1, "unreadable images": 2, "invalid annotations": 1}
    assert count_problems(check(tmp_path)) == expected
    with pytest.raises(UserError, match=r"(?s)d\.xml.*a\.jpg.*c\.xml"):
        read_splits(tmp_path, ["all"])


def test_check_command_prints_counts_without_importing_torch(tmp_path):
    write_labelimg(tmp_path / "train", "ab")
    write_labelimg(tmp_path / "val", "c")
    code = "import sys; from mmsan.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "check", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = [line.split() for line in output.splitlines()]
    assert output.startswith("Format: VOC XML, 1-based") and ["car", "2", "1", "3"] in lines


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (["Dog ", "cat"], ["CAT", "dog"], [1, 0]),
        (["q", "Q"], ["Q", "q"], [1, 0]),
        (["q", "Q"], ["Q"], [None, 0]),
        (["ab"], ["Ab", "AB"], [None]),
    ],
)
def test_match_classes_prefers_exact_spelling(names, classes, expected):
    assert match_classes(names, classes) == expected
