"""Operators for a module that is being exported. Their outputs have fixed shapes.

NMS and RoIAlign become ONNX's operators under either exporter, and compute nothing in PyTorch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FUNCTION_DOMAIN = "mmsan"
MAX_TOP_K = 3840  # TensorRT's limit.
LOWEST_SCORE = -1e30  # Below every logit, and finite for any runtime.

# 1 for each (K, 1, N) score that survives. A runtime may skip a node that has an empty input, so
# the selected rows always get one more, which points at an extra column.
NMS_FUNCTION = """
MarkNmsSurvivors (boxes, scores, max_count, iou_threshold, score_threshold) => (marks) {
    zero = Constant <value_ints = [0]> ()
    last_axis = Constant <value_ints = [2]> ()
    extra_column = Constant <value_ints = [0, 0, 1]> ()
    row_mask = Constant <value = int64[1, 3] {0, 0, 1}> ()
    selected = NonMaxSuppression (boxes, scores, max_count, iou_threshold, score_threshold)
    shape = Shape (scores)
    column_count = Shape <start = 2> (scores)
    extra_row = Mul (shape, row_mask)
    rows = Concat <axis = 0> (selected, extra_row)
    row_count = Shape <end = 1> (rows)
    padded_shape = Add (shape, extra_column)
    zeros = ConstantOfShape <value = float[1] {0}> (padded_shape)
    ones = ConstantOfShape <value = float[1] {1}> (row_count)
    padded_marks = ScatterND (zeros, rows, ones)
    marks = Slice (padded_marks, zero, column_count, last_axis)
}"""


class _TracedNode(torch.autograd.Function):
    """``torch.onnx.ops.symbolic`` for the TorchScript exporter."""

    @staticmethod
    def forward(context: Any, node: tuple, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(node[2])

    @staticmethod
    def symbolic(graph: Any, node: tuple, *inputs: Any) -> Any:
        name, attributes, shape = node
        suffixes = {int: "i", float: "f", str: "s"}
        typed = {f"{key}_{suffixes[type(value)]}": value for key, value in attributes.items()}
        return graph.op(name, *inputs, **typed).setType(inputs[0].type().with_sizes(shape))


def _emit_node(name: str, inputs: Sequence[Tensor], shape: Sequence[int], **attrs: Any) -> Tensor:
    """Add the ONNX node ``name``, whose one output is float32 of ``shape``."""
    shape = tuple(map(int, shape))
    if torch.jit.is_tracing():
        return _TracedNode.apply((name, attrs, shape), *inputs)
    return torch.onnx.ops.symbolic(name, inputs, attrs, dtype=torch.float32, shape=shape)


def select_top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``topk`` of (N,) scores with N >= ``count``, as nodes of at most ``MAX_TOP_K`` each."""
    values, indices = scores.topk(min(count, MAX_TOP_K))
    if count <= MAX_TOP_K:
        return values, indices
    remaining = scores.scatter(0, indices, torch.full_like(values, 2 * LOWEST_SCORE))
    next_values, next_indices = select_top(remaining, count - MAX_TOP_K)
    return torch.cat([values, next_values]), torch.cat([indices, next_indices])


def select_nms_survivors(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """Apply NMS within each of K groups, and select the best ``count`` of all the survivors.

    Args:
        boxes: (K, N, 4).
        scores: (K, N), from 0 to 1. Only those above ``score_threshold`` take part.
        count: If it is not positive, or is more than K*N, it is K*N.

    Returns:
        Scores in decreasing order, where -1 marks padding, and their indices into K*N.
    """
    total = math.prod(map(int, scores.shape))
    count = min(count, total) if count > 0 else total
    scores = scores[:, None]
    limits = [torch.tensor([x]) for x in (count, float(iou_threshold), float(score_threshold))]
    marks = _emit_node(
        f"{FUNCTION_DOMAIN}::MarkNmsSurvivors", [boxes, scores, *limits], scores.shape
    )
    return select_top(torch.where(marks > 0, scores, -1.0).flatten(), count)


def align_rois(features: Tensor, boxes: Tensor, layer: Any) -> Tensor:
    """Apply mmcv's average ``RoIAlign`` layer to (1, C, H, W) features and (R, 4) boxes."""
    height, width = layer.output_size
    return _emit_node(
        "::RoiAlign" if not torch.jit.is_tracing() else "RoiAlign",
        [features, boxes, torch.zeros(int(boxes.shape[0]), dtype=torch.long)],
        (boxes.shape[0], features.shape[1], height, width),
        coordinate_transformation_mode="half_pixel" if layer.aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=layer.sampling_ratio,
        spatial_scale=float(layer.spatial_scale),
    )
