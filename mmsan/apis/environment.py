"""What ``mmsan env`` reports."""

import platform

import cv2
import mmcv
import mmdet
import mmengine
import numpy
import torch
import torchvision

import mmsan
from mmsan.compat import has_mmcv_kernels
from mmsan.compat.lazy_imports import import_timm
from mmsan.engine.amp import has_bfloat16
from mmsan.ops.deform_psroi import has_mmcv_kernel


def describe_environment() -> dict[str, str]:
    """Return the package versions, the devices and the kernels in use, by name."""
    report = {"python": platform.python_version()}
    for package in (mmsan, torch, torchvision, mmengine, mmcv, mmdet, import_timm(), numpy, cv2):
        report[package.__name__] = str(package.__version__)
    is_compiled = has_mmcv_kernels("cpu")
    report["mmcv"] += " (compiled)" if is_compiled else " (lite)"
    report["cpu"] = f"{platform.machine()}, {torch.get_num_threads()} threads"
    report["cpu"] += ", bfloat16 for --amp" if has_bfloat16() else ""
    for index in range(torch.cuda.device_count()):
        report[f"cuda:{index}"] = torch.cuda.get_device_name(index)
    if not torch.cuda.is_available():
        report["cuda"] = "no GPU found"
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        report[f"psroi_pool on {device}"] = (
            "mmcv's kernel" if has_mmcv_kernels(device) else "portable kernel"
        )
        on_mmcv = has_mmcv_kernel(device)
        report[f"deform_psroi_pool on {device}"] = "mmcv's kernel" if on_mmcv else "portable kernel"
    report["NMS, RoIAlign"] = "mmcv's kernels" if is_compiled else "torchvision's kernels"
    return report
