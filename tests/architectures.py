"""Each built-in architecture, on a narrow backbone."""

import torch
from helpers import build_model, create_batch

SAN = {"model.type": "SANDetector", "model.roi_head.type": "SANRoIHead"}
_RESNET = {"model.backbone.depth": 18, "model.backbone.base_channels": 8}
_POOLED = _RESNET | {"model.roi_head.bbox_head.fc_out_channels": 16}
_VIT = {"name": "test_vit", "out_indices": (0, 1), "frozen_stages": -1, "drop_path_rate": 0}
ARCHITECTURES = {
    "rfcn": ("rfcn/rfcn_r50_voc", _RESNET),
    "deformable": ("rfcn/deformable_rfcn_r50_voc", _RESNET),
    "vit": ("rfcn/rfcn_dinov2_voc", {f"model.backbone.{key}": x for key, x in _VIT.items()}),
    "faster": (
        "rfcn/faster_rcnn_r50_voc",
        _POOLED | {"model.neck.in_channels": 64, "model.rpn_head.in_channels": 32},
    ),
    "fpn": ("rfcn/fpn_r101_coco", _POOLED | {"model.neck.in_channels": [8, 16, 32, 64]}),
}
RFCN_ARCHITECTURES = ("rfcn", "deformable", "vit")


def build_architecture(name, options=None):
    config, narrow_options = ARCHITECTURES[name]
    common_options = {
        "model.roi_head.bbox_head.num_classes": 3,
        "model.train_cfg.rpn_proposal.max_per_img": 12,
        "model.test_cfg.rpn.max_per_img": 12,
    }
    return build_model(config, common_options | narrow_options | (options or {}))


@torch.no_grad()
def predict_noise_image(model):
    instances = model.eval()(*create_batch([[]]), mode="predict")[0].pred_instances
    assert len(instances) > 0
    return instances.bboxes, instances.scores, instances.labels
