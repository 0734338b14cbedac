"""Exporting a trained model. PyTorch is imported only once the arguments have been checked."""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmsan.apis.loading import is_export, validate_load_arguments
from mmsan.config.family import get_family
from mmsan.deploy.libraries import is_installed, require_installed
from mmsan.deploy.onnx_file import PRODUCER, ExportSpec, serialize_model
from mmsan.deploy.runtime import ExportedModel, get_default_runtime
from mmsan.evaluation.detections_file import require_replaceable
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write

_CALIBRATION_IMAGE_COUNT = 24


def export(
    model: str | Path,
    out: str | Path,
    int8: bool = False,
    data: str | Path | None = None,
    image_size: int | None = None,
) -> Path:
    """Write a model as an ONNX file, or as a checkpoint without training state.

    Args:
        model: A checkpoint, or the name of a pretrained model.
        out: The file to write. Its suffix, ``.onnx`` or ``.pth``, selects the format.
        int8: Quantize the convs and linear layers to int8.
        data: For ``int8``: a dataset, or a directory of images, to calibrate on.
        image_size: The graph resizes an image's long side to this many pixels. By default it
            resizes as the model's test pipeline does.

    Returns:
        The path of the file.

    Raises:
        UserError: An argument is invalid, ``out`` is a file that must not be replaced, a package
            is missing, or the model cannot be exported.
    """
    out = Path(out)
    validate_export_arguments(model, out, int8, data, image_size)
    images = [] if data is None else _sample_calibration_images(Path(data))
    importlib.import_module("mmsan.models")
    import torch

    from mmsan.checkpoint.io import read_checkpoint, write_checkpoint
    from mmsan.deploy.quantization import quantize_model
    from mmsan.deploy.tracing import trace_model
    from mmsan.inference.building import build_detector

    checkpoint = read_checkpoint(model)
    if not is_export(out):
        write_checkpoint(out, replace(checkpoint, training=None))
        return out
    detector = build_detector(checkpoint, str(model), torch.device("cpu"))
    family = get_family((checkpoint.config or {})["model"])
    if image_size is not None:
        detector = family.configure_detector([detector], None, image_size=image_size)
    spec = family.build_export_spec(detector, checkpoint)
    graph = trace_model(spec)
    if int8:
        graph = quantize_model(graph, _generate_calibration_inputs(spec, images), spec.float_layers)
    optional = {"about": checkpoint.about, "tile": detector.tile}
    metadata = {"classes": detector.classes, **spec.metadata}
    metadata |= {key: value for key, value in optional.items() if value}
    with atomic_write(out) as file:
        file.write(serialize_model(graph, metadata))
    if is_installed("openvino"):
        ExportedModel(out, "openvino")  # Fills the cache, so that the first detection is quick too.
    return out


def validate_export_arguments(
    model: str | Path, out: Path, int8: bool, data: str | Path | None, image_size: int | None
) -> None:
    """Check the arguments of ``export``, without PyTorch and without reading the model.

    Raises:
        UserError: An argument is invalid, or a package is missing.
    """
    if is_export(model):
        raise UserError(f"MODEL must be a checkpoint or a pretrained model, got {model}.")
    if len(validate_load_arguments(model, None, None, image_size, None)) > 1:
        raise UserError(f"Export takes one model, got {model}.")
    if out.is_dir() or not (is_export(out) or out.suffix == ".pth"):
        raise UserError(f"--out must be a file that ends in .onnx or .pth, got {out}.")
    if not is_export(out):
        if int8 or data is not None or image_size is not None:
            raise UserError("--int8, --data and --image-size need an --out that ends in .onnx.")
        if out.exists():
            raise UserError(f"{out} would be overwritten. Choose another --out.")
        return
    if int8 != (data is not None):
        raise UserError("--int8 and --data go together: quantization is calibrated on the images.")
    if data is not None and not Path(data).exists():
        raise UserError(f"--data: {data} does not exist.")
    require_replaceable(out, PRODUCER)
    require_installed("onnx")
    if int8:
        require_installed(get_default_runtime())


def _sample_calibration_images(data: Path) -> list[Path]:
    from mmsan.datasets.splits import list_training_images
    from mmsan.utils.sampling import sample_subset

    if not (paths := list_training_images(data)):
        raise UserError(f"--data: {data} has no images outside a test split.")
    return sample_subset(paths, _CALIBRATION_IMAGE_COUNT)


def _generate_calibration_inputs(spec: ExportSpec, paths: list[Path]) -> Iterator[np.ndarray]:
    from mmsan.datasets.images import read_image
    from mmsan.utils.progress import create_progress_bar

    with create_progress_bar("calibrate", len(paths), "image") as bar:
        for path in paths:
            yield from spec.generate_inputs(read_image(path))
            bar.update()
