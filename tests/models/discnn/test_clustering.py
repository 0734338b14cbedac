import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fclusterdata
from torchvision.ops import nms

from mmsan.models.discnn.clustering import EnclosingBox, GreedyOverlap, LinkedCentres, VotedBox


def compute_same_cluster_mask(labels):
    return labels[:, None] == labels


@given(st.integers(0, 1000))
def test_linked_centers_matches_single_linkage_within_grid_error(seed):
    centers = np.random.default_rng(seed).uniform(0, 200, (60, 2))
    actual = compute_same_cluster_mask(
        LinkedCentres(reach=0.5)(np.hstack([centers - 20, centers + 20]), None)
    )
    tolerance = 20 / 4 * 2**0.5
    lower_bound, upper_bound = (
        compute_same_cluster_mask(fclusterdata(centers, distance, "distance", method="single"))
        for distance in (20 - tolerance, 20 + tolerance)
    )
    assert (lower_bound <= actual).all()
    assert (actual <= upper_bound).all()


@given(st.integers(0, 1000))
def test_greedy_overlap_cluster_leaders_match_nms(seed):
    rng = np.random.default_rng(seed)
    corners, scores = rng.uniform(0, 150, (80, 2)), rng.random(80)
    boxes = np.hstack([corners, corners + rng.uniform(10, 90, (80, 2))])
    labels = GreedyOverlap(iou=0.3, inside=2)(boxes, scores)
    nms_indices = nms(torch.from_numpy(boxes), torch.from_numpy(scores), 0.3).numpy()
    assert EnclosingBox()(boxes, scores, labels)[1].tolist() == scores[nms_indices].tolist()


def test_greedy_overlap_merges_contained_box():
    boxes = np.array([[0.0, 0, 100, 50], [70, 30, 90, 50], [200, 0, 220, 20]])
    assert GreedyOverlap()(boxes, np.array([3, 2, 1])).tolist() == [0, 0, 1]


@pytest.mark.parametrize("cluster", [LinkedCentres(), GreedyOverlap()])
def test_clustering_dense_windows_uses_no_pairwise_matrix(cluster):
    """A matrix of the 45 billion pairs would not fit in memory."""
    centers = np.random.default_rng(0).uniform(0, 5, (300_000, 2))
    centers[::2] += 1000
    labels = cluster(np.hstack([centers - 50, centers + 50]), np.ones(len(centers)))
    assert np.bincount(labels).tolist() == [150_000, 150_000]


def test_box_stages_match_manual_values():
    boxes = np.array([[0.0, 0, 10, 10], [50, 50, 60, 60], [1, 0, 11, 10], [9, 9, 20, 20]])
    scores, labels = np.array([2 + np.log(3), 9, 2, 1]), np.array([0, 1, 0, 0])
    enclosing, top_scores = EnclosingBox()(boxes, scores, labels)
    assert enclosing.tolist() == [[0, 0, 20, 20], [50, 50, 60, 60]]
    assert top_scores.tolist() == scores[:2].tolist()
    voted, _ = VotedBox(sharpness=1)(boxes, scores, labels)
    np.testing.assert_allclose(voted, [[0.25, 0, 10.25, 10], [50, 50, 60, 60]])
