"""Position-sensitive RoI pooling (Dai et al., R-FCN, 2016).

Shapes: N images, C classes, R RoIs, k x k bins, H x W cells.
"""

from torch import Tensor

from mmsan.compat import has_mmcv_kernels
from mmsan.ops.axes import split_axis
from mmsan.ops.bin_kernels import pool_bins_mmcv, pool_bins_portable
from mmsan.ops.bins import prepare_bins


def psroi_pool(
    maps: Tensor, rois: Tensor, output_size: int, spatial_scale: float, sampling_ratio: int = 2
) -> Tensor:
    """Average each bin of each RoI over that bin's own channels.

    Samples are bilinear and lie at the centres of sub-bins, with a half-pixel shift and no
    rounding. A sample more than one cell outside the map counts as zero.

    Args:
        maps: (N, C*k*k, H, W). Class c of the bin (row, column) is channel (c*k + row)*k + column.
        rois: (R, 5): image index, x1, y1, x2, y2, in input pixels. A RoI that is not finite pools
            to zero. RoIs get no gradient.
        output_size: k.
        spatial_scale: Cells per input pixel.
        sampling_ratio: Samples along each side of a bin.

    Returns:
        (R, C, k, k), in the dtype of ``maps``.
    """
    image, bins = prepare_bins(maps, rois, output_size, spatial_scale, sampling_ratio)
    compiled = has_mmcv_kernels(maps.device.type) and len(rois) > 0
    kernel = pool_bins_mmcv if compiled else pool_bins_portable
    by_bin = split_axis(maps.to(bins.dtype), 1, -1, output_size**2)
    pooled = kernel(by_bin, image, bins, sampling_ratio)
    return split_axis(pooled.transpose(1, 2), 2, output_size, output_size).to(maps.dtype)
