import re

import pytest
import torch
from architectures import ARCHITECTURES, SAN, build_architecture, predict_noise_image
from helpers import DEVICES, ROOT, build_model, create_batch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope

from mmsan.apis import load_config
from mmsan.checkpoint.stored_config import validate_config_types
from mmsan.config.paths import list_builtin_configs
from mmsan.engine.amp import enable_mixed_precision
from mmsan.models import DeformableRFCNHead
from mmsan.models.layers.deformable_conv import DeformableConv

CONFIGS = [name for name in list_builtin_configs() if not name.startswith("discnn/")]
VARIANTS = {"plain": {}, "san0": SAN | {"model.roi_head.loss_weight": 0}, "san": SAN}


def list_parameters_without_gradient(model):
    return [
        name
        for name, p in model.named_parameters()
        if p.requires_grad and (p.grad is None or not p.grad.isfinite().all())
    ]


@pytest.mark.parametrize("config", CONFIGS)
def test_config_matches_its_name_and_is_listed_in_readme(config):
    cfg = load_config(config)
    with DefaultScope.overwrite_default_scope("mmdet"), torch.device("meta"):
        model = MODELS.build(type(cfg.model)(validate_config_types(cfg.model.to_dict(), config)))
    head, classes = model.roi_head, cfg.test_dataloader.dataset.metainfo.classes
    assert head.bbox_head.num_classes == len(classes) == len(set(classes))
    assert (len(classes) == 80) == ("coco" in config) == (cfg.test_evaluator.type == "COCOMeanAP")
    assert hasattr(head, "branches") == (not re.match(r"rfcn/|study/(\w+/)?rfcn", config))
    assert (getattr(head, "loss_weight", 1) == 0) == ("san0" in config or "control" in config)
    assert isinstance(head.bbox_head, DeformableRFCNHead) == ("deformable" in config)
    has_deformable_convs = any(isinstance(x, DeformableConv) for x in model.backbone.modules())
    assert has_deformable_convs == ("deformable" in config)
    for depth in re.findall(r"_r(\d+)_", config):
        assert f"resnet{depth}." in cfg.model.backbone.weights
        assert model.backbone.depth == int(depth)
    assert f"`{config}`" in (ROOT / "configs" / config).with_name("README.md").read_text()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_trains_all_parameters_and_predicts(architecture, variant):
    model = build_architecture(architecture, VARIANTS[variant])
    losses = model(*create_batch([[[8, 8, 60, 80]], []]), mode="loss")
    assert ("loss_san" in losses) == (variant == "san")
    model.parse_losses(losses)[0].backward()
    assert list_parameters_without_gradient(model) == []
    boxes, scores, labels = predict_noise_image(model)
    assert set(labels.tolist()) == {0, 1, 2}
    assert (scores.diff() <= 0).all() and 0 < scores[-1] < scores[0] < 1
    assert ((boxes >= 0) & (boxes <= torch.tensor([128, 96] * 2))).all()


@pytest.mark.parametrize(
    "config", ["rfcn/fpn_r101_coco", "san/deformable_rfcn_r101_coco", "san/faster_rcnn_r101_voc"]
)
def test_full_size_model_has_finite_loss(config):
    few = {f"model.{key}.max_per_img": 8 for key in ("train_cfg.rpn_proposal", "test_cfg.rpn")}
    model = build_model(config, few).train()
    with torch.no_grad():
        losses = model(*create_batch([[[8, 8, 30, 30]]], size=(32, 32)), mode="loss")
    assert model.parse_losses(losses)[0].isfinite()


@pytest.mark.parametrize("architecture", ["rfcn", "deformable"])
def test_empty_batch_gives_gradient_to_all_parameters(architecture):
    options = SAN | {"model.train_cfg.rpn_proposal.min_bbox_size": 10_000}
    model = build_architecture(architecture, options)
    model.parse_losses(model(*create_batch([[]]), mode="loss"))[0].backward()
    assert list_parameters_without_gradient(model) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_autocast_gives_finite_gradients(architecture, device):
    model = build_architecture(architecture, SAN | {"model.roi_head.reference_size": 32}).to(device)
    with enable_mixed_precision(model):
        losses = model(*create_batch([[[8, 8, 60, 80]], []], device=device), mode="loss")
    model.parse_losses(losses)[0].backward()
    assert list_parameters_without_gradient(model) == []


@pytest.mark.parametrize("variant", ["plain", "san"])
def test_deformable_model_with_zero_offsets_equals_plain_model(variant):
    options = VARIANTS[variant] | {"model.roi_head.bbox_head.sampling_ratio": 4}
    plain, deformable = (build_architecture(name, options) for name in ("rfcn", "deformable"))
    for block in plain.backbone.layer4:  # mmdet starts these at zero, which would hide res5.
        torch.nn.init.ones_(block.norm2.weight)
    missing = deformable.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert len(missing) == 6
    assert all("conv_offset" in key for key in missing)
    expected = predict_noise_image(plain)
    torch.testing.assert_close(predict_noise_image(deformable), expected, atol=1e-3, rtol=1e-4)
    for layer in (deformable.roi_head.bbox_head, deformable.backbone.layer4[0].conv2):
        before = predict_noise_image(deformable)[1][0]
        torch.nn.init.constant_(layer.conv_offset.bias, 0.7)
        assert predict_noise_image(deformable)[1][0] != before


def test_coco_config_matches_paper():
    cfg = load_config("san/deformable_rfcn_r101_coco")
    assert (2 * cfg.train_cfg.max_iters, 2 * cfg.param_scheduler[1].milestones[0]) == (
        1.92e6,
        1.28e6,
    )
    assert (cfg.model.roi_head.partitions, cfg.model.roi_head.reference_size) == ((64, 192), 128)
    assert cfg.train_dataloader.dataset.splits == ["train2017"]
    assert cfg.val_dataloader.dataset.splits == cfg.test_dataloader.dataset.splits == ["val2017"]
