"""Steps 5 and 8: from scored windows to detections.

Boxes are (W, 4) x1, y1, x2, y2 and scores are (W,). A clustering stage returns (W,) cluster labels
that count from 0. A box stage returns a box and a score for each cluster. SciPy is imported on
first use, because that takes longer than importing mmdet.
"""

import numpy as np
from mmdet.registry import TASK_UTILS
from torch import Tensor

from mmsan.structures.boxes import compute_centers, compute_iou
from mmsan.utils.errors import UserError


@TASK_UTILS.register_module()
class LengthThreshold:
    """Selects the windows whose score is above ``factor`` times the model's threshold."""

    def __init__(self, factor: float = 1.0) -> None:
        self.factor = factor

    def __call__(self, scores: Tensor, threshold: Tensor) -> Tensor:
        return scores > self.factor * threshold


@TASK_UTILS.register_module()
class LinkedCentres:
    """Single-linkage clustering of window centers, up to ``reach`` median window sides apart."""

    _CELLS_PER_LINK = 4

    def __init__(self, reach: float = 0.5) -> None:
        if not reach > 0:
            raise UserError(f"reach must be > 0, got {reach}.")
        self.reach = reach

    def __call__(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        from scipy.sparse import coo_matrix, csgraph
        from scipy.spatial import KDTree

        # On a grid, a center has at most 48 neighbors, however dense the windows are.
        cell_side = self.reach * np.median(boxes[:, 2] - boxes[:, 0]) / self._CELLS_PER_LINK
        grid_centers = (compute_centers(boxes) / cell_side).round()
        cells, cell_indices = np.unique(grid_centers, axis=0, return_inverse=True)
        pairs = KDTree(cells).query_pairs(self._CELLS_PER_LINK, output_type="ndarray")
        links = coo_matrix((np.ones(len(pairs), dtype=bool), pairs.T), shape=(len(cells),) * 2)
        return csgraph.connected_components(links, directed=False)[1][cell_indices.ravel()]


@TASK_UTILS.register_module()
class GreedyOverlap:
    """As in NMS, the top-scoring unassigned box starts a cluster of the boxes that it overlaps.

    Args:
        iou: The minimum IoU with that box.
        inside: A box also joins if at least this fraction of its area is inside that box.
            A value above 1 turns that off.
    """

    def __init__(self, iou: float = 0.3, inside: float = 0.8) -> None:
        self.iou, self.inside = iou, inside

    def __call__(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        from scipy.spatial import KDTree

        centers, long_sides = compute_centers(boxes), (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        tree = KDTree(centers)
        labels, cluster_count = np.full(len(boxes), -1), 0
        for top in np.argsort(-scores, kind="stable"):
            if labels[top] < 0:
                neighbors = np.array(tree.query_ball_point(centers[top], long_sides[top], p=np.inf))
                neighbors = neighbors[labels[neighbors] < 0]
                ious, inside_fractions = compute_iou(
                    boxes[neighbors], boxes[[top, top]], crowd=np.array([False, True])
                ).T
                members = neighbors[(ious >= self.iou) | (inside_fractions >= self.inside)]
                labels[members] = labels[top] = cluster_count
                cluster_count += 1
        return labels


def _find_top_windows(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the index of each cluster's top-scoring window."""
    order = np.argsort(-scores, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]]


@TASK_UTILS.register_module()
class EnclosingBox:
    """The box around all of a cluster's windows, with their top score."""

    def __call__(
        self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        top_indices = _find_top_windows(scores, labels)
        enclosing_boxes = boxes[top_indices]
        np.minimum.at(enclosing_boxes[:, :2], labels, boxes[:, :2])
        np.maximum.at(enclosing_boxes[:, 2:], labels, boxes[:, 2:])
        return enclosing_boxes, scores[top_indices]


@TASK_UTILS.register_module()
class VotedBox:
    """Box voting: the weighted mean of a cluster's boxes, with their top score.

    Args:
        iou: The minimum IoU of a voting box with the cluster's top-scoring box.
        sharpness: A box's weight is proportional to ``exp(sharpness * score)``.
    """

    def __init__(self, iou: float = 0.4, sharpness: float = 0.5) -> None:
        self.iou, self.sharpness = iou, sharpness

    def __call__(
        self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        top_indices = _find_top_windows(scores, labels)
        clusters = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
        voted_boxes = np.zeros((len(top_indices), 4))
        for label, (top, members) in enumerate(zip(top_indices, clusters, strict=True)):
            ious = compute_iou(boxes[members], boxes[[top]])[:, 0]
            voters = members[(ious >= self.iou) | (members == top)]
            weights = np.exp(self.sharpness * (scores[voters] - scores[top])).astype(np.float64)
            voted_boxes[label] = weights @ boxes[voters] / weights.sum()
        return voted_boxes, scores[top_indices]
