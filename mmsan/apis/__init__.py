"""The entry points that the command line and Python programs call.

Each is imported on first use, so that those which need no PyTorch start without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmsan.apis.analysis.discnn import analyze_patches
    from mmsan.apis.analysis.errors import analyze_errors
    from mmsan.apis.analysis.san import (
        analyze_cam,
        analyze_rmse,
        analyze_robustness,
        analyze_scales,
    )
    from mmsan.apis.data import browse, check, convert
    from mmsan.apis.detection import detect_files
    from mmsan.apis.exporting import export
    from mmsan.apis.labeling import label
    from mmsan.apis.loading import load
    from mmsan.apis.studies import study
    from mmsan.apis.training import evaluate, train
    from mmsan.config.loading import load_config
    from mmsan.datasets.downloads import download
    from mmsan.evaluation.file_evaluation import score_file
    from mmsan.inference.detector import Detector

_MODULES = {
    "Detector": "inference.detector",
    "analyze_cam": "apis.analysis.san",
    "analyze_errors": "apis.analysis.errors",
    "analyze_patches": "apis.analysis.discnn",
    "analyze_rmse": "apis.analysis.san",
    "analyze_robustness": "apis.analysis.san",
    "analyze_scales": "apis.analysis.san",
    "browse": "apis.data",
    "check": "apis.data",
    "convert": "apis.data",
    "detect_files": "apis.detection",
    "download": "datasets.downloads",
    "evaluate": "apis.training",
    "export": "apis.exporting",
    "label": "apis.labeling",
    "load": "apis.loading",
    "load_config": "config.loading",
    "score_file": "evaluation.file_evaluation",
    "study": "apis.studies",
    "train": "apis.training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mmsan.apis' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mmsan.{_MODULES[name]}"), name)
