"""Choosing the integers and scales of one int8 layer. Shapes: C inputs, D outputs, n samples."""

from typing import NamedTuple

import numpy as np

from mmsan.deploy.calibration import TensorStatistics

MAX_INPUT = 255
# Weights have 7 bits: without VNNI, a CPU adds two 8-bit products in 16 bits, which would saturate.
_MAX_WEIGHT = 63
_SMOOTHING_STRENGTH = 0.85  # At 1, a channel's step depends on its range alone.
_DAMPING = 0.05  # Of the mean variance. It keeps the weight's rounding from overfitting.
_MIN_SCALE = 1e-12


class LinearFit(NamedTuple):
    """``x @ W`` is about ``clip(round((x - low) / step)) @ (weight * weight_scale) + bias``.

    Attributes:
        low, step: (C,).
        weight: (C, D) int8.
        weight_scale, bias: (D,).
        error: The RMS error on the samples, divided by the exact outputs' standard deviation.
    """

    low: np.ndarray
    step: np.ndarray
    weight: np.ndarray
    weight_scale: np.ndarray
    bias: np.ndarray
    error: float


def quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(D, ...) weight -> int8 values of that shape, and the (D,) scale of each output."""
    rows = weight.reshape(len(weight), -1)
    scale = np.maximum(np.abs(rows).max(axis=1) / _MAX_WEIGHT, _MIN_SCALE)
    return np.round(rows / scale[:, None]).astype(np.int8).reshape(weight.shape), scale


def compute_input_scale(statistics: TensorStatistics) -> tuple[np.float32, np.uint8]:
    """Return one scale and zero point for all channels. Zero is exact, as padding needs."""
    low, high = min(statistics.low.min(), 0), max(statistics.high.max(), 0)
    scale = max((high - low) / MAX_INPUT, _MIN_SCALE)
    return np.float32(scale), np.uint8(round(-low / scale))


def fit_linear(weight: np.ndarray, statistics: TensorStatistics) -> LinearFit:
    """Quantize the product with a (C, D) weight.

    A few channels of a transformer are far larger than the rest, so one step for all would erase
    the others. As in SmoothQuant (Xiao et al., 2023), each channel has a step, which the weight
    absorbs. Each also has an offset, which the bias absorbs.
    """
    samples = np.concatenate(statistics.samples)
    expected = samples @ weight
    spread = max(float(expected.var(axis=0).mean()) ** 0.5, _MIN_SCALE)
    ranges = statistics.high - statistics.low
    # A channel that was inactive in calibration may be active later.
    ranges = np.maximum(ranges, max(np.median(ranges), _MIN_SCALE))
    magnitudes = np.abs(weight).max(axis=1)
    magnitudes = np.maximum(magnitudes, max(np.median(magnitudes) / 8, _MIN_SCALE))
    step = ranges**_SMOOTHING_STRENGTH / magnitudes ** (1 - _SMOOTHING_STRENGTH)
    step *= (ranges / step).max() / MAX_INPUT
    low = (statistics.low + statistics.high - step * MAX_INPUT) / 2
    levels = np.round((samples - low) / step).clip(0, MAX_INPUT)
    smoothed = weight * step[:, None]
    transposed, scale = quantize_weight(smoothed.T)
    has_enough_samples = len(samples) > len(weight)
    integers = _round_jointly(smoothed / scale, levels) if has_enough_samples else transposed.T
    residuals = expected - levels @ (integers * scale)
    error = float(residuals.var(axis=0).mean()) ** 0.5 / spread
    return LinearFit(low, step, integers, scale, residuals.mean(axis=0), error)


def _round_jointly(weight: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Round a (C, D) weight as GPTQ does (Frantar et al., 2023), for (n, C) inputs.

    Rows are rounded in turn, and each row compensates for the earlier rows' errors as far as its
    input is correlated with theirs.
    """
    order = np.argsort(-inputs.var(axis=0))
    centered = (inputs - inputs.mean(axis=0))[:, order]
    covariance = (centered.T @ centered).astype(np.float64)
    covariance += np.eye(len(order)) * (_DAMPING * covariance.diagonal().mean() + _MIN_SCALE)
    # covariance = U @ U.T for an upper-triangular U. Row i of `gains` is its column i, normalized.
    gains = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1].T
    gains = np.ascontiguousarray(gains / gains.diagonal()[:, None], dtype=np.float32)
    integers, errors = np.empty(weight.shape, np.int8), np.empty_like(weight)
    for index, row in enumerate(order):
        target = weight[row] + gains[index, :index] @ errors[:index]
        integers[row] = target.round().clip(-_MAX_WEIGHT, _MAX_WEIGHT)
        errors[index] = weight[row] - integers[row]
    return integers
