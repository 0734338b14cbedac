"""The runner, its training loop and hooks, and mixed precision."""

import mmsan.compat  # noqa: F401
from mmsan.engine.amp import BFloat16OptimWrapper, Float16OptimWrapper
from mmsan.engine.hooks import LastAndBestHook
from mmsan.engine.loop import ResumableLoop
from mmsan.engine.muon import MuonAdamW
from mmsan.engine.predictions import PredictionReportHook
from mmsan.engine.progress import ProgressHook
from mmsan.engine.report import ReportHook
from mmsan.engine.runner import Runner
from mmsan.engine.validation_loss import ValidationLossHook

__all__ = [
    "BFloat16OptimWrapper",
    "Float16OptimWrapper",
    "LastAndBestHook",
    "MuonAdamW",
    "PredictionReportHook",
    "ProgressHook",
    "ReportHook",
    "ResumableLoop",
    "Runner",
    "ValidationLossHook",
]
