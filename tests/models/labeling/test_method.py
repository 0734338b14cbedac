import itertools

import numpy as np
import pytest
import torch
from helpers import DEVICES, generate_noise

from mmsan.models import TimmBackbone
from mmsan.models.labeling import features, generator
from mmsan.models.labeling.instances import find_instances, find_normalized_cut

OBJECT_CHANNELS = {"boat": 0, "person": 1}


def create_scene(random, names):
    """12x16 patches. A boat always comes with water, which attracts no attention."""
    vectors, attention, boxes = random.normal(0, 0.1, (12, 16, 8)), np.full((12, 16), 0.1), []
    vectors[..., 3] += 1
    if "boat" in names:
        vectors[9:, :, 2] += 1
    for name in names:
        x, y = 8 * OBJECT_CHANNELS[name] + random.integers(1, 3), random.integers(1, 4)
        vectors[y : y + 4, x : x + 5, OBJECT_CHANNELS[name]] += 2
        attention[y : y + 4, x : x + 5] = 1
        boxes.append([10 * x, 20 * y, 10 * (x + 5), 20 * (y + 4)])
    attention = torch.tensor(attention / attention.sum()).float()
    return features.PatchFeatures(torch.tensor(vectors).half(), attention, (160, 240)), boxes


@pytest.mark.parametrize("max_fit_images", [12, 2000])
@pytest.mark.parametrize("tag_sets", [[["boat"], []], [["boat"], ["person"], ["boat", "person"]]])
def test_boxes_enclose_objects_without_context(monkeypatch, tag_sets, max_fit_images):
    random, tags = np.random.default_rng(0), tag_sets * 10
    scenes = [create_scene(random, names) for names in tags]
    monkeypatch.setattr(generator, "MAX_FIT_IMAGES", max_fit_images)
    monkeypatch.setattr(generator, "read_labeled_pixels", lambda index: index)
    monkeypatch.setattr(features, "extract_features", lambda _, index: scenes[index][0])
    results = generator.generate_boxes(range(len(tags)), tags, "cpu", torch.nn.Identity())
    for result, names, (_, expected) in zip(results, tags, scenes, strict=True):
        assert list(result.names) == names
        np.testing.assert_allclose(result.boxes, np.reshape(expected, (-1, 4)), atol=5)


@pytest.mark.parametrize(
    ("right_channel", "expected"), [(0, [[2, 1, 12, 5]]), (1, [[2, 1, 8, 5], [8, 1, 12, 5]])]
)
def test_touching_objects_are_split_at_a_feature_boundary(right_channel, expected):
    class_map, vectors = np.full((6, 14), 0.2, np.float32), np.zeros((6, 14, 2), np.float32)
    class_map[1:5, 2:12] = 1
    vectors[:, :8, 0] = vectors[:, 8:, right_channel] = 1
    boxes, scores = find_instances(class_map, vectors)
    assert boxes.tolist() == expected
    assert scores == pytest.approx([1, (4 / 6) ** 0.5][: len(expected)])


@pytest.mark.parametrize("seed", range(20))
def test_any_map_gives_nonempty_boxes_inside_the_grid(seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(1, 10, 2)
    class_map = random.random((height, width), np.float32) ** random.choice([0, 1, 8])
    vectors = random.normal(size=(height, width, 3))
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    boxes, scores = find_instances(class_map / class_map.max(), vectors)
    assert len(boxes) and (boxes[:, :2] < boxes[:, 2:]).all()
    assert (boxes >= 0).all() and (boxes[:, 2:] <= (width, height)).all()
    assert 0 < scores[-1] <= scores[0] <= 1


@pytest.mark.parametrize("seed", range(5))
def test_normalized_cut_matches_exhaustive_search_on_two_clusters(seed):
    random = np.random.default_rng(seed)
    clusters = random.permutation([0] * 3 + [1] * 5)
    affinity = random.uniform(0.5, 1, (8, 8)) * np.where(clusters[:, None] == clusters, 1, 0.05)
    affinity += affinity.T

    def compute_cost(nodes):
        side = np.isin(range(8), nodes)
        cut = affinity[side][:, ~side].sum()
        return cut / affinity[side].sum() + cut / affinity[~side].sum()

    subsets = (nodes for size in (2, 3, 4) for nodes in itertools.combinations(range(8), size))
    nodes, cost = find_normalized_cut(affinity, min_size=2)
    assert [cost, compute_cost(nodes)] == pytest.approx([min(map(compute_cost, subsets))] * 2)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_is_that_of_the_class_token(device):
    backbone = TimmBackbone("vit_tiny_patch16_224", None, [0], frozen_stages=1).to(device)
    layer, weights = backbone.model.blocks[-1].attn, []
    layer.fused_attn = False
    layer.attn_drop.register_forward_hook(lambda _, __, output: weights.append(output[0, :, 0, 1:]))
    result = features.extract_features(backbone, generate_noise(25, 100))
    assert result.features.shape == (7, 28, 192) and result.size == (100, 25)
    expected = (weights[0] / weights[0].sum(1, keepdim=True)).mean(0)
    torch.testing.assert_close(result.attention.flatten(), expected, atol=1e-6, rtol=1e-3)
