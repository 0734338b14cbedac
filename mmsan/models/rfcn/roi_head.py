"""R-FCN's second stage. Shapes: B images, R RoIs of an image, K classes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.layers import multiclass_nms
from mmdet.models.roi_heads import StandardRoIHead
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmsan.models.rfcn.assigner import IGNORED, assign_batch
from mmsan.models.rfcn.losses import SampledPriors, sample_priors
from mmsan.models.rfcn.targets import (
    Proposals,
    Targets,
    collect_sizes,
    pad_proposals,
    pad_targets,
)

Maps = tuple[Tensor, ...]
# (B, R, 4) boxes in input pixels -> their logits and (B, R, 4) deltas.
BoxScorer = Callable[[Tensor], tuple[Tensor, Tensor]]


@MODELS.register_module()
class RFCNRoIHead(StandardRoIHead):
    """A RoI head without an extractor: its ``RFCNHead`` convolves first, and then pools.

    Everything before the final NMS works on the whole padded batch, with fixed shapes.
    """

    def init_bbox_head(self, bbox_roi_extractor: None, bbox_head: ConfigDict) -> None:
        self.bbox_head = MODELS.build(bbox_head)

    def build_scorer(self, maps: Maps) -> BoxScorer:
        """Return the function that scores boxes on the neck's maps."""
        score = self.bbox_head.build_scorer(maps[0], maps[0].shape[0])
        return lambda boxes: score(boxes, None)

    def compute_losses(
        self, maps: Maps, proposals: Proposals, targets: Targets
    ) -> tuple[dict[str, Tensor], SampledPriors]:
        """Return the head's losses, as means over its passes, and the first pass's RoIs."""
        head, score = self.bbox_head, self.build_scorer(maps)
        first_rois = rois = self._sample_first_pass(proposals, targets)
        losses: dict[str, Any] = {}
        for pass_number in range(1, head.num_passes + 1):
            logits, deltas = score(rois.bboxes)
            for name, loss in head.compute_losses(logits, deltas, rois, self.train_cfg).items():
                losses[name] = losses.get(name, 0) + loss / head.num_passes
            if pass_number < head.num_passes:
                boxes = head.batch_coder.decode(rois.bboxes, deltas.detach(), targets.image_sizes)
                assigned = assign_batch(self.bbox_assigner, boxes, rois.is_sampled, targets)
                rois = sample_priors(self.bbox_sampler, boxes, assigned, targets)
        return losses, first_rois

    def _sample_first_pass(self, proposals: Proposals, targets: Targets) -> SampledPriors:
        boxes, assigned = proposals.bboxes, assign_batch(self.bbox_assigner, *proposals, targets)
        if getattr(self.bbox_sampler, "add_gt_as_proposals", False):
            gt_numbers = targets.is_gt.cumsum(dim=1).masked_fill_(~targets.is_gt, IGNORED)
            boxes = torch.cat([targets.gt_bboxes, boxes], dim=1)
            assigned = torch.cat([gt_numbers, assigned], dim=1)
        return sample_priors(self.bbox_sampler, boxes, assigned, targets)

    def refine_proposals(
        self, maps: Maps, proposals: Proposals, image_sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (B, R, 4) boxes and their (B, R, K) scores, which are -1 for padding."""
        head, score, boxes = self.bbox_head, self.build_scorer(maps), proposals.bboxes
        for _ in range(head.num_passes):
            logits, deltas = score(boxes)
            boxes = head.batch_coder.decode(boxes, deltas, image_sizes)
        return boxes, head.compute_scores(logits).masked_fill(~proposals.is_valid[..., None], -1)

    def select_detections(
        self, boxes: Tensor, scores: Tensor, samples: SampleList, rescale: bool
    ) -> list[InstanceData]:
        """Apply the exact final NMS to each image's part of ``refine_proposals``'s result."""
        cfg, results = self.test_cfg, []
        scores = F.pad(scores, (0, 1))  # mmdet drops the last column, as the background.
        if rescale:
            factors = boxes.new_tensor([[1 / s for s in x.scale_factor] * 2 for x in samples])
            boxes = boxes * factors[:, None]
        for image_boxes, image_scores in zip(boxes, scores, strict=True):
            rows, labels = multiclass_nms(
                image_boxes, image_scores, cfg.score_thr, cfg.nms, cfg.max_per_img
            )
            results.append(InstanceData(bboxes=rows[:, :4], scores=rows[:, 4], labels=labels))
        return results

    def loss(
        self, maps: Maps, proposals: list[InstanceData], samples: SampleList, **kwargs: Any
    ) -> dict[str, Tensor]:
        """mmdet's interface, for its own detectors and RPNs."""
        targets = pad_targets(samples, maps[0].device)
        return self.compute_losses(maps, pad_proposals(proposals), targets, **kwargs)[0]

    def predict(
        self, maps: Maps, proposals: list[InstanceData], samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """mmdet's interface, for its own detectors and RPNs."""
        image_sizes = collect_sizes(samples, "img_shape", maps[0].device)
        boxes, scores = self.refine_proposals(maps, pad_proposals(proposals), image_sizes)
        return self.select_detections(boxes, scores, samples, rescale)

    def _bbox_forward(self, maps: Maps, rois: Tensor) -> dict[str, Tensor]:
        """mmdet's interface: the first pass on (R, 5) RoIs of any of the images."""
        logits, deltas = self.build_scorer(maps)(rois[None, :, 1:].expand(len(maps[0]), -1, -1))
        index = (rois[:, 0].long(), torch.arange(rois.shape[0], device=rois.device))
        return {"cls_score": logits[index], "bbox_pred": deltas[index]}
