"""Sizing a detector for a dataset's classes and object counts."""

import copy
from collections.abc import Sequence

from mmengine.config import Config, ConfigDict

from mmsan.config.data import get_dataset_configs, read_stage
from mmsan.structures.annotations import Annotations
from mmsan.utils.logging import logger

_DETECTIONS_PER_OBJECT = 2  # Leaves as many again for false positives.
_CANDIDATES_PER_DETECTION = 5


def configure_classes(cfg: Config, classes: Sequence[str]) -> Config:
    """Set the datasets' ``classes``, and ``num_classes`` of every box head."""
    cfg = copy.deepcopy(cfg)
    for dataset in get_dataset_configs(cfg):
        dataset.metainfo = ConfigDict(classes=list(classes))
    heads = cfg.model.get("roi_head", cfg.model).bbox_head
    for head in heads if isinstance(heads, list) else [heads]:
        head.num_classes = len(classes)
    return cfg


def configure_max_per_img(cfg: Config, annotations: Annotations) -> Config:
    """Raise the limits on proposals and detections to fit the image with the most objects."""
    cfg = copy.deepcopy(cfg)
    max_gt_count = max((len(image.boxes) for image in annotations.images), default=0)
    required = _DETECTIONS_PER_OBJECT * max_gt_count
    for mode in ("train_cfg", "test_cfg"):
        for section in _get_max_per_img_configs(cfg, mode):
            if section["max_per_img"] < required:
                section["max_per_img"] = required
                if "nms_pre" in section:
                    section["nms_pre"] = max(
                        section["nms_pre"], _CANDIDATES_PER_DETECTION * required
                    )
    return cfg


def warn_if_max_per_img_too_low(cfg: Config, stage: str) -> None:
    """Warn if an image of ``stage`` has more objects than the model may detect."""
    limits = [section["max_per_img"] for section in _get_max_per_img_configs(cfg, "test_cfg")]
    if limits and (annotations := read_stage(cfg, stage)) is not None:
        max_gt_count = max((int((~image.ignore).sum()) for image in annotations.images), default=0)
        if max_gt_count > min(limits):
            logger.warning(
                f"A {stage} image has {max_gt_count} objects, and max_per_img={min(limits)} "
                "limits the recall. Raise max_per_img, or pass --data, which does."
            )


def _get_max_per_img_configs(cfg: Config, mode: str) -> list[ConfigDict]:
    settings = cfg.model.get(mode) or {}
    sections = (*map(settings.get, ("rpn_proposal", "rpn", "rcnn")), settings)
    return [section for section in sections if section and section.get("max_per_img", 0) > 0]
