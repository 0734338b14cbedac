"""The second stage with SAN, for R-FCN and for mmdet's standard two-stage detectors.

Shapes: B images; R RoIs, each an image index and corners in input pixels; C channels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.models.roi_heads import StandardRoIHead
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from mmsan.models.rfcn.bbox_head import RFCNHead
from mmsan.models.rfcn.losses import SampledPriors
from mmsan.models.rfcn.roi_head import BoxScorer, Maps, RFCNRoIHead
from mmsan.models.rfcn.sampler import sample_indices
from mmsan.models.rfcn.targets import Proposals, Targets, pad_proposals, pad_targets
from mmsan.models.san.branches import ScaleBranches, assign_branches
from mmsan.models.san.loss import (
    POOLING_METHODS,
    compute_scale_aware_loss,
    pool_bins,
    sample_fixed_rois,
)
from mmsan.models.san.partitions import PAPER_SIZES
from mmsan.ops.boxes import flatten_rois, gather_rows
from mmsan.utils.errors import UserError

# (R, 5) RoIs and a side in pixels -> the neck's maps of those patches of the current batch.
PatchEncoder = Callable[[Tensor, int], Maps]


@MODELS.register_module()
class SANRoIHead(StandardRoIHead):
    """Gives the box head ``features + branch(features)``, with the branch for each RoI's size.

    Building it gives a ``SANPooledRoIHead`` if there is a ``bbox_roi_extractor``, and otherwise a
    ``SANRFCNRoIHead``. Sizes are sqrt(w * h) in the resized image's pixels.

    Args:
        partitions: The sizes at which one range ends and the next begins, or ``auto``. With
            ``()`` there is one branch, which adds SAN's layer without its routing.
        reference_size: Side of the patches whose features the branches learn to imitate, or
            ``auto``.
        branch_init: ``identity`` or ``gaussian``.
        branch_relu: Only for features that are never negative. By default R-FCN alone has it.
        pooling: How the scale-aware loss pools a RoI: ``avg`` or ``max``.
        patches_per_image: RoIs that the scale-aware loss samples from each image.
        loss_weight: Of ``loss_san``, which sums over the channels. By default it is 1 / channels.
            With 0 this is the paper's SAN0, and no patch is computed.
        patch_jitter: If it is set, those RoIs are not proposals. They are the same in every epoch:
            the ground-truth boxes, moved and resized by about this fraction of their sides.
        branch_first: The scale-aware loss averages a RoI's bins after the branch, not before it.
        **kwargs: Those of mmdet's ``StandardRoIHead``.
    """

    strides: Sequence[float]

    def __new__(cls, *args: Any, **kwargs: Any) -> "SANRoIHead":
        variant = SANPooledRoIHead if kwargs.get("bbox_roi_extractor") else SANRFCNRoIHead
        return super().__new__(variant if cls is SANRoIHead else cls)

    def __init__(
        self,
        partitions: Sequence[float] | str = PAPER_SIZES.partitions,
        reference_size: int | str = PAPER_SIZES.reference_size,
        branch_init: str = "identity",
        branch_relu: bool | None = None,
        pooling: str = "avg",
        patches_per_image: int = 8,
        loss_weight: float | None = None,
        patch_jitter: float | None = None,
        branch_first: bool = False,
        **kwargs: Any,
    ) -> None:
        if pooling not in POOLING_METHODS:
            raise UserError(f"pooling must be 'avg' or 'max', got {pooling!r}.")
        if patches_per_image < 1:
            raise UserError(f"patches_per_image must be >= 1, got {patches_per_image}.")
        if loss_weight is not None and loss_weight < 0:
            raise UserError(f"loss_weight must be >= 0, got {loss_weight}.")
        if isinstance(kwargs.get("bbox_head"), list):
            raise UserError("SANRoIHead replaces StandardRoIHead. It does not fit a cascade.")
        super().__init__(**kwargs)
        is_rfcn = isinstance(self, RFCNRoIHead)
        if isinstance(self.bbox_head, RFCNHead) != is_rfcn:
            raise UserError("SANRoIHead takes either an RFCNHead or a bbox_roi_extractor.")
        if self.with_mask and self.share_roi_extractor:
            raise UserError("With SAN, a mask head needs a separate mask_roi_extractor.")
        if is_rfcn:
            self.strides, channels = [self.bbox_head.stride], self.bbox_head.in_channels
        else:
            extractor = self.bbox_roi_extractor
            self.strides, channels = extractor.featmap_strides, extractor.out_channels
        if pooling == "max" and len(self.strides) > 1:
            raise UserError("pooling='max' is for a single feature map. With FPN, use 'avg'.")
        self.pooling, self.patches_per_image = pooling, patches_per_image
        self.patch_jitter, self.branch_first = patch_jitter, branch_first
        self.loss_weight = 1 / channels if loss_weight is None else loss_weight
        relu = is_rfcn if branch_relu is None else branch_relu
        self.branches = ScaleBranches(channels, partitions, reference_size, branch_init, relu)

    @property
    def partitions(self) -> tuple[float, ...]:
        return self.branches.partitions

    @property
    def reference_size(self) -> int:
        return self.branches.reference_size

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any) -> None:
        """A box head that comes without branches is from a detector without SAN."""
        children = {
            key.removeprefix(prefix).partition(".")[0] for key in state if key.startswith(prefix)
        }
        if "bbox_head" in children and "branches" not in children:
            self.branches.make_transparent()
            state.update(self.branches.state_dict(prefix=f"{prefix}branches."))
        super()._load_from_state_dict(state, prefix, *args)

    def compute_san_losses(
        self, maps: Maps, rois: Proposals, targets: Targets, encode_patches: PatchEncoder | None
    ) -> dict[str, Tensor]:
        """Return ``loss_san`` on a sample of the second stage's ``rois``, or nothing for SAN0."""
        self.branches.require_sizes()
        if not self.loss_weight:
            return {}
        if encode_patches is None:
            raise UserError(
                "SAN's scale-aware loss needs the images: set model.type='SANDetector'."
            )
        if self.patch_jitter is None:
            indices, is_valid = sample_indices(rois.is_valid, self.patches_per_image)
            boxes = gather_rows(rois.bboxes, indices)
        else:
            boxes, is_valid = sample_fixed_rois(targets, self.patches_per_image, self.patch_jitter)
        patch_rois, size = flatten_rois(boxes), self.reference_size
        with torch.no_grad():  # Fig. 5: this loss trains the branches and nothing else.
            target = self.average_patch_features(encode_patches(patch_rois, size), size)
            bins = self.pool_roi_features(maps, patch_rois)
        predicted = self.apply_branches(bins, patch_rois)
        loss = compute_scale_aware_loss(predicted, target, is_valid.flatten())
        return {"loss_san": self.loss_weight * loss}

    def pool_roi_features(self, maps: Maps, rois: Tensor) -> Tensor:
        """(R, C, h, w): the features of the RoIs within their images."""
        if len(self.strides) > 1:
            return self.bbox_roi_extractor(maps[: len(self.strides)], rois).float()
        return pool_bins(maps[0], rois, self.strides[0], self.pooling)

    def apply_branches(self, bins: Tensor, rois: Tensor) -> Tensor:
        """(R, C): what the branches make of those features, averaged over space."""
        features = bins if self.branch_first else bins.mean(dim=(2, 3), keepdim=True)
        return self.branches.route(features, rois).mean(dim=(2, 3))

    def average_patch_features(self, maps: Maps, size: int) -> Tensor:
        """(R, C) from the maps of R square patches, on the level that a RoI of ``size`` takes."""
        if len(self.strides) == 1:
            return maps[0].float().mean(dim=(2, 3))
        box = torch.tensor([0.0, 0, size, size], device=maps[0].device)
        rois = flatten_rois(box.expand(len(maps[0]), 1, 4))
        return self.pool_roi_features(maps, rois).mean(dim=(2, 3))


class SANRFCNRoIHead(SANRoIHead, RFCNRoIHead):
    """A branch acts on the neck's whole map, and each RoI is pooled from its branch's map."""

    def build_scorer(self, maps: Maps) -> BoxScorer:
        score = self.bbox_head.build_scorer(self.branches.merge_maps(maps[0]), maps[0].shape[0])
        return lambda boxes: score(boxes, assign_branches(boxes, self.partitions))

    def compute_losses(
        self,
        maps: Maps,
        proposals: Proposals,
        targets: Targets,
        encode_patches: PatchEncoder | None = None,
    ) -> tuple[dict[str, Tensor], SampledPriors]:
        losses, rois = super().compute_losses(maps, proposals, targets)
        sampled = Proposals(rois.bboxes, rois.is_sampled)
        return losses | self.compute_san_losses(maps, sampled, targets, encode_patches), rois


class SANPooledRoIHead(SANRoIHead):
    """A branch acts on each RoI's pooled features."""

    def _bbox_forward(self, maps: Maps, rois: Tensor) -> dict[str, Tensor]:
        pooled = self.bbox_roi_extractor(maps[: len(self.strides)], rois)
        features = self.branches.merge_pooled(pooled, rois)
        if self.with_shared_head:
            features = self.shared_head(features)
        logits, deltas = self.bbox_head(features)
        return {"cls_score": logits, "bbox_pred": deltas, "bbox_feats": features}

    def bbox_loss(self, maps: Maps, sampling_results: list[SamplingResult]) -> dict:
        results = super().bbox_loss(maps, sampling_results)
        # mmdet's `loss` returns this part alone, so the sampled RoIs travel in it.
        results["loss_bbox"]["rois"] = [InstanceData(bboxes=x.priors) for x in sampling_results]
        return results

    def loss(
        self,
        maps: Maps,
        proposals: list[InstanceData],
        samples: SampleList,
        encode_patches: PatchEncoder | None = None,
    ) -> dict[str, Tensor]:
        losses = super().loss(maps, proposals, samples)
        rois, targets = pad_proposals(losses.pop("rois")), pad_targets(samples, maps[0].device)
        return losses | self.compute_san_losses(maps, rois, targets, encode_patches)
