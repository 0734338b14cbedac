import copy
import math

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES, SAN, build_architecture, predict_noise_image
from helpers import TINY, build_model, create_batch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.mask import BitmapMasks

from mmsan import UserError
from mmsan.apis import load_config
from mmsan.checkpoint.state_dicts import load_weights_strictly
from mmsan.models.rfcn.targets import Proposals, pad_targets
from mmsan.models.san.branches import ScaleBranches, assign_branches
from mmsan.models.san.loss import (
    compute_scale_aware_loss,
    crop_patches,
    pool_bins,
    sample_fixed_rois,
)
from mmsan.models.san.partitions import derive_sizes

BATCH = [[[8, 8, 30, 30], [20, 10, 70, 60]], [[4, 4, 120, 92]]]


def build_san_model(**settings):
    return build_model(TINY, {f"model.roi_head.{key}": value for key, value in settings.items()})


@pytest.mark.parametrize(
    ("width", "height", "branch"),
    [
        (0, 0, 0),
        (160, 160, 0),
        (100, 256, 0),
        (160, 160.001, 1),
        (288, 287.999, 1),
        (288, 288, 2),
        (144, 576, 2),
        (5000, 5000, 2),
    ],
)
def test_assign_branches_at_paper_bounds(width, height, branch):
    assert (
        assign_branches(torch.tensor([[16, 32, 16 + width, 32 + height]]), (160, 288)).item()
        == branch
    )


@given(st.integers(1, 600), st.integers(1, 600), st.sets(st.integers(1, 500), max_size=4))
def test_assign_branches_returns_enclosing_range(width, height, bounds):
    edges = [0, *sorted(bounds), math.inf]
    index = assign_branches(torch.tensor([[0, 0, width, height]]), edges[1:-1]).item()
    assert edges[index] <= math.sqrt(width * height) <= edges[index + 1]


def test_roi_is_pooled_from_its_image_and_branch():
    head = build_san_model().roi_head  # Bounds 36 and 72.
    for conv in head.branches:
        torch.nn.init.normal_(conv.weight, std=0.1)
    features = torch.rand(2, 64, 8, 8)
    cases = [(1, 36, 0), (0, 36.01, 1), (1, 71.99, 1), (1, 72, 2), (0, 72, 2)]
    rois = torch.tensor([[image, 8, 8, 8 + side, 8 + side] for image, side, _ in cases])
    results = head._bbox_forward((features,), rois)
    for index, (_, _, branch) in enumerate(cases):
        summed = features + head.branches[branch](features).relu()
        scores, deltas = head.bbox_head(summed, rois[index, None])
        torch.testing.assert_close(results["cls_score"][index], scores[0])
        torch.testing.assert_close(results["bbox_pred"][index], deltas[0])


def test_one_branch_equals_three_branches_with_same_weights():
    control, san = (build_san_model(partitions=sizes).roi_head for sizes in ((), (36, 72)))
    (control_conv,) = control.branches
    torch.nn.init.normal_(control_conv.weight, std=0.1)
    for conv in san.branches:
        conv.load_state_dict(control_conv.state_dict())
    maps = (torch.rand(1, 64, 8, 8),)
    rois = torch.tensor([[0.0, 8, 8, 8 + side, 8 + side] for side in (10, 50, 100)])
    torch.testing.assert_close(control._bbox_forward(maps, rois), san._bbox_forward(maps, rois))


@pytest.mark.parametrize(("side", "branch"), [(36, 0), (36.01, 1), (71.99, 1), (72, 2)])
def test_loss_san_trains_only_assigned_branch(side, branch):
    head = build_san_model().roi_head
    rois = Proposals(torch.tensor([[[0.0, 0, side, side]]]), torch.ones(1, 1, dtype=torch.bool))
    maps = [torch.full((1, 64, 8, 8), 3.0)]
    losses = head.compute_san_losses(maps, rois, None, lambda *_: [torch.zeros(1, 64, 3, 3)])
    loss = losses["loss_san"] / head.loss_weight
    assert loss.item() == pytest.approx(64 * 2.5)
    loss.backward()
    assert [bool(conv.weight.grad.any()) for conv in head.branches] == [
        i == branch for i in range(3)
    ]


def test_branch_init_is_identity_or_gaussian():
    features = torch.rand(1, 64, 2, 2)
    torch.testing.assert_close(
        build_san_model().roi_head.branches(features)[0], features.expand(3, -1, -1, -1)
    )
    weight = build_san_model(branch_init="gaussian").roi_head.branches[0].weight
    assert weight.std().item() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("pooling", ["avg", "max"])
def test_loss_san_gradient_reaches_only_branches(pooling):
    model = build_san_model(pooling=pooling, patches_per_image=100)
    model(*create_batch(BATCH), mode="loss")["loss_san"].backward()
    reached = {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    assert reached == {
        f"roi_head.branches.{i}.{kind}" for i in range(3) for kind in ("weight", "bias")
    }


def test_detection_loss_trains_branches_backbone_and_neck():
    model = build_san_model(loss_weight=0)
    model(*create_batch(BATCH), mode="loss")["loss_cls"].backward()
    for layer in (model.backbone.conv1, model.neck.conv, *model.roi_head.branches):
        assert layer.weight.grad.any()


def test_encode_patches_keeps_running_statistics():
    with_loss, without = build_san_model(), build_san_model(loss_weight=0)
    for model in (with_loss, without):
        model(*create_batch(BATCH), mode="loss")
    torch.testing.assert_close(with_loss.state_dict(), without.state_dict())
    assert with_loss.backbone.bn1.training


def test_config_sets_patch_shape_and_loss_weight():
    model = build_san_model(reference_size=32, patches_per_image=3, loss_weight=1.0)
    heavier = copy.deepcopy(model)
    heavier.roi_head.loss_weight = 2.5
    seen = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(tuple(inputs[0].shape)))
    losses = []
    for network in (model, heavier):
        torch.manual_seed(0)
        losses.append(network(*create_batch(BATCH), mode="loss")["loss_san"].item())
    assert seen == [(2, 3, 96, 128), (6, 3, 32, 32)]
    assert losses[1] == pytest.approx(2.5 * losses[0])


def test_default_loss_weight_averages_channels():
    losses = []
    for weight in (None, 1):
        model = build_san_model(loss_weight=weight)
        torch.manual_seed(0)
        losses.append(model(*create_batch(BATCH), mode="loss")["loss_san"].item())
    assert 0 < losses[0] == pytest.approx(losses[1] / 64)


def test_crop_patches_copies_or_averages_pixels():
    images = torch.randn(2, 3, 40, 50)
    patches = crop_patches(images, torch.tensor([[1.0, 10, 4, 26, 20], [0, 0, 0, 32, 32]]), 16)
    torch.testing.assert_close(patches[0], images[1, :, 4:20, 10:26])
    torch.testing.assert_close(
        patches[1], torch.nn.functional.avg_pool2d(images[0, :, :32, :32], 2)
    )


def test_pool_bins_applies_method():
    features = torch.zeros(1, 1, 14, 14)
    features[..., ::2, ::2] = 4  # One cell in each 2x2 bin.
    roi = torch.tensor([[0.0, 0, 0, 224, 224]])
    assert [pool_bins(features, roi, 16, method).mean() for method in ("avg", "max")] == [1, 4]


@pytest.mark.parametrize(("first", "expected"), [(False, 0), (True, 0.5)])
def test_branch_first_orders_branch_and_mean(first, expected):
    head = build_san_model(branch_first=first).roi_head
    bins = torch.tensor([1.0, -1]).expand(1, 64, 1, 2)
    assert head.apply_branches(bins, torch.tensor([[0.0, 0, 0, 9, 9]])).unique() == expected


def test_fixed_rois_depend_only_on_ground_truth():
    box = torch.tensor([20.0, 20, 60, 50])
    _, samples = create_batch(
        [[box.tolist()], [box.tolist()], [(box + 1).tolist()], [], [[0, 0, 9, 9]] * 3]
    )
    state = torch.get_rng_state()
    (first, same, moved, *_), is_valid = sample_fixed_rois(
        pad_targets(samples, box.device), 400, 0.1
    )
    assert first.equal(same)
    assert not first.allclose(moved - 1, atol=0.1)
    assert is_valid.all(dim=1).tolist() == [True, True, True, False, True]
    shifts = (first[:, 0] + first[:, 2]) / 2 - 40
    assert (shifts.mean().item(), shifts.std().item()) == pytest.approx((0, 4), abs=0.6)
    assert torch.get_rng_state().equal(state)


def test_seed_gives_same_initialization_as_baseline():
    from_scratch = {"model.roi_head": dict(_delete_=True, type="RFCNRoIHead")}
    from_scratch["model.roi_head"]["bbox_head"] = load_config(TINY).model.roi_head.bbox_head
    baseline, with_san = (
        build_model(TINY, from_scratch).state_dict(),
        build_san_model().state_dict(),
    )
    torch.testing.assert_close({key: with_san[key] for key in baseline}, baseline)


def test_equation_2_sums_channels_and_averages_rois():
    predicted, is_valid = torch.tensor([[0.5, -3], [0, 0], [9, 9]]), torch.tensor([1, 1, 0]).bool()
    loss = compute_scale_aware_loss(predicted, torch.zeros(3, 2), is_valid)
    assert loss.item() == (0.125 + 2.5) / 2


def test_loss_san_decreases_when_branches_are_trained():
    model = build_san_model(patches_per_image=8, loss_weight=1.0).eval()
    model.neck.conv.weight.data *= 30  # Features of a trained network's magnitude.
    optimizer = torch.optim.Adam(model.roi_head.branches.parameters(), lr=3e-3)
    losses = []
    for _ in range(40):
        loss = model(*create_batch(BATCH), mode="loss")["loss_san"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-5:]) < 0.5 * sum(losses[:5])


@pytest.mark.parametrize(
    "setting",
    [
        dict(partitions=(288, 160)),
        dict(partitions=(0, 160)),
        dict(partitions="automatic"),
        dict(reference_size=0),
        dict(branch_init="xavier"),
        dict(pooling="median"),
        dict(patches_per_image=0),
        dict(loss_weight=-1),
    ],
)
def test_invalid_setting_is_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        build_san_model(**setting)


def test_loss_san_requires_san_detector():
    with pytest.raises(UserError, match="SANDetector"):
        build_model(TINY, {"model.type": "RFCN"})(*create_batch(BATCH), mode="loss")


def test_merge_pooled_routes_by_size_and_keeps_sign():
    branches = ScaleBranches(4, (36, 72), 48, "gaussian", relu=False)
    features, sides = torch.randn(4, 4, 2, 2), [80, 10, 50, 10]
    merged = branches.merge_pooled(features, torch.tensor([[0.0, 0, 0, s, s] for s in sides]))
    for row, branch in enumerate([2, 0, 1, 0]):
        torch.testing.assert_close(merged[row], features[row] + branches[branch](features[row]))


@pytest.mark.parametrize(("size", "level"), [(64, 0), (128, 1), (224, 2), (448, 3)])
def test_fpn_target_uses_level_of_reference_size(size, level):
    head = build_architecture("fpn", SAN).roi_head
    maps = [
        torch.full((2, 256, size // stride, size // stride), float(i))
        for i, stride in enumerate(head.strides)
    ]
    torch.testing.assert_close(
        head.average_patch_features(maps, size), torch.full((2, 256), float(level))
    )


@pytest.mark.parametrize("init", ["identity", "gaussian"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adding_san_to_trained_detector_keeps_predictions(architecture, init):
    plain = build_architecture(architecture)
    added, reloaded = (
        build_architecture(architecture, SAN | {"model.roi_head.branch_init": init}) for _ in "ab"
    )
    for parameter in plain.roi_head.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    load_weights_strictly(added, plain.state_dict(), "plain", "")
    load_weights_strictly(reloaded, added.state_dict(), "added", "")
    expected, *others = (predict_noise_image(model) for model in (plain, added, reloaded))
    for actual in others:
        torch.testing.assert_close(actual, expected)


def test_derive_sizes_splits_between_clusters():
    random = np.random.default_rng(0)
    sizes = np.concatenate(
        [random.uniform(0.9, 1.1, n) * s for n, s in ((9, 20), (90, 80), (9, 320))]
    )
    (low, high), reference = derive_sizes(sizes)
    assert (low, high, reference) == (pytest.approx(40, abs=2), pytest.approx(160, abs=8), 80)


@given(st.lists(st.floats(0.01, 5000), min_size=1, max_size=30))
def test_derive_sizes_gives_increasing_bounds_within_data_range(sizes):
    (low, high), reference_size = derive_sizes(np.array(sizes))
    assert max(min(sizes) / 1.5 - 1, 0) < low < high < 1.5 * max(sizes) + 2
    assert reference_size % 16 == 0
    assert reference_size == pytest.approx(max(np.median(sizes), 32), abs=8)


def test_partial_state_dict_leaves_trained_branches_unchanged():
    model = build_san_model(branch_init="gaussian")
    expected = copy.deepcopy(model.state_dict())
    backbone_only = {key: x for key, x in expected.items() if key.startswith("backbone.")}
    missing = model.load_state_dict(backbone_only, strict=False).missing_keys
    assert "roi_head.branches.0.weight" in missing
    torch.testing.assert_close(model.state_dict(), expected)


def test_unresolved_auto_sizes_are_rejected():
    model = build_san_model(partitions="auto")
    with pytest.raises(UserError, match="analyze scales"):
        model(*create_batch(BATCH), mode="loss")
    with pytest.raises(UserError, match=r"missing \(roi_head.branches.sizes"):
        load_weights_strictly(model, build_san_model().state_dict(), "other.pth", "")


def test_mask_rcnn_trains_with_san():
    layer = dict(type="RoIAlign", output_size=4)
    extractor = dict(
        type="SingleRoIExtractor", roi_layer=layer, out_channels=256, featmap_strides=[4]
    )
    options = SAN | {
        "model.roi_head.mask_head": dict(type="FCNMaskHead", num_convs=1, num_classes=3)
    }
    with pytest.raises(UserError, match="mask_roi_extractor"):
        build_architecture("fpn", options)
    options["model.roi_head.mask_roi_extractor"] = extractor
    options |= {"model.train_cfg.rcnn.mask_size": 8, "model.roi_head.reference_size": 32}
    images, samples = create_batch([[[8, 8, 60, 80]]])
    samples[0].gt_instances.masks = BitmapMasks(np.ones((1, 96, 128), np.uint8), 96, 128)
    losses = build_architecture("fpn", options)(images, samples, mode="loss")
    assert min(losses["loss_mask"], losses["loss_san"]) > 0
