"""What mmcv, mmengine and mmdet need to run on current Python and PyTorch.

Importing this package applies each workaround where it is needed, and then imports mmdet. It must
therefore come before ``mmdet.models``. It imports PyTorch; ``mmsan.utils`` does not.
"""

# ruff: noqa: F401
from mmsan.compat.lazy_imports import defer_heavy_imports, load_classes_on_demand
from mmsan.compat.opencv import disable_dynamic_threads, require_opencv

require_opencv()  # First, or the imports below would fail with a traceback.
disable_dynamic_threads()

with defer_heavy_imports():
    from mmsan.compat import checkpoints, config_paths, dense_kernels, mmcv_ext, python314
    from mmsan.compat.mmcv_ext import has_mmcv_kernels

    mmcv_ext.install()
    config_paths.install()
    checkpoints.install()
    python314.install()

    import mmdet.datasets
    import mmdet.visualization

    from mmsan.compat import ssd  # Imports mmdet.models.

    ssd.install()

load_classes_on_demand()

__all__ = ["has_mmcv_kernels"]
