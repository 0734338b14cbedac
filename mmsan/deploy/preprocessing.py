"""An image's resizing, normalization and padding, as an ONNX function.

ONNX's ``Resize`` rounds differently from OpenCV's 8-bit bilinear resize, on about a tenth of the
pixels. That can change which of two similar boxes NMS keeps. So this repeats OpenCV's fixed-point
arithmetic: weights of 11 bits, a horizontal pass, and a vertical pass that truncates each term.
"""

from collections.abc import Sequence
from typing import NamedTuple

# (1, 3, H, W) normalized and padded; and the (1, 2) width and height after and before resizing.
OUTPUT_NAMES = ("pixels", "resized_size", "original_size")

# Along one axis, for each output pixel: the source pixel on either side, and their weights.
_TAPS = """
ComputeTaps (source_size, target_size) => (first, second, first_weight, second_weight) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    float_zero = Constant <value_float = 0.0> ()
    float_one = Constant <value_float = 1.0> ()
    half = Constant <value_float = 0.5> ()
    unit = Constant <value_float = 2048.0> ()
    integer_indices = Range (zero, target_size, one)
    indices = Cast <to = 1> (integer_indices)
    source = Cast <to = 1> (source_size)
    target = Cast <to = 1> (target_size)
    centers = Add (indices, half)
    scaled_centers = Mul (centers, source)
    shift = Mul (target, half)
    numerators = Sub (scaled_centers, shift)
    positions = Div (numerators, target)
    before = Floor (positions)
    after = Add (before, float_one)
    fractions = Sub (positions, before)
    scaled_fractions = Mul (fractions, unit)
    second_weight = Round (scaled_fractions)
    first_weight = Sub (unit, second_weight)
    last = Sub (source, float_one)
    clipped_before = Max (before, float_zero)
    clipped_after = Min (after, last)
    first = Cast <to = 7> (clipped_before)
    second = Cast <to = 7> (clipped_after)
}"""

# (3, H, W) pixels -> (3, H, w), times 128.
_RESIZE_ROWS = """
ResizeRows (planes, source_width, target_width) => (resized) {
    sixteenth = Constant <value_float = 0.0625> ()
    left, right, left_weight, right_weight = mmsan.ComputeTaps (source_width, target_width)
    left_pixels = Gather <axis = 2> (planes, left)
    right_pixels = Gather <axis = 2> (planes, right)
    left_terms = Mul (left_pixels, left_weight)
    right_terms = Mul (right_pixels, right_weight)
    sums = Add (left_terms, right_terms)
    shifted = Mul (sums, sixteenth)
    resized = Floor (shifted)
}"""

# (3, H, w) from ResizeRows -> (3, h, w): one of the two terms of the vertical pass, times 4.
_WEIGH_ROWS = """
WeighRows (planes, indices, weights) => (terms) {
    axes = Constant <value_ints = [1]> ()
    shift = Constant <value_float = 0.0000152587890625> ()
    shifted_weights = Mul (weights, shift)
    factors = Unsqueeze (shifted_weights, axes)
    rows = Gather <axis = 1> (planes, indices)
    products = Mul (rows, factors)
    terms = Floor (products)
}"""

# (H, W, 3) -> (3, h, w).
_RESIZE = """
ResizeImage (image, size, target_size) => (resized) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    two = Constant <value_float = 2.0> ()
    quarter = Constant <value_float = 0.25> ()
    height = Gather (size, zero)
    width = Gather (size, one)
    target_height = Gather (target_size, zero)
    target_width = Gather (target_size, one)
    planes = Transpose <perm = [2, 0, 1]> (image)
    rows = mmsan.ResizeRows (planes, width, target_width)
    top, bottom, top_weight, bottom_weight = mmsan.ComputeTaps (height, target_height)
    top_terms = mmsan.WeighRows (rows, top, top_weight)
    bottom_terms = mmsan.WeighRows (rows, bottom, bottom_weight)
    sums = Add (top_terms, bottom_terms)
    biased = Add (sums, two)
    shifted = Mul (biased, quarter)
    resized = Floor (shifted)
}"""

# size * target / reference, rounded half up as in mmcv. Integers keep a tie exact.
_SCALE_SIZE = """
ScaleSize (size, target, reference) => (scaled) {
    two = Constant <value_int = 2> ()
    products = Mul (size, target)
    doubled = Mul (products, two)
    numerators = Add (doubled, reference)
    denominator = Mul (reference, two)
    scaled = Div (numerators, denominator)
}"""

_FIT_SIZE = """
    long_target = Constant <value_int = {long_side}> ()
    short_target = Constant <value_int = {short_side}> ()
    long_side = ReduceMax (size)
    short_side = ReduceMin (size)
    by_long_side = mmsan.ScaleSize (size, long_target, long_side)
    by_short_side = mmsan.ScaleSize (size, short_target, short_side)
    fitted_size = Min (by_long_side, by_short_side)
    one = Constant <value_int = 1> ()
    target_size = Max (fitted_size, one)"""
_FIXED_SIZE = "target_size = Constant <value_ints = [{height}, {width}]> ()"

_PREPROCESS = """
Preprocess (image) => (pixels, resized_size, original_size) {{
    channel_order = Constant <value = int64[1, 3] {{{channel_order}}}> ()
    mean = Constant <value = float[3, 1, 1] {{{mean}}}> ()
    std = Constant <value = float[3, 1, 1] {{{std}}}> ()
    pad_value = Constant <value_float = {pad_value:e}> ()
    divisor = Constant <value_int = {divisor}> ()
    max_margin = Constant <value_int = {max_margin}> ()
    other_margins = Constant <value_ints = [0, 0, 0, 0, 0, 0]> ()
    width_first = Constant <value = int64[1, 2] {{1, 0}}> ()
    float_image = Cast <to = 1> (image)
    size = Shape <end = 2> (float_image)
    {compute_target_size}
    resized = mmsan.ResizeImage (float_image, size, target_size)
    batch = Gather (resized, channel_order)
    centered = Sub (batch, mean)
    normalized = Div (centered, std)
    max_size = Add (target_size, max_margin)
    multiples = Div (max_size, divisor)
    padded_size = Mul (multiples, divisor)
    margins = Sub (padded_size, target_size)
    pads = Concat <axis = 0> (other_margins, margins)
    pixels = Pad (normalized, pads, pad_value)
    resized_integers = Gather (target_size, width_first)
    original_integers = Gather (size, width_first)
    resized_size = Cast <to = 1> (resized_integers)
    original_size = Cast <to = 1> (original_integers)
}}"""


class Preprocessing(NamedTuple):
    """The settings of mmdet's ``Resize`` and ``DetDataPreprocessor``, under the same names."""

    scale: Sequence[int]
    keep_ratio: bool
    bgr_to_rgb: bool
    mean: Sequence[float]
    std: Sequence[float]
    pad_size_divisor: int
    pad_value: float

    def format_functions(self) -> list[str]:
        """Return ``Preprocess`` and the functions that it calls, in ONNX's text syntax."""
        width, height = self.scale
        compute_target_size = (_FIT_SIZE if self.keep_ratio else _FIXED_SIZE).format(
            long_side=max(self.scale), short_side=min(self.scale), width=width, height=height
        )
        preprocess = _PREPROCESS.format(
            channel_order="2, 1, 0" if self.bgr_to_rgb else "0, 1, 2",
            mean=", ".join(f"{value:.9e}" for value in self.mean),
            std=", ".join(f"{value:.9e}" for value in self.std),
            pad_value=self.pad_value,
            divisor=self.pad_size_divisor,
            max_margin=self.pad_size_divisor - 1,
            compute_target_size=compute_target_size,
        )
        return [_TAPS, _RESIZE_ROWS, _WEIGH_ROWS, _RESIZE, _SCALE_SIZE, preprocess]
