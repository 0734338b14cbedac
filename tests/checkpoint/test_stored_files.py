"""Files as earlier releases wrote them. They are never regenerated."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import DISCNN_RECOMMENDED, TINY
from PIL import Image

import mmsan
from mmsan import apis
from mmsan.checkpoint.io import read_checkpoint
from mmsan.models.labeling import generator

FIXTURES = Path(__file__).parents[1] / "format1"
RFCN_CHECKPOINT = FIXTURES / "rfcn_san_last.pth"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
# The options with which RFCN_CHECKPOINT was trained.
TRAINING_OPTIONS = {
    "model.backbone.base_channels": 2,
    "model.backbone.frozen_stages": 4,
    "model.neck": dict(in_channels=16, out_channels=8, centre=True),
    "model.rpn_head": dict(in_channels=8, feat_channels=8),
    "model.roi_head.bbox_head.in_channels": 8,
}
IMAGE = (np.indices((144, 192, 3)).prod(axis=0) % 256).astype(np.uint8)


def test_format_1_checkpoint_reproduces_recorded_logits():
    """On fixed RoIs, one for each branch: this barely trained RPN's proposals are near ties."""
    detector = mmsan.load(RFCN_CHECKPOINT, device="cpu")
    assert detector.classes == ("disc", "square", "triangle")
    model, maps = detector.model, []
    model.neck.register_forward_hook(lambda _, inputs, outputs: maps.extend(outputs))
    assert len(detector(IMAGE).pred_instances) > 0
    rois = torch.tensor([[0.0, 5, 9, 5 + side, 9 + side] for side in (20, 50, 120)])
    logits = model.roi_head._bbox_forward(maps, rois)["cls_score"][:, 0].tolist()
    objectness = model.rpn_head(maps)[0][0][0, 0, 4, 5].item()
    assert [*logits, objectness] == pytest.approx([-0.20275, -0.27189, -0.31123, -0.0473], abs=1e-4)


def test_format_1_resumes(scenes, tmp_path):
    shutil.copy(RFCN_CHECKPOINT, tmp_path / "last.pth")
    apis.train(
        TINY, scenes, tmp_path, resume=True, options=TRAINING_OPTIONS | {"train_cfg.max_iters": 31}
    )
    training = read_checkpoint(tmp_path / "last.pth").training
    assert training["images_seen"] == 124
    assert {state["step"].item() for state in training["optimizer_state"].values()} == {31}


@pytest.mark.parametrize("file_name", EXPECTED)
def test_format_1_model_reproduces_recorded_detections(file_name, monkeypatch):
    """The values were recorded with release 0.3.0, which also wrote the files."""
    if file_name.endswith(".onnx"):
        pytest.importorskip("onnx")
    source = FIXTURES / "packed_source.safetensors"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: source)
    expected = EXPECTED[file_name]
    detector = mmsan.load(FIXTURES / file_name, "cpu")
    assert list(detector.classes) == expected["classes"]
    assert detector.thresholds[0] == pytest.approx(expected["threshold"], abs=1e-4)
    detector = mmsan.load(FIXTURES / file_name, "cpu", threshold=0.01)
    instances = detector(FIXTURES / "scene.png").pred_instances[:2]
    assert instances.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(instances.bboxes, expected["bboxes"], atol=0.02)
    np.testing.assert_allclose(instances.scores, expected["scores"], atol=1e-3)


def test_format_1_dumped_config_trains(scenes, tmp_path):
    pytest.importorskip("tensorboard")  # The config names its backend.
    config = shutil.copy(FIXTURES / "dumped_config.txt", tmp_path / "dumped.py")
    result = apis.train(config, scenes, tmp_path / "run", options={"train_cfg.max_iters": 2})
    assert read_checkpoint(result.checkpoint).classes == ["disc", "square", "triangle"]


@pytest.mark.parametrize("config", [DISCNN_RECOMMENDED, None])
def test_format_1_discnn_resumes_with_its_split_and_pseudo_boxes(config, tmp_path, monkeypatch):
    rng = np.random.RandomState(0)
    for name in ("car", "tree"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(10):
            image = Image.fromarray(rng.randint(0, 256, (8, 8, 3), dtype=np.uint8))
            image.resize((96, 80)).save(tmp_path / "data" / name / f"{index}.png")
    (tmp_path / "run").mkdir()
    path = shutil.copy(FIXTURES / "discnn_last.pth", tmp_path / "run/last.pth")
    before = read_checkpoint(path).training
    options = {
        "train_dataloader.batch_size": 3,
        "auto_scale_lr.base_batch_size": 3,
        "train_cfg.max_iters": 3,
        "param_scheduler": None,
        "optim_wrapper.optimizer": dict(type="SGD", lr=0.001, weight_decay=0.0),
    }
    monkeypatch.delattr(generator, "generate_boxes")
    apis.train(config, tmp_path / "data", tmp_path / "run", resume=True, options=options)
    after = read_checkpoint(path).training
    assert (before["images_seen"], after["images_seen"]) == (6, 9)
    assert after["found_in"] == before["found_in"]
    torch.testing.assert_close(after["found_boxes"], before["found_boxes"])
