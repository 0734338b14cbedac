"""The whole batched step: fixed shapes, and no host synchronization."""

import copy
from contextlib import nullcontext

import pytest
import torch
from architectures import RFCN_ARCHITECTURES, SAN, build_architecture
from helpers import create_batch, generate_noise
from mmdet.models.data_preprocessors import DetDataPreprocessor
from torch.utils._python_dispatch import TorchDispatchMode

from mmsan.engine.amp import enable_mixed_precision
from mmsan.models import BatchDataPreprocessor
from mmsan.models.layers.fast_conv import disable_fast_paths

GT = [[[8, 8, 60, 80], [70, 20, 90, 44]], []]
SMALL_SAN = SAN | {"model.roi_head.reference_size": 32}
VARIANTS = {
    "plain": {},
    "san": SMALL_SAN,
    "fixed": SMALL_SAN | {"model.roi_head.patch_jitter": 0.2},
}
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.max_numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += 1
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


def record_loss_operators(model, batch):
    with OperatorRecorder() as recorder:
        model(*batch, mode="loss")
    return recorder


@pytest.mark.skipif(torch.__version__ < "2.4", reason="torchvision's ops have no meta kernels")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("architecture", RFCN_ARCHITECTURES)
def test_loss_runs_on_meta_device_with_constant_operator_count(architecture, variant):
    """Reading a value, or a shape that depends on one, raises an error on this device."""
    model = build_architecture(architecture, VARIANTS[variant]).to("meta")
    small, large = (
        record_loss_operators(model, create_batch(GT * repeats, device="meta")).count
        for repeats in (1, 4)
    )
    assert large < 1.05 * small


@pytest.mark.skipif(torch.__version__ < "2.4", reason="torchvision's ops have no meta kernels")
def test_loss_memory_is_bounded_with_3000_boxes():
    """All pairs of 17,100 anchors and 3,000 boxes would be 51 million values for each image."""
    limits = {"model.train_cfg.rpn_proposal": dict(max_per_img=6000, nms_pre=30_000)}
    model = build_architecture("rfcn", limits | {"model.train_cfg.rpn_proposal.max_per_img": 6000})
    batch = create_batch([[[8, 8, 30, 30]] * 3000], size=(608, 800), device="meta")
    assert record_loss_operators(model.to("meta"), batch).max_numel < 20e6


@pytest.mark.parametrize("architecture", RFCN_ARCHITECTURES)
@torch.no_grad()
def test_prediction_is_independent_of_batch_and_kernels(architecture):
    model = build_architecture(architecture, SAN).eval()
    model.rpn_head.rpn_cls.weight.data *= 100
    images, samples = create_batch([[], []])
    samples[1].set_metainfo(dict(img_shape=(60, 75), scale_factor=(2, 0.5)))
    batched = copy.deepcopy(model(images, samples, mode="predict"))
    for index, expected in enumerate(batched):
        with disable_fast_paths():
            (alone,) = model(images[index, None], samples[index : index + 1], mode="predict")
        actual, expected = (x.pred_instances.scores for x in (alone, expected))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (batched[1].pred_instances.bboxes[:, 2:] <= torch.tensor([37.5, 120])).all()


@pytest.mark.parametrize("bgr_to_rgb", [False, True])
def test_batch_data_preprocessor_equals_mmdet_preprocessor(bgr_to_rgb):
    settings = dict(mean=[1, 20, 90], std=[2, 3, 7], pad_size_divisor=16, pad_value=0.5)
    images = [
        torch.from_numpy(generate_noise(*shape)).permute(2, 0, 1) for shape in ((20, 50), (33, 9))
    ]
    actual, expected = (
        preprocessor(bgr_to_rgb=bgr_to_rgb, **settings)(
            {"inputs": images, "data_samples": create_batch(GT)[1]}
        )
        for preprocessor in (BatchDataPreprocessor, DetDataPreprocessor)
    )
    torch.testing.assert_close(actual["inputs"], expected["inputs"])
    assert [x.metainfo for x in actual["data_samples"]] == [
        x.metainfo for x in expected["data_samples"]
    ]


def test_train_scales_resize_images_and_boxes_together():
    preprocessor = BatchDataPreprocessor([0.5], mean=[0] * 3, std=[1] * 3, pad_size_divisor=16)
    image = torch.zeros(3, 96, 128, dtype=torch.uint8)
    image[:, 8:80, 8:60] = 100
    data = {"inputs": [image], "data_samples": create_batch([[[8, 8, 60, 80]]])[1]}
    assert preprocessor(data)["inputs"].shape == (1, 3, 96, 128)
    batch = preprocessor(data, training=True)
    rows, columns = (batch["inputs"][0, 0] > 50).nonzero().T
    (sample,) = batch["data_samples"]
    bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert sample.gt_instances.bboxes[0].tolist() == bright == [4, 4, 30, 40]
    assert sample.img_shape == (48, 64)


@requires_gpu
@pytest.mark.parametrize("use_amp", [False, True])
@pytest.mark.parametrize("architecture", RFCN_ARCHITECTURES)
def test_loss_does_not_synchronize_on_gpu(architecture, use_amp):
    model = build_architecture(architecture, SMALL_SAN).cuda()
    images, samples = create_batch(GT)
    images = images.cuda()
    with enable_mixed_precision(model) if use_amp else nullcontext():
        model(images, samples, mode="loss")  # Fills the caches of anchors and constants.
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = model(images, samples, mode="loss")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    sum(losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@requires_gpu
@pytest.mark.parametrize("architecture", RFCN_ARCHITECTURES)
@torch.no_grad()
def test_gpu_prediction_equals_cpu_prediction(architecture):
    model = build_architecture(architecture, SAN).eval()
    model.rpn_head.rpn_cls.weight.data *= 100
    expected, actual = (
        model.to(device)(*create_batch([[]], device=device), mode="predict")[0].pred_instances
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(actual.scores[:5].cpu(), expected.scores[:5], atol=1e-2, rtol=0)
