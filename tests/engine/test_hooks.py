import json
import shutil

import pytest
import torch
from engine_stubs import RecorderHook, train_stub
from helpers import DEVICES
from mmdet.registry import HOOKS, MODELS
from mmengine.hooks import Hook

from mmsan.checkpoint.io import read_checkpoint

pytestmark = pytest.mark.usefixtures("no_plots")

EPOCH_CHECKPOINTS = dict(type="CheckpointHook", interval=1, max_keep_ckpts=2, save_best="test/mAP")


def read_weights(path):
    return read_checkpoint(path).weights


def test_best_checkpoint_and_metrics_are_the_later_of_a_tie(scenes, tmp_path):
    scores = [{"mAP": value, "index": index} for index, value in enumerate([0.2, 0.6, 0.6, 0.4])]
    hook = dict(type="CheckpointHook", interval=1)
    result = train_stub(scenes, tmp_path, {"default_hooks.checkpoint": hook}, scores=scores)
    assert result.metrics == {"test/mAP": 0.6, "test/index": 2}
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.metrics
    torch.testing.assert_close(
        read_weights(result.checkpoint), read_weights(tmp_path / "epoch_3.pth")
    )


def test_classwise_and_empty_metrics_rank_by_map(scenes, tmp_path):
    scores = [{}, {"cat_precision": 0.1, "mAP": 0.7}, {"cat_precision": 0.9, "mAP": 0.5}, {}]
    assert train_stub(scenes, tmp_path, scores=scores).metrics["test/mAP"] == 0.7


def test_resume_reevaluates_best_only_after_labels_change(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("t*_0*"))
    train_stub(data, tmp_path, {"train_cfg.max_iters": 4}, scores=[0.9, 0.8])
    best_weights = read_weights(tmp_path / "best.pth")
    result = train_stub(data, tmp_path, {"train_cfg.max_iters": 6}, scores=[0.1], resume=True)
    assert result.metrics == {"test/mAP": 0.9}

    label = data / "Annotations/val_0000.xml"
    label.write_text(label.read_text().replace("<xmin>", "<xmin>0.", 1))
    result = train_stub(data, tmp_path, scores=[0.3, 0.2], resume=True)
    assert result.metrics == {"test/mAP": 0.3}
    torch.testing.assert_close(read_weights(result.checkpoint), best_weights)


def test_early_stopping_counts_across_resume(scenes, tmp_path):
    hooks = [dict(type="EarlyStoppingHook", monitor="test/mAP", patience=2, min_delta=0.01)]
    options = {"train_cfg.max_iters": 20}
    with pytest.raises(KeyboardInterrupt):
        train_stub(
            scenes, tmp_path, options, scores=[0.5, 0.4], hooks=hooks, recorder=dict(crash_at=5)
        )
    train_stub(scenes, tmp_path, options, scores=[0.4], hooks=hooks, resume=True)
    assert len(RecorderHook.batches) == 2


def test_checkpoint_hook_resumes_from_its_own_file(scenes, tmp_path):
    options = {"default_hooks.checkpoint": EPOCH_CHECKPOINTS}
    with pytest.raises(KeyboardInterrupt):
        train_stub(scenes, tmp_path, options, scores=[0.9, 0.1], recorder=dict(crash_at=5))
    train_stub(scenes, tmp_path, options, scores=[0.9, 0.2, 0.3], resume=tmp_path / "epoch_2.pth")
    assert len(RecorderHook.batches) == 4
    assert {path.name for path in tmp_path.glob("*.pth")} == {
        *("last.pth", "best.pth", "epoch_3.pth", "epoch_4.pth", "best_test_mAP_epoch_1.pth")
    }


@HOOKS.register_module(force=True)
class ReferenceEMAHook(Hook):
    """Averages with mmengine's own implementation."""

    def __init__(self, **settings):
        self.settings = settings

    def before_train(self, runner):
        settings = {"type": self.settings.pop("ema_type"), **self.settings}
        ReferenceEMAHook.average = MODELS.build(settings, default_args={"model": runner.model})

    def after_train_iter(self, runner, **_):
        self.average.update_parameters(runner.model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        dict(ema_type="ExponentialMovingAverage", momentum=0.2, interval=2),
        dict(ema_type="ExpMomentumEMA", gamma=5, update_buffers=True),
        dict(ema_type="StochasticWeightAverage"),
    ],
    ids=lambda settings: settings["ema_type"],
)
def test_ema_matches_mmengine_across_resume(scenes, tmp_path, device, settings):
    options = {"optim_wrapper.paramwise_cfg": dict(bias_lr_mult=2), "device": device}
    train_stub(scenes, tmp_path / "a", options, hooks=[dict(type="ReferenceEMAHook", **settings)])
    expected = ReferenceEMAHook.average.module.cpu().state_dict()
    arguments = dict(options=options, hooks=[dict(type="EMAHook", **settings)], scores=[0.5] * 4)
    with pytest.raises(KeyboardInterrupt):
        train_stub(scenes, tmp_path, recorder=dict(crash_at=5), **arguments)
    train_stub(scenes, tmp_path, resume=True, **arguments)
    for name in ("last.pth", "best.pth"):
        weights = read_weights(tmp_path / name)
        for key in ("linear.weight", "norm.bias", "norm.running_mean"):
            torch.testing.assert_close(weights[key], expected[key])
    assert not weights["norm.bias"].allclose(read_weights(tmp_path / "a/last.pth")["norm.bias"])
