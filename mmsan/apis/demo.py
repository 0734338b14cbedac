"""Training, evaluation and detection on generated data, then the pretrained models on an image."""

import itertools
from pathlib import Path
from typing import NamedTuple

from matplotlib.cbook import get_sample_data

from mmsan.apis.detection import detect_files
from mmsan.apis.loading import load
from mmsan.apis.training import evaluate, train
from mmsan.datasets.scenes import write_scenes
from mmsan.utils.errors import DownloadError, UserError
from mmsan.utils.resources import list_pretrained_models

SAMPLE_IMAGE = Path(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
_CONFIG = "san/rfcn_tiny_scenes"
_SPLIT_SIZES = {"train": 1000, "val": 40, "test": 150}
_VISUALIZATION_COUNT = 12


class DemoResult(NamedTuple):
    """What ``run_demo`` produced.

    Attributes:
        checkpoint: The trained model.
        metrics: On the test split, which neither trains the model nor selects the checkpoint.
        visualization_directory: Test images with the detections drawn.
        pretrained_summaries: The result of ``run_pretrained_model`` for each built-in model.
    """

    checkpoint: Path
    metrics: dict[str, float]
    visualization_directory: Path
    pretrained_summaries: dict[str, str]


def run_demo(work_dir: Path | None = None) -> DemoResult:
    """Generate a dataset, train and evaluate a model on it, and run the pretrained models.

    Args:
        work_dir: An empty directory for all output. Defaults to a new one under ``work_dirs``.

    Returns:
        The metrics and the paths of the output.

    Raises:
        UserError: ``work_dir`` is not empty.
    """
    if work_dir is None:
        candidates = (Path("work_dirs", f"demo{number}") for number in itertools.count(1))
        work_dir = next(path for path in candidates if not path.exists())
    if work_dir.exists() and any(work_dir.iterdir()):
        raise UserError(f"{work_dir} is not empty. Choose another --out, or omit it.")
    data_root, visualization_directory = work_dir / "scenes", work_dir / "visualizations"
    write_scenes(data_root, _SPLIT_SIZES)
    checkpoint = train(_CONFIG, data_root, work_dir).checkpoint
    metrics = evaluate(_CONFIG, checkpoint, data_root)
    test_images = sorted(data_root.glob("JPEGImages/test_*"))[:_VISUALIZATION_COUNT]
    detect_files(load(checkpoint), test_images, visualization_directory)
    summaries = {
        name: run_pretrained_model(name, work_dir / name) for name in list_pretrained_models()
    }
    return DemoResult(checkpoint, metrics, visualization_directory, summaries)


def run_pretrained_model(name: str, output_directory: Path) -> str:
    """Run a built-in model on the sample image that matplotlib includes.

    Args:
        name: The model's name.
        output_directory: Receives the visualization.

    Returns:
        One line with the detection counts, or with the download error if the model was skipped.
    """
    try:
        detector = load(name)
    except DownloadError as error:
        return f"skipped. {error}"
    class_counts = detect_files(detector, [SAMPLE_IMAGE], output_directory).drawn
    summary = ", ".join(f"{count} {class_name}" for class_name, count in class_counts.items())
    return f"{summary or 'no detections'}, in {output_directory / SAMPLE_IMAGE.name}"
