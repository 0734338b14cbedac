import json
import signal

import pytest
import torch
from engine_stubs import RecorderHook, train_stub
from filelock import FileLock
from torch.utils._python_dispatch import TorchDispatchMode

from mmsan import UserError
from mmsan.checkpoint.io import read_checkpoint
from mmsan.engine.losses import LossBuffer
from mmsan.utils.errors import Terminated

pytestmark = pytest.mark.usefixtures("no_plots")


def get_images_seen(work_dir):
    return read_checkpoint(work_dir / "last.pth").training["images_seen"]


def test_scalar_reads_do_not_grow_with_iterations(scenes, tmp_path):
    class CountReads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            is_read = operator is torch.ops.aten._local_scalar_dense.default
            self.count += is_read and args[0].is_floating_point()
            return operator(*args, **(kwargs or {}))

    counts = []
    for max_iters in (3, 19):
        options = {
            "train_cfg.max_iters": max_iters,
            "train_cfg.val_interval": None,
            "optim_wrapper.clip_grad": dict(max_norm=1),
            "optim_wrapper.optimizer.type": "SGD",
        }
        with CountReads() as mode:
            train_stub(scenes, tmp_path / str(max_iters), options, hooks=[dict(type="EMAHook")])
        counts.append(mode.count)
    assert counts[0] == counts[1]


def test_log_has_mean_loss_gradient_norm_and_timing(scenes, tmp_path):
    options = {"default_hooks.logger.interval": 8, "optim_wrapper.clip_grad": dict(max_norm=1)}
    train_stub(scenes, tmp_path, options)
    (path,) = tmp_path.glob("*/vis_data/scalars.json")
    record = json.loads(path.read_text().splitlines()[-1])
    losses = read_checkpoint(tmp_path / "last.pth").training["losses"]["loss"]
    assert [images_seen for images_seen, _ in losses] == list(range(4, 33, 4))
    assert record["loss"] == pytest.approx(sum(loss for _, loss in losses) / 8)
    assert record["lr"] == 0.1
    assert record["grad_norm"] > 0
    assert 0 < record["data_time"] < record["time"]


def test_non_finite_loss_names_its_images_and_keeps_checkpoint(scenes, tmp_path):
    options = {"model.overflow_at": 6, "train_cfg.val_interval": 4}
    with pytest.raises(UserError, match="loss is nan at iteration 6, on") as error:
        train_stub(scenes, tmp_path, options)
    paths = [sample.img_path for sample in RecorderHook.batches[5]["data_samples"]]
    assert f"on {', '.join(paths)}." in str(error.value)
    assert len(RecorderHook.batches) == 8  # The loss was read two iterations later.
    assert get_images_seen(tmp_path) == 4 * 4


def test_loss_buffer_tolerates_isolated_overflows_with_loss_scaler():
    model = torch.nn.BatchNorm1d(2)
    losses = LossBuffer(model, None, has_loss_scaler=True)
    model.running_mean.fill_(torch.nan)
    for iteration, value in enumerate([1.0, torch.inf, 3.0], 1):
        losses.append(iteration, {"loss": torch.tensor(value)}, [])
    assert losses.read() == {"loss": [1.0, 3.0]}
    assert model.running_mean.tolist() == [0, 0]
    for iteration in range(4, 14):
        losses.append(iteration, {"loss": torch.tensor(torch.nan)}, [])
    with pytest.raises(UserError, match="nan at iteration 13"):
        losses.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_current_iteration(scenes, tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        train_stub(scenes, tmp_path, recorder=dict(signal_at=(4, int(number))))
    assert isinstance(interrupt.value, Terminated) == (number == signal.SIGTERM)
    assert get_images_seen(tmp_path) == 5 * 4
    assert signal.getsignal(number) is handler


def test_max_minutes_evaluates_and_stays_resumable(scenes, tmp_path):
    result = train_stub(scenes, tmp_path, scores=[0.3], max_minutes=1e-9)
    assert (result.metrics, get_images_seen(tmp_path)) == ({"test/mAP": 0.3}, 4)
    train_stub(scenes, tmp_path, scores=[0.1] * 4, resume=True)
    assert len(RecorderHook.batches) == 7


def test_new_run_refuses_work_dir_with_checkpoints(scenes, tmp_path):
    checkpoint = train_stub(scenes, tmp_path / "a").checkpoint
    with pytest.raises(UserError, match="earlier run"):
        train_stub(scenes, tmp_path / "a")
    train_stub(scenes, tmp_path / "b")
    with pytest.raises(UserError, match="earlier run"):
        train_stub(scenes, tmp_path / "b", resume=checkpoint)


def test_resume_restarts_run_without_checkpoint(scenes, tmp_path):
    with pytest.raises(UserError, match=r"no .*last\.pth to resume"):
        train_stub(scenes, tmp_path, resume=True)
    with pytest.raises(KeyboardInterrupt):
        train_stub(scenes, tmp_path, recorder=dict(crash_at=1))
    train_stub(scenes, tmp_path, resume=True)
    assert len(RecorderHook.batches) == 8


def test_locked_work_dir_is_refused(scenes, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another run"):
        train_stub(scenes, tmp_path)
