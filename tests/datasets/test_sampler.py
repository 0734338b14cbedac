from itertools import islice
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from mmsan.datasets.sampler import SeekableSampler


class FakeDataset(list):
    def get_data_info(self, index):
        return dict(width=2, height=3 if self[index] else 1)


def sample_batches(is_portrait, count, batch_size, iteration=0, rank=0, world_size=1):
    sampler = SeekableSampler(FakeDataset(is_portrait), seed=3)
    sampler.seek(iteration, batch_size)
    stream = iter(sampler)
    with mock.patch("mmsan.datasets.sampler.get_dist_info", return_value=(rank, world_size)):
        return [list(islice(stream, batch_size)) for _ in range(count)]


ORIENTATIONS = st.lists(st.booleans(), min_size=1, max_size=30)


@given(ORIENTATIONS, st.integers(1, 5), st.integers(0, 60))
def test_seek_equals_replay(is_portrait, batch_size, iteration):
    assert (
        sample_batches(is_portrait, 20, batch_size, iteration)
        == sample_batches(is_portrait, iteration + 20, batch_size)[iteration:]
    )


@given(ORIENTATIONS, st.integers(1, 5))
def test_epoch_covers_dataset_with_at_most_one_mixed_batch(is_portrait, batch_size):
    epoch = sample_batches(is_portrait, -(-len(is_portrait) // batch_size), batch_size)
    assert {index for batch in epoch for index in batch} == set(range(len(is_portrait)))
    assert sum(len({is_portrait[index] for index in batch}) > 1 for batch in epoch) <= 1


@given(ORIENTATIONS, st.integers(1, 3))
def test_batches_are_independent_of_world_size(is_portrait, batch_size):
    ranks = [
        sample_batches(is_portrait, 20, batch_size, rank=rank, world_size=2) for rank in (0, 1)
    ]
    merged = [sorted(first + second) for first, second in zip(*ranks, strict=True)]
    assert merged == [sorted(batch) for batch in sample_batches(is_portrait, 20, 2 * batch_size)]


def test_epochs_are_shuffled_differently():
    first, second = sample_batches([False] * 20, 2, 20)
    assert first != second
