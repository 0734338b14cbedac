import pytest
import torch
from architectures import ARCHITECTURES, build_architecture
from helpers import TINY, create_batch

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import read_checkpoint
from mmsan.engine import amp

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_amp = pytest.mark.skipif(
    not (torch.cuda.is_available() or amp.has_bfloat16(DEVICE)), reason="no GPU, and no bfloat16"
)


@needs_amp
def test_amp_trains_in_16_bits_and_resumes(scenes, tmp_path):
    dtypes = set()

    def record_dtype(module, _, maps):
        if module.training and isinstance(module, torch.nn.Conv2d):
            dtypes.add(maps.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        for max_iters in (2, 4):
            options = {"train_cfg.max_iters": max_iters}
            apis.train(TINY, scenes, tmp_path, resume=max_iters > 2, amp=True, options=options)
    stored = read_checkpoint(tmp_path / "last.pth")
    assert stored.training["images_seen"] == 16
    assert dtypes == {torch.bfloat16 if amp.has_bfloat16(DEVICE) else torch.half}
    assert bool(stored.training["loss_scaler"]) != amp.has_bfloat16(DEVICE)
    assert stored.weights["neck.conv.weight"].dtype == torch.float32


def test_amp_is_refused_on_cpu_without_bfloat16(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(amp, "has_bfloat16", lambda _: False)
    with pytest.raises(UserError, match="needs a CUDA GPU"):
        apis.train(TINY, scenes, tmp_path, amp=True, options={"device": "cpu"})


def test_mixed_precision_matches_float32_detections(trained, scenes):
    detector, image_path = mmsan.load(trained.checkpoint), min(scenes.glob("JPEGImages/test_*"))
    exact = detector(image_path).pred_instances
    with amp.enable_mixed_precision(detector.model):
        mixed = detector(image_path).pred_instances
    assert not mixed.scores[0].equal(exact.scores[0])
    assert mixed.scores[0].item() == pytest.approx(exact.scores[0].item(), abs=0.05)
    assert (mixed.bboxes - exact.bboxes[0]).abs().amax(dim=1).min() < 1
    assert detector(image_path).pred_instances.scores.equal(exact.scores)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_boxes_are_not_rounded(architecture):
    """bfloat16 has no number between 300 and 302."""
    model = build_architecture(architecture, {})
    images, _ = create_batch([[]], size=(64, 320))
    rois = torch.tensor([[0, 200, 8, 300, 40], [0, 200, 8, 300.9, 40]])
    with amp.enable_mixed_precision(model):
        scores = model.roi_head._bbox_forward(model.extract_feat(images), rois)["cls_score"]
    assert scores.dtype == torch.float32
    assert not scores[0].equal(scores[1])
