"""The graph's parts against independent implementations."""

import mmcv
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import generate_noise

from mmsan.deploy.operators import select_top
from mmsan.deploy.preprocessing import Preprocessing
from mmsan.deploy.rewrites import ExportRewrites
from mmsan.deploy.runtime import create_session
from mmsan.deploy.tracing import prepend_preprocessing

MEAN, STD = np.array([120.5, 110, 100]), np.array([58, 57.25, 56])


@pytest.mark.parametrize("keep_ratio", [True, False])
def test_preprocessing_matches_mmcv(onnx, runtime, keep_ratio):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        network () => (float[1, 3, H, W] pixels, float[1, 2] resized_size) {}""")
    settings = Preprocessing((200, 120), keep_ratio, True, MEAN, STD, 14, -3)
    session = create_session(prepend_preprocessing(model, settings).SerializeToString(), runtime)
    # 66 x 400 becomes 33 x 200, where OpenCV has a special case. 67 x 400 rounds up from a tie.
    for shape in [(120, 200), (333, 500), (500, 375), (66, 400), (67, 400), (31, 17), (1, 1)]:
        image = generate_noise(*shape)
        expected = (mmcv.imrescale if keep_ratio else mmcv.imresize)(image, (200, 120))
        height, width, _ = expected.shape
        pixels, size = session.run(image)
        assert size.tolist() == [[width, height]]
        assert pixels.shape == (1, 3, height + -height % 14, width + -width % 14)
        assert (pixels[..., height:, :] == -3).all() and (pixels[..., width:] == -3).all()
        restored = (pixels[0, :, :height, :width].transpose(1, 2, 0) * STD + MEAN).round()
        errors = np.abs(restored[..., ::-1] - expected)
        assert errors.max() <= 1
        assert errors.mean() < 0.005  # Plain rounding differs on more than 0.1 of the values.


@pytest.mark.parametrize("count", [5, 3840, 3841, 8000])
def test_select_top_matches_topk(count):
    scores = torch.randperm(8000).float() - 4000
    torch.testing.assert_close(select_top(scores, count), tuple(scores.topk(count)))


@pytest.mark.parametrize("size", [(1, 2), (24, 32), (37, 37), (40, 96)])
def test_rewritten_resize_matches_pytorch(size):
    maps = torch.randn(1, 5, 37, 37)
    expected = F.interpolate(maps, size, mode="bicubic", antialias=True)
    with ExportRewrites():
        actual = F.interpolate(maps, size, mode="bicubic", antialias=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(7) > 0}])
def test_rewritten_attention_matches_pytorch(options):
    tensors = torch.randn(3, 1, 2, 7, 8)
    with ExportRewrites():
        actual = F.scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(actual, F.scaled_dot_product_attention(*tensors, **options))
