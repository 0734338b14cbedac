import json

import numpy as np
import pytest
import torch
from helpers import format_voc_object, write_voc

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import Checkpoint, read_checkpoint
from mmsan.config.paths import DEFAULT_CONFIG, DEFAULT_GPU_CONFIG
from mmsan.engine.batch_size import choose_batch_size
from mmsan.engine.config_source import load_fine_tuning_config
from mmsan.structures.boxes import convert_to_xywh

OPTIONS = {
    "model.backbone": dict(name="test_vit", weights=None, out_indices=(0,)),
    "model.neck.out_channels": 8,
    "model.rpn_head.feat_channels": 8,
    "model.test_cfg.rcnn.score_thr": 0,
    "auto_image_size": dict(candidates=(64,), tiled_object_size=10),
    "model.test_cfg.rcnn.max_per_img": 5,
    "train_cfg.max_iters": 2,
    "train_cfg.val_interval": 9,
    "default_hooks": dict(report=None, prediction_report=None),
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    annotations = {name: format_voc_object("ant", (101, 21, 120, 40)) for name in "ab"}
    return write_voc(tmp_path / "ants", annotations, (224, 100), splits=("train", "val"))


def test_default_trains_in_tiles_and_evaluates_as_it_detects(data, tmp_path, monkeypatch):
    monkeypatch.setattr("mmsan.inference.tiling._MIN_SCORE", 0)  # The model is hardly trained.
    checkpoint = apis.train(data=data, options=OPTIONS, device="cpu").checkpoint
    assert checkpoint.parent.parts == ("work_dirs", "rfcn_dinov2_small", "ants")
    detector = mmsan.load(checkpoint, "cpu")
    assert (detector.classes, detector.tile) == (("ant",), 128)

    expected = detector(data / "JPEGImages/a.jpg").pred_instances.bboxes
    assert len(expected) > 5  # More than one forward pass gives.
    for config in (None, DEFAULT_CONFIG):
        out = tmp_path / "detections.json"
        apis.evaluate(config, checkpoint, data, out, OPTIONS, device="cpu")
        rows = json.loads(out.read_text())["annotations"]
        boxes = [row["bbox"] for row in rows if row["image_id"] == rows[0]["image_id"]]
        np.testing.assert_allclose(boxes, convert_to_xywh(expected.numpy()), atol=0.01)
    with pytest.raises(UserError, match="tile=128"):
        apis.evaluate(checkpoint, data=data, tta=True)

    published = Checkpoint({}, (), None, about={"recipe": "san/rfcn_dinov2_voc"})
    for device, recipe in (("cpu", DEFAULT_CONFIG), ("cuda", DEFAULT_GPU_CONFIG)):
        for model in (read_checkpoint(checkpoint), published):
            cfg = load_fine_tuning_config(model, checkpoint, torch.device(device))
            assert (cfg.default_recipe, cfg.tile) == (recipe, None)
            assert (cfg.model.backbone.frozen_stages == 0) == (device == "cuda")


def test_run_of_the_gpu_recipe_resumes_on_the_cpu(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mmsan.engine.config_source.DEFAULT_CONFIG", DEFAULT_GPU_CONFIG)
        run = apis.train(data=data, options=OPTIONS, device="cpu").checkpoint.parent
    before = read_checkpoint(run / "last.pth")
    apis.train(data=data, resume=True, options={"train_cfg.max_iters": 3}, device="cpu")
    after = read_checkpoint(run / "last.pth")
    assert after.training["images_seen"] > before.training["images_seen"]
    key = "backbone.model.blocks.0.attn.qkv.weight"
    assert not after.weights[key].equal(before.weights[key])
    assert after.config["is_batch_size_auto"]
    assert after.config["model"]["rpn_head"] == before.config["model"]["rpn_head"]


@pytest.mark.parametrize(
    ("sample_count", "image_size", "gigabytes", "expected"),
    [(5, 448, 80, 1), (205, 672, 80, 16), (9000, 448, 80, 32), (9000, 896, 8, 2)],
)
def test_batch_size_suits_data_and_memory(sample_count, image_size, gigabytes, expected):
    assert choose_batch_size(sample_count, image_size, gigabytes * 1e9) == expected
