"""Upstream MMDetection's side of the benchmarks. It runs in the peer's Python, without mmsan."""

import itertools
import multiprocessing
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmdet
import numpy as np
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.evaluation import eval_map
from mmengine.config import Config
from mmengine.runner import Runner
from timing import Job, measure_throughput

CONFIG = Path(mmdet.__file__).parent / ".mim/configs/pascal_voc/faster-rcnn_r50_fpn_1x_voc0712.py"


def prepare_detection(image: str, device: str) -> Job:
    """With random weights, whose low scores spare it most of the final NMS."""
    model = init_detector(str(CONFIG), device=device, palette="random")
    return lambda: inference_detector(model, image)


def prepare_evaluation(arrays: str) -> Job:
    """``speed.py`` saves the arrays: rows of image, label, box, and score or difficult flag."""
    # As mmengine's runner does. eval_map's pool could not import mmdet anew on mmcv-lite.
    multiprocessing.set_start_method("fork", force=True)
    det_rows, gt_rows = (
        np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1) for rows in np.load(arrays).values()
    )
    results = [[rows[rows[:, 1] == label, 2:] for label in range(20)] for rows in det_rows]
    annotations = [
        {
            f"{key}{suffix}": rows[rows[:, 6] == is_difficult][:, columns]
            for suffix, is_difficult in (("", 0), ("_ignore", 1))
            for key, columns in (("bboxes", slice(2, 6)), ("labels", 1))
        }
        for rows in gt_rows
    ]
    options = {"eval_mode": "11points", "nproc": torch.get_num_threads(), "logger": "silent"}
    return lambda: eval_map(results, annotations, **options)


def build_runner(data: str, classes: Sequence[str], work_dir: str, options: dict) -> Runner:
    """Its VOC config on a VOC tree's ``train`` and ``val``, with the rate scaled to 2 images."""
    cfg = Config.fromfile(CONFIG)
    for stage, pipeline in (("train", cfg.train_pipeline), ("val", cfg.test_pipeline)):
        cfg[f"{stage}_dataloader"].update(num_workers=0, persistent_workers=False)
        cfg[f"{stage}_dataloader"].dataset = {
            "type": "XMLDataset",
            "data_root": data,
            "ann_file": f"ImageSets/Main/{stage}.txt",
            "data_prefix": {"sub_data_root": ""},
            "metainfo": {"classes": list(classes)},
            "pipeline": pipeline,
            "test_mode": stage == "val",
        }
    cfg.model.roi_head.bbox_head.num_classes = len(classes)
    cfg.model.backbone.init_cfg = None
    cfg.optim_wrapper.optimizer.lr *= 2 / 8  # It is for 4 GPUs with 2 images each.
    cfg.update(work_dir=work_dir, log_level="ERROR", randomness={"seed": 0})
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    cfg.merge_from_dict(options)
    return Runner.from_cfg(cfg)


def prepare_iteration(*arguments: Any) -> Job:
    """One training iteration of ``build_runner(*arguments)``."""
    return _prepare_runner_iteration(build_runner(*arguments))


def _prepare_runner_iteration(runner: Runner) -> Job:
    runner.model.init_weights()
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    batches = itertools.chain.from_iterable(itertools.repeat(runner.train_dataloader))
    return lambda: runner.model.train().train_step(next(batches), runner.optim_wrapper)


def prepare_throughput(seconds: tuple[float, float], *arguments: Any) -> Job:
    """The job gives the images per second of ``build_runner(*arguments)``, in one long epoch."""
    runner = build_runner(*arguments)
    loader = runner._train_dataloader
    loader["dataset"] = {"type": "RepeatDataset", "times": 100, "dataset": loader["dataset"]}
    return lambda: measure_throughput(runner, *seconds)


def train_for(seconds: float, *arguments: Any) -> dict[str, float]:
    """Train with the config's tenfold decay after three quarters of the time, and evaluate."""
    runner = build_runner(*arguments)
    run_iteration, iterations = _prepare_runner_iteration(runner), 0
    groups = runner.optim_wrapper.param_groups
    learning_rate, start = groups[0]["lr"], time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        for group in groups:
            group["lr"] = learning_rate * (1 if progress < 0.75 else 0.1)
        run_iteration()
        iterations += 1
    runner._has_loaded = True
    return {"images": 2 * iterations, "mAP": runner.val()["pascal_voc/mAP"]}
