"""Measuring a graph's intermediate tensors on sample inputs."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmsan.deploy.runtime import create_session, get_default_runtime

_ROWS_PER_INPUT, _MAX_SAMPLED_INPUTS = 128, 32


@dataclass
class TensorStatistics:
    """Of a tensor with C channels: their (C,) minima and maxima, and samples of (n, C) rows."""

    axis_count: int
    low: Any = np.inf
    high: Any = -np.inf
    samples: list[np.ndarray] = field(default_factory=list)

    def update(self, rows: np.ndarray, generator: np.random.Generator) -> None:
        """Include (n, C) rows."""
        self.low = np.minimum(self.low, rows.min(axis=0))
        self.high = np.maximum(self.high, rows.max(axis=0))
        if len(self.samples) < _MAX_SAMPLED_INPUTS:
            self.samples.append(rows[generator.integers(len(rows), size=_ROWS_PER_INPUT)])


def measure_tensors(
    model: Any, channel_axes: Mapping[str, int], inputs: Iterable[np.ndarray]
) -> dict[str, TensorStatistics]:
    """Run ``model`` on ``inputs``, on whichever runtime is installed.

    Args:
        model: An ONNX ``ModelProto`` with one input. It is not modified.
        channel_axes: The names of the tensors to measure, each with its channel axis.
        inputs: Values of the model's input.

    Returns:
        The statistics of each tensor that was not empty for every input.
    """
    probe = copy.deepcopy(model)
    del probe.graph.output[:]
    for name in channel_axes:
        probe.graph.output.add(name=name)
    session = create_session(probe.SerializeToString(), get_default_runtime())
    statistics: dict[str, TensorStatistics] = {}
    generator = np.random.default_rng(0)
    for array in inputs:
        tensors = session.run(np.ascontiguousarray(array))
        for (name, axis), tensor in zip(channel_axes.items(), tensors, strict=True):
            if tensor.size:
                rows = np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis])
                statistics.setdefault(name, TensorStatistics(tensor.ndim)).update(rows, generator)
    return statistics
