"""R-FCN as a whole: backbone, neck, RPN and RoI head on a padded batch."""

from typing import Any

from mmdet.models.detectors import TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import ConfigDict
from torch import Tensor

from mmsan.models.backbones.layout import FeatureLayout, get_backbone_layout, get_neck_layout
from mmsan.models.data_preprocessor import BatchDataPreprocessor
from mmsan.models.rfcn.roi_head import Maps, RFCNRoIHead
from mmsan.models.rfcn.rpn_head import Res4RPNHead
from mmsan.models.rfcn.targets import Proposals, Targets, collect_sizes, pad_targets
from mmsan.utils.errors import UserError


@MODELS.register_module()
class RFCN(TwoStageDetector):
    """A two-stage detector whose loss and prediction have fixed shapes and no host round trip.

    The backbone decides the input normalization, and the ``in_channels`` and strides of the other
    parts. The anchors keep their size in pixels, which is ``scales`` times the configured stride.

    Args:
        rpn_head: A ``Res4RPNHead``.
        roi_head: An ``RFCNRoIHead``, or a subclass.
        data_preprocessor: A ``DetDataPreprocessor`` is built as a ``BatchDataPreprocessor``.
        **kwargs: Those of mmdet's ``TwoStageDetector``.
    """

    def __init__(
        self,
        backbone: ConfigDict,
        neck: ConfigDict,
        rpn_head: ConfigDict,
        roi_head: ConfigDict,
        train_cfg: ConfigDict | None = None,
        test_cfg: ConfigDict | None = None,
        data_preprocessor: ConfigDict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, train_cfg=train_cfg, test_cfg=test_cfg, **kwargs)
        layout = get_backbone_layout(self.backbone)
        self.neck = MODELS.build(ConfigDict(neck, in_channels=list(layout.channels)))
        self._build_heads(rpn_head, roi_head, get_neck_layout(self.neck, layout))
        preprocessor = {**(data_preprocessor or {}), **getattr(self.backbone, "preprocessing", {})}
        if preprocessor.get("type") in (None, "DetDataPreprocessor"):
            preprocessor["type"] = BatchDataPreprocessor
        self.data_preprocessor = MODELS.build(preprocessor)

    def _build_heads(self, rpn: ConfigDict, roi: ConfigDict, layout: FeatureLayout) -> None:
        """The RPN reads the neck's last map, and the RoI head its first."""
        train_cfg, anchors, stride = self.train_cfg or {}, rpn.anchor_generator, layout.strides[-1]
        anchors = {**anchors, "strides": [stride]}
        if "scales" in anchors and "base_sizes" not in anchors:
            factor = rpn.anchor_generator.strides[0] / stride
            anchors["scales"] = [scale * factor for scale in anchors["scales"]]
        self.rpn_head = MODELS.build(
            ConfigDict(
                rpn,
                in_channels=layout.channels[-1],
                anchor_generator=anchors,
                train_cfg=train_cfg.get("rpn"),
                test_cfg=self.test_cfg.rpn,
            )
        )
        bbox_head = {**roi.bbox_head, "in_channels": layout.channels[0]}
        self.roi_head = MODELS.build(
            ConfigDict(
                roi,
                bbox_head={**bbox_head, "stride": layout.strides[0]},
                train_cfg=train_cfg.get("rcnn"),
                test_cfg=self.test_cfg.rcnn,
            )
        )
        if not (isinstance(self.rpn_head, Res4RPNHead) and isinstance(self.roi_head, RFCNRoIHead)):
            raise UserError(
                f"RFCN takes a Res4RPNHead and an RFCNRoIHead, got {rpn.type} and {roi.type}."
            )

    def loss(self, images: Tensor, samples: SampleList) -> dict[str, Tensor]:
        """Return the scalar losses of (B, 3, H, W) preprocessed images."""
        targets, maps = pad_targets(samples, images.device), self.extract_feat(images)
        cfg = self.train_cfg.get("rpn_proposal", self.test_cfg.rpn)
        losses, proposals = self.rpn_head.compute_losses_and_proposals(maps, targets, cfg)
        return losses | self._compute_roi_losses(images, maps, proposals, targets)

    def _compute_roi_losses(
        self, images: Tensor, maps: Maps, proposals: Proposals, targets: Targets
    ) -> dict[str, Tensor]:
        return self.roi_head.compute_losses(maps, proposals, targets)[0]

    def predict(self, images: Tensor, samples: SampleList, rescale: bool = True) -> SampleList:
        """Set each sample's ``pred_instances``, in the original pixels if ``rescale`` is true."""
        if samples[0].get("proposals") is not None:
            return super().predict(images, samples, rescale)
        image_sizes = collect_sizes(samples, "img_shape", images.device)
        boxes, scores = self.compute_candidates(images, image_sizes)
        detections = self.roi_head.select_detections(boxes, scores, samples, rescale)
        return self.add_pred_to_datasample(samples, detections)

    def compute_candidates(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, R, 4) boxes and (B, R, K) scores that the final NMS takes."""
        maps = self.extract_feat(images)
        anchors = self.rpn_head.score_anchors(maps)
        proposals, _ = self.rpn_head.propose(anchors, image_sizes, self.test_cfg.rpn)
        return self.roi_head.refine_proposals(maps, proposals, image_sizes)
