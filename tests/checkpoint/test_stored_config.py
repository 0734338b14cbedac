import copy
import sys
from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
from helpers import DISCNN_RECOMMENDED, TINY
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.registry import DefaultScope

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import Checkpoint, write_checkpoint
from mmsan.checkpoint.stored_config import validate_config_types, validate_training_config

UPSTREAM_CONFIG_DIR = Path(mmdet.__file__).parent / ".mim/configs"


def write_modified_checkpoint(trained, tmp_path, modify_meta):
    content = torch.load(trained.checkpoint, weights_only=True)
    modify_meta(content["meta"])
    torch.save(content, tmp_path / "modified.pth")
    return tmp_path / "modified.pth"


def append_transform(config, **transform):
    config["test_dataloader"]["dataset"]["pipeline"].append(transform)


@pytest.mark.parametrize(
    "modify_config",
    [
        lambda cfg, _: cfg["model"].update(type="os.mkdir"),
        lambda cfg, _: cfg["model"].update(type="Detectron2Wrapper"),
        lambda cfg, _: cfg["model"]["rpn_head"].update(
            bbox_coder=dict(type="CameraMotionCompensation")
        ),
        lambda cfg, code: cfg["model"]["test_cfg"]["rcnn"]["nms"].update(type=code),
        lambda cfg, code: cfg["model"]["test_cfg"]["rcnn"].update(nms=[("type", code)]),
        lambda cfg, code: cfg["model"]["test_cfg"]["rcnn"].update(nms=[{"type": "nms", code: 0}]),
        lambda cfg, code: cfg["model"].update(
            neck=dict(
                type="ConvModule",
                **dict(in_channels=1, out_channels=1, kernel_size=1),
                **dict(padding_mode="builtins.eval", padding=code),
            )
        ),
        lambda cfg, _: append_transform(cfg, type="os.mkdir"),
        lambda cfg, _: append_transform(cfg, type="RandomResize", scale=9, resize_type="os.mkdir"),
    ],
)
def test_load_rejects_type_outside_allowlist(trained, tmp_path, modify_config):
    code = f"__import__('os').mkdir({str(tmp_path / 'marker')!r})"
    path = write_modified_checkpoint(
        trained, tmp_path, lambda meta: modify_config(meta["mmsan_config"], code)
    )
    with pytest.raises(UserError, match="does not build"):
        mmsan.load(path)
    assert not (tmp_path / "marker").exists()


def test_stored_imports_text_and_init_cfg_are_ignored(trained, scenes, tmp_path, monkeypatch):
    code = f"import os; os.mkdir({str(tmp_path / 'marker')!r})"
    (tmp_path / "payload.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)

    def add_payload(meta):
        meta.update(cfg=code, config=code)
        meta["mmsan_config"]["custom_imports"] = {"imports": ["payload"]}
        meta["mmsan_config"]["model"]["init_cfg"] = {"type": "payload.anything"}

    path = write_modified_checkpoint(trained, tmp_path, add_payload)
    mmsan.load(path)
    apis.evaluate(TINY, path, scenes)
    assert "payload" not in sys.modules
    assert not (tmp_path / "marker").exists()


@pytest.fixture
def timm_backbone(monkeypatch):
    """A stored TimmBackbone. Only its registered name matters to the allowlist."""
    monkeypatch.setitem(MODELS.module_dict, "TimmBackbone", Checkpoint)
    return dict(type="TimmBackbone", name="resnet18.tv_in1k", weights="someone/repository")


def test_stored_backbone_names_no_weights(timm_backbone):
    assert validate_config_types(timm_backbone, "a.pth") == timm_backbone | {"weights": None}


@pytest.mark.parametrize(
    "entry", [{"name": "hf-hub:a/b"}, {"name": "local-dir:a"}, {"checkpoint_path": "a.pth"}]
)
def test_stored_backbone_cannot_name_file(timm_backbone, entry):
    with pytest.raises(UserError, match="does not build"):
        validate_config_types(timm_backbone | entry, "a.pth")


@pytest.mark.parametrize(
    "name",
    [
        "retinanet/retinanet_r18_fpn_1x_coco",
        "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco",
        "yolox/yolox_nano_8xb8-300e_coco",
        "rtmdet/rtmdet_tiny_8xb32-300e_coco",
        "detr/detr_r18_8xb2-500e_coco",
    ],
)
def test_load_builds_upstream_single_stage_detector(tmp_path, name):
    config = Config.fromfile(UPSTREAM_CONFIG_DIR / f"{name}.py")
    config.model.test_cfg.update(score_thr=0, nms_pre=20, max_per_img=5)
    config.test_dataloader.dataset.pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="Resize", scale=(128, 128)),
        dict(type="PackDetInputs"),
    ]
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(copy.deepcopy(config.model))
    classes = [f"class{index}" for index in range(80)]
    write_checkpoint(tmp_path / "a.pth", Checkpoint(model.state_dict(), classes, config.to_dict()))
    detector = mmsan.load(tmp_path / "a.pth", "cpu", threshold=0)
    assert type(detector.model) is type(model)
    assert len(detector(np.zeros((64, 64, 3), np.uint8)).pred_instances) > 0


def test_distilled_detector_loses_its_teacher():
    config = Config.fromfile(UPSTREAM_CONFIG_DIR / "ld/ld_r18-gflv1-r101_fpn_1x_coco.py").to_dict()
    assert "teacher_ckpt" in config["model"]
    student = validate_config_types(config["model"], "a.pth")
    assert student["type"] == "SingleStageDetector"
    assert "teacher" not in str(student)
    with pytest.raises(UserError, match="KnowledgeDistillation"):
        validate_training_config(config, "a.pth")


def test_training_config_keeps_experiment_and_drops_process_keys():
    config = apis.load_config(DISCNN_RECOMMENDED).to_dict()
    stored = copy.deepcopy(config) | dict(compile={}, launcher="slurm", default_scope="other")
    stored["default_hooks"]["logger"]["out_dir"] = "elsewhere"
    stored["default_hooks"]["calibration"]["test_plot"] = "elsewhere.png"
    stored["custom_hooks"][0]["pseudo_box_file"] = "elsewhere.json"
    del config["custom_hooks"][0]["pseudo_box_file"]
    sanitized = validate_training_config(stored, "a.pth")
    assert not {"compile", "launcher", "custom_imports"} & sanitized.keys()
    for key in ("model", "default_hooks", "custom_hooks", "optim_wrapper", "default_scope"):
        assert sanitized[key] == config[key], key


@pytest.mark.parametrize(
    "sections",
    [
        dict(custom_hooks=[dict(type="EMAHook", ema_type="os.mkdir")]),
        dict(custom_hooks=[dict(type="RFSearchHook")]),
        dict(custom_hooks=[dict(type="FindObjectsHook", finder=dict(weights="someone/weights"))]),
        dict(optim_wrapper=dict(constructor="os.mkdir")),
        dict(test_evaluator=dict(type="DetectionsFile", path="elsewhere.json")),
        dict(test_evaluator=dict(type="CocoMetric", ann_file="http://127.0.0.1/a.json")),
        dict(test_dataloader=dict(dataset=dict(type="BaseDetDataset", ann_file="a.pkl"))),
        dict(notes={"a': print(), 'b": 0}),
        dict(model=None),
    ],
)
def test_training_config_rejects_code_and_locations(sections):
    assert validate_training_config(dict(model={}), "a.pth")["model"] == {}
    with pytest.raises(UserError, match=r"a\.pth"):
        validate_training_config(dict(model={}) | sections, "a.pth")
