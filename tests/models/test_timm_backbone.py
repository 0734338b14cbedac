"""Backbones other than the papers' ResNet. timm's `test_*` architectures are tiny."""

import pytest
import timm
import torch
from architectures import SAN, build_architecture, predict_noise_image
from helpers import create_batch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from safetensors.torch import save_file

from mmsan import UserError
from mmsan.apis import load_config
from mmsan.models import TimmBackbone

CASES = {"test_vit": (1, 3), "test_convnext": (2, 3), "test_resnet": (3, 4)}
SWIN = dict(type="SwinTransformer", embed_dims=12, depths=(1,) * 4)


@pytest.mark.parametrize("name", CASES)
def test_timm_backbone_gives_pretrained_features_with_reported_layout(name, tmp_path):
    reference, images = timm.create_model(name).eval(), torch.randn(1, 3, 160, 160)
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    backbone = TimmBackbone(name, str(tmp_path / "weights.safetensors"), CASES[name])
    backbone.init_weights()
    maps = backbone(images)  # In training mode, where batch norms must keep their statistics.
    expected = reference.forward_intermediates(images, list(CASES[name]), intermediates_only=True)
    torch.testing.assert_close(list(maps), expected)
    assert backbone.layout == ([x.shape[1] for x in maps], [160 / x.shape[2] for x in maps])


def test_timm_backbone_rejects_weights_of_other_architecture(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(UserError, match="missing"):
        TimmBackbone("test_vit", str(tmp_path / "weights.safetensors"), (1,)).init_weights()


@pytest.mark.parametrize(
    ("frozen_stages", "expected"),
    [(0, {"blocks.0", "blocks.1", "blocks.2"}), (2, {"blocks.2"}), (3, set())],
)
def test_frozen_stages_freeze_earlier_layers(frozen_stages, expected):
    model = TimmBackbone("test_vit", None, (0, 2), frozen_stages).model
    assert {name[:8] for name, p in model.named_parameters() if p.requires_grad} == expected


@pytest.mark.parametrize(
    ("name", "out_indices", "message"),
    [
        ("local-dir:/tmp/test_vit", (0,), "not a timm architecture"),
        ("test_vitt", (0,), "not a timm architecture"),
        ("test_vit", (0, 99), "out_indices"),
        ("test_vit", (1, 0), "out_indices"),
    ],
)
def test_timm_backbone_rejects_invalid_settings(name, out_indices, message):
    with pytest.raises(UserError, match=message):
        TimmBackbone(name, None, out_indices)


def test_detector_takes_normalization_from_timm_backbone():
    options = {"model.data_preprocessor.mean": [0] * 3}
    preprocessor = build_architecture("vit", options).data_preprocessor
    assert preprocessor.mean.flatten().tolist() == [127.5] * 3
    assert preprocessor.pad_size_divisor == 16


def test_heads_take_strides_from_mmdet_backbone():
    """The config states stride 16, at which its square anchors have sides of 128, 256 and 512."""
    cfg = load_config("san/rfcn_r50_voc").model
    model = MODELS.build(ConfigDict(cfg, backbone=SWIN | dict(out_indices=(2, 3)), _scope_="mmdet"))
    assert (model.rpn_head.in_channels, model.roi_head.bbox_head.stride) == (48, 32)
    model = MODELS.build(ConfigDict(cfg, backbone=SWIN | dict(out_indices=(1, 2)), _scope_="mmdet"))
    images, samples = create_batch([[[8, 8, 60, 80]]])
    anchors = model.rpn_head.score_anchors(model.extract_feat(images)).anchors.view(12, 16, 9, 4)
    assert anchors[1, 2, 3].tolist() == [20 - 64, 12 - 64, 20 + 64, 12 + 64]
    assert model.parse_losses(model(images, samples, mode="loss"))[0].isfinite()


@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_fusion_neck_trains_on_any_timm_backbone(name, upsample):
    options = {"model.backbone.name": name, "model.backbone.out_indices": CASES[name]}
    model = build_architecture("vit", SAN | options | {"model.neck.upsample": upsample})
    images, samples = create_batch([[[8, 8, 60, 80]]])
    assert model.extract_feat(images)[0].shape[3] * model.roi_head.bbox_head.stride == 128
    assert model.parse_losses(model(images, samples, mode="loss"))[0].isfinite()
    predict_noise_image(model)
