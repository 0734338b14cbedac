"""The whole method, from image files and their tags to boxes."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from mmsan.datasets.image_labels import read_labeled_pixels
from mmsan.models.backbones.timm_backbone import TimmBackbone
from mmsan.models.labeling import features
from mmsan.models.labeling.instances import find_instances
from mmsan.models.labeling.prototypes import Prototypes, fit_prototypes
from mmsan.utils.progress import create_progress_bar
from mmsan.utils.sampling import sample_groups, sample_subset

MAX_FIT_IMAGES = 2000  # Their features stay in memory, at most 0.8 MB each.


class ImageBoxes(NamedTuple):
    """(n, 4) ``boxes`` in the image's pixels, with their class ``names`` and (n,) ``scores``."""

    boxes: np.ndarray
    names: tuple[str, ...]
    scores: np.ndarray


_NO_BOXES = ImageBoxes(np.zeros((0, 4), np.float32), (), np.zeros(0, np.float32))


def generate_boxes(
    paths: Sequence[Path],
    tags: Sequence[Collection[str]],
    device: torch.device,
    backbone: TimmBackbone | None = None,
) -> list[ImageBoxes]:
    """Find at least one box for each tag of each image. Within a class, the best box is first.

    The models are fitted to at most ``MAX_FIT_IMAGES`` images, drawn evenly from the classes and
    from the untagged images. The other images are then labeled one at a time.

    Args:
        paths: The images.
        tags: The classes that each image shows.
        device: Where to compute.
        backbone: A ViT with a class token. By default DINOv2-S, which is downloaded once.
    """
    if not any(tags):
        return [_NO_BOXES] * len(paths)
    network = (backbone or features.build_backbone()).to(device).eval()
    classes = sorted({name for image_tags in tags for name in image_tags})
    labels = [sorted(map(classes.index, set(image_tags))) for image_tags in tags]
    groups = [[i for i, row in enumerate(labels) if label in row] for label in range(len(classes))]
    untagged = [index for index, row in enumerate(labels) if not row]
    untagged = sample_subset(untagged, max(map(len, groups)))
    fit_indices = sample_groups([*groups, untagged], MAX_FIT_IMAGES)

    def extract_image(index: int) -> features.PatchFeatures:
        return features.extract_features(network, read_labeled_pixels(paths[index]))

    cache = {}
    with create_progress_bar("features", len(fit_indices), "image") as bar:
        for index in fit_indices:
            cache[index] = extract_image(index)
            bar.update()
    prototypes = fit_prototypes(list(cache.values()), [labels[i] for i in cache], len(classes))

    results = []
    with create_progress_bar("labeling", len(paths), "image", keep=False) as bar:
        for index, image_labels in enumerate(labels):
            if image_labels:
                image = cache.pop(index, None) or extract_image(index)
                results.append(_label_image(image, image_labels, prototypes, classes))
            else:
                results.append(_NO_BOXES)
            bar.update()
    return results


def _label_image(
    image: features.PatchFeatures, labels: list[int], prototypes: Prototypes, classes: list[str]
) -> ImageBoxes:
    maps = prototypes.compute_maps(image, labels).cpu().numpy()
    vectors = F.normalize(prototypes.standardize(image), dim=2).cpu().numpy()
    boxes, scores = zip(*(find_instances(class_map, vectors) for class_map in maps), strict=True)
    names = [classes[label] for label, rows in zip(labels, boxes, strict=True) for _ in rows]
    scale = np.tile(np.divide(image.size, maps.shape[:0:-1]), 2)
    pixel_boxes = (np.concatenate(boxes) * scale).astype(np.float32)
    return ImageBoxes(pixel_boxes, tuple(names), np.concatenate(scores))
