"""The recipe in docs/adding-san.md, as it is printed there, in a temporary directory."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from engine_stubs import RecorderHook
from helpers import ROOT, write_coco
from mmengine.config import Config, ConfigDict
from mmengine.runner import Runner

import mmsan
from mmsan import apis
from mmsan.checkpoint.io import read_checkpoint

# Only what makes it quick, and keeps it off the network.
SHRINK = """
_base_ = "{base}"
limit = dict(max_per_img=20)
model = dict(
    backbone=dict(depth=18, base_channels=8, init_cfg=None),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    rpn_head=dict(in_channels=8, feat_channels=8),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=8), bbox_head=dict(in_channels=8, fc_out_channels=16)
    ),
    train_cfg=dict(rpn_proposal=limit),
    test_cfg=dict(rpn=limit),
)
for loader in (_base_.train_dataloader, _base_.val_dataloader, _base_.test_dataloader):
    loader.update(num_workers=0, persistent_workers=False)
    for transform in loader.dataset.pipeline:
        if transform.type == "Resize":
            transform.scale = (192, 144)
del loader, transform
train_dataloader = dict(batch_size=4)
train_cfg = dict(max_epochs=2)
"""


@pytest.fixture
def directory(scenes, tmp_path):
    recipe = re.search(r"```python\n(.*?)```", (ROOT / "docs/adding-san.md").read_text(), re.S)[1]
    (tmp_path / "recipe.py").write_text(recipe)
    (tmp_path / "san.py").write_text(SHRINK.format(base="recipe.py"))
    (tmp_path / "plain.py").write_text(SHRINK.format(base=re.search('"(mmdet::.*)"', recipe)[1]))
    ignored = shutil.ignore_patterns("train_*", "test_*", "ImageSets")  # Leaves 8 unsplit images.
    shutil.copytree(scenes, tmp_path / "data", ignore=ignored)
    return tmp_path


def test_documented_recipe_trains_evaluates_and_detects(directory):
    command = [
        sys.executable,
        "-m",
        "mmsan",
        "train",
        "san.py",
        "--data",
        "data",
        "--work-dir",
        "a",
    ]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "AP (coco)" in result.stdout
    training = read_checkpoint(directory / "a/last.pth").training
    assert (training["images_seen"], len(training["evaluations"])) == (2 * 8, 2)
    assert "loss_san" in training["losses"]
    assert "coco/mAP" in apis.evaluate(
        directory / "san.py", directory / "a/best.pth", directory / "data"
    )
    detector = mmsan.load(directory / "a/best.pth")
    assert detector.classes == ("disc", "square", "triangle")
    assert len(detector(next(directory.glob("data/JPEGImages/*"))).pred_instances) > 0


def test_san_starts_as_identity_on_trained_detector_and_learns(directory):
    def train(config, name, **options):
        result = apis.train(
            directory / config, directory / "data", directory / name, options=options
        )
        return result.checkpoint.with_name("last.pth")

    plain = train("plain.py", "plain")
    frozen = train(
        "san.py", "frozen", load_from=str(plain), optim_wrapper=dict(optimizer=dict(lr=0))
    )
    tuned = train("san.py", "tuned", load_from=str(plain))
    image = next(directory.glob("data/JPEGImages/*"))
    expected, same, other = (
        mmsan.load(path)(image).pred_instances for path in (plain, frozen, tuned)
    )
    assert len(expected) > 0
    torch.testing.assert_close(same.to_dict(), expected.to_dict())
    assert other.scores[0] != expected.scores[0]
    branch = read_checkpoint(tuned).weights["roi_head.branches.0.weight"]
    assert not branch[:, :, 0, 0].equal(torch.eye(8))


def test_max_iters_and_custom_hooks_apply_to_epoch_based_config(directory):
    options = {
        "train_cfg.max_iters": 20,
        "train_dataloader.batch_size": 1,
        "custom_hooks": [dict(type="EMAHook"), dict(type="RecorderHook")],
    }
    apis.train(directory / "plain.py", directory / "data", directory / "run", options=options)
    assert len(RecorderHook.learning_rates) == 20
    assert RecorderHook.learning_rates[-1] == pytest.approx(0.02 / 100)
    assert "ema_state_dict" in read_checkpoint(directory / "run/last.pth").training
    assert not list(directory.glob("run/epoch_*"))


@pytest.mark.parametrize("score_threshold", [0.0, 1.0])
def test_coco_metric_ranks_by_map_and_accepts_no_detections(directory, score_threshold):
    options = {
        "train_cfg.max_iters": 1,
        "model.roi_head.bbox_head.num_classes": 1,
        "model.test_cfg.rcnn.score_thr": score_threshold,
        "val_evaluator.ann_file": str(directory / "coco/labels.json"),
        "val_evaluator.classwise": True,
    }
    write_coco(
        directory / "coco/labels.json",
        {"a.jpg": [("cat", [5, 5, 60, 60], dict(area=3600, iscrowd=0))]},
        directory / "coco",
    )
    for stage in ("train", "val"):
        options[f"{stage}_dataloader.dataset"] = dict(
            data_root=str(directory / "coco"),
            ann_file="labels.json",
            data_prefix=dict(img=""),
            metainfo=dict(classes=["cat"]),
        )
    result = apis.train(directory / "plain.py", work_dir=directory / "run", options=options)
    assert result.checkpoint.name == "best.pth"
    assert ("coco/bbox_mAP" in result.metrics) == (score_threshold == 0)


def test_mmengine_runner_trains_san(directory):
    cfg = Config.fromfile(directory / "san.py")
    cfg.model.roi_head.update(partitions=(36, 72), reference_size=32)
    cfg.train_dataloader.dataset = ConfigDict(
        type="DetectionDataset",
        data_root=str(directory / "data"),
        splits=["all"],
        pipeline=cfg.train_dataloader.dataset.pipeline,
    )
    cfg.model.roi_head.bbox_head.num_classes = 3
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.work_dir, cfg.train_cfg.max_epochs = str(directory / "run"), 1
    Runner.from_cfg(cfg).train()
    branch = torch.load(directory / "run/epoch_1.pth", weights_only=False)["state_dict"]
    assert not branch["roi_head.branches.0.weight"][:, :, 0, 0].equal(torch.eye(8))
