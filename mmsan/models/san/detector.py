"""The two-stage detectors that give SAN's loss access to the images and the backbone."""

import copy
from functools import partial
from typing import Any

from mmdet.models.detectors import TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from torch import Tensor

from mmsan.models.rfcn.detector import RFCN
from mmsan.models.rfcn.roi_head import Maps
from mmsan.models.rfcn.targets import Proposals, Targets
from mmsan.models.san.loss import crop_patches
from mmsan.models.san.roi_head import SANRoIHead


@MODELS.register_module()
class SANDetector(TwoStageDetector):
    """mmdet's two-stage detector, which passes a patch encoder to its ``SANRoIHead``.

    Building it with R-FCN's heads gives a ``SANRFCN``.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "SANDetector":
        rpn_type = str((kwargs.get("rpn_head") or {}).get("type"))
        has_extractor = (kwargs.get("roi_head") or {}).get("bbox_roi_extractor")
        is_rfcn = rpn_type.endswith("Res4RPNHead") and not has_extractor
        return super().__new__(SANRFCN if cls is SANDetector and is_rfcn else cls)

    def loss(self, images: Tensor, samples: SampleList) -> dict[str, Tensor]:
        if not isinstance(self.roi_head, SANRoIHead):
            return super().loss(images, samples)
        maps, losses = self.extract_feat(images), {}
        if self.with_rpn:
            rpn_samples = copy.deepcopy(samples)
            for sample in rpn_samples:
                sample.gt_instances.labels.zero_()
            cfg = self.train_cfg.get("rpn_proposal", self.test_cfg.rpn)
            losses, proposals = self.rpn_head.loss_and_predict(maps, rpn_samples, proposal_cfg=cfg)
            losses = {key if "rpn" in key else f"rpn_{key}": loss for key, loss in losses.items()}
        else:
            proposals = [sample.proposals for sample in samples]
        encoder = partial(self.encode_patches, images)
        return losses | self.roi_head.loss(maps, proposals, samples, encode_patches=encoder)

    def encode_patches(self, images: Tensor, rois: Tensor, size: int) -> Maps:
        """Return the neck's maps of (R, 5) RoIs, each cropped and resized to ``size`` squared.

        They are computed in evaluation mode, so that they move no running statistics.
        """
        training_modules = [module for module in self.modules() if module.training]
        for module in training_modules:  # `train()` would also redo each backbone's freezing.
            object.__setattr__(module, "training", False)
        try:
            return self.extract_feat(crop_patches(images, rois, size))
        finally:
            for module in training_modules:
                object.__setattr__(module, "training", True)


class SANRFCN(RFCN, SANDetector):
    """R-FCN with SAN."""

    def _compute_roi_losses(
        self, images: Tensor, maps: Maps, proposals: Proposals, targets: Targets
    ) -> dict[str, Tensor]:
        if not isinstance(self.roi_head, SANRoIHead):
            return super()._compute_roi_losses(images, maps, proposals, targets)
        encoder = partial(self.encode_patches, images)
        return self.roi_head.compute_losses(maps, proposals, targets, encoder)[0]
