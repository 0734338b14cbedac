"""mmsan's side of the benchmarks. Each function sets up a job, and returns it."""

import itertools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import MMLogger
from timing import Job, measure_throughput

import mmsan
import mmsan.models
from mmsan import apis
from mmsan.checkpoint.io import Checkpoint, write_checkpoint
from mmsan.config.family import get_family
from mmsan.engine import Runner
from mmsan.evaluation.protocols import evaluate_detections
from mmsan.inference.building import build_model
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth


def write_untrained_model(config: str, class_count: int, directory: Path) -> Path:
    """With random weights every class passes the score threshold, which is the worst case."""
    options = {"model.backbone.weights": None, "model.roi_head.bbox_head.num_classes": class_count}
    cfg, path = apis.load_config(config, options), directory / f"{config}_{class_count}.pth"
    torch.manual_seed(0)
    MMLogger.get_current_instance().setLevel("WARNING")  # It would list every tensor.
    model = build_model(cfg.model.to_dict())
    model.init_weights()
    classes = list(map(str, range(class_count)))
    write_checkpoint(path, Checkpoint(model.state_dict(), classes, cfg.to_dict()))
    return path


def prepare_detection(model: str, image: str, device: str, image_size: int | None = None) -> Job:
    detector = mmsan.load(model, device, image_size=image_size)
    return lambda: detector(image)


def prepare_evaluation(arrays: str) -> Job:
    """``speed.py`` saves the arrays: rows of image, label, box, and score or difficult flag."""
    det_rows, gt_rows = (
        np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1) for rows in np.load(arrays).values()
    )
    detections = [
        ImageDetections("", 0, 0, x[:, 2:6], x[:, 6], x[:, 1].astype(int)) for x in det_rows
    ]
    ground_truths = [
        GroundTruth(x[:, 2:6], x[:, 1].astype(int), x[:, 6] > 0, x[:, 6] > 1, x[:, 6])
        for x in gt_rows
    ]
    classes = list(map(str, range(20)))
    return lambda: evaluate_detections(ground_truths, detections, classes, "voc07")


def build_runner(config: str, data: str, work_dir: str, options: dict[str, Any]) -> Runner:
    """From random weights, as the peer, and with VOC's 20 classes whatever the data has."""
    options = {"model.backbone.weights": None, "own_data": None, "work_dir": work_dir, **options}
    cfg = apis.load_config(config, options)
    cfg = get_family(cfg.model).configure_training(cfg, Path(data))
    cfg.model.roi_head.bbox_head.num_classes = 20
    return Runner.from_cfg(cfg)


def prepare_iteration(*arguments: Any) -> Job:
    """One training iteration of ``build_runner(*arguments)``."""
    runner = build_runner(*arguments)
    runner.model.init_weights()
    optimizer = runner.build_optim_wrapper(runner.optim_wrapper)
    batches = itertools.chain.from_iterable(itertools.repeat(runner.train_dataloader))
    return lambda: runner.model.train().train_step(next(batches), optimizer)


def prepare_throughput(seconds: tuple[float, float], *arguments: Any) -> Job:
    """The job gives the images per second of ``build_runner(*arguments)``."""
    runner = build_runner(*arguments)
    return lambda: measure_throughput(runner, *seconds)


def prepare_help() -> Job:
    return lambda: subprocess.run([sys.executable, "-m", "mmsan", "--help"], capture_output=True)
