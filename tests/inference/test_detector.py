"""Loading and calling a trained PyTorch model."""

import dataclasses

import cv2
import mmcv
import numpy as np
import pytest
import torch
from helpers import TINY
from mmdet.apis import DetInferencer, inference_detector, init_detector

import mmsan
from mmsan import UserError
from mmsan.apis import load_config
from mmsan.checkpoint.io import read_checkpoint, write_checkpoint
from mmsan.datasets.images import read_image
from mmsan.datasets.splits import read_splits
from mmsan.structures.boxes import compute_iou

CUSTOM_MODULE = """
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

@TRANSFORMS.register_module()
class InvertColors(BaseTransform):
    def transform(self, results):
        return {**results, "img": 255 - results["img"]}
"""
CUSTOM_CONFIG = f"""
_base_ = "mmsan::{TINY}.py"
custom_imports = dict(imports=["invert_colors"])
_base_.test_dataloader.dataset.pipeline.insert(1, dict(type="InvertColors"))
_base_.model.roi_head.bbox_head.num_classes = 80
"""


@pytest.fixture(scope="module")
def detector(trained):
    return mmsan.load(trained.checkpoint, device="cpu")


@pytest.fixture(scope="module")
def image_path(scenes):
    return scenes / "JPEGImages/test_0000.jpg"


def write_modified_checkpoint(source, path, **config_entries):
    checkpoint = read_checkpoint(source)
    config = {**checkpoint.config, **config_entries}
    write_checkpoint(path, dataclasses.replace(checkpoint, config=config))
    return path


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_gpu_detections_match_cpu(trained, detector, scenes):
    paths = sorted(scenes.glob("JPEGImages/test_*"))[:10]
    for actual, expected in zip(
        mmsan.load(trained.checkpoint)(paths), detector(paths), strict=True
    ):
        assert actual.pred_instances.bboxes.is_cuda
        instances, best = actual.pred_instances.cpu(), expected.pred_instances[0]
        nearest = instances[(instances.bboxes - best.bboxes).abs().amax(dim=1).argmin().item()]
        torch.testing.assert_close(nearest.bboxes, best.bboxes, atol=0.5, rtol=0)
        torch.testing.assert_close(instances.scores[:1], best.scores, atol=0.01, rtol=0)


def test_call_returns_same_detections_for_path_and_array(detector, image_path):
    expected = detector(image_path).pred_instances
    assert detector.classes == ("disc", "square", "triangle")
    assert expected.scores.min() < 0.1 < expected.scores.max()  # Not cut at the threshold.
    for result in detector([image_path, mmcv.imread(image_path)]):
        torch.testing.assert_close(result.pred_instances.bboxes, expected.bboxes)


def test_boxes_are_in_original_pixels(detector, scenes):
    ious = []
    for image in read_splits(scenes, ["val"]).images:
        instances = detector(mmcv.imrescale(mmcv.imread(image.path), 3)).pred_instances
        ious.append(compute_iou(instances.bboxes[:1].numpy(), 3 * image.boxes).max())
    assert np.median(ious) > 0.6


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (3000, 15)])
def test_extreme_image_shapes_give_valid_boxes(trained, image_path, shape):
    detector = mmsan.load(trained.checkpoint, device="cpu")
    detector.model.roi_head.test_cfg.score_thr = 0  # Or there might be no box to check.
    result = detector(cv2.resize(read_image(image_path), shape[::-1]))
    boxes, scores = result.pred_instances.bboxes, result.pred_instances.scores
    assert result.ori_shape == shape and len(boxes) > 0
    assert (boxes >= 0).all() and (boxes[:, :2] <= boxes[:, 2:]).all()
    assert (boxes[:, 2:] <= torch.tensor(shape[::-1]) + 1e-2).all()
    assert (scores.diff() <= 0).all() and 0 <= scores[-1] <= scores[0] <= 1
    assert result.plot().shape == (*shape, 3)


def test_batching_preserves_results_and_order(detector, scenes, monkeypatch):
    images = [read_image(scenes / f"JPEGImages/test_000{index}.jpg") for index in range(6)]
    images[4] = images[4][:100]
    unbatched, sizes = detector(images), []
    monkeypatch.setattr(detector, "batch_size", 3)
    with detector.model.backbone.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0]))):
        batched = detector(images)
    assert sizes == [3, 1, 1, 1]
    for pair in zip(unbatched, batched, strict=True):
        torch.testing.assert_close(*(x.pred_instances.bboxes[:5] for x in pair), atol=0.01, rtol=0)


def test_image_size_sets_long_side(trained):
    detector = mmsan.load(trained.checkpoint, "cpu", image_size=96)
    for shape, expected in {(50, 50): (96, 96), (400, 100): (96, 24)}.items():
        assert detector(np.zeros(shape, np.uint8)).img_shape == expected


def test_rescale_leaves_original_detector_unchanged(detector, image_path):
    assert detector(image_path).img_shape == (144, 192)
    assert detector.rescale(0.5)(image_path).img_shape == (72, 96)
    assert detector(image_path).img_shape == (144, 192)


def test_load_uses_stored_tile_by_default(trained, tmp_path):
    path = write_modified_checkpoint(trained.checkpoint, tmp_path / "tiled.pth", tile=160)
    assert [mmsan.load(path, tile=tile).tile for tile in (None, 64, 0)] == [160, 64, None]


def test_load_builds_custom_classes_from_config(
    detector, trained, image_path, tmp_path, monkeypatch
):
    (tmp_path / "invert_colors.py").write_text(CUSTOM_MODULE)
    (tmp_path / "config.py").write_text(CUSTOM_CONFIG)
    monkeypatch.syspath_prepend(tmp_path)
    custom = mmsan.load(trained.checkpoint, "cpu", config=tmp_path / "config.py")
    torch.testing.assert_close(
        custom(255 - read_image(image_path)).pred_instances.bboxes,
        detector(image_path).pred_instances.bboxes,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "cuda:99"),
        ({"tile": 16}, "tile must be >= 32"),
        ({"threshold": 2}, "from 0 to 1"),
        ({"image_size": 10**6}, "image_size must be"),
        ({"windows": (200, 100)}, "--windows cannot be used"),
    ],
)
def test_load_rejects_invalid_options(trained, options, message):
    with pytest.raises(UserError, match=message):
        mmsan.load(trained.checkpoint, **options)


def test_mmdet_apis_match_detector(detector, trained, image_path):
    expected = detector(image_path).pred_instances
    config = load_config(TINY).filename
    model = init_detector(config, str(trained.checkpoint), device="cpu")
    assert tuple(model.dataset_meta["classes"]) == detector.classes
    torch.testing.assert_close(
        inference_detector(model, str(image_path)).pred_instances.bboxes, expected.bboxes
    )
    inferencer = DetInferencer(config, str(trained.checkpoint), device="cpu", show_progress=False)
    results = inferencer(str(image_path), return_vis=True)
    torch.testing.assert_close(torch.tensor(results["predictions"][0]["bboxes"]), expected.bboxes)
    assert results["visualization"][0].shape == (144, 192, 3)
