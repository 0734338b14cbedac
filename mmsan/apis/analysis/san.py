"""The entry points of the SAN paper's analyses. Each logs its finding and returns its files."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmsan.apis.analysis.arguments import (
    DEFAULT_FACTORS,
    PAPER_CONFIG,
    RESNET_DEPTHS,
    validate_arguments,
    validate_cam_weights,
)
from mmsan.apis.analysis.inputs import (
    load_box_detector,
    read_test_subset,
    read_training_pool,
    require_box_family,
)
from mmsan.config.loading import load_config
from mmsan.datasets.images import find_images, read_image
from mmsan.datasets.object_sizes import compute_object_sizes, find_resize_transform
from mmsan.evaluation.robustness import compute_ap_by_size, format_robustness_tables
from mmsan.inference.building import select_devices
from mmsan.inference.dataset_inference import compute_map_by_scale, detect_dataset
from mmsan.models import DilatedResNet
from mmsan.models.san.analysis import cam, plots, rmse, scales
from mmsan.models.san.partitions import PAPER_SIZES
from mmsan.structures.ground_truth import build_ground_truths
from mmsan.utils.errors import UserError
from mmsan.utils.files import compute_relative_names
from mmsan.utils.logging import logger
from mmsan.utils.progress import create_progress_bar
from mmsan.utils.tables import format_text_table
from mmsan.visualization.report import Report
from mmsan.visualization.robustness import plot_robustness


def analyze_cam(
    model: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path,
    weights: str | None = None,
    device: str | None = None,
) -> list[Path]:
    """Plot the channel activation matrix: which channels respond at which image size.

    Args:
        model: A detector's checkpoint, or a name such as ``resnet50`` for ImageNet weights.
        inputs: Images, or directories of them. The activations are averaged over all.
        out: The output directory.
        weights: A file or Hub repository with other weights for a bare ResNet.
        device: By default, a GPU if there is one.

    Returns:
        The paths of ``cam.png`` and ``cam.json``.

    Raises:
        UserError: An argument is invalid, or ``inputs`` contains no image.
    """
    validate_arguments(out, inputs)
    validate_cam_weights(model, weights)
    paths = [
        path
        for source in map(Path, inputs)
        for path in (find_images(source) if source.is_dir() else [source])
    ]
    if not paths:
        raise UserError(f"There are no images in {', '.join(map(str, inputs))}.")
    report = Report("cam", out)
    if str(model) in RESNET_DEPTHS:
        network = _build_resnet(str(model), weights, device)
    else:
        network = load_box_detector(model, device)[0].model
    size = network.roi_head.reference_size if rmse.has_san(network) else PAPER_SIZES.reference_size
    matrices = cam.compute_activation_matrices(network, _preprocess_images(network, paths), size)
    logger.info(cam.format_similarity_table(matrices, size))
    measurements = {
        "images": len(paths),
        "reference_size": size,
        "sizes": cam.SIZES,
        "matrices": [
            {key: np.asarray(value).tolist() for key, value in matrix._asdict().items()}
            for matrix in matrices
        ],
    }
    return report.save(measurements, {"": partial(plots.plot_activation_matrices, matrices, size)})


def _build_resnet(name: str, weights: str | None, device: str | None) -> Any:
    backbone = DilatedResNet(RESNET_DEPTHS[name], weights or f"timm/{name}.tv_in1k")
    backbone.init_weights()
    backbone.eval()
    preprocessor = MODELS.build(load_config(PAPER_CONFIG).model.data_preprocessor)
    target = select_devices(device)[0]
    return SimpleNamespace(backbone=backbone.to(target), data_preprocessor=preprocessor.to(target))


def _preprocess_images(network: Any, paths: Sequence[Path]) -> Iterator[Tensor]:
    with create_progress_bar("cam", len(paths), "image", keep=False) as progress_bar:
        for path in paths:
            pixels = torch.from_numpy(read_image(path)).permute(2, 0, 1)
            padded = network.data_preprocessor({"inputs": [pixels]})["inputs"]
            yield padded[:, :, : pixels.shape[1], : pixels.shape[2]]
            progress_bar.update()


def analyze_rmse(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    split: str | None = None,
    images: int = 300,
    device: str | None = None,
) -> list[Path]:
    """Measure how far objects' features are from the reference size's, before and after SAN.

    Args:
        model: The checkpoint of a detector with SAN.
        data: A dataset with boxes.
        out: The output directory.
        split: By default, the split that ``evaluate`` uses.
        images: The size of a seeded subset, or 0 for all images.
        device: By default, a GPU if there is one.

    Returns:
        The paths of ``rmse.png`` and ``rmse.json``.

    Raises:
        UserError: An argument is invalid, the model has no SAN, or the images have no objects.
    """
    validate_arguments(out, [data], images)
    report = Report("rmse", out)
    detector, config = load_box_detector(model, device)
    if not rmse.has_san(detector.model):
        raise UserError(f"`analyze rmse` compares features before and after SAN: {model} has none.")
    split, annotations = read_test_subset(data, split, images, [config])
    summary = rmse.compute_dataset_rmse(detector, annotations)
    logger.info(format_text_table(rmse.tabulate_rmse({Path(model).name: summary})).rstrip())
    measurements = {"split": split, "images": len(annotations.images), **summary}
    return report.save(measurements, {"": partial(plots.plot_rmse, summary)})


def analyze_scales(
    data: str | Path, out: str | Path, split: str | None = None, config: str | Path = PAPER_CONFIG
) -> list[Path]:
    """Plot the object sizes by class, and derive partitions and a reference size for SAN.

    Args:
        data: A dataset with boxes.
        out: The output directory.
        split: By default, all images that are available for training.
        config: Sizes are measured after the resizing of its test pipeline.

    Returns:
        The paths of ``scales.png`` and ``scales.json``.

    Raises:
        UserError: An argument is invalid, or the split has no objects.
    """
    validate_arguments(out, [data])
    report, cfg = Report("scales", out), load_config(config)
    require_box_family(cfg, config)
    resize = find_resize_transform(cfg.test_dataloader.dataset.pipeline)
    split, annotations = read_training_pool(data, split)
    sizes = np.concatenate(
        [
            compute_object_sizes(image.boxes[~image.ignore], (image.width, image.height), resize)
            for image in annotations.images
        ]
    )
    summary = scales.summarize_sizes(sizes, scales.list_object_classes(annotations))
    logger.info(scales.format_size_summary(summary, config))
    scale = resize and resize["scale"]
    measurements = {"split": split, "images": len(annotations.images), "scale": scale, **summary}
    return report.save(measurements, {"": partial(plots.plot_sizes, sizes, summary)})


def analyze_robustness(
    models: Sequence[str | Path],
    data: str | Path,
    out: str | Path,
    split: str | None = None,
    images: int = 300,
    factors: Sequence[float] = DEFAULT_FACTORS,
    device: str | None = None,
) -> list[Path]:
    """Plot VOC07 mAP against the input size and against the object size.

    Args:
        models: The checkpoints to compare.
        data: A dataset with boxes.
        out: The output directory.
        split: By default, the split that ``evaluate`` uses.
        images: The size of a seeded subset, or 0 for all images.
        factors: They multiply each model's input size. The factor 1 is always included.
        device: By default, a GPU if there is one.

    Returns:
        The paths of ``robustness.png`` and ``robustness.json``.

    Raises:
        UserError: An argument is invalid, or the data has a class that a model lacks.
    """
    validate_arguments(out, [data], images, factors)
    report = Report("robustness", out)
    sources = dict(zip(compute_relative_names(models), models, strict=True))
    detectors, configs = zip(
        *(load_box_detector(model, device) for model in sources.values()), strict=True
    )
    split, annotations = read_test_subset(data, split, images, configs)
    # Built before any inference, so that an unknown class fails early.
    ground_truths = [build_ground_truths(annotations, detector.classes) for detector in detectors]
    results, factors = {}, sorted({*factors, 1})
    for name, detector, model_gts in zip(sources, detectors, ground_truths, strict=True):
        detections = detect_dataset(detector, annotations, "scale 1")
        results[name] = {
            "by_factor": compute_map_by_scale(detector, annotations, factors, detections),
            "by_size": compute_ap_by_size(model_gts, detections, "voc07"),
        }
    logger.info(format_robustness_tables(results))
    image_count = len(annotations.images)
    title = f"{image_count} images of the {split} split"
    measurements = {"split": split, "images": image_count, "protocol": "voc07", "models": results}
    return report.save(measurements, {"": partial(plot_robustness, results, title)})
