"""The order of training images, as a function of the iteration."""

import itertools
from collections.abc import Iterator

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import BaseDataset
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler


@DATA_SAMPLERS.register_module()
class SeekableSampler(Sampler[int]):
    """An infinite shuffled stream that can start at any iteration without replaying earlier ones.

    Portrait and landscape images go into separate batches where possible, which reduces padding. An
    iteration's images depend on the total batch size, not on how it is divided among processes.

    Args:
        dataset: Its data infos must have a ``width`` and a ``height``.
        seed: Determines the order of every epoch.
    """

    def __init__(self, dataset: BaseDataset, seed: int) -> None:
        infos = map(dataset.get_data_info, range(len(dataset)))
        self.is_portrait = np.array([info["height"] > info["width"] for info in infos])
        self.seed = seed
        self.seek(0, batch_size=1)

    def seek(self, iteration: int, batch_size: int) -> None:
        """Start the stream at ``iteration``, with ``batch_size`` images for each process."""
        self.iteration, self.batch_size = iteration, batch_size

    def __len__(self) -> int:
        return len(self.is_portrait)

    def __iter__(self) -> Iterator[int]:
        rank, world_size = get_dist_info()
        total_batch_size = self.batch_size * world_size
        batch_count = -(-len(self) // total_batch_size)
        first_epoch, first_batch = divmod(self.iteration, batch_count)
        for epoch in itertools.count(first_epoch):
            rng = np.random.default_rng([self.seed, epoch])
            # Repeats a few images if the last batch would be incomplete.
            order = np.resize(rng.permutation(len(self)), batch_count * total_batch_size)
            order = order[np.argsort(self.is_portrait[order], kind="stable")]
            batches = rng.permutation(order.reshape(batch_count, total_batch_size))
            yield from batches[first_batch:, rank::world_size].ravel().tolist()
            first_batch = 0
