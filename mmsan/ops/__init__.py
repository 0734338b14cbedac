"""Pooling and deformable operators: tensors in, tensors out."""

from mmsan.ops.deform_conv import deform_conv2d
from mmsan.ops.deform_psroi import deform_psroi_pool
from mmsan.ops.psroi import psroi_pool

__all__ = ["deform_conv2d", "deform_psroi_pool", "psroi_pool"]
