"""A two-stage detector from pixels to boxes, as a graph that is valid at any image size.

The layers and the box arithmetic are the model's. This module has only the selection of boxes,
which PyTorch does with data-dependent shapes. Shapes: R proposals, K classes.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.ops import RoIAlign
from mmdet.models.dense_heads import RPNHead
from mmdet.models.roi_heads import SingleRoIExtractor, StandardRoIHead
from torch import Tensor, nn

from mmsan.datasets.object_sizes import find_resize_transform
from mmsan.deploy.onnx_file import ExportSpec
from mmsan.deploy.operators import (
    LOWEST_SCORE,
    align_rois,
    select_nms_survivors,
    select_top,
)
from mmsan.deploy.preprocessing import OUTPUT_NAMES, Preprocessing
from mmsan.deploy.rewrites import ExportRewrites
from mmsan.models.layers.fast_conv import disable_fast_paths
from mmsan.models.rfcn.box_coder import BatchBoxCoder
from mmsan.models.rfcn.roi_head import Maps, RFCNRoIHead
from mmsan.models.rfcn.rpn_head import Res4RPNHead
from mmsan.models.rfcn.targets import Proposals
from mmsan.ops.boxes import flatten_rois
from mmsan.utils.errors import UserError

# These layers take little time, and the boxes are sensitive to their rounding errors.
FLOAT_LAYERS = ("patch_embed", "conv_offset", "rpn_cls", "rpn_reg", "fc_reg")
_EXAMPLE_SIZE = (200, 330)  # Unequal, and more than one cell at any stride.
_MIN_SCORE = -0.5  # Between every probability and the -1 of padding.


def build_detector_spec(model: Any, steps: Sequence[dict]) -> ExportSpec:
    """Describe the export of a two-stage detector.

    Args:
        model: The detector. It is not modified.
        steps: The configs of its test pipeline, after the image is loaded.

    Returns:
        A graph from an (H, W, 3) BGR uint8 image to boxes, scores and labels.

    Raises:
        UserError: The model or the pipeline has a part that cannot be exported.
    """
    if reason := next(_find_unsupported_parts(model, steps), None):
        raise UserError(f"This model cannot be exported: {reason}.")
    resize: Any = find_resize_transform(steps)
    settings = model.data_preprocessor
    is_normalized, divisor = settings._enable_normalize, settings.pad_size_divisor
    preprocessing = Preprocessing(
        scale=np.broadcast_to(resize["scale"], 2).tolist(),
        keep_ratio=resize.get("keep_ratio", False),
        bgr_to_rgb=settings._channel_conversion,
        mean=settings.mean.flatten().expand(3).tolist() if is_normalized else [0] * 3,
        std=settings.std.flatten().expand(3).tolist() if is_normalized else [1] * 3,
        pad_size_divisor=divisor,
        pad_value=settings.pad_value,
    )
    height, width = (side + -side % divisor for side in _EXAMPLE_SIZE)
    size = torch.tensor([[width, height]], dtype=torch.float32)
    axes: dict[str, dict] = {name: {} for name in OUTPUT_NAMES}
    axes[OUTPUT_NAMES[0]] = {2: "padded_height", 3: "padded_width"}
    axes |= {name: {0: "count"} for name in ("boxes", "scores", "labels")}
    example = (torch.zeros(1, 3, height, width), size, size.clone())
    graph = DetectorGraph(model).eval()
    return ExportSpec(graph, example, axes, {}, _generate_inputs, preprocessing, FLOAT_LAYERS)


def _generate_inputs(image: np.ndarray) -> Iterator[np.ndarray]:
    yield image


def _find_unsupported_parts(model: Any, steps: Sequence[dict]) -> Iterator[str]:
    rpn, head = getattr(model, "rpn_head", None), getattr(model, "roi_head", None)
    if type(rpn) not in (RPNHead, Res4RPNHead) or head is None:
        yield f"{type(model).__name__} is not a two-stage detector with an RPNHead"
        return
    if not isinstance(head, RFCNRoIHead):
        # A subclass with another way to predict would be exported as something that it is not.
        methods = ("predict", "predict_bbox")
        if any(getattr(type(head), x, None) is not getattr(StandardRoIHead, x) for x in methods):
            yield f"{type(head).__name__} does not predict as StandardRoIHead does"
        extractor = head.bbox_roi_extractor
        if type(extractor) is not SingleRoIExtractor or not all(
            type(layer) is RoIAlign and layer.pool_mode == "avg" for layer in extractor.roi_layers
        ):
            yield "bbox_roi_extractor must be a SingleRoIExtractor with average RoIAlign"
    if head.with_mask:
        yield "it has a mask head"
    if head.bbox_head.custom_cls_channels:
        yield f"{type(head.bbox_head.loss_cls).__name__} has a custom activation"
    for stage in ("rpn", "rcnn"):
        nms = model.test_cfg[stage].nms
        if nms.get("type", "nms") != "nms" or nms.keys() - {"type", "iou_threshold"}:
            yield f"test_cfg.{stage}.nms must be plain NMS with only an iou_threshold, got {nms}"
    if model.test_cfg.rpn.get("nms_pre", -1) <= 0:
        yield "test_cfg.rpn.nms_pre must be positive"
    divisor = model.data_preprocessor.pad_size_divisor
    for embedding in _find_padding_patch_embeddings(model):
        if any(divisor % side for side in embedding.patch_size):
            yield f"pad_size_divisor must be a multiple of {embedding.patch_size}, got {divisor}"
    types = [str(step["type"]).rpartition(".")[2] for step in steps]
    if types != ["Resize", "PackDetInputs"]:
        yield f"its test pipeline must be Resize and PackDetInputs, got {', '.join(types)}"
    if (steps[0].get("backend", "cv2"), steps[0].get("interpolation", "bilinear")) != (
        "cv2",
        "bilinear",
    ):
        yield "its Resize must use OpenCV's bilinear interpolation"


def _find_padding_patch_embeddings(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "dynamic_img_pad", False)]


class _RoIExtractor(nn.Module):
    """mmdet's ``SingleRoIExtractor`` for one image, without shapes that depend on the RoIs."""

    def __init__(self, extractor: SingleRoIExtractor) -> None:
        super().__init__()
        self.extractor, self.num_inputs = extractor, extractor.num_inputs

    def forward(self, maps: Maps, rois: Tensor) -> Tensor:
        layers, boxes = self.extractor.roi_layers, rois[:, 1:]
        if len(maps) == 1:
            return align_rois(maps[0], boxes, layers[0])
        levels = self.extractor.map_roi_levels(rois, len(maps))
        pooled = []
        for level, (features, layer) in enumerate(zip(maps, layers, strict=True)):
            # The RoIs of other levels become one cell outside the map, which pools to zero.
            outside = torch.tensor([-4.0, -4.0, -3.0, -3.0]) / layer.spatial_scale
            level_boxes = torch.where((levels == level)[:, None], boxes, outside)
            pooled.append(align_rois(features, level_boxes, layer))
        return sum(pooled[1:], pooled[0])


class DetectorGraph(nn.Module):
    """``Preprocessing``'s outputs -> (n, 4) boxes, scores and labels, by decreasing score."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model.backbone.cache = None  # A feature cache would read and write files.
        for embedding in _find_padding_patch_embeddings(self.model):
            # The input is padded already. timm would count patches by a ceil of a float division,
            # which OpenVINO gets wrong because it multiplies by the reciprocal.
            embedding.dynamic_img_pad = False
        head = self.model.roi_head
        self.rpn_coder = BatchBoxCoder(model.rpn_head.bbox_coder)
        self.roi_coder = BatchBoxCoder(head.bbox_head.bbox_coder)
        if not isinstance(head, RFCNRoIHead):
            head.bbox_roi_extractor = _RoIExtractor(head.bbox_roi_extractor)

    def forward(
        self, pixels: Tensor, resized_size: Tensor, original_size: Tensor
    ) -> tuple[Tensor, ...]:
        with disable_fast_paths(), ExportRewrites():
            maps = self.model.extract_feat(pixels)
            boxes, scores = self._refine(maps, self._propose(maps, resized_size), resized_size)
            return self._select(boxes * (original_size / resized_size).repeat(1, 2), scores)

    def _select(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        """Apply the final NMS to ``_refine``'s result, and remove the padding."""
        boxes = boxes.expand(scores.shape[0], -1, -1)
        cfg, proposal_count = self.model.test_cfg.rcnn, int(scores.shape[1])
        scores, indices = select_nms_survivors(
            boxes, scores, cfg.nms.iou_threshold, max(cfg.score_thr, _MIN_SCORE), cfg.max_per_img
        )
        rows = (scores > _MIN_SCORE).nonzero()[:, 0]
        labels = torch.arange(boxes.shape[0]).repeat_interleave(proposal_count)
        outputs = (boxes.flatten(0, 1)[indices], scores, labels[indices])
        return tuple(output.index_select(0, rows) for output in outputs)

    def _score_anchors(self, maps: Maps) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each level's (A, 4) anchors, (A, 1 or 2) logits and (A, 4) deltas."""
        rpn = self.model.rpn_head
        if isinstance(rpn, Res4RPNHead):
            outputs = rpn.score_anchors(maps)
            yield outputs.anchors[0], outputs.logits[0], outputs.deltas[0]
            return
        for level, (logits, deltas) in enumerate(zip(*rpn(maps), strict=True)):
            yield (
                rpn.prior_generator.single_level_grid_priors(logits.shape[2:], level, device="cpu"),
                logits.permute(0, 2, 3, 1).reshape(-1, rpn.cls_out_channels),
                deltas.permute(0, 2, 3, 1).reshape(-1, 4),
            )

    def _propose(self, maps: Maps, image_size: Tensor) -> Proposals:
        cfg, level_boxes, level_scores = self.model.test_cfg.rpn, [], []
        for anchors, logits, deltas in self._score_anchors(maps):
            logits = logits[:, 0] if logits.shape[1] == 1 else logits[:, 0] - logits[:, 1]
            # A small image has fewer anchors than nms_pre. The padding's logits mark it.
            padding = torch.full((cfg.nms_pre,), LOWEST_SCORE)
            logits, indices = select_top(torch.cat([logits, padding]), cfg.nms_pre)
            is_anchor = logits > LOWEST_SCORE
            indices = torch.where(is_anchor, indices, 0)
            priors, deltas = (rows.index_select(0, indices)[None] for rows in (anchors, deltas))
            boxes = self.rpn_coder.decode(priors, deltas, image_size)[0]
            sides = boxes[:, 2:] - boxes[:, :2]
            is_large = sides[:, 0].minimum(sides[:, 1]) > cfg.get("min_bbox_size", -1)
            level_boxes.append(boxes)
            level_scores.append(torch.where(is_anchor & is_large, logits.sigmoid(), -1.0))
        boxes, scores = torch.stack(level_boxes), torch.stack(level_scores)
        scores, indices = select_nms_survivors(
            boxes, scores, cfg.nms.iou_threshold, _MIN_SCORE, cfg.max_per_img
        )
        return Proposals(boxes.flatten(0, 1)[indices][None], (scores > _MIN_SCORE)[None])

    def _refine(
        self, maps: Maps, proposals: Proposals, image_size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (1 or K, R, 4) boxes, and (K, R) scores that are -1 for padding."""
        head = self.model.roi_head
        if isinstance(head, RFCNRoIHead):
            boxes, scores = head.refine_proposals(maps, proposals, image_size)
            return boxes, scores[0].T
        outputs = head._bbox_forward(maps, flatten_rois(proposals.bboxes))
        deltas = outputs["bbox_pred"].reshape(proposals.bboxes.shape[1], -1, 4).transpose(0, 1)
        scores = F.softmax(outputs["cls_score"], dim=1)[:, :-1].T
        boxes = self.roi_coder.decode(proposals.bboxes, deltas, image_size)
        return boxes, torch.where(proposals.is_valid, scores, -1.0)
