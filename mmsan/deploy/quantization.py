"""Static int8 quantization of a graph's convs and linear layers, as QDQ nodes."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mmsan.deploy.calibration import TensorStatistics, measure_tensors
from mmsan.deploy.int8_fitting import compute_input_scale, fit_linear, quantize_weight
from mmsan.deploy.libraries import import_optional

_CHANNEL_AXES = {"Conv": 1, "MatMul": -1, "Gemm": -1}
_ELEMENTWISE_OPERATORS = ("Add", "Div", "Erf", "Mul", "Relu", "Sigmoid", "Tanh")
MIN_LINEAR_WEIGHT_COUNT = 2**17  # Quantizing a smaller linear layer saves little time.
_MAX_LINEAR_ERROR = 0.04  # A linear layer with a larger `LinearFit.error` stays in float32.


def quantize_model(model: Any, inputs: Iterable[np.ndarray], float_layers: Sequence[str]) -> Any:
    """Give the layers that have a constant weight 8-bit inputs and 7-bit weights.

    Args:
        model: An ONNX ``ModelProto``. It is not modified.
        inputs: Values of the model's input, on which the layers' inputs are measured.
        float_layers: A layer is skipped if its name or its weight's name contains one of these.

    Returns:
        The quantized model.
    """
    result = copy.deepcopy(model)
    rewriter = _Rewriter(result.graph)
    layers = {
        node.output[0]: node
        for node in model.graph.node
        if rewriter.can_quantize(node)
        and not any(part in name for part in float_layers for name in (node.name, *node.input[1:]))
    }
    axes = {node.input[0]: _CHANNEL_AXES[node.op_type] for node in layers.values()}
    statistics = measure_tensors(model, axes, inputs)
    del result.graph.node[:]
    for node in model.graph.node:
        if node.output[0] not in layers or node.input[0] not in statistics:
            rewriter.append_float(node)
        elif node.op_type == "Conv":
            rewriter.append_conv(node, statistics[node.input[0]])
        else:
            rewriter.append_linear(node, statistics[node.input[0]])
    rewriter.remove_unused()
    return result


class _Rewriter:
    """Appends the quantized form of layers to a graph."""

    def __init__(self, graph: Any) -> None:
        self.onnx, self.graph = import_optional("onnx"), graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.quantized_inputs: dict[str, str] = {}
        # For a tensor with its channels last: its (B, C, H, W) form, and the axes that this adds.
        self.channels_first: dict[str, str] = {}
        self.extra_axes: dict[str, np.ndarray] = {}
        self.name_count = 0

    def can_quantize(self, node: Any) -> bool:
        if node.op_type not in _CHANNEL_AXES or node.input[0] in self.constants:
            return False
        if not all(name in self.constants for name in node.input[1:]):
            return False
        attributes = self._get_attributes(node)
        is_plain = not attributes.get("transA") and (
            attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        )
        shape = self.constants[node.input[1]].dims
        is_large_matrix = len(shape) == 2 and math.prod(shape) >= MIN_LINEAR_WEIGHT_COUNT
        return node.op_type == "Conv" or (is_plain and is_large_matrix)

    def append_conv(self, node: Any, statistics: TensorStatistics) -> None:
        source = node.input[0]
        if source not in self.quantized_inputs:
            scale, zero_point = compute_input_scale(statistics)
            self.quantized_inputs[source] = self._append_rounding(source, scale, zero_point)
        weight = self._append_weight(*quantize_weight(self._read(node.input[1])))
        self.graph.node.append(node)
        self.graph.node[-1].input[:2] = [self.quantized_inputs[source], weight]

    def append_linear(self, node: Any, statistics: TensorStatistics) -> None:
        """As a 1x1 conv: without VNNI, OpenVINO's int8 MatMul is no faster than float32."""
        weight = self._read(node.input[1])
        fit = fit_linear(
            weight.T if self._get_attributes(node).get("transB") else weight, statistics
        )
        if fit.error > _MAX_LINEAR_ERROR or not 2 <= statistics.axis_count <= 4:
            self.graph.node.append(node)
            return
        extra_axes = np.arange(4 - statistics.axis_count)
        if node.input[0] in self.channels_first:
            maps = self.channels_first[node.input[0]]
        else:
            cells = self._append_reshape("Unsqueeze", node.input[0], extra_axes)
            maps = self._append("Transpose", cells, perm=[0, 3, 1, 2])
        scaled = self._append("Mul", maps, (1 / fit.step)[:, None, None])
        shifted = self._append("Add", scaled, (-fit.low / fit.step)[:, None, None])
        levels = self._append_rounding(shifted, np.float32(1), np.uint8(0))
        kernel = self._append_weight(fit.weight.T[:, :, None, None], fit.weight_scale)
        maps = self._append("Conv", levels, kernel, fit.bias + sum(map(self._read, node.input[2:])))
        self._append_channels_last(maps, node.output[0], extra_axes)

    def append_float(self, node: Any) -> None:
        """An elementwise node after a 1x1 conv runs in that conv's layout, so that the two fuse."""
        variables = [name for name in node.input if name not in self.constants]
        if (
            node.op_type not in _ELEMENTWISE_OPERATORS
            or not variables
            or not all(name in self.channels_first for name in variables)
            or any(len(self.constants[x].dims) > 1 for x in node.input if x in self.constants)
        ):
            self.graph.node.append(node)
            return
        inputs = [
            self.channels_first[name] if name in variables else self._read(name).reshape(-1, 1, 1)
            for name in node.input
        ]
        extra_axes = min((self.extra_axes[name] for name in variables), key=len)
        self._append_channels_last(self._append(node.op_type, *inputs), node.output[0], extra_axes)

    def remove_unused(self) -> None:
        used = {output.name for output in self.graph.output}
        for index in reversed(range(len(self.graph.node))):
            if used.isdisjoint(self.graph.node[index].output):
                del self.graph.node[index]
            else:
                used.update(self.graph.node[index].input)
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in used:
                del self.graph.initializer[index]

    def _append_channels_last(self, maps: str, output: str, extra_axes: np.ndarray) -> None:
        self.channels_first[output], self.extra_axes[output] = maps, extra_axes
        cells = self._append("Transpose", maps, perm=[0, 2, 3, 1])
        self._append_reshape("Squeeze", cells, extra_axes)
        self.graph.node[-1].output[0] = output

    def _append_reshape(self, op_type: str, source: str, axes: np.ndarray) -> str:
        return self._append(op_type, source, axes.astype(np.int64)) if len(axes) else source

    def _append_rounding(self, source: str, scale: np.float32, zero_point: np.uint8) -> str:
        integers = self._append("QuantizeLinear", source, scale, zero_point)
        return self._append("DequantizeLinear", integers, scale, zero_point)

    def _append_weight(self, integers: np.ndarray, scale: np.ndarray) -> str:
        zero_point = np.zeros(len(scale), np.int8)
        return self._append("DequantizeLinear", integers, scale, zero_point, axis=0)

    def _append(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node whose inputs are names or arrays, and return its output's name."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        output = self._create_name()
        self.graph.node.append(self.onnx.helper.make_node(op_type, names, [output], **attributes))
        return output

    def _add_constant(self, array: Any) -> str:
        name = self._create_name()
        self.graph.initializer.append(self.onnx.numpy_helper.from_array(np.asarray(array), name))
        return name

    def _create_name(self) -> str:
        self.name_count += 1
        return f"int8_{self.name_count}"

    def _read(self, name: str) -> np.ndarray:
        return self.onnx.numpy_helper.to_array(self.constants[name])

    def _get_attributes(self, node: Any) -> dict[str, Any]:
        return {x.name: self.onnx.helper.get_attribute_value(x) for x in node.attribute}
