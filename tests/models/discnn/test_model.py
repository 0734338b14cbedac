import math

import numpy as np
import pytest
import torch
from helpers import DEVICES, DISCNN_RECOMMENDED, build_discnn, generate_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmsan import UserError
from mmsan.models.discnn import scoring
from mmsan.models.discnn.losses import FramingLoss, N2OLoss, refine_windows
from mmsan.models.discnn.network import normalize_pixels
from mmsan.models.discnn.replay import ReplayBuffer
from mmsan.models.discnn.screening import ScreeningScorer
from mmsan.models.discnn.windows import OverhangingWindows, SlidingWindows


@pytest.fixture(scope="module")
def model():
    """With batch norms of both signs, and scores that differ widely between windows."""
    model = build_discnn().eval()
    for block in model.backbone.blocks:
        block[1].weight.data.normal_(0, 2)
        block[1].bias.data.normal_()
        block[1].running_mean.normal_(0, 0.3)
        block[1].running_var.uniform_(0.2, 1)
    model.backbone.head[1].weight.data *= 10
    return model


@pytest.fixture(scope="module", autouse=True)
def disable_tf32():
    """TF32 convolutions are less precise than the tolerances here."""
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = previous


def crop_windows(image, boxes, side):
    """Crop the windows of one side from the whole resized image."""
    height, width = image.shape[:2]
    size = (round(width * 96 / side), round(height * 96 / side))
    resized = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))
    corners = np.round(boxes[:, :2].cpu().numpy() * size / (width, height)).astype(int)
    return np.stack([resized[y : y + 96, x : x + 96] for x, y in corners]).transpose(0, 3, 1, 2)


def test_network_matches_table_1(model):
    assert sum(parameter.numel() for parameter in model.parameters()) == 148_568
    assert model.backbone(torch.zeros(2, 3, 96, 96)).shape == (2, 16)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=25)
@given(st.integers(42, 150), st.integers(42, 150), st.floats(0.3, 1))
def test_score_windows_matches_score_patches(model, device, height, width, fraction):
    image, side = generate_noise(height, width), min(height, width) * fraction
    boxes, scores = model.to(device).score_windows(image, side, 0.99 * side)
    expected = model.score_patches(crop_windows(image, boxes, side))
    model.cpu()
    assert expected.min() > 0.1
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


def test_scores_are_exact_across_tile_borders(model):
    image = generate_noise(
        200, 1210
    )  # At side 96 nothing is resized, so all tiles have exact pixels.
    assert len(list(SlidingWindows(96, 95)(Image.fromarray(image)))) > 1
    boxes, scores = model.score_windows(image, 96, 95)
    assert len(boxes.unique(dim=0)) == len(boxes) == 5 * 36
    expected = model.score_patches(crop_windows(image, boxes, 96))
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
    assert scores.std() > 0.05


@pytest.mark.parametrize("window_type", [SlidingWindows, OverhangingWindows])
def test_shared_scorer_matches_separate_scorer(model, window_type):
    for tile, _ in window_type(min_size=45, shrink=0.7)(Image.fromarray(generate_noise(70, 131))):
        with torch.no_grad():
            expected = scoring.SeparateScorer()(model.backbone)(tile)
        shared = scoring.SharedScorer()(model.backbone)(tile)
        torch.testing.assert_close(shared, expected, atol=1e-3, rtol=0)


def test_shared_network_scores_every_window_of_each_tile(model):
    tiles = torch.from_numpy(generate_noise(2 * 128, 160)).view(2, 128, 160, 3)
    patches = tiles.unfold(1, 96, 32).unfold(2, 96, 32).flatten(0, 2)
    with torch.no_grad():
        actual = scoring.SharedNetwork(model.backbone, is_exported=True)(tiles.permute(0, 3, 1, 2))
        torch.testing.assert_close(actual, model.backbone(patches), atol=1e-3, rtol=0)


@pytest.mark.parametrize("quantile", [0, 0.95])
def test_screening_scorer_is_exact_from_min_score(model, quantile):
    tile, _ = next(OverhangingWindows(65, 64)(Image.fromarray(generate_noise(130, 170))))
    estimates = ScreeningScorer(math.inf)(model.backbone)(tile)
    min_score = estimates.norm(dim=1).quantile(quantile)
    is_refined = estimates.norm(dim=1, keepdim=True) >= min_score
    expected = scoring.SharedScorer()(model.backbone)(tile).where(is_refined, estimates)
    actual = ScreeningScorer(min_score)(model.backbone)(tile)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert not actual.allclose(estimates, atol=1e-2)


def test_screening_estimates_match_convolutional_pass(model):
    tile, _ = next(OverhangingWindows(96, 95)(Image.fromarray(generate_noise(224, 256))))
    with torch.no_grad():
        pixels = normalize_pixels(torch.from_numpy(tile.pixels)).permute(2, 0, 1)
        cells = model.backbone.blocks(pixels[None])[0].unfold(1, 6, 2).unfold(2, 6, 2)
        expected = model.backbone.head(cells.permute(1, 2, 0, 3, 4).flatten(0, 1)).view(7, 8, 16)
    actual = ScreeningScorer(math.inf)(model.backbone)(tile).view(7, 8, 16)
    # The other windows see the gray area, which the estimate does not compute.
    torch.testing.assert_close(actual[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-3, rtol=0)


def test_score_windows_is_exact_with_screening_scorer():
    image, models = generate_noise(60, 90), (build_discnn(DISCNN_RECOMMENDED), build_discnn())
    torch.testing.assert_close(*(model.eval().score_windows(image, 60, 55) for model in models))


def test_replay_buffer_appends_only_recent_samples():
    buffer = ReplayBuffer(capacity=6, ratio=20)
    for start in range(0, 12, 4):
        labels = torch.arange(start, start + 4)
        features, extended = buffer.extend_batch(labels[:, None] * 0.5, labels)
        assert extended[:4].equal(labels)
        assert features[:, 0].equal(extended * 0.5)
        assert set(extended[4:].tolist()) <= set(range(max(start - 2, 0), start + 4))
    assert extended.min() < 8


def test_sliding_windows_follow_algorithm_1(model):
    assert list(SlidingWindows(220, 180).iterate_sides((500, 375))) == pytest.approx(
        [220, 209, 198.55, 188.6225]
    )
    assert list(SlidingWindows(400, 340).iterate_sides((500, 375))) == [375, 356.25]
    boxes, _ = model.score_windows(generate_noise(48, 90), min_size=47)
    assert boxes.tolist() == [[x, 0, x + 48, 48] for x in (0, 16, 32, 42)]
    assert model.score_windows(generate_noise(40, 90))[0].shape == (0, 4)


@given(st.integers(20, 200), st.integers(20, 200), st.floats(0.45, 1))
def test_windows_are_square_and_cover_image_at_stride(height, width, fraction):
    side = min(height, width) * fraction
    tiles = SlidingWindows().iterate_tiles(Image.new("RGB", (width, height)), side)
    boxes = np.concatenate([boxes for _, boxes in tiles])
    np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], side, rtol=0.01)
    np.testing.assert_allclose([*boxes.min(0)[:2], *boxes.max(0)[2:]], [0, 0, width, height])
    assert all((np.diff(np.unique(boxes[:, axis])) < side / 2.97).all() for axis in (0, 1))
    assert len(np.unique(boxes, axis=0)) == len(boxes)


def test_tile_size_is_bounded_for_large_image():
    tile, boxes = next(SlidingWindows(41, 40)(Image.new("RGB", (6000, 4000))))
    assert max(tile.pixels.shape) < 1200
    assert len(boxes) == len(tile.rows) * len(tile.columns)


@pytest.mark.parametrize("sizes", [(40, 60), (60, 0), (math.nan, 40), (60, math.nan)])
def test_score_windows_rejects_invalid_sizes(model, sizes):
    with pytest.raises(UserError, match="220 180"):
        model.score_windows(generate_noise(50, 50), *sizes)


def test_n2o_loss_matches_manual_values():
    outputs = torch.zeros(2, 16)
    outputs[0, 0], outputs[1, 2:4] = math.log(15), torch.tensor([3.0, 4])
    is_positive = torch.tensor([True, False])
    losses = N2OLoss(origin_weight=0.1)(outputs, is_positive, None)
    assert losses["loss_cls"].item() == pytest.approx(math.log(2) / 2)
    assert losses["loss_origin"].item() == pytest.approx(0.1 * 25 / 2)
    loss_cls = N2OLoss(classify_negatives=True)(outputs, is_positive, None)["loss_cls"]
    assert loss_cls.item() == pytest.approx(math.log(2 * (14 + math.exp(3) + math.exp(4))) / 2)


def test_refine_windows_inverts_framing_loss_targets():
    outputs = torch.ones(2, 16, requires_grad=True)
    boxes, is_positive = (
        torch.tensor([[10.0, 40, 90, 70], [0, 0, 0, 0]]),
        torch.tensor([True, False]),
    )
    optimizer = torch.optim.Adam([outputs], 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        sum(FramingLoss()(outputs, is_positive, boxes).values()).backward()
        optimizer.step()
    assert outputs[0].norm() > 8 > 1 > outputs[1].norm()
    window = torch.tensor([[100.0, 200, 292, 392]])
    refined = refine_windows(window, outputs[:1].detach())
    torch.testing.assert_close(refined, torch.tensor([[120.0, 280, 280, 340]]), atol=1.5, rtol=0)


def test_mine_hard_negatives_selects_top_scores(model):
    scenes = torch.from_numpy(generate_noise(2 * 160, 160)).view(2, 160, 160, 3)
    all_patches = scenes.unfold(1, 96, 32).unfold(2, 96, 32).flatten(0, 2)
    mined = model.mine_hard_negatives(scenes).permute(0, 3, 1, 2)
    expected = model.score_patches(all_patches).topk(4).values
    torch.testing.assert_close(model.score_patches(mined), expected, atol=1e-3, rtol=0)
