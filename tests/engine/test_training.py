"""Runs of the demo's detector, from end to end."""

import json
import shutil
from functools import partial
from urllib.error import URLError

import pytest
import torch
from engine_stubs import RecorderHook
from helpers import TINY
from PIL import Image

import mmsan
from mmsan import apis
from mmsan.checkpoint.io import read_checkpoint
from mmsan.datasets.dataset import DetectionDataset
from mmsan.datasets.images import read_image
from mmsan.datasets.splits import read_splits
from mmsan.models.rfcn.targets import Proposals
from mmsan.models.san.branches import ScaleBranches


def train_briefly(scenes, work_dir, options=None, resume=False, **recorder):
    defaults = {
        "train_cfg.max_iters": 8,
        "train_cfg.val_interval": 3,
        "custom_hooks": [dict(type="RecorderHook", **recorder)],
        "default_hooks.prediction_report": None,
    }
    return apis.train(TINY, scenes, work_dir, resume, options=defaults | (options or {}))


def test_short_run_learns(trained, scenes):
    assert apis.evaluate(TINY, trained.checkpoint, scenes)["voc07/mAP"] > 0.4  # 0.01 untrained.
    losses = read_checkpoint(trained.checkpoint.with_name("last.pth")).training["losses"]
    for name in ("loss_rpn_cls", "loss_cls"):
        curve = [value for _, value in losses[name]]
        assert sum(curve[-10:]) < 0.9 * sum(curve[:10])


def test_validation_loss_is_near_training_loss(trained):
    losses = read_checkpoint(trained.checkpoint.with_name("last.pth")).training["losses"]
    assert [images_seen for images_seen, _ in losses["validation loss"]] == [300, 600]
    training_loss = sum(value for _, value in losses["loss"][-10:]) / 10
    assert losses["validation loss"][-1][1] == pytest.approx(training_loss, rel=0.4)


def test_run_writes_reports_and_threshold(trained):
    work_dir = trained.checkpoint.parent
    for name in ("losses.png", "precision_recall.png", "confusion_matrix.png", "predictions.jpg"):
        assert Image.open(work_dir / name).width > 400
    assert json.loads((work_dir / "metrics.json").read_text()) == trained.metrics
    assert next(iter(trained.metrics)) == "coco/mAP"
    expected = ["mAP", *(f"{100 * trained.metrics[f'{key}/mAP']:.1f}" for key in ("coco", "voc07"))]
    assert expected in [line.split() for line in (work_dir / "ap.txt").read_text().splitlines()]
    threshold = trained.metrics["best_f1/threshold"]
    assert mmsan.load(trained.checkpoint).thresholds[0] == pytest.approx(threshold)


def test_tensorboard_receives_losses_and_metrics(trained):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (directory,) = trained.checkpoint.parent.glob("*/vis_data")
    tags = events.EventAccumulator(str(directory)).Reload().Tags()["scalars"]
    assert {"loss_san", "voc07/mAP", "val_loss"} <= set(tags)


@pytest.mark.usefixtures("no_plots")
def test_resumed_run_equals_uninterrupted_run_without_replay(scenes, tmp_path, monkeypatch):
    options = {"device": "cpu", "train_dataloader.num_workers": 0}
    train_briefly(scenes, tmp_path / "a", options)
    learning_rates = RecorderHook.learning_rates
    with pytest.raises(KeyboardInterrupt):
        options["default_hooks.checkpoint.minutes"] = 0
        train_briefly(scenes, tmp_path / "b", options, crash_at=5)
    test_modes, prepare_data = [], DetectionDataset.prepare_data
    monkeypatch.setattr(
        DetectionDataset,
        "prepare_data",
        lambda self, index: test_modes.append(self.test_mode) or prepare_data(self, index),
    )
    train_briefly(scenes, tmp_path / "b", options | {"randomness.seed": 7}, resume=True)
    assert RecorderHook.learning_rates == pytest.approx(learning_rates[5:])
    assert test_modes.count(False) == 3 * 4
    expected, resumed = (read_checkpoint(tmp_path / name / "last.pth") for name in "ab")
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)
    for key in ("losses", "evaluations", "best"):
        assert resumed.training[key] == expected.training[key]


@pytest.mark.usefixtures("no_plots")
def test_fine_tuning_and_resume_use_the_stored_config(trained, scenes, tmp_path):
    options = {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0}
    options["default_hooks.prediction_report"] = None
    result = apis.train(
        data=scenes, work_dir=tmp_path, start_from=trained.checkpoint, options=options
    )
    before, after = (read_checkpoint(run.checkpoint).weights for run in (trained, result))
    assert after["neck.conv.weight"].equal(before["neck.conv.weight"])
    apis.train(data=scenes, resume=tmp_path / "last.pth", options={"train_cfg.max_iters": 2})
    assert read_checkpoint(tmp_path / "last.pth").training["images_seen"] == 2 * 4
    assert not {"resume", "load_from"} & apis.load_config(tmp_path / "config.py").keys()


@pytest.mark.usefixtures("no_plots")
def test_resume_and_test_keep_the_held_out_images(scenes, tmp_path):
    def add_images(pattern):
        for directory in ("Annotations", "JPEGImages"):
            (tmp_path / "data" / directory).mkdir(parents=True, exist_ok=True)
            for path in (scenes / directory).glob(pattern):
                shutil.copy(path, tmp_path / "data" / directory)

    def list_test_images():
        apis.evaluate(tmp_path / "run/last.pth", data=tmp_path / "data", out=tmp_path / "out.json")
        return {
            image["file_name"]
            for image in json.loads((tmp_path / "out.json").read_text())["images"]
        }

    add_images("train_000*")
    train_briefly(tmp_path / "data", tmp_path / "run", {"train_cfg.max_iters": 1})
    held_out = list_test_images()
    assert len(held_out) == 2
    add_images("train_00[12]*")
    train_briefly(tmp_path / "data", tmp_path / "run", {"train_cfg.val_interval": 8}, resume=True)
    samples = [sample for batch in RecorderHook.batches for sample in batch["data_samples"]]
    assert not any(sample.img_path.endswith(tuple(held_out)) for sample in samples)
    assert list_test_images() == held_out


def test_training_lowers_loss_san_below_identity_branches(trained, scenes):
    """On the same features and RoIs, since the features themselves grow in training."""
    model = mmsan.load(trained.checkpoint, device="cpu").model
    images = read_splits(scenes, ["test"]).images
    pixels = [torch.from_numpy(read_image(image.path)).permute(2, 0, 1) for image in images]
    inputs = model.data_preprocessor({"inputs": pixels})["inputs"]
    boxes = torch.stack([torch.from_numpy(image.boxes[:1]) for image in images])
    head, rois = model.roi_head, Proposals(boxes, torch.ones(len(images), 1, dtype=torch.bool))
    arguments = (model.extract_feat(inputs), rois, None, partial(model.encode_patches, inputs))
    learned = head.compute_san_losses(*arguments)["loss_san"]
    head.branches = ScaleBranches(64, head.partitions, head.reference_size, "identity", relu=True)
    assert learned < 0.9 * head.compute_san_losses(*arguments)["loss_san"]


@pytest.mark.usefixtures("no_plots")
def test_config_in_work_dir_is_not_overwritten(scenes, tmp_path):
    text = f"_base_ = 'mmsan::{TINY}.py'  # Mine.\n"
    (tmp_path / "mine.py").write_text(text)
    apis.train(tmp_path / "mine.py", scenes, tmp_path, options={"train_cfg.max_iters": 1})
    assert (tmp_path / "mine.py").read_text() == text


def test_failed_init_cfg_download_names_the_option(scenes, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr("mmengine.runner.checkpoint.load_url", fail_download)
    config = tmp_path / "upstream.py"
    config.write_text("_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'")
    with pytest.raises(mmsan.UserError, match=r"no route.*init_cfg\.checkpoint=FILE"):
        apis.train(config, scenes, tmp_path / "run")
