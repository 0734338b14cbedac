"""VOC07 mAP on resampled images, and confidence intervals for the difference of two configs.

Shapes: I images, B bootstrap resamples, S seeds.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from mmsan.evaluation.voc import Matches, concatenate_matches, iterate_classes


def sample_counts(item_count: int, resample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (item_count, B): how often each resample contains each item."""
    probabilities = np.full(item_count, 1 / item_count)
    return rng.multinomial(item_count, probabilities, resample_count).T.astype(np.float64)


def compute_resampled_maps(images: Sequence[Matches], counts: np.ndarray) -> np.ndarray:
    """Compute the VOC07 mAP of every resample.

    Args:
        images: The matches of each image.
        counts: (I, B) how often each resample contains each image.

    Returns:
        (B,) the mean AP over the classes that have ground truth in each resample.
    """
    matches = concatenate_matches(images)
    image_indices = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    gt_image_indices = np.repeat(np.arange(len(images)), [len(image.gt_labels) for image in images])
    ap_sums, class_counts = np.zeros((2, counts.shape[1]))
    for label, indices, _ in iterate_classes(matches):
        gt_counts = counts[gt_image_indices[matches.gt_labels == label]].sum(axis=0)
        ap_sums += _compute_resampled_aps(
            matches.is_true_positive[indices], image_indices[indices], gt_counts, counts
        )
        class_counts += gt_counts > 0
    return ap_sums / class_counts.clip(min=1)


def _compute_resampled_aps(
    is_true_positive: np.ndarray,
    image_indices: np.ndarray,
    gt_counts: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Precision peaks at true positives, so the detections up to each one form a single group."""
    groups = is_true_positive.cumsum() - is_true_positive
    shape = (is_true_positive.sum() + 1, len(counts))
    group_sizes = csr_array((np.ones(len(groups)), (groups, image_indices)), shape)
    detection_counts = (group_sizes @ counts)[:-1].cumsum(axis=0)
    true_counts = counts[image_indices[is_true_positive]].cumsum(axis=0)
    precision = true_counts / detection_counts.clip(min=1)
    peaks = [
        precision.max(axis=0, where=10 * true_counts >= level * gt_counts, initial=0)
        for level in range(11)
    ]
    return np.mean(peaks, axis=0)


def compute_paired_interval(differences: np.ndarray, rng: np.random.Generator) -> list[float]:
    """Return the 95% interval of the mean of (S, B) differences, with the seeds resampled too."""
    seed_count, resample_count = differences.shape
    weights = sample_counts(seed_count, resample_count, rng) / seed_count
    return np.percentile((weights * differences).sum(axis=0), [2.5, 97.5]).tolist()
