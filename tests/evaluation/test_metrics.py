"""The mmengine metrics, and the table that shows their results."""

import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope

from mmsan.evaluation.metrics import add_summary_metric
from mmsan.evaluation.tables import format_ap_table

SUMMARY = dict(type="DetectionSummary")


def test_detection_summary_adds_coco_metrics_and_best_threshold():
    """Two medium objects; ranked detections: IoU 1, a false positive, IoU 0.72."""
    boxes = torch.tensor([[0.0, 0, 50, 50], [0, 100, 50, 150], [100, 0, 150, 36]])
    sample = dict(
        img_path="a.jpg",
        ori_shape=(200, 200),
        instances=[
            dict(bbox=box, bbox_label=0, ignore_flag=0)
            for box in ([0, 0, 50, 50], [100, 0, 150, 50])
        ],
        pred_instances=dict(
            bboxes=boxes, scores=torch.tensor([0.9, 0.8, 0.25]), labels=torch.zeros(3).long()
        ),
    )
    with DefaultScope.overwrite_default_scope("mmdet"):
        evaluator = Evaluator(add_summary_metric(dict(type="VOCMeanAP", protocol="voc12")))
    evaluator.dataset_meta = dict(classes=["cat"])
    evaluator.process([sample])
    ap50, ap75 = (51 + 50 * 2 / 3) / 101, 51 / 101
    assert evaluator.evaluate(1) == pytest.approx(
        dict.fromkeys(["voc12/mAP", "voc12/AP/cat"], 5 / 6)
        | dict.fromkeys(["coco/mAP", "coco/AP/cat", "coco/AP medium"], (ap50 + ap75) / 2)
        | {"coco/AP50": ap50, "coco/AP75": ap75, "best_f1/threshold": 0.25}
        | {"best_f1/precision": 2 / 3, "best_f1/recall": 1, "best_f1/F1": 0.8}
    )


@pytest.mark.parametrize("metric_type", ["COCOMeanAP", "mmdet.COCOMeanAP", "DetectionSummary"])
def test_add_summary_metric_replaces_metric_with_same_keys(metric_type):
    voc = dict(type="VOCMeanAP")
    assert add_summary_metric([dict(type=metric_type), voc]) == [SUMMARY, voc]


def test_format_ap_table_shows_one_column_per_protocol():
    metrics = {"voc07/mAP": 0.5, "voc07/AP/a/b": 0.5, "coco/mAP": 0.25, "coco/AP/a/b": 0.25}
    metrics |= {"coco/AP50": 0.4, "images/AUC": 0.9, "best_f1/threshold": 0.9996}
    metrics |= {"best_f1/precision": 1, "best_f1/recall": 0.5, "best_f1/F1": 2 / 3}
    assert format_ap_table(metrics).splitlines() == [
        "class  AP (voc07)  AP (coco)",
        "a/b          50.0       25.0",
        "mAP          50.0       25.0",
        "AP50                    40.0",
        "AUC        0.9000",
        "Best score threshold: 0.999, with F1 66.7, precision 100.0 and recall 50.0 at IoU 0.5.",
    ]
