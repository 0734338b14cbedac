"""Training again on recent samples, whose frozen features cost far more than the later layers."""

import torch
from torch import Tensor


class ReplayBuffer:
    """A ring buffer of samples. It is not checkpointed, so a resumed run starts with it empty.

    Args:
        capacity: The number of samples.
        ratio: The number of earlier samples that are replayed for each new one.
    """

    def __init__(self, capacity: int, ratio: int) -> None:
        self.capacity, self.ratio = capacity, ratio
        self._buffers: list[Tensor] = []
        self._stored_count = 0

    def extend_batch(self, *fields: Tensor) -> list[Tensor]:
        """Store a batch of (B, ...) ``fields``, and append random stored samples to it."""
        count, device = len(fields[0]), fields[0].device
        if not self._buffers:
            # Half precision for the features, which are the first field.
            dtypes = (torch.float16, *(field.dtype for field in fields[1:]))
            self._buffers = [
                field.new_empty((self.capacity, *field.shape[1:]), dtype=dtype)
                for field, dtype in zip(fields, dtypes, strict=True)
            ]
        positions = (self._stored_count + torch.arange(count, device=device)) % self.capacity
        self._stored_count += count
        available_count = min(self._stored_count, self.capacity)
        indices = torch.randint(available_count, (self.ratio * count,), device=device)
        extended = []
        for buffer, field in zip(self._buffers, fields, strict=True):
            buffer.index_copy_(0, positions, field.to(buffer.dtype))
            extended.append(torch.cat([field, buffer.index_select(0, indices).to(field.dtype)]))
        return extended
