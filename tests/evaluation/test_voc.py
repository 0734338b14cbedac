"""The VOC protocols, with an exact reimplementation of the development kit as the oracle."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmsan.evaluation.robustness import compute_ap_by_size
from mmsan.evaluation.voc import (
    PROTOCOLS,
    compute_average_precision,
    compute_class_aps,
    match_image,
)
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth


def compute_actual_aps(images, protocol):
    """``images`` holds (detections, ground truth) with VOC's inclusive corners."""

    def convert_to_columns(rows, dtypes):
        boxes = np.array([row[0] for row in rows], dtype=np.float32).reshape(-1, 4) - [1, 1, 0, 0]
        columns = (np.array([row[i] for row in rows], dtype) for i, dtype in enumerate(dtypes, 1))
        return boxes, *columns

    matches = [
        match_image(
            *convert_to_columns(detections, (float, int)), *convert_to_columns(gt, (int, bool))
        )
        for detections, gt in images
    ]
    return compute_class_aps(matches, protocol)


def compute_inclusive_iou(first, second):
    def compute_area(x1, y1, x2, y2):
        return max(x2 - x1 + 1, 0) * max(y2 - y1 + 1, 0)

    overlap = compute_area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return Fraction(overlap, compute_area(*first) + compute_area(*second) - overlap)


def compute_expected_ap(images, class_label, protocol):
    """Follow the development kit, one detection at a time, in exact fractions."""
    gt_count = sum(
        label == class_label and not difficult for _, gt in images for _, label, difficult in gt
    )
    candidates = [
        (score, image_index, box)
        for image_index, (detections, _) in enumerate(images)
        for box, score, label in detections
        if label == class_label
    ]
    matched, curve = set(), []
    for _, image_index, box in sorted(candidates, key=lambda candidate: -candidate[0]):
        gt = images[image_index][1]
        ious = {
            index: compute_inclusive_iou(box, gt_box)
            for index, (gt_box, label, _) in enumerate(gt)
            if label == class_label
        }
        best = max(ious, key=ious.get, default=None)
        if best is not None and ious[best] >= Fraction(1, 2):
            if gt[best][2]:
                continue
            matched.add((image_index, best))
        curve.append((Fraction(len(matched), gt_count), Fraction(len(matched), len(curve) + 1)))
    levels = [Fraction(i, 10) for i in range(11)]
    if protocol == "voc12":
        levels = [Fraction(i + 1, gt_count) for i in range(gt_count)]
    peaks = [
        max((precision for recall, precision in curve if recall >= level), default=0)
        for level in levels
    ]
    return float(sum(peaks) / len(peaks))


# Few distinct boxes and scores, so that ties and IoUs of exactly 0.5 are frequent.
BOXES = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(3, 6), st.integers(3, 4))
LABELS = st.integers(0, 1)
DETECTIONS = st.lists(st.tuples(BOXES, st.integers(1, 9).map(lambda n: n / 10), LABELS), max_size=8)
GROUND_TRUTH = st.lists(st.tuples(BOXES, LABELS, st.booleans()), max_size=4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(st.lists(st.tuples(DETECTIONS, GROUND_TRUTH), min_size=1, max_size=5))
def test_class_aps_equal_development_kit(protocol, images):
    labels = {label for _, gt in images for _, label, difficult in gt if not difficult}
    expected = {label: compute_expected_ap(images, label, protocol) for label in labels}
    assert compute_actual_aps(images, protocol) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("protocol", "expected"), [("voc07", (3 + 3 * 2 / 3) / 11), ("voc12", (1 + 2 / 3) / 4)]
)
def test_average_precision_equals_worked_example(protocol, expected):
    """With 4 objects, precision is 1 up to a recall of 0.25, and then 2/3 up to 0.5."""
    is_true_positive = np.array([True, False, True])
    assert compute_average_precision(is_true_positive, 4, protocol) == pytest.approx(expected)


def test_average_precision_counts_recall_exactly_at_level():
    assert compute_average_precision(np.ones(3, dtype=bool), 10, "voc07") == pytest.approx(4 / 11)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_class_aps_are_one_for_ground_truth_and_zero_without_detections(protocol):
    gt = [((10 * i + 1, 1, 10 * i + 8, 8), 0, False) for i in range(150)]
    assert compute_actual_aps([([(box, 1.0, 0) for box, *_ in gt], gt)], protocol) == {0: 1}
    assert compute_actual_aps([([], gt)], protocol) == {0: 0}


def test_ap_by_size_counts_false_positive_only_in_its_size_range():
    gt_boxes, flags = np.array([[0.0, 0, 20, 20], [100, 100, 200, 200]]), np.zeros(2, dtype=bool)
    gt = GroundTruth(gt_boxes, np.zeros(2, dtype=int), flags, flags, np.ones(2))
    boxes, scores = np.array([[300.0, 0, 400, 100], *gt_boxes]), np.array([0.9, 0.8, 0.7])
    detections = ImageDetections("a", 0, 0, boxes, scores, np.zeros(3, dtype=int))
    rows = compute_ap_by_size([gt], [detections], "voc12")
    assert [(row["size"], row["mAP"]) for row in rows] == [("0-32", 1), ("64-128", 0.5)]
