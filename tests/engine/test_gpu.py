"""The loop and the data loaders on a GPU."""

import pytest
import torch
from engine_stubs import RecorderHook, train_stub
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmsan.checkpoint.io import read_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@HOOKS.register_module(force=True)
class ForbidSynchronizationHook(Hook):
    """Raises at a synchronization from iteration 3 up to the first that logs, the 20th."""

    def before_train_iter(self, runner, **_):
        torch.cuda.set_sync_debug_mode("error" if 2 <= runner.iter < 19 else "default")


def test_loop_does_not_synchronize_between_logs(scenes, tmp_path):
    options = {
        "train_cfg.max_iters": 25,
        "train_cfg.val_interval": None,
        "train_dataloader.num_workers": None,
        "optim_wrapper.clip_grad": dict(max_norm=1),
    }
    hooks = [dict(type="ForbidSynchronizationHook"), dict(type="EMAHook", momentum=0.1)]
    try:
        train_stub(scenes, tmp_path, options, hooks=hooks, amp=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(image.is_pinned() for image in RecorderHook.batches[0]["inputs"])


def test_float16_overflow_does_not_end_run(scenes, tmp_path, capfd):
    options = {"optim_wrapper.type": "Float16OptimWrapper", "model.overflow_at": 5}
    checkpoint = read_checkpoint(train_stub(scenes, tmp_path, options).checkpoint)
    assert "at iteration 5" in capfd.readouterr().err
    assert checkpoint.training["images_seen"] == 8 * 4
    assert all(tensor.isfinite().all() for tensor in checkpoint.weights.values())
