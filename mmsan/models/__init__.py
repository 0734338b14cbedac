"""Importing this package registers everything that the built-in configs name."""

import mmsan.compat

# isort: split
import mmsan.datasets.dataset
import mmsan.datasets.sampler
import mmsan.datasets.transforms
import mmsan.engine
import mmsan.evaluation.metrics
import mmsan.inference.tiled_loops
import mmsan.models.backbones.cache_hook
import mmsan.models.box_family
import mmsan.models.discnn
import mmsan.models.san.family
import mmsan.models.san.hook  # noqa: F401
from mmsan.models.backbones.resnet import DilatedResNet, ImageNetResNet
from mmsan.models.backbones.timm_backbone import TimmBackbone
from mmsan.models.data_preprocessor import BatchDataPreprocessor
from mmsan.models.discnn import DisCNNDetector
from mmsan.models.necks.fusion_neck import FusionNeck
from mmsan.models.necks.rfcn_neck import RFCNNeck
from mmsan.models.rfcn.assigner import CrowdAwareAssigner
from mmsan.models.rfcn.bbox_head import RFCNHead
from mmsan.models.rfcn.deformable_head import DeformableRFCNHead
from mmsan.models.rfcn.detector import RFCN
from mmsan.models.rfcn.iou_aware_head import IoUAwareRFCNHead
from mmsan.models.rfcn.roi_head import RFCNRoIHead
from mmsan.models.rfcn.rpn_head import Res4RPNHead
from mmsan.models.san.detector import SANDetector
from mmsan.models.san.roi_head import SANRoIHead

__all__ = [
    "RFCN",
    "BatchDataPreprocessor",
    "CrowdAwareAssigner",
    "DeformableRFCNHead",
    "DilatedResNet",
    "DisCNNDetector",
    "FusionNeck",
    "ImageNetResNet",
    "IoUAwareRFCNHead",
    "RFCNHead",
    "RFCNNeck",
    "RFCNRoIHead",
    "Res4RPNHead",
    "SANDetector",
    "SANRoIHead",
    "TimmBackbone",
]
