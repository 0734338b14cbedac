"""COCO's greedy assignment of detections to ground truth, for a whole dataset at once.

Shapes: D detections, G ground truth boxes, P candidate pairs, T IoU thresholds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Candidates(NamedTuple):
    """(P,) arrays: the pairs of a detection and a ground truth box that may be matched."""

    detection_indices: np.ndarray
    gt_indices: np.ndarray
    ious: np.ndarray


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return for each of the (n,) ``groups`` the number of earlier elements that are equal."""
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(sorted_groups, sorted_groups)
    return ranks


def schedule_candidates(candidates: Candidates, gt_crowd: np.ndarray) -> list[Candidates]:
    """Split the pairs into batches in which no two detections compete for a ground truth box.

    Greedy matching is sequential only within a connected component of the pairs. Batch k holds the
    k-th detection of every component, so the number of batches is independent of the image count.

    Args:
        candidates: Within an image and class, a lower detection index must mean a higher priority.
        gt_crowd: (G,) true for boxes that any number of detections may match.

    Returns:
        The batches in matching order, each sorted by detection, IoU and ground truth index.
    """
    # Imported here, because loading a model imports this module and needs no SciPy.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    detection_indices, gt_indices, ious = candidates
    if not len(ious):
        return []
    unique_detections, nodes = np.unique(detection_indices, return_inverse=True)
    detection_count = len(unique_detections)
    is_exclusive = ~gt_crowd[gt_indices]
    edges = nodes[is_exclusive], detection_count + gt_indices[is_exclusive]
    node_count = detection_count + len(gt_crowd)
    graph = coo_array((np.ones(is_exclusive.sum()), edges), (node_count, node_count))
    components = connected_components(graph, directed=False)[1][:detection_count]
    batch_indices = rank_within_groups(components)[nodes]
    order = np.lexsort((gt_indices, ious, detection_indices, batch_indices))
    return [
        Candidates(detection_indices[rows], gt_indices[rows], ious[rows])
        for rows in np.split(order, np.bincount(batch_indices).cumsum()[:-1])
    ]


def match_greedily(
    batches: Sequence[Candidates],
    detection_count: int,
    gt_ignore: np.ndarray,
    gt_crowd: np.ndarray,
    iou_thresholds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Match each detection to the available ground truth box with the highest IoU.

    As in pycocotools, an ignored box is matched only if no other reaches the threshold, and of
    two boxes with equal IoU the later one is matched.

    Args:
        batches: The result of ``schedule_candidates``.
        detection_count: D.
        gt_ignore: (G,) true for boxes whose matches are not true positives.
        gt_crowd: (G,) true for boxes that stay available after a match.
        iou_thresholds: (T,) the minimum IoU of a match.

    Returns:
        Two (T, D) masks: the matched detections, and the true positives among them.
    """
    is_matched, is_true_positive = np.zeros((2, len(iou_thresholds), detection_count), dtype=bool)
    is_available = np.ones((len(iou_thresholds), len(gt_ignore)), dtype=bool)
    for detection_indices, gt_indices, ious in batches:
        pair_count = len(ious)
        priorities = np.arange(pair_count) + pair_count * ~gt_ignore[gt_indices]
        is_valid = is_available[:, gt_indices] & (ious >= iou_thresholds[:, None])
        starts = np.flatnonzero(np.diff(detection_indices, prepend=-1))
        best = np.maximum.reduceat(np.where(is_valid, priorities, -1), starts, axis=1)
        threshold_indices, columns = np.nonzero(best >= 0)
        pairs = best[threshold_indices, columns] % pair_count
        matched, matched_gt = detection_indices[pairs], gt_indices[pairs]
        is_matched[threshold_indices, matched] = True
        is_true_positive[threshold_indices, matched] = ~gt_ignore[matched_gt]
        is_available[threshold_indices, matched_gt] = gt_crowd[matched_gt]
    return is_matched, is_true_positive
