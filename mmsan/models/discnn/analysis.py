"""The paper's figures for any image: ranked patches, positive windows, boxes and a heat map."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from mmsan.models.discnn.crops import PATCH_SIZE, compute_scaled_size, crop_resized
from mmsan.models.discnn.detector import DisCNNDetector, scan_windows

_TOP_PATCH_COUNT = 8  # For each window side.
_SAMPLED_PATCH_COUNT = 4  # Evenly spaced over the lower ranks.
_MAX_LONG_SIDE = 1000  # Of the image in a figure, and of the heat map.


class WindowScores(NamedTuple):
    """The stages of detection. Each is (n, 5): a box in image pixels, and its score."""

    windows: np.ndarray
    positives: np.ndarray
    detections: np.ndarray


@torch.no_grad()
def compute_window_scores(model: DisCNNDetector, image: np.ndarray) -> WindowScores:
    """Detect in an (H, W, 3) BGR image, and keep the intermediate results."""
    windows, positives = [torch.zeros(0, 5)], [torch.zeros(0, 5)]
    for boxes, (outputs,) in scan_windows([model], model.windows, image, is_exact=True):
        windows.append(torch.column_stack([boxes, outputs.norm(dim=1).cpu()]))
        positives.append(model.select_positive_windows(boxes, outputs).cpu())
    positive_windows = torch.cat(positives).numpy()
    detections = model.merge_windows(positive_windows, (image.shape[1], image.shape[0]))
    detections = detections[detections[:, 4] >= model.threshold.item()]
    return WindowScores(torch.cat(windows).numpy(), positive_windows, _sort_by_score(detections))


@torch.no_grad()
def rank_windows(model: DisCNNDetector, image: np.ndarray, side: float) -> np.ndarray:
    """Return (n, 5) boxes and scores of all windows of one ``side``, by descending score."""
    single_scale = replace(model.windows, max_size=side, min_size=0.999 * side, min_share=0)
    windows = [
        torch.column_stack([boxes, outputs.norm(dim=1).cpu()])
        for boxes, (outputs,) in scan_windows([model], single_scale, image, is_exact=True)
    ]
    return _sort_by_score(torch.cat(windows).numpy())


def _sort_by_score(boxes: np.ndarray) -> np.ndarray:
    return boxes[np.argsort(-boxes[:, 4], kind="stable")]


def draw_ranked_patches(image: Image.Image, windows_by_side: dict[float, np.ndarray]) -> Figure:
    """Draw Fig. 1: a row of patches for each result of ``rank_windows``, with rank and score."""
    row_count, column_count = len(windows_by_side), _TOP_PATCH_COUNT + _SAMPLED_PATCH_COUNT
    figure = Figure(figsize=(1.1 * column_count, 1.4 * row_count), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for row, (side, windows) in zip(grid, windows_by_side.items(), strict=True):
        last_rank = max(len(windows), _TOP_PATCH_COUNT) - 1
        lower_ranks = np.linspace(_TOP_PATCH_COUNT - 1, last_rank, _SAMPLED_PATCH_COUNT + 1)
        ranks = np.union1d(np.arange(_TOP_PATCH_COUNT), lower_ranks.astype(int))[: len(windows)]
        size = compute_scaled_size(image, side)
        for axes, rank in zip(row, ranks, strict=False):
            x, y = (windows[rank, :2] * size / image.size).round().astype(int)
            axes.imshow(crop_resized(image, size, (x, y), (PATCH_SIZE, PATCH_SIZE)))
            axes.set_title(f"#{rank + 1}: {windows[rank, 4]:.1f}", fontsize=9)
            axes.set(xticks=[], yticks=[])
        for axes in row[len(ranks) :]:
            axes.set_visible(False)
        row[0].set_ylabel(f"side {side:.0f}")
    return figure


def _create_image_figure(image: Image.Image, title: str) -> tuple[Figure, Axes]:
    width, height = image.size
    figure = Figure(figsize=(8, np.clip(7 * height / width, 1.5, 10) + 0.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    resized = ImageOps.contain(image, (_MAX_LONG_SIDE, _MAX_LONG_SIDE))
    axes.imshow(resized, extent=(0, width, height, 0))
    return figure, axes


def draw_windows(image: Image.Image, boxes: np.ndarray, title: str, captions: bool) -> Figure:
    """Draw Figs. 2 to 4: (n, 5) boxes, with their scores as ``captions`` or else as colors."""
    figure, axes = _create_image_figure(image, f"{title}: {len(boxes)}")
    boxes = boxes[np.argsort(boxes[:, 4])]
    corners: Sequence = list(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2))
    outlines = PolyCollection(corners, facecolors="none", linewidths=2.5 if captions else 0.8)
    axes.add_collection(outlines, autolim=False)
    if captions:
        outlines.set_edgecolor("lime")
        for x, y, *_, score in boxes.tolist():
            axes.text(x, y, f"{score:.1f}", va="top", bbox={"color": "lime", "pad": 1})
    elif len(boxes):
        outlines.set(array=boxes[:, 4], cmap="autumn")
        figure.colorbar(outlines, shrink=0.8, label="score")
    return figure


def compute_heat_map(windows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Average the scores of the windows that cover each pixel.

    Args:
        windows: (n, 5) boxes in image pixels, and their scores.
        size: The image's width and height.

    Returns:
        (H, W) mean scores, downscaled to a long side of at most 1000.
    """
    scale = min(_MAX_LONG_SIDE / max(size), 1)
    width, height = (max(round(side * scale), 1) for side in size)
    x1, y1, x2, y2 = (windows[:, :4] * scale).round().clip(0, (width, height) * 2).astype(int).T
    # A 2D difference array of the score and the count, which cumulative sums then integrate.
    sums = np.zeros((height + 1, width + 1, 2))
    values = np.column_stack([windows[:, 4], np.ones(len(windows))])
    for y, x, sign in ((y1, x1, 1), (y1, x2, -1), (y2, x1, -1), (y2, x2, 1)):
        np.add.at(sums, (y, x), sign * values)
    sums = sums.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
    return sums[..., 0] / sums[..., 1].clip(min=1)


def draw_heat_map(image: Image.Image, windows: np.ndarray) -> Figure:
    """Draw ``compute_heat_map`` of the (n, 5) ``windows`` over the image in gray."""
    figure, axes = _create_image_figure(image.convert("L").convert("RGB"), "Heat map")
    heat_map, extent = compute_heat_map(windows, image.size), (0, image.width, image.height, 0)
    overlay = axes.imshow(heat_map, "inferno", alpha=0.6, extent=extent)
    figure.colorbar(overlay, shrink=0.8, label="mean score of the windows over a pixel")
    return figure
