import importlib.util
import pkgutil
import re
import subprocess
import sys

import cv2
import pytest
import torch
from helpers import create_batch, run_python
from mmcv.utils import ext_loader
from mmengine import Config
from mmengine.utils.dl_utils import misc

from mmsan import UserError
from mmsan.compat import has_mmcv_kernels, python314
from mmsan.compat.opencv import require_opencv

UPSTREAM_BASE = "_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'"
SAN_BASE = "_base_ = 'mmsan::san/rfcn_r101_voc.py'"


def test_unpatched_mmengine_fails_on_package_bases(tmp_path):
    (tmp_path / "upstream.py").write_text(UPSTREAM_BASE)
    (tmp_path / "san.py").write_text(SAN_BASE)
    code = """
from mmengine import Config
for name in ("upstream.py", "san.py"):
    try:
        Config.fromfile(name)
    except Exception as error:
        print(error)
"""
    errors = run_python(code, tmp_path)
    assert "does not support to load mmsan" in errors
    assert ("pkg_resources" in errors) == (importlib.util.find_spec("pkg_resources") is None)


def test_mmsan_base_resolves_outside_checkout(tmp_path):
    (tmp_path / "custom.py").write_text(SAN_BASE + "\nmodel = dict(roi_head=dict(pooling='max'))")
    code = """
import mmsan.models
from mmdet.apis import init_detector
model = init_detector("custom.py", device="cpu")
print(type(model.roi_head).__name__, model.roi_head.pooling, model.backbone.depth)
"""
    assert "RoIHead max 101" in run_python(code, tmp_path)


@pytest.mark.skipif(not has_mmcv_kernels("cpu"), reason="needs compiled mmcv")
def test_custom_imports_registers_models_with_compiled_mmcv(tmp_path):
    from mmsan.apis import load_config

    load_config("san/rfcn_tiny_scenes").dump(tmp_path / "custom.py")
    code = """
from mmdet.apis import init_detector
print(type(init_detector("custom.py", device="cpu").roi_head).__name__)
"""
    assert run_python(code, tmp_path).splitlines()[-1].startswith("SAN")


def test_upstream_faster_rcnn_trains_and_predicts(tmp_path):
    from mmdet.registry import MODELS
    from mmengine.registry import DefaultScope

    (tmp_path / "upstream.py").write_text(UPSTREAM_BASE)
    cfg = Config.fromfile(tmp_path / "upstream.py")
    cfg.model.test_cfg.rpn.max_per_img = cfg.model.train_cfg.rpn_proposal.max_per_img = 20
    cfg.model.test_cfg.rcnn.score_thr = 0
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model)
    batch = create_batch([[[10, 10, 60, 70]]])
    model(*batch, mode="loss")["loss_cls"].backward()
    assert model.neck.fpn_convs[0].conv.weight.grad.any()
    assert len(model.eval()(*batch, mode="predict")[0].pred_instances) > 0


def test_require_opencv_error_names_headless_build(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text(
        "raise ImportError('libGL.so.1: cannot open shared object file')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2")
    with pytest.raises(UserError, match=r"libGL.*opencv-python-headless"):
        require_opencv()


@pytest.mark.skipif(torch.cuda.is_available(), reason="mmengine works on a GPU")
def test_unpatched_launcher_requires_gpu(monkeypatch):
    """tests/engine/test_distributed.py tests the workaround."""
    from mmengine.dist.utils import _init_dist_pytorch

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises((RuntimeError, AttributeError), match=r"(?i)cuda|nvidia"):
        _init_dist_pytorch("gloo")


def test_mmcv_full_available_works_without_find_loader(monkeypatch):
    monkeypatch.delattr(pkgutil, "find_loader", raising=False)  # As in Python 3.14.
    for module in (misc, ext_loader):
        monkeypatch.setattr(module, "pkgutil", pkgutil)
    with pytest.raises(AttributeError):
        misc.mmcv_full_available()  # Without the workaround.
    python314.install()
    assert misc.mmcv_full_available() == ext_loader.check_ops_exist() == has_mmcv_kernels("cpu")


@pytest.mark.skipif(
    not re.search(r"Parallel framework: +OpenMP", cv2.getBuildInformation()),
    reason="this OpenCV does not use OpenMP",
)
def test_import_disables_dynamic_openmp_threads(tmp_path):
    code = """
import ctypes, torch, cv2
dynamic = ctypes.CDLL(torch._C.__file__).omp_get_dynamic
print(dynamic())
import mmsan.models
print(dynamic())
"""
    assert run_python(code, tmp_path).split() == ["1", "0"]  # Before and after.


def test_mmdet_tools_runs_browse_dataset(scenes, tmp_path):
    (tmp_path / "custom.py").write_text("_base_ = 'mmsan::san/rfcn_tiny_scenes.py'")
    command = [sys.executable, "-m", "mmsan.cli.mmdet_tools", "analysis_tools/browse_dataset.py"]
    command += ["custom.py", "--not-show", "--output-dir", "out", "--cfg-options"]
    command += [f"train_dataloader.dataset.{key}" for key in (f"data_root={scenes}", "indices=2")]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    assert len(list(tmp_path.glob("out/*.jpg"))) == 2
