"""The outputs and the test-time augmentation of ``mmsan test``."""

import copy
from pathlib import Path

from mmengine.config import Config, ConfigDict

from mmsan.utils.errors import UserError

_TTA_MODEL = {
    "type": "DetTTAModel",
    "tta_cfg": {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100},
}
_TTA_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")


def configure_detections_file(cfg: Config, out: Path | None) -> Config:
    """Also write every detection to the COCO JSON file ``out``."""
    if out is None:
        return cfg
    cfg = copy.deepcopy(cfg)
    evaluators = cfg.test_evaluator
    evaluators = evaluators if isinstance(evaluators, list) else [evaluators]
    cfg.test_evaluator = [ConfigDict(type="DetectionsFile", path=str(out)), *evaluators]
    return cfg


def configure_tta(cfg: Config) -> Config:
    """Apply the config's ``tta_pipeline`` and ``tta_model``, by default a horizontal flip and NMS.

    Raises:
        UserError: The model has no box head or uses tiles, or the dataset has no pipeline.
    """
    if "roi_head" not in cfg.model and "bbox_head" not in cfg.model:
        raise UserError(f"--tta needs a detector with a box head, got {cfg.model.type}.")
    if cfg.get("tile"):
        raise UserError(
            f"--tta cannot be used with a model that detects in tiles, tile={cfg.tile}."
        )
    cfg = copy.deepcopy(cfg)
    dataset = cfg.test_dataloader.dataset
    while "dataset" in dataset:
        dataset = dataset.dataset
    if not dataset.get("pipeline"):
        raise UserError(f"--tta needs test_dataloader.dataset.pipeline in {cfg.filename}.")
    if "tta_pipeline" in cfg:
        dataset.pipeline = cfg.tta_pipeline
    else:
        load, *transforms, pack = dataset.pipeline
        meta_keys = {*pack.get("meta_keys", _TTA_META_KEYS), "flip", "flip_direction"}
        # The result takes its ground truth and metadata from the first variant.
        flips = [{"type": "RandomFlip", "prob": probability} for probability in (0.0, 1.0)]
        variants = [[step] for step in (*transforms, {**pack, "meta_keys": sorted(meta_keys)})]
        dataset.pipeline = [load, {"type": "TestTimeAug", "transforms": [flips, *variants]}]
    if "tta_model" not in cfg:
        cfg.tta_model = _TTA_MODEL
        test_cfg = cfg.model.get("test_cfg") or {}
        postprocessing = test_cfg.get("rcnn", test_cfg)
        cfg.tta_model.tta_cfg.max_per_img = postprocessing.get("max_per_img", 100)
    hook = ConfigDict(type="PrepareTTAHook", tta_cfg=cfg.tta_model)
    cfg.custom_hooks = [*(cfg.get("custom_hooks") or ()), hook]
    return cfg


def configure_test_runtime(cfg: Config, checkpoint: str | Path) -> Config:
    """Load ``checkpoint``, and remove the sections and hooks that apply only to training."""
    cfg = copy.deepcopy(cfg)
    cfg.update(load_from=str(checkpoint), resume=False)
    cfg.update(dict.fromkeys(("train_cfg", "train_dataloader", "optim_wrapper", "param_scheduler")))
    cfg.visualizer = ConfigDict(type="Visualizer", vis_backends=[{"type": "LocalVisBackend"}])
    cfg.default_hooks.pop("visualization", None)  # It needs DetLocalVisualizer.
    # A checkpoint's state_dict already is the average, and EarlyStoppingHook builds the train loop.
    cfg.custom_hooks = [
        hook
        for hook in cfg.get("custom_hooks") or ()
        if not str(hook["type"]).endswith(("EMAHook", "EarlyStoppingHook"))
    ]
    return cfg
