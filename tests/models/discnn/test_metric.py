import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmsan.models.discnn.metric import OneClassMetric, compute_roc_auc

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=20)


@given(SCORES, SCORES)
def test_roc_auc_equals_fraction_of_ordered_pairs(positives, negatives):
    pairs = [(high > low) + (high == low) / 2 for high in positives for low in negatives]
    assert compute_roc_auc(np.array(positives), np.array(negatives)) == pytest.approx(
        np.mean(pairs)
    )


def create_sample(gt_boxes, detections):
    def create_instances(rows):
        rows = torch.tensor(rows, dtype=torch.float32).view(-1, 5)
        return dict(bboxes=rows[:, :4], scores=rows[:, 4], labels=torch.zeros(len(rows)).long())

    return dict(
        is_positive=bool(gt_boxes),
        has_boxes=True,
        img_path="a.jpg",
        ori_shape=(99, 99),
        image_score=max((row[4] for row in detections), default=0),
        pred_instances=create_instances(detections),
        gt_instances=create_instances([(*box, 1) for box in gt_boxes]),
        ignored_instances=create_instances([]),
    )


def test_one_class_metric_matches_manual_values():
    car, wall = (0, 0, 10, 10), (50, 50, 60, 60)
    metric = OneClassMetric(protocol="voc12")
    metric.dataset_meta = {"classes": ["car"]}
    samples = [
        create_sample([car], [(*car, 9)]),
        create_sample([car], [(*wall, 8), (*car, 7)]),
        create_sample([car], []),
        create_sample([], [(*wall, 1)]),
    ]
    metric.process(None, samples)
    ap = (1 + 2 / 3) / 3
    assert metric.evaluate(4) == pytest.approx(
        {"voc12/mAP": ap, "voc12/AP/car": ap, "images/CorLoc": 1 / 3, "images/AUC": 2 / 3}
    )
