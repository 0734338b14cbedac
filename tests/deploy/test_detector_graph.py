"""Each architecture's export against the PyTorch model that it came from."""

import copy

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, build_model, generate_noise
from torchvision.ops import box_iou

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import Checkpoint, read_checkpoint, write_checkpoint
from mmsan.datasets.images import read_image
from mmsan.deploy.quantization import quantize_model
from mmsan.deploy.runtime import create_session, get_default_runtime
from mmsan.models.export_graph import FLOAT_LAYERS, build_detector_spec


def configure_extractor(strides, sampling_ratio):
    layer = dict(type="RoIAlign", output_size=3, sampling_ratio=sampling_ratio)
    return dict(
        type="SingleRoIExtractor",
        roi_layer=layer,
        out_channels=64,
        featmap_strides=strides,
        finest_scale=24,
    )


FASTER_RCNN = {
    "model.type": "FasterRCNN",
    "model.neck.in_channels": 128,
    "model.rpn_head.in_channels": 64,
    "model.roi_head.bbox_roi_extractor": configure_extractor([16], 2),
    "model.roi_head.bbox_head": dict(type="Shared2FCBBoxHead", in_channels=64, fc_out_channels=32),
}
VARIANTS = {
    "deformable": {
        "model.backbone.deform_groups": 4,
        "model.roi_head.bbox_head.type": "DeformableRFCNHead",
    },
    "faster_rcnn": FASTER_RCNN,
    "fpn": {
        **FASTER_RCNN,
        "model.data_preprocessor.pad_size_divisor": 32,
        "model.backbone": dict(type="ImageNetResNet", frozen_stages=-1),
        "model.neck": dict(
            _delete_=True, type="FPN", in_channels=[16, 32, 64, 128], out_channels=64, num_outs=5
        ),
        "model.rpn_head.type": "RPNHead",
        "model.rpn_head.anchor_generator.strides": [4, 8, 16, 32, 64],
        "model.roi_head.bbox_roi_extractor": configure_extractor([4, 8, 16, 32], 0),
        "model.test_cfg.rpn.nms_pre": 200,
    },
    "vit": {
        "model.backbone": dict(
            _delete_=True,
            type="TimmBackbone",
            name="vit_small_patch14_reg4_dinov2",
            weights=None,
            out_indices=(0, 1),
        ),
        "model.neck": dict(_delete_=True, type="FusionNeck", out_channels=32),
        "model.roi_head.bbox_head": dict(
            _delete_=True, type="IoUAwareRFCNHead", num_classes=3, roi_feat_size=3
        ),
    },
}


def write_variant(trained, options, path):
    """The trained weights where they fit. Others are random, so that no offset is zero."""
    model, weights = build_model(TINY, options), read_checkpoint(trained.checkpoint).weights
    for name, tensor in model.state_dict().items():
        if name in weights and weights[name].shape == tensor.shape:
            tensor.copy_(weights[name])
        elif tensor.ndim > 1:
            tensor.normal_(std=0.5 if "pos_embed" in name else 0.04)
    config = apis.load_config(TINY, options).to_dict()
    write_checkpoint(path, Checkpoint(model.state_dict(), ["disc", "é $", "c"], config))
    return path


@pytest.fixture(scope="module", params=["rfcn", *VARIANTS])
def paths(request, onnx, trained, tmp_path_factory):
    """A checkpoint and its export."""
    if request.param == "rfcn":
        return trained.checkpoint, request.getfixturevalue("exported_path")
    directory = tmp_path_factory.mktemp(request.param)
    checkpoint = write_variant(trained, VARIANTS[request.param], directory / "model.pth")
    return checkpoint, apis.export(checkpoint, directory / "model.onnx")


def compute_matched_fraction(actual, expected):
    is_match = box_iou(expected.bboxes, actual.bboxes) > 0.98
    is_match &= expected.labels[:, None] == actual.labels
    is_match &= (expected.scores[:, None] - actual.scores).abs() < 2e-3
    return is_match.any(dim=1).float().mean()


def test_export_matches_pytorch_at_any_image_size(paths, runtime, scenes):
    images = [read_image(scenes / f"JPEGImages/test_000{index}.jpg") for index in range(4)]
    mosaic = np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])
    reference, detector = mmsan.load(paths[0], "cpu"), mmsan.load(paths[1], runtime)
    assert (detector.classes, detector.model.runtime) == (reference.classes, runtime)
    detection_count = 0
    # Unchanged, portrait, reduced, enlarged, and less than one cell high.
    for image in (
        images[0],
        images[1].transpose(1, 0, 2),
        mosaic,
        mosaic[:100, :61],
        mosaic[60:80],
    ):
        actual, expected = detector(image).pred_instances, reference(image).pred_instances
        assert len(actual) == pytest.approx(len(expected), abs=2)
        assert not len(expected) or compute_matched_fraction(actual, expected) > 0.9
        assert (actual.scores.diff() <= 0).all()
        detection_count += len(expected)
    assert detection_count > 10


def test_quantized_graph_keeps_top_scores(paths, onnx, scenes):
    images = [read_image(scenes / f"JPEGImages/test_000{index}.jpg") for index in range(4)]
    model = onnx.load(paths[1])
    quantized = quantize_model(model, images, FLOAT_LAYERS)
    assert any(node.op_type == "QuantizeLinear" for node in quantized.graph.node)
    # Random heads give boxes with nearly equal scores, so only the sorted scores are comparable.
    expected, actual = (
        create_session(graph.SerializeToString(), get_default_runtime()).run(images[0])[1][:3]
        for graph in (model, quantized)
    )
    assert len(expected) and actual == pytest.approx(expected, abs=0.1)


def test_graph_is_standard_onnx_within_tensorrt_limits(paths, onnx):
    model = onnx.load(paths[1])
    onnx.checker.check_model(model)
    nodes = model.graph.node
    assert {node.domain for node in nodes} == {""}
    assert [value.name for value in model.graph.input] == ["image"]
    assert [value.name for value in model.graph.output] == ["boxes", "scores", "labels"]

    types = onnx.shape_inference.infer_shapes(model).graph
    uint8_names = {
        value.name
        for value in (*types.input, *types.value_info)
        if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    }
    assert [node.op_type for node in nodes if uint8_names & {*node.input, *node.output}] == ["Cast"]

    assert not {node.op_type for node in nodes} & {"Loop", "If"}

    del model.graph.output[:]
    for node in nodes:
        if node.op_type == "TopK":
            model.graph.output.add(name=node.output[0])
    session = create_session(model.SerializeToString(), get_default_runtime())
    assert max(array.size for array in session.run(generate_noise(300, 400))) <= 3840


def test_export_contains_no_local_path(paths):
    content = paths[1].read_bytes()
    assert str(ROOT).encode() not in content
    assert b"site-packages" not in content


@pytest.mark.parametrize("stage", [0, 1], ids=["no_proposals", "no_detections"])
def test_export_returns_empty_arrays_if_nms_keeps_nothing(exported_path, onnx, runtime, stage):
    model = onnx.load(exported_path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "threshold"))
    nms_nodes = [node for node in model.graph.node if node.op_type == "NonMaxSuppression"]
    nms_nodes[stage].input[4] = "threshold"
    outputs = create_session(model.SerializeToString(), runtime).run(generate_noise(144, 192))
    assert [array.shape for array in outputs] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("test_cfg.rcnn.nms.type", "soft_nms", "rcnn.nms must be plain NMS"),
        ("test_cfg.rcnn.nms.class_agnostic", True, "rcnn.nms must be plain NMS"),
        ("test_cfg.rpn.nms_pre", -1, "nms_pre must be positive"),
        ("roi_head.mask_head", torch.nn.Identity(), "mask head"),
        ("rpn_head", None, "not a two-stage detector"),
    ],
)
def test_unsupported_model_is_rejected(trained, path, value, message):
    detector = mmsan.load(trained.checkpoint, "cpu")
    *parents, name = path.split(".")
    parent = detector.model
    for attribute in parents:
        parent = getattr(parent, attribute)
    setattr(parent, name, value)
    with pytest.raises(UserError, match=message):
        build_detector_spec(detector.model, detector.steps)


def test_unsupported_pipeline_is_rejected(trained):
    detector = mmsan.load(trained.checkpoint, "cpu")
    steps = copy.deepcopy(detector.steps)
    with pytest.raises(UserError, match="got Resize, Pad, PackDetInputs"):
        build_detector_spec(detector.model, [steps[0], dict(type="Pad"), steps[1]])
    steps[0]["interpolation"] = "bicubic"
    with pytest.raises(UserError, match="bilinear"):
        build_detector_spec(detector.model, steps)
