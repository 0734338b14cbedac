"""``mmsan eval``: a detections file against the ground truth."""

import json

import numpy as np
import pytest
from helpers import format_voc_object, write_coco, write_image, write_voc, write_xml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmsan import UserError
from mmsan.apis import score_file
from mmsan.cli import main
from mmsan.datasets.splits import read_splits
from mmsan.evaluation.detections_file import DESCRIPTION
from mmsan.evaluation.protocols import PROTOCOLS

BOX = [10, 20, 40, 40]
CAR_XML = format_voc_object("car", (11, 21, 50, 60))  # The same box.


def write_detections(directory, names, info=None):
    """Write a file that has ``BOX`` as a car in each of the named images."""
    path = directory / "detections.json"
    content = write_coco(path, {name: [("car", BOX)] for name in names})
    path.write_text(json.dumps({"info": {"description": info}, **content}))
    return path


def test_score_file_equals_pycocotools_summary_for_both_file_kinds(tmp_path):
    """The ground truth has crowds and stated areas. The COCO file has other ids and order."""
    rng = np.random.default_rng(0)
    ground_truth, detections = {}, {}
    for name in ("a.jpg", "b.jpg", "c.jpg", "d.jpg"):
        boxes = np.hstack([rng.uniform(0, 40, (8, 2)), rng.uniform(5, 40, (8, 2))]).round(2)
        classes = rng.choice(["a", "b"], 8).tolist()
        fields = [dict(iscrowd=int(rng.random() < 0.1), area=rng.uniform(1, 2e4)) for _ in boxes]
        ground_truth[name] = list(zip(classes, boxes.tolist(), fields, strict=True))
        detections[name] = [
            (label, np.abs(box + rng.normal(0, 2, 4)).tolist(), dict(score=rng.random()))
            for label, box in zip(classes * 2, [*boxes, *boxes], strict=True)
        ]
    coco = COCO()
    coco.dataset = {"info": {}, **write_coco(tmp_path / "gt.json", ground_truth)}
    write_coco(tmp_path / "coco.json", dict(reversed(detections.items())), None, ["b", "a"], 50)
    results = write_coco(tmp_path / "list.json", detections)["annotations"]
    (tmp_path / "list.json").write_text(json.dumps(results))

    for row in coco.dataset["annotations"]:
        row["id"] += 1  # pycocotools takes the id 0 for "unmatched".
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    keys = ["mAP", "AP50", "AP75", "AP small", "AP medium", "AP large"]
    for name in ("coco.json", "list.json"):
        metrics = score_file(tmp_path / "gt.json", tmp_path / name, "coco")
        assert [metrics.get(key, -1) for key in keys] == pytest.approx(evaluation.stats[:6])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_map_is_one_for_ground_truth_and_zero_without_detections(tmp_path, protocol):
    grid = [("cell", [6 * (i % 15), 6 * (i // 15), 5, 5]) for i in range(150)]
    invalid = [("cell", [90, 70, 50, 50]), ("cell", [5, 5, 0, 0]), ("cell", [30, 30, -9, -9])]
    write_coco(gt_path := tmp_path / "a.json", {"a.jpg": grid, "b.jpg": invalid, "c.jpg": []})
    assert score_file(gt_path, gt_path, protocol)["mAP"] == 1
    (tmp_path / "list.json").write_text("[]")
    write_coco(tmp_path / "empty.json", {})
    for name in ("list.json", "empty.json"):
        assert score_file(gt_path, tmp_path / name, protocol)["mAP"] == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("region_class", ["car", "DontCare"])
@pytest.mark.parametrize(("x", "expected_map"), [(60, 1), (0, 0.5)])
def test_detection_inside_crowd_is_not_false_positive(
    tmp_path, protocol, region_class, x, expected_map
):
    crowd = (region_class, [50, 0, 50, 80], dict(iscrowd=1))
    write_coco(gt_path := tmp_path / "gt.json", {"a.jpg": [("car", BOX), crowd]})
    detections = [("car", [x, 5, 9, 9], dict(score=0.9)), ("car", BOX, dict(score=0.5))]
    write_coco(path := tmp_path / "detections.json", {"a.jpg": detections})
    assert score_file(gt_path, path, protocol)["mAP"] == expected_map


def test_eval_matches_other_spellings_and_reports_mismatches(tmp_path, capsys):
    for name in "ab":
        write_xml(tmp_path / f"gt/{name}.xml", CAR_XML)
    detections = {"images/A.PNG": [("Car ", BOX), ("ufo", BOX)], "z.jpg": []}
    write_coco(path := tmp_path / "detections.json", detections)
    arguments = ["eval", str(tmp_path / "gt"), str(path), "--split", "all"]
    assert main([*arguments, "--protocol", "voc12", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    expected = {"protocol": "voc12", "split": "all", "images": 2, "mAP": 0.5, "AP/car": 0.5}
    assert json.loads(stdout) == expected
    assert all(part in stderr for part in ("false negatives: 1", "not evaluated: 1", "ufo"))
    assert main([*arguments, "--protocol", "voc07"]) == 0
    assert "AP (voc07)" in capsys.readouterr().out


@pytest.mark.parametrize(("detected_class", "expected_map"), [("Q", 1), ("q", 0)])
def test_declared_classes_that_differ_in_case_stay_separate(tmp_path, detected_class, expected_map):
    write_coco(gt_path := tmp_path / "gt.json", {"a.jpg": [("Q", BOX)]}, categories=["Q", "q"])
    write_coco(path := tmp_path / "detections.json", {"a.jpg": [(detected_class, BOX)]})
    assert score_file(gt_path, path, "voc07")["mAP"] == expected_map


@pytest.mark.parametrize(
    ("names", "expected"),
    [("ab", "train"), ("c", "val"), ("abc", "trainval"), ("de", "test"), ("a", "train")],
)
def test_default_split_is_the_one_that_detections_cover(tmp_path, names, expected):
    for split, stems in dict(train="ab", val="c", trainval="abc", test="de").items():
        write_voc(tmp_path / "data", dict.fromkeys(stems, CAR_XML), splits=[split])
    path = write_detections(tmp_path, [f"{name}.jpg" for name in names])
    assert score_file(tmp_path / "data", path, "voc07")["split"] == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0.jpg", "1.jpg"], None),
        (["0.jpg"], None),
        (["train/0.jpg", "train/1.jpg", "val/0.jpg", "val/1.jpg"], None),
        (["train/0.jpg", "train/1.jpg"], "train"),
        (["night.jpg"], "night"),
    ],
)
def test_splits_with_same_file_names_need_split_argument(tmp_path, names, expected):
    for name in ("train/0", "train/1", "val/0", "val/1", "night/night"):
        write_image(tmp_path / f"data/{name}.jpg")
        write_xml(tmp_path / f"data/{name}.xml", CAR_XML)
    arguments = tmp_path / "data", write_detections(tmp_path, names), "voc07"
    if expected is None:
        with pytest.raises(UserError, match=r"val, train\. Choose one with --split"):
            score_file(*arguments)
        assert score_file(*arguments, "val")["mAP"] > 0.5
    else:
        assert score_file(*arguments)["split"] == expected


def test_file_from_mmsan_test_is_evaluated_on_its_hold_out(tmp_path, capsys):
    data = write_voc(tmp_path / "data", dict.fromkeys("abcdefghij", CAR_XML))
    kept, held_out = (
        [image.path.name for image in read_splits(data, [split]).images]
        for split in ("train:kept", "train:held-out")
    )

    def evaluate(names, info, split=None):
        result = score_file(data, write_detections(tmp_path, names, info), "voc12", split)
        return result["split"], result["mAP"]

    assert evaluate(held_out, DESCRIPTION) == ("train:held-out", 1)
    assert evaluate(held_out, None, "train:held-out") == ("train:held-out", 1)
    assert capsys.readouterr().err == ""
    assert evaluate(kept[:2], DESCRIPTION) == ("train:subset", 1)
    assert "--split train" in capsys.readouterr().err
    assert evaluate(kept, DESCRIPTION) == ("train", 0.8)
    assert evaluate(held_out, None) == ("train", 0.2)


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        ({"z.jpg": []}, "has the name of one in the ground truth"),
        ({"1.jpg": []}, "could be"),
        ({"a/1.jpg": [("car", BOX, dict(score=float("nan")))]}, "finite"),
        ({"a/1.jpg": [("car", BOX, dict(score=1)), ("car", BOX)]}, "no 'score'"),
        ([dict(image_id=9, category_id=0, bbox=BOX, score=1)], "no image has that id"),
        ([dict(category_id=0, bbox=BOX, score=1)], "image_id"),
        ([7], "detections.json"),
    ],
)
def test_score_file_rejects_invalid_detections(tmp_path, detections, message):
    write_coco(tmp_path / "gt.json", {"a/1.jpg": [("car", BOX)], "b/1.jpg": [("car", BOX)]})
    path = tmp_path / "detections.json"
    if isinstance(detections, list):
        path.write_text(json.dumps(detections))
    else:
        write_coco(path, detections)
    with pytest.raises(UserError, match=message):
        score_file(tmp_path / "gt.json", path, "coco")


def test_image_ids_in_two_splits_need_split_argument(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path / f"data/{split}.json", {f"{split}.jpg": [("car", BOX)]})
    path = tmp_path / "detections.json"
    path.write_text(json.dumps([dict(image_id=1, category_id=0, bbox=BOX)]))
    with pytest.raises(UserError, match="--split"):
        score_file(tmp_path / "data", path, "coco")
    assert score_file(tmp_path / "data", path, "coco", "valid")["mAP"] == 1
