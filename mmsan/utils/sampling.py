"""Reproducible subsets."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def sample_subset(items: Sequence[Item], count: int | None) -> list[Item]:
    """Return a seeded random subset of at most ``count`` items, in order. None keeps all."""
    # The legacy generator, because NumPy promises never to change its stream.
    indices = np.random.RandomState(0).permutation(len(items))[:count]
    return [items[index] for index in sorted(indices)]


def sample_groups(groups: Sequence[Sequence[int]], count: int) -> list[int]:
    """Return at most ``count`` distinct seeded random items, taken from each group in turn."""
    random = np.random.RandomState(0)
    rounds = itertools.zip_longest(*(random.permutation(group).tolist() for group in groups))
    items = dict.fromkeys(item for items in rounds for item in items if item is not None)
    return list(items)[:count]
