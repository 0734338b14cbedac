"""One direction in feature space for each class, fitted in closed form to image-level labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmsan.models.labeling.features import PatchFeatures

_FOREGROUND, _BACKGROUND = 0.6, 0.45  # Thresholds of a class map.
_REFINEMENT_COUNT = 2
_COVARIANCE_RIDGE, _LABEL_RIDGE = 15.0, 0.1
_MIN_VARIANCE = 0.1  # Of a standardized channel. The negatives may all be blank.
_SAMPLE_STRIDE = 13  # The statistics use every 13th patch.
_EPSILON = 1e-6


class Prototypes(NamedTuple):
    """The (C,) ``mean`` and ``std`` of patch features, and (C, K) ``weights`` for K classes."""

    mean: Tensor
    std: Tensor
    weights: Tensor

    def standardize(self, image: PatchFeatures) -> Tensor:
        """Return (H, W, C) float32 features with zero mean and unit variance over the data."""
        return (image.features.float() - self.mean) / self.std

    def compute_maps(self, image: PatchFeatures, labels: Sequence[int]) -> Tensor:
        """Return an (H, W) class map for each of ``labels``, scaled to span 0 to 1."""
        maps = (self.standardize(image) @ self.weights[:, list(labels)]).permute(2, 0, 1)
        maps = maps - maps.amin((1, 2), keepdim=True) + _EPSILON
        return maps / maps.amax((1, 2), keepdim=True)


def fit_prototypes(
    images: Sequence[PatchFeatures], labels: Sequence[Sequence[int]], class_count: int
) -> Prototypes:
    """Fit the prototypes to ``images``, each of which shows the classes in its ``labels``.

    An image's attention-weighted feature is modeled as the sum of its classes' prototypes, which
    separates classes that occur together. The mean patch of the images without the class is
    subtracted. Each refinement then replaces a prototype by the mean difference between its
    foreground and the background of the same image, which removes context such as water or rails.
    """
    samples = [image.features.flatten(0, 1)[::_SAMPLE_STRIDE] for image in images]
    patches = torch.cat(samples).float()
    mean, std = patches.mean(0), patches.std(0, correction=0) + _EPSILON
    presence = mean.new_zeros(len(images), class_count)
    for row, image_labels in zip(presence, labels, strict=True):
        row[list(image_labels)] = 1
    counts = torch.tensor(list(map(len, samples)), device=mean.device)
    negative_means, whitening = _fit_negatives(
        patches.sub_(mean).div_(std), presence.bool().repeat_interleave(counts, 0)
    )

    def build_prototypes(directions: Tensor) -> Prototypes:
        return Prototypes(mean, std, torch.einsum("kij,kj->ik", whitening, directions))

    pooled = torch.stack([torch.tensordot(x.attention, x.features.float()) for x in images])
    gram = presence.T @ presence + _LABEL_RIDGE * torch.eye(class_count, device=mean.device)
    directions = torch.linalg.solve(gram, presence.T @ ((pooled - mean) / std)) - negative_means
    for _ in range(_REFINEMENT_COUNT):
        prototypes, directions = build_prototypes(directions), torch.zeros_like(directions)
        for image, image_labels in zip(images, labels, strict=True):
            maps = prototypes.compute_maps(image, image_labels)
            contrast = _normalize_masks(maps > _FOREGROUND) - _normalize_masks(maps < _BACKGROUND)
            directions[list(image_labels)] += torch.tensordot(
                contrast, prototypes.standardize(image)
            )
    return build_prototypes(directions)


def _fit_negatives(patches: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's (K, C) mean and (K, C, C) regularized inverse covariance.

    Both are of the (n, C) ``patches`` from images without the class, by the (n, K) ``is_positive``.
    Whitening with a frequent class's own patches would suppress all but its most distinct part.
    """
    total, moments = patches.sum(0), patches.T @ patches
    means, inverses = [], []
    for mask in is_positive.T:
        positives = patches[mask]
        count = max(len(patches) - len(positives), 1)
        means.append(mean := (total - positives.sum(0)) / count)
        covariance = (moments - positives.T @ positives) / count - mean.outer(mean)
        ridge = _COVARIANCE_RIDGE * covariance.diag().clamp(min=_MIN_VARIANCE)
        inverses.append(torch.linalg.inv(covariance + ridge.diag()))
    return torch.stack(means), torch.stack(inverses)


def _normalize_masks(masks: Tensor) -> Tensor:
    return masks / masks.sum((1, 2), keepdim=True).clamp(min=1)
