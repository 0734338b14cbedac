"""The entry point of the DisCNN paper's analysis of one image."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mmsan.apis.analysis.arguments import validate_arguments
from mmsan.datasets.image_decoder import convert_to_pil
from mmsan.datasets.images import read_image
from mmsan.inference.detector import Detector
from mmsan.models.discnn import analysis
from mmsan.models.discnn.detector import DisCNNDetector
from mmsan.models.discnn.windows import MIN_WINDOW_SIDE
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger
from mmsan.visualization.report import Report

_MAX_LISTED_WINDOWS = 1000
_PAPER_SIDES, _PAPER_SHORT_SIDE = (280, 180, 50), 400  # Of its windows, and of its image.


def analyze_patches(
    detector: Detector, image: str | Path, out: str | Path, sizes: Sequence[float] | None = None
) -> list[Path]:
    """Plot a DisCNN's ranked patches, positive windows, detections and heat map, and log a summary.

    Args:
        detector: One DisCNN, as ``mmsan.load`` returns it.
        image: The image file. The output files are named after it.
        out: The output directory.
        sizes: The window sides, in pixels, whose patches are ranked. By default the paper's three,
            scaled to the image.

    Returns:
        The paths of the four plots, then that of the JSON file.

    Raises:
        UserError: ``detector`` is not one DisCNN, ``image`` is unreadable, or a size is invalid.
    """
    validate_arguments(out, [image])
    model = detector.model
    if not isinstance(model, DisCNNDetector):
        raise UserError("`analyze patches` takes one DisCNN, such as discnn-car.")
    pixels = read_image(Path(image))
    background = convert_to_pil(pixels)
    sides = _select_window_sides(model, background.size, sizes)
    report = Report("patches", out, ("patches", "windows", "boxes", "heat"), Path(image).name)

    ranked_windows = {side: analysis.rank_windows(model, pixels, side) for side in sides}
    windows, positives, detections = analysis.compute_window_scores(model, pixels)
    class_name, threshold = detector.classes[0], detector.thresholds[0]
    best_score = f", with a best score of {detections[0, 4]:.2f}" if len(detections) else ""
    logger.info(
        f"{len(positives)} of {len(windows)} windows are positive. Detections of {class_name} at "
        f"the threshold {threshold:.2f}: {len(detections)}{best_score}."
    )
    measurements = {
        "class": class_name,
        "threshold": threshold,
        "window_count": len(windows),
        "positive_count": len(positives),
        "objects": detections.tolist(),
        "best_positives": positives[(-positives[:, 4]).argsort()[:_MAX_LISTED_WINDOWS]].tolist(),
        "best_by_side": {
            f"{side:g}": ranked[:_MAX_LISTED_WINDOWS].tolist()
            for side, ranked in ranked_windows.items()
        },
    }
    draw_boxes = partial(analysis.draw_windows, background)
    plots = {
        "patches": partial(analysis.draw_ranked_patches, background, ranked_windows),
        "windows": partial(draw_boxes, positives, "Positive windows", captions=False),
        "boxes": partial(draw_boxes, detections, "Detections", captions=True),
        "heat": partial(analysis.draw_heat_map, background, windows),
    }
    return report.save(measurements, plots, dpi=120)


def _select_window_sides(
    model: DisCNNDetector, image_size: tuple[int, int], sizes: Sequence[float] | None
) -> Sequence[float]:
    min_side, max_side = MIN_WINDOW_SIDE + 1, model.windows.get_max_side(image_size)
    scale = min(image_size) / _PAPER_SHORT_SIDE
    sides = sizes or [max(round(side * scale), min_side) for side in _PAPER_SIDES]
    if not all(min_side <= side <= max_side for side in sides):
        raise UserError(
            f"--sizes must be from {min_side} to {int(max_side)} for an image of "
            f"{image_size[0]}x{image_size[1]}, got {list(sides)}."
        )
    return sides
