"""The vectorized COCO protocol, with pycocotools as the oracle."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmsan.evaluation.protocols import evaluate_detections
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth

CLASSES = ["a", "b", "c"]


def generate_dataset(seed, image_count, max_gt_count, grid=None, class_count=3):
    """On a ``grid``, equal IoUs, equal scores and areas at the range bounds are frequent."""
    random = np.random.default_rng(seed)

    def generate_boxes(count):
        xy, sizes = random.uniform(0, 48, (count, 2)), random.uniform(16, 112, (count, 2))
        boxes = np.hstack([xy, xy + sizes])
        return (boxes if grid is None else (boxes / grid).round() * grid).astype(np.float32)

    ground_truths, detections = [], []
    for index in range(image_count):
        gt_count = random.integers(max_gt_count + 1) if index else max_gt_count
        boxes, labels = generate_boxes(gt_count), random.integers(class_count, size=gt_count)
        ignore = random.random(gt_count) < 0.15
        ignore[:1] &= index > 0
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * random.choice([1, 0.5], gt_count)
        ground_truths.append(GroundTruth(boxes, labels, ignore, ignore, areas))
        copies = random.random(gt_count) < 0.6
        extra_count = random.integers(3 * max_gt_count) if index else 2 * max_gt_count
        boxes = np.vstack([generate_boxes(extra_count), boxes[copies]])
        labels = np.append(random.integers(class_count, size=extra_count), labels[copies])
        scores = random.random(len(boxes)).round(6 if grid is None else 1)
        detections.append(ImageDetections("", 0, 0, boxes, scores, labels))
    return ground_truths, detections


def build_coco(images, **columns):
    coco, annotations = COCO(), []
    for image_id, image in enumerate(images):
        for index, (x1, y1, x2, y2) in enumerate(image.boxes.tolist()):
            row = dict(id=len(annotations) + 1, image_id=image_id, area=(x2 - x1) * (y2 - y1))
            row |= dict(bbox=[x1, y1, x2 - x1, y2 - y1], category_id=int(image.labels[index]))
            row |= {key: getattr(image, name)[index].item() for key, name in columns.items()}
            annotations.append(row)
    coco.dataset = dict(
        annotations=annotations,
        images=[dict(id=index) for index in range(len(images))],
        categories=[dict(id=label) for label in range(len(CLASSES))],
    )
    coco.createIndex()
    return coco


def evaluate_with_pycocotools(ground_truths, detections, max_detections):
    gt_coco = build_coco(ground_truths, iscrowd="ignore", area="areas")
    evaluation = COCOeval(gt_coco, build_coco(detections, score="scores"), "bbox")
    evaluation.params.maxDets = [max_detections]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0]  # IoU, recall, class, area range.
    parts = {"mAP": precision[..., 0], "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
    for index, size in enumerate(("small", "medium", "large"), 1):
        parts[f"AP {size}"] = precision[..., index]
    for label, name in enumerate(CLASSES):
        parts[f"AP/{name}"] = precision[..., label, 0]
    return {name: part[part >= 0].mean() for name, part in parts.items() if part.max() >= 0}


@settings(max_examples=80)
@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(1, 12), st.sampled_from([None, 8, 16]))
def test_coco_equals_pycocotools(seed, image_count, max_gt_count, grid):
    dataset = generate_dataset(seed, image_count, max_gt_count, grid)
    expected = evaluate_with_pycocotools(*dataset, 100)
    assert evaluate_detections(*dataset, CLASSES, "coco") == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("max_gt_count", "max_detections", "warning"),
    [(30, 100, ""), (60, 100, "Images with more: 1"), (140, 1000, "all detections are evaluated")],
)
def test_coco_limits_detections_unless_ground_truth_exceeds_limit(
    capsys, max_gt_count, max_detections, warning
):
    dataset = generate_dataset(0, 1, max_gt_count, grid=8, class_count=1)
    metrics = evaluate_detections(*dataset, CLASSES, "coco")
    stderr = capsys.readouterr().err
    assert warning in stderr if warning else stderr == ""
    assert metrics == pytest.approx(evaluate_with_pycocotools(*dataset, max_detections), abs=1e-12)


def test_coco_matches_dense_image_in_chunks():
    """2,500 x 2,500 IoUs exceed one chunk. The last 500 objects are not detected."""
    corners = np.mgrid[:500:10, :500:10].reshape(2, -1).T
    boxes, labels = np.hstack([corners, corners + 8.0]), np.zeros(2500, dtype=int)
    gt = GroundTruth(boxes, labels, labels > 0, labels > 0, np.full(2500, 64))
    detections = ImageDetections("", 0, 0, boxes[:2000], np.ones(2000), labels[:2000])
    assert evaluate_detections([gt], [detections], CLASSES, "coco")["mAP"] == pytest.approx(
        81 / 101
    )


def test_coco_memory_is_independent_of_images_times_classes():
    dataset = generate_dataset(0, 1000, 6, class_count=1200)
    tracemalloc.start()
    try:
        evaluate_detections(*dataset, [str(label) for label in range(1200)], "coco")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6  # One pointer for each image, class and area range takes 38 MB.
