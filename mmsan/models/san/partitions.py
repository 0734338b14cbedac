"""Choosing SAN's ranges and reference size from the sizes of a training set's objects."""

from typing import NamedTuple

import numpy as np

_BIN_COUNT = 128  # Candidate bounds, evenly spaced in log size.
_CELL_SIZE = 16


class SANSizes(NamedTuple):
    partitions: tuple[int, int]
    reference_size: int


PAPER_SIZES = SANSizes((160, 288), 224)


def derive_sizes(sizes: np.ndarray) -> SANSizes:
    """Three ranges within which log size varies least, and the median in whole cells.

    A branch is one linear map, so it does best on objects of like size. Ranges with equal counts
    would instead cut through the commonest size, as in a set that is mostly one class.

    Args:
        sizes: (n,) sqrt(w * h) in the resized image's pixels, with n above 0.
    """
    median = float(np.median(sizes))
    reference = _CELL_SIZE * max(round(median / _CELL_SIZE), 2)
    log_sizes = np.log(sizes.clip(*np.percentile(sizes, [1, 99])))  # Outliers get no range.
    low, high = median / 2**0.5, median * 2**0.5  # For objects that are all of similar size.
    if np.ptp(log_sizes) > np.log(2):
        counts, edges = np.histogram(log_sizes, _BIN_COUNT)
        sums = np.histogram(log_sizes, edges, weights=log_sizes - log_sizes.mean())[0]
        counts, sums = (np.append(0, values.cumsum()) for values in (counts, sums))
        first, second = np.triu_indices(_BIN_COUNT - 1, 1) + np.array(1)
        # Otsu's rule: the least variance within the ranges is the most between them.
        between = sum(
            (sums[end] - sums[start]) ** 2 / (counts[end] - counts[start]).clip(min=1)
            for start, end in ((0, first), (first, second), (second, _BIN_COUNT))
        )
        best = np.flatnonzero(np.isclose(between, np.max(between), rtol=1e-9))
        # Across a gap in the sizes many bounds tie. Take the middle ones.
        low, high = (float(np.exp(edges[bound[best]].mean())) for bound in (first, second))
    lower = max(round(low), 1)
    return SANSizes((lower, max(round(high), lower + 1)), reference)
