import numpy as np
import pytest

from mmsan.deploy import quantization
from mmsan.deploy.calibration import TensorStatistics
from mmsan.deploy.int8_fitting import fit_linear
from mmsan.deploy.quantization import quantize_model
from mmsan.deploy.runtime import create_session

CHANNELS = 32


@pytest.fixture(autouse=True)
def quantize_small_layers(monkeypatch):
    monkeypatch.setattr(quantization, "MIN_LINEAR_WEIGHT_COUNT", 0)


def build_mlp(onnx, shape):
    """Two linear layers around a GELU. The first has small weights for its large channels."""
    is_matrix = shape.count(",") == 1
    second_layer = "Gemm <transB = 1> (z, second, bias)" if is_matrix else "MatMul (z, second)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        mlp (float[{shape}] x) => (float[{shape}] y) {{
            product = MatMul (x, first)
            hidden = Add (product, bias)
            erf = Erf (hidden)
            gate = Add (erf, one)
            z = Mul (hidden, gate)
            y = {second_layer}
        }}""")
    generator = np.random.default_rng(0)
    first, second = generator.normal(size=(2, CHANNELS, CHANNELS)) / CHANNELS**0.5
    first[:2] /= 100
    constants = dict(first=first, second=second, bias=generator.normal(size=CHANNELS), one=1)
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def generate_inputs(shape, count):
    """Two channels are outliers, as in a transformer."""
    arrays = np.random.default_rng(count).normal(size=(count, *shape, CHANNELS))
    arrays[..., :2] = arrays[..., :2] * 100 + 500
    return arrays.astype(np.float32)


def count_nodes(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


@pytest.mark.parametrize("shape", [(64,), (1, 64), (1, 8, 8)])
def test_linear_layers_stay_accurate_with_outlier_channels(onnx, runtime, shape):
    model = build_mlp(onnx, ", ".join(map(str, (*shape, CHANNELS))))
    quantized = quantize_model(model, generate_inputs(shape, 16), ())
    onnx.checker.check_model(quantized)
    assert [count_nodes(quantized, x) for x in ("Conv", "MatMul", "Gemm")] == [2, 0, 0]
    assert count_nodes(quantized, "Transpose") == 2  # None between the layers.
    (array,) = generate_inputs(shape, 1)
    expected, actual = (
        create_session(x.SerializeToString(), runtime).run(array)[0] for x in (model, quantized)
    )
    # With one step for all channels, the ordinary ones would round to 0 or 1 step.
    assert 0 < np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_layer_with_large_error_stays_in_float32(onnx, runtime, monkeypatch):
    monkeypatch.setattr(quantization, "_MAX_LINEAR_ERROR", 1e-4)
    model = build_mlp(onnx, f"1, 64, {CHANNELS}")
    assert quantize_model(model, generate_inputs((1, 64), 4), ()) == model


def test_joint_rounding_reduces_error_on_correlated_inputs():
    generator = np.random.default_rng(0)
    rows = np.float32(generator.normal(size=(256, 4)) @ generator.normal(size=(4, CHANNELS)))
    weight = np.float32(generator.normal(size=(CHANNELS, 16)))
    fit = fit_linear(weight, TensorStatistics(2, rows.min(axis=0), rows.max(axis=0), [rows]))
    smoothed = weight * fit.step[:, None] / fit.weight_scale
    joint_error, separate_error = (
        np.linalg.norm(rows / fit.step @ (integers - smoothed))
        for integers in (fit.weight, smoothed.round())
    )
    assert joint_error < 0.6 * separate_error


def test_float_layers_are_not_quantized(onnx, runtime):
    model = build_mlp(onnx, f"1, 64, {CHANNELS}")
    quantized = quantize_model(model, generate_inputs((1, 64), 4), ["second"])
    assert [node.input[1] for node in quantized.graph.node if node.op_type == "MatMul"] == [
        "second"
    ]
    assert "first" not in [tensor.name for tensor in quantized.graph.initializer]
