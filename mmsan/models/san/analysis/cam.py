"""SAN's channel activation matrix (Fig. 2): which channels respond at which image size.

Shapes: C channels, S sizes.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models.backbones import ResNet
from torch import Tensor

from mmsan.models.san.roi_head import SANRoIHead
from mmsan.utils.tables import format_text_table

SIZES = (8, *range(16, 449, 16))
_CHANNELS_PER_SIZE = 10
NORMALIZED = "with scale normalization"
UNNORMALIZED = "without normalization"
AFTER_BRANCH = "without, after SAN"


class ActivationMatrix(NamedTuple):
    """The activations of one layer, averaged over space and over the images.

    Attributes:
        layer: The backbone's last output, or ``neck``.
        kind: ``NORMALIZED``, ``UNNORMALIZED`` or ``AFTER_BRANCH``.
        channels: (n,) the union of the channels with the largest magnitude at each size, sorted by
            the size at which they peak.
        activations: (n, S) for those channels.
        similarity: (S,) the mean cosine similarity between all channels at each size and at the
            reference size.
    """

    layer: str
    kind: str
    channels: np.ndarray
    activations: np.ndarray
    similarity: np.ndarray


@torch.no_grad()
def compute_activation_matrices(
    model: Any, images: Iterable[Tensor], reference_size: int
) -> list[ActivationMatrix]:
    """Measure the activations of images that are resized to squares of each of ``SIZES``.

    Args:
        model: It needs only a ``backbone`` that returns a sequence of (N, C, H, W) maps.
        images: Preprocessed (1, 3, H, W) images; at least one.
        reference_size: The side to which scale normalization resizes each square again.

    Returns:
        Two matrices for the backbone and, if the model has SAN, three for the neck.
    """
    activation_sums: dict[tuple[str, str], Any] = defaultdict(float)
    similarity_sums: dict[tuple[str, str], Any] = defaultdict(float)
    image_count = 0
    for image in images:
        image_count += 1
        targets = _compute_features(model, _resize_image(image, reference_size))
        for key, features in _sweep_sizes(model, image, reference_size).items():
            activation_sums[key] += features.T.cpu().numpy()
            similarity_sums[key] += F.cosine_similarity(features, targets[key[0]]).cpu().numpy()
    return [
        _build_matrix(*key, activation_sums[key] / image_count, similarity_sums[key] / image_count)
        for key in activation_sums
    ]


def format_similarity_table(matrices: Sequence[ActivationMatrix], reference_size: int) -> str:
    """Format the similarity of each matrix at a few sizes, and its mean over all sizes."""
    indices = np.linspace(0, len(SIZES) - 1, 5).round().astype(int)
    title = f"Cosine similarity to size {reference_size}, at size"
    rows = [[title, *(str(SIZES[index]) for index in indices), "mean"]]
    for matrix in matrices:
        values = [*matrix.similarity[indices], matrix.similarity.mean()]
        rows.append([f"{matrix.layer}, {matrix.kind}", *(f"{value:.2f}" for value in values)])
    return format_text_table(rows).rstrip()


def _sweep_sizes(model: Any, image: Tensor, reference_size: int) -> dict[tuple[str, str], Tensor]:
    """Return the (S, C) features by layer and kind."""
    rows = defaultdict(list)
    for size in SIZES:
        resized = _resize_image(image, size)
        normalized = _compute_features(model, _resize_image(resized, reference_size))
        for layer, features in _compute_features(model, resized).items():
            rows[layer, NORMALIZED].append(normalized[layer])
            rows[layer, UNNORMALIZED].append(features)
            if layer == "neck":
                rois = features.new_tensor([[0, 0, 0, size, size]])
                corrected = model.roi_head.apply_branches(features[:, :, None, None], rois)
                rows[layer, AFTER_BRANCH].append(corrected)
    return {key: torch.cat(features) for key, features in rows.items()}


def _resize_image(image: Tensor, size: int) -> Tensor:
    return F.interpolate(image, (size, size), mode="bilinear", antialias=True)


def _compute_features(model: Any, image: Tensor) -> dict[str, Tensor]:
    """Return the (1, C) spatial means of the backbone and, with SAN, of the branches' input."""
    stages = model.backbone(image)
    backbone_layer = "res5" if isinstance(model.backbone, ResNet) else "backbone"
    features = {backbone_layer: stages[-1].float().mean(dim=(2, 3))}
    if isinstance(getattr(model, "roi_head", None), SANRoIHead):
        feature_maps = model.neck(stages) if model.with_neck else stages
        features["neck"] = model.roi_head.average_patch_features(feature_maps, image.shape[-1])
    return features


def _build_matrix(
    layer: str, kind: str, activations: np.ndarray, similarity: np.ndarray
) -> ActivationMatrix:
    magnitudes = np.abs(activations)  # A transformer's features have either sign.
    channels = np.unique(np.argsort(-magnitudes, axis=0, kind="stable")[:_CHANNELS_PER_SIZE])
    channels = channels[np.argsort(magnitudes[channels].argmax(axis=1), kind="stable")]
    return ActivationMatrix(layer, kind, channels, activations[channels], similarity)
