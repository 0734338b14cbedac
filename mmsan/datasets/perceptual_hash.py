"""Finding near-identical thumbnails with a fixed number of comparisons for each."""

from collections.abc import Iterator, Sequence

import numpy as np

_MIN_THRESHOLD, _MAX_THRESHOLD = 0.8, 0.98  # The correlation at which two descriptors match.
_EDGE_SATURATION = 8  # Gray levels. Stronger edges count little more, so that none dominates.
_MIN_CONTRAST = 0.02  # A descriptor with a lower RMS value is that of a blank image.
_HASH_COUNT, _HASH_BITS, _NEIGHBOR_COUNT = 24, 32, 4
_BATCH_SIZE = 2048


def find_similar_pairs(thumbnails: np.ndarray, sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Find near-duplicates, however many images look alike, without comparing all pairs.

    Each image is compared with its neighbors in each of ``sequences``, and in the sorted order of
    each of several hashes. A hash is the signs of random projections of the descriptor, so similar
    images tend to share its leading bits.

    Args:
        thumbnails: (n, side, side) gray uint8, with an even side.
        sequences: Permutations of the indices in which a clip's frames would be consecutive.
            Neighbors in one of them match at the square of the usual threshold.

    Returns:
        (2, k) indices of matching images.
    """
    starts = range(0, len(thumbnails), _BATCH_SIZE)
    batches = [thumbnails[start : start + _BATCH_SIZE] for start in starts]
    descriptors = np.concatenate(list(map(_compute_descriptors, batches)))
    thresholds = np.concatenate(list(map(_compute_thresholds, batches)))
    pairs = [
        batch
        for order in sequences
        for batch in _match_neighbors(descriptors, thresholds**2, order)
    ]
    random = np.random.RandomState(0)  # NumPy guarantees that this stream never changes.
    for _ in range(_HASH_COUNT):
        projection = random.randn(descriptors.shape[1], _HASH_BITS).astype(np.float32)
        hashes = np.packbits(descriptors @ projection > 0, axis=1).view(">u4")[:, 0]
        order = sequences[0][np.argsort(hashes[sequences[0]], kind="stable")]
        pairs += _match_neighbors(descriptors, thresholds, order)
    return np.hstack(pairs)


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors of the differences between adjacent 2x2 cells, or zero for blank images.

    Differences ignore brightness. Subtracting their mean along each row and column removes what
    unrelated images share: horizons, frames and letterbox bars.
    """
    rows = thumbnails[:, ::2].astype(np.float32) + thumbnails[:, 1::2]
    cells = (rows[:, :, ::2] + rows[:, :, 1::2]) / 4
    parts = []
    for axis, other_axis in ((1, 2), (2, 1)):
        differences = np.diff(cells, axis=axis)
        differences /= np.abs(differences) + _EDGE_SATURATION
        differences -= differences.mean(axis=other_axis, keepdims=True)
        parts.append(differences.reshape(len(cells), -1))
    vectors = np.hstack(parts)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    has_contrast = norms >= _MIN_CONTRAST * np.sqrt(vectors.shape[1])
    return np.divide(vectors, norms, out=np.zeros_like(vectors), where=has_contrast)


def _compute_thresholds(thumbnails: np.ndarray) -> np.ndarray:
    """Smooth images correlate by chance, so a match must beat the image's own shifted copy."""
    original, shifted = map(
        _compute_descriptors, (thumbnails[:, :-2, :-2], thumbnails[:, 1:-1, 1:-1])
    )
    return np.einsum("ij,ij->i", original, shifted).clip(_MIN_THRESHOLD, _MAX_THRESHOLD)


def _match_neighbors(
    descriptors: np.ndarray, thresholds: np.ndarray, order: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield (2, k) indices of matching images that are close in ``order``."""
    for start in range(0, len(order), _BATCH_SIZE):
        indices = order[start : start + _BATCH_SIZE + _NEIGHBOR_COUNT].astype(np.int32)
        batch, limits = descriptors[indices], thresholds[indices]
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            correlations = np.einsum("ij,ij->i", batch[:-offset], batch[offset:])
            (matches,) = np.nonzero(correlations >= np.maximum(limits[:-offset], limits[offset:]))
            yield np.stack([indices[matches], indices[matches + offset]])
