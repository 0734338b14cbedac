"""Carrying a trained box head over to other classes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mmsan.structures.annotations import match_classes


def remap_class_weights(
    detector: nn.Module,
    weights: Mapping[str, Tensor],
    source_classes: Sequence[str],
    target_classes: Sequence[str],
) -> dict[str, Tensor]:
    """Rearrange the rows of the box heads' per-class layers.

    A class that is among ``source_classes`` keeps its rows, and a new one starts from their mean.
    With as many classes as before, of which none has moved, the others count as renamed.

    Args:
        detector: The model to be loaded, which has ``target_classes``.
        weights: A state dict for ``source_classes``.
    """
    from mmdet.models.roi_heads import BBoxHead  # Slow to import.

    sources = match_classes(target_classes, source_classes)
    remapped, class_count = dict(weights), len(source_classes)
    if len(sources) == class_count and all(x in (None, i) for i, x in enumerate(sources)):
        return remapped
    for prefix, head in detector.named_modules():
        if not isinstance(head, BBoxHead):
            continue
        extra_groups = _count_extra_groups(head)
        for name, _ in head.named_parameters():
            layer, key = name.partition(".")[0], f"{prefix}.{name}"
            if layer not in extra_groups or key not in weights:
                continue
            group_count = class_count + extra_groups[layer]
            if len(weights[key]) % group_count == 0:  # Otherwise loading reports the shape.
                groups = weights[key].unflatten(0, (group_count, -1))
                mean = groups[:class_count].mean(dim=0)
                rows = [mean if source is None else groups[source] for source in sources]
                remapped[key] = torch.cat([*rows, *groups[class_count:]])
    return remapped


def _count_extra_groups(head: nn.Module) -> dict[str, int]:
    """Per-class layer -> the groups of outputs after the classes': background, and box offset."""
    counts = {"conv_cls": int(getattr(head, "has_background", 1)), "fc_cls": 1, "conv_offset": 2}
    return counts if head.reg_class_agnostic else counts | {"fc_reg": 0}
