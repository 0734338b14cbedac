import math

import pytest
import torch
from architectures import build_architecture, predict_noise_image
from helpers import build_model, create_batch
from mmdet.models.losses import GIoULoss, QualityFocalLoss
from mmengine.config import ConfigDict
from torchvision.ops import box_iou, ps_roi_align

from mmsan import UserError
from mmsan.apis import load_config
from mmsan.checkpoint.state_dicts import load_weights_strictly
from mmsan.models import IoUAwareRFCNHead, RFCNHead
from mmsan.models.necks.rfcn_neck import MeanCentering
from mmsan.models.rfcn.losses import SampledPriors
from mmsan.models.rfcn.targets import Proposals, pad_targets

BOXES = torch.tensor([[[0.0, 0, 10, 10]] * 4])


def make_rois(is_sampled, is_positive, gt_bboxes=BOXES):
    masks = (torch.tensor([mask]).bool() for mask in (is_sampled, is_positive))
    return SampledPriors(BOXES, *masks, gt_bboxes, torch.zeros(1, 4, dtype=torch.long))


def test_voc_config_matches_paper():
    cfg = load_config("san/rfcn_r101_voc")
    batch_size = cfg.auto_scale_lr.base_batch_size
    assert cfg.train_cfg.max_iters * batch_size == 232_000
    assert cfg.param_scheduler[1].milestones[0] * batch_size == 160_000
    assert cfg.train_dataloader.dataset.splits == ["VOC2007/trainval", "VOC2012/trainval"]
    assert cfg.train_cfg.val_interval is None  # Its only held-out split is the test split.
    model = build_model("san/rfcn_r101_voc")
    trainable = {name for name, p in model.backbone.named_parameters() if p.requires_grad}
    assert {name.split(".")[0] for name in trainable} == {"layer2", "layer3", "layer4"}
    assert not any("bn" in name or "downsample.1" in name for name in trainable)
    head = model.roi_head
    assert (head.partitions, head.reference_size) == ((160, 288), 224)
    assert head.patches_per_image * batch_size == 16
    assert head.bbox_head.conv_cls.weight.shape[:2] == (49 * 21, 1024)
    assert head.bbox_head.conv_reg.out_channels == 49 * 4


def test_rpn_reads_res4():
    model = build_model()
    model(*create_batch([[[8, 8, 60, 80]]]), mode="loss")["loss_rpn_cls"].backward()
    assert model.backbone.layer3[0].downsample[0].weight.grad.any()
    assert model.backbone.layer4[0].conv1.weight.grad is None


@pytest.mark.parametrize(("gt_count", "expected_count"), [(2, 24), (100, 512)])
def test_rpn_adds_limited_jittered_boxes_near_ground_truth(gt_count, expected_count):
    model = build_model(options={"model.rpn_head.jittered": 12})
    images, samples = create_batch([[[20, 20, 60, 60]] * gt_count, []])
    cfg = model.train_cfg.rpn_proposal
    _, (boxes, is_valid) = model.rpn_head.compute_losses_and_proposals(
        model.extract_feat(images), pad_targets(samples, images.device), cfg
    )
    assert is_valid[:, cfg.max_per_img :].sum(dim=1).tolist() == [expected_count, 0]
    iou = box_iou(boxes[0, cfg.max_per_img :], samples[0].gt_instances.bboxes[:1])
    assert 0.4 < iou.mean() < 0.7


def test_rfcn_head_outputs_mean_of_bins():
    head = RFCNHead(in_channels=4, num_classes=2, roi_feat_size=3)
    features, rois = torch.randn(2, 4, 5, 6), torch.tensor([[1.0, 5, 9, 70, 60], [0, 0, 0, 96, 80]])
    for output, conv in zip(head(features, rois), (head.conv_cls, head.conv_reg), strict=True):
        expected = ps_roi_align(conv(features), rois, 3, 1 / 16, 2).mean((2, 3))
        torch.testing.assert_close(output, expected)


def test_ohem_ranks_by_class_plus_box_loss():
    """Two positives, a negative and padding. The first is hard only because of its box."""
    probabilities = torch.tensor([[[0.9, 0.1], [0.5, 0.5], [0.75, 0.25], [0.99, 0.01]]])
    logits = probabilities.log().requires_grad_()
    deltas = torch.tensor([[[3.0, 0, 0, 0], [0, 0, 0, 0], [9, 9, 9, 9], [9, 9, 9, 9]]])
    losses = RFCNHead(in_channels=4, num_classes=1).compute_losses(
        logits, deltas, make_rois([1, 1, 1, 0], [1, 1, 0, 0]), ConfigDict(ohem=2, pos_weight=-1)
    )
    assert losses["loss_cls"].item() == pytest.approx(-(math.log(0.9) + math.log(0.25)) / 2)
    assert losses["loss_bbox"].item() == pytest.approx(2.5 / 2)
    (gradient,) = torch.autograd.grad(losses["loss_cls"], logits)
    assert gradient[0].any(dim=1).tolist() == [True, False, True, False]


def test_iou_aware_losses_equal_mmdet_losses():
    torch.manual_seed(0)
    head = IoUAwareRFCNHead(in_channels=4, num_classes=2)
    logits, deltas, gt_bboxes = torch.randn(1, 4, 2), torch.randn(1, 4, 4), BOXES + 1
    losses = head.compute_losses(
        logits, deltas, make_rois([1, 1, 1, 0], [1, 1, 0, 0], gt_bboxes), {}
    )
    boxes = head.bbox_coder.decode(BOXES[0], deltas[0])
    targets = torch.tensor([0, 0, 2]), box_iou(boxes, gt_bboxes[0])[:3, 0]
    expected = {
        "loss_cls": QualityFocalLoss()(logits[0, :3], targets, avg_factor=2),
        "loss_bbox": 2 * GIoULoss()(boxes[:2], gt_bboxes[0, :2]),
    }
    torch.testing.assert_close(losses, expected)


def build_head_with_random_mlp():
    torch.manual_seed(0)
    head = IoUAwareRFCNHead(in_channels=4, num_classes=3, mlp={"hidden_channels": 8})
    torch.nn.init.normal_(head.mlp.output.weight)
    return head


def test_roi_mlp_adds_one_logit_to_all_classes_from_each_rois_own_map():
    head, features = build_head_with_random_mlp(), torch.randn(4, 4, 5, 6)
    boxes, indices = torch.tensor([[[8.0, 8, 40, 60], [0, 0, 0, 0]]] * 2), torch.eye(2).long()
    logits, deltas = head.build_scorer(features, 2)(boxes, indices)
    votes = RFCNHead.build_scorer(head, features, 2)(boxes, indices)[0]
    corrections = logits - votes
    assert corrections.abs().min() > 0.01
    torch.testing.assert_close(corrections, corrections[..., :1].expand_as(votes))
    for image, map_index in enumerate((1, 2)):
        expected = head.build_scorer(features[map_index][None], 1)(boxes[:1, :1], None)
        torch.testing.assert_close(
            [x[image, 0] for x in (logits, deltas)], [x[0, 0] for x in expected]
        )


def test_weights_without_roi_mlp_predict_the_same_in_a_head_that_has_one():
    source, head = IoUAwareRFCNHead(in_channels=4, num_classes=3), build_head_with_random_mlp()
    incomplete = {key: x for key, x in head.state_dict().items() if "mlp.output" not in key}
    with pytest.raises(UserError, match="2 missing"):
        load_weights_strictly(head, incomplete, "source", "")
    load_weights_strictly(head, source.state_dict(), "source", "")
    inputs = torch.randn(1, 4, 5, 6), torch.tensor([[0.0, 8, 8, 40, 60]])
    torch.testing.assert_close(head(*inputs), source(*inputs))


def test_each_pass_refines_boxes_of_previous_pass():
    model = build_architecture("vit", {"model.roi_head.bbox_head.num_passes": 3})
    head = model.roi_head
    head.build_scorer = lambda _: lambda boxes: (boxes[..., :3], boxes.new_tensor([1, 0, 0, 0]))
    proposals = (BOXES, torch.ones(1, 4, dtype=torch.bool))
    boxes, _ = head.refine_proposals(None, Proposals(*proposals), torch.tensor([[99.0, 99]]))
    assert boxes[0, 0].tolist() == pytest.approx([3, 0, 13, 10])


@pytest.mark.parametrize("rpn_type", ["Res4RPNHead", "RPNHead"])
def test_heads_give_same_result_inside_mmdet_detector(rpn_type):
    """Stored configs name mmdet's FasterRCNN. Its RPNHead reads all maps, so it gets res4 alone."""
    expected_model = build_architecture("rfcn")
    options = {"model.type": "FasterRCNN", "model.neck.in_channels": 64}
    options |= {"model.rpn_head": dict(type=rpn_type, in_channels=32)}
    model = build_architecture("rfcn", options | {"model.roi_head.bbox_head.in_channels": 1024})
    if rpn_type == "RPNHead":
        model.rpn_head.register_forward_pre_hook(lambda _, inputs: (inputs[0][-1:],))
    expected_model.rpn_head.rpn_cls.weight.data *= 100
    model.load_state_dict(expected_model.state_dict())
    torch.testing.assert_close(predict_noise_image(model), predict_noise_image(expected_model))
    batch = create_batch([[[8, 8, 60, 80]], []])
    losses, expected = (network(*batch, mode="loss") for network in (model, expected_model))
    for name in ("loss_cls", "loss_bbox"):
        torch.testing.assert_close(losses[name], expected[name])


def test_mean_centering_averages_first_iterations_then_holds(monkeypatch):
    monkeypatch.setattr(MeanCentering, "MEASURED_ITERATIONS", 2)
    layer = MeanCentering(1)
    outputs = [layer(torch.full((1, 1, 2, 2), value)).mean().item() for value in (1.0, 3.0, 100.0)]
    assert outputs == [0, 1, 98]
    assert MeanCentering(1).eval()(torch.ones(1, 1, 2, 2)).mean() == 1
