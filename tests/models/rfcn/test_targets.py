"""Batched assignment, sampling and box coding, with mmdet's per-image classes as the oracle."""

import numpy as np
import pytest
import torch
from helpers import build_model, create_batch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.dense_heads import RPNHead
from mmdet.models.task_modules import (
    ATSSAssigner,
    DeltaXYWHBBoxCoder,
    MaxIoUAssigner,
    OHEMSampler,
    RandomSampler,
)
from mmengine.structures import InstanceData

from mmsan import UserError
from mmsan.models import CrowdAwareAssigner
from mmsan.models.rfcn.assigner import assign_batch
from mmsan.models.rfcn.box_coder import BatchBoxCoder
from mmsan.models.rfcn.sampler import sample_batch, select_ohem_mask
from mmsan.models.rfcn.targets import pad_targets

CPU = torch.device("cpu")
IOU = dict(iou_calculator=dict(type="mmdet.BboxOverlaps2D"))
SEEDS = st.integers(0, 2**31)


def generate_boxes(random, count):
    """On a coarse grid, so that ties are common."""
    corners = random.integers(0, 8, (count, 2))
    return torch.tensor(
        np.hstack([corners, corners + random.integers(1, 6, (count, 2))]) * 8.0
    ).float()


@given(
    SEEDS,
    st.sampled_from([MaxIoUAssigner, CrowdAwareAssigner]),
    st.fixed_dictionaries(
        dict(
            neg_iou_thr=st.sampled_from([0.3, (0.1, 0.4)]),
            min_pos_iou=st.sampled_from([0.0, 1e-4, 0.3]),
            match_low_quality=st.booleans(),
            gt_max_assign_all=st.booleans(),
            ignore_iof_thr=st.sampled_from([-1, 0.4]),
            ignore_wrt_candidates=st.booleans(),
        )
    ),
)
def test_assign_batch_equals_mmdet_assigner(seed, assigner_class, settings):
    random, assigner = np.random.default_rng(seed), assigner_class(0.6, **settings, **IOU)
    _, samples = create_batch([generate_boxes(random, count).tolist() for count in (0, 3, 150)])
    for sample in samples:
        sample.ignored_instances = InstanceData(bboxes=generate_boxes(random, random.integers(3)))
    priors = torch.stack([generate_boxes(random, 60) for _ in samples])
    is_valid = torch.tensor(random.random((3, 60)) < 0.8)
    assigned = assign_batch(assigner, priors, is_valid, pad_targets(samples, CPU))
    assert (assigned[~is_valid] == -1).all()
    for index, sample in enumerate(samples):
        valid_priors = InstanceData(priors=priors[index, is_valid[index]])
        expected = assigner.assign(valid_priors, sample.gt_instances, sample.ignored_instances)
        assert assigned[index, is_valid[index]].tolist() == expected.gt_inds.tolist()


@pytest.mark.parametrize(("gt_count", "expected"), [(1, [1, -1, 0]), (0, [-1, -1, 0])])
def test_crowd_aware_assigner_ignores_only_background_in_crowds(gt_count, expected):
    priors = torch.tensor([[10.0, 10, 20, 20], [30, 30, 40, 40], [45, 0, 60, 10]])
    gt = InstanceData(bboxes=priors[:gt_count], labels=torch.zeros(gt_count, dtype=torch.long))
    crowd = InstanceData(bboxes=torch.tensor([[0.0, 0, 50, 50]]))
    result = CrowdAwareAssigner(0.5, 0.5, **IOU).assign(InstanceData(priors=priors), gt, crowd)
    assert result.gt_inds.tolist() == expected


@given(SEEDS, st.integers(1, 60), st.sampled_from([0.25, 0.5, 1]), st.sampled_from([-1, 0, 2]))
def test_sample_batch_fills_random_sampler_quotas(seed, count, fraction, negative_bound):
    assigned = torch.tensor(np.random.default_rng(seed).integers(-1, 3, (3, 40)))
    assigned[0].clamp_(max=0)
    is_sampled = sample_batch(RandomSampler(count, fraction, negative_bound), assigned)
    for row, mask in zip(assigned, is_sampled, strict=True):
        positives = min(int(count * fraction), (row > 0).sum())
        quota = count - positives
        if negative_bound >= 0:
            quota = min(quota, negative_bound * max(positives, 1))
        expected = [0, min(quota, (row == 0).sum()), positives]
        assert [(row[mask].clamp(max=1) == value).sum() for value in (-1, 0, 1)] == expected


def test_sample_batch_draws_uniformly():
    torch.manual_seed(0)
    frequencies = sample_batch(RandomSampler(2, 0.5), torch.zeros(4000, 8)).float().mean(dim=0)
    assert frequencies.tolist() == pytest.approx([0.25] * 8, abs=0.03)


def test_select_ohem_mask_ranks_within_each_image():
    losses = torch.tensor([[1.0, 9, 8, 7], [0.1, 0.3, 0.2, 5], [3, 2, 1, 0]])
    is_sampled = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0], [0, 0, 0, 1]]).bool()
    expected = [[0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]
    assert select_ohem_mask(losses, is_sampled, 2).tolist() == expected


@given(SEEDS, st.booleans(), st.booleans())
def test_batch_box_coder_equals_mmdet_coder(seed, clip_border, add_ctr_clamp):
    random = np.random.default_rng(seed)
    oracle = DeltaXYWHBBoxCoder((0.1, 0, 0.2, 0), (0.1, 0.1, 0.2, 0.3), clip_border, add_ctr_clamp)
    coder, priors, boxes = BatchBoxCoder(oracle), *(generate_boxes(random, 20) for _ in range(2))
    torch.testing.assert_close(coder.encode(priors, boxes), oracle.encode(priors, boxes))
    deltas = torch.tensor(random.normal(0, 12, (20, 4))).float()
    decoded = coder.decode(priors[None], deltas[None], torch.tensor([[90.0, 70]]))[0]
    expected = oracle.decode(priors, deltas, max_shape=(70, 90))
    torch.testing.assert_close(decoded, expected, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model.train_cfg.rpn": dict(allowed_border=4, pos_weight=3)},
        {"model.rpn_head.loss_cls.use_sigmoid": False},
        {
            "model.rpn_head": dict(
                reg_decoded_bbox=True, loss_bbox=dict(_delete_=True, type="GIoULoss")
            )
        },
    ],
)
def test_rpn_losses_and_proposals_equal_mmdet_rpn_head(options):
    """All anchors are sampled, so neither side is random. One image is smaller than the batch."""
    model = build_model(options=options | {"model.train_cfg.rpn.sampler.num": 10_000})
    images, samples = create_batch([[[8, 8, 60, 80], [70, 20, 90, 44]], [[4, 4, 40, 30]], []])
    samples[1].set_metainfo(dict(img_shape=(60, 75), pad_shape=(64, 80)))
    head, maps = model.rpn_head, model.extract_feat(images)
    head.rpn_cls.weight.data *= 30
    losses, proposals = head.loss_and_predict(maps, samples)
    expected_losses, expected_proposals = RPNHead.loss_and_predict(head, maps, samples)
    torch.testing.assert_close(losses, {key: x[0] for key, x in expected_losses.items()})
    for actual, expected in zip(proposals, expected_proposals, strict=True):
        torch.testing.assert_close(actual.bboxes, expected.bboxes)


def test_unsupported_assigner_and_sampler_are_named():
    with pytest.raises(UserError, match="ATSSAssigner"):
        assign_batch(ATSSAssigner(9, **IOU), None, None, None)
    with pytest.raises(UserError, match=r"OHEMSampler.*train_cfg\.rcnn\.ohem"):
        sample_batch(object.__new__(OHEMSampler), None)
