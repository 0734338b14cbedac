"""The one slow reference that every pooling kernel is held to."""

import itertools
import math

import torch


def sample_bilinear(plane, y, x):
    height, width = plane.shape
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0.0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    rows, columns = {math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)}
    return sum((1 - abs(y - i)) * (1 - abs(x - j)) * plane[i, j] for i in rows for j in columns)


def compute_reference_pool(maps, rois, k, scale, samples, offsets=None, gamma=0.1):
    maps = maps.double().numpy()
    out = torch.zeros(len(rois), maps.shape[1] // k**2, k, k, dtype=torch.float64)
    for r, c, row, column in itertools.product(*map(range, out.shape)):
        image, x1, y1, x2, y2 = rois[r].tolist()
        dx, dy = (
            (0, 0) if offsets is None else offsets[r, c % offsets.shape[1], :, row, column].tolist()
        )
        for i, j in itertools.product(range(samples), repeat=2):
            y = y1 + (y2 - y1) * (row + (i + 0.5) / samples) / k + gamma * dy * abs(y2 - y1)
            x = x1 + (x2 - x1) * (column + (j + 0.5) / samples) / k + gamma * dx * abs(x2 - x1)
            y, x = y * scale - 0.5, x * scale - 0.5
            plane = maps[int(image), (c * k + row) * k + column]
            out[r, c, row, column] += sample_bilinear(plane, y, x) / samples**2
    return out


def generate_case(seed, k, height=6, width=7, classes=2, count=4, scale=0.25):
    """RoIs reach well past every border, and their corners are in any order."""
    random = torch.Generator().manual_seed(seed)
    maps = torch.randn(2, classes * k * k, height, width, generator=random, dtype=torch.float64)
    spread = torch.rand(count, 4, generator=random, dtype=torch.float64)
    corners = (spread * (torch.tensor([width, height] * 2) + 6) - 3) / scale
    return maps, torch.cat([torch.randint(2, (count, 1), generator=random), corners], dim=1)
