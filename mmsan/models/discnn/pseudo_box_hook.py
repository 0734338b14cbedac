"""The hook that supplies pseudo-boxes, and crops each training batch by them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import broadcast_object_list, master_only
from mmengine.hooks import Hook
from PIL import Image, ImageDraw
from torch import Tensor

from mmsan.engine.runner import Runner
from mmsan.models.discnn.data.framed_patches import FramedPatches
from mmsan.models.discnn.data.one_class import read_downscaled
from mmsan.models.discnn.data.patches import create_generator
from mmsan.models.discnn.pseudo_boxes import generate_pseudo_boxes, read_pseudo_boxes
from mmsan.visualization.contact_sheet import create_contact_sheet

_SHEET_COLUMNS, _SHEET_ROWS = 8, 5
_CELL_WIDTH, _CELL_HEIGHT = 240, 180


@HOOKS.register_module()
class FindObjectsHook(Hook):
    """Supplies pseudo-boxes to ``FramedPatches``, checkpoints them, and draws ``found.jpg``.

    Args:
        pseudo_box_file: A COCO file from ``mmsan label``. By default the training images are
            labeled in the same way before the first iteration.
    """

    def __init__(self, pseudo_box_file: str | None = None) -> None:
        self.pseudo_box_file = pseudo_box_file
        self.pseudo_boxes: list[Tensor] | None = None

    def before_train(self, runner: Runner) -> None:
        dataset = runner.train_dataloader.dataset
        dataset.load_images(runner.device)
        is_new = self.pseudo_boxes is None
        if self.pseudo_boxes is None:
            message = [self._generate_boxes(dataset, runner.device)]
            broadcast_object_list(message)
            self.pseudo_boxes = message[0]
        dataset.set_pseudo_boxes([boxes.numpy() for boxes in self.pseudo_boxes])
        if is_new:
            _save_contact_sheet(dataset, self.pseudo_boxes, Path(runner.work_dir, "found.jpg"))

    @master_only
    def _generate_boxes(self, dataset: FramedPatches, device: torch.device) -> list[Tensor]:
        positives, negatives = dataset.groups["positive"], dataset.groups["negative"]
        sizes = dataset.pyramids.sizes[: len(positives)]
        if self.pseudo_box_file is None:
            pseudo_boxes = generate_pseudo_boxes(positives, negatives, sizes, device)
        else:
            paths, file = [example.path for example in positives], Path(self.pseudo_box_file)
            pseudo_boxes = read_pseudo_boxes(file, paths, sizes, dataset.positive)
        return [torch.from_numpy(boxes) for boxes in pseudo_boxes]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        dataset = runner.train_dataloader.dataset
        batch = dataset.sample_batch(data_batch["inputs"], create_generator())
        data_batch["inputs"] = [[field] for field in batch]

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint.update(found_boxes=self.pseudo_boxes, found_in=_list_positive_names(runner))

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if checkpoint.get("found_in") == _list_positive_names(runner):
            self.pseudo_boxes = checkpoint["found_boxes"]


def _list_positive_names(runner: Runner) -> list[str]:
    return [example.path.name for example in runner.train_dataloader.dataset.groups["positive"]]


@master_only
def _save_contact_sheet(dataset: FramedPatches, boxes: Sequence[Tensor], path: Path) -> None:
    """Draw the boxes that give positives in green, and the others in orange."""
    indices = np.unique(np.linspace(0, len(boxes) - 1, _SHEET_ROWS * _SHEET_COLUMNS).astype(int))
    images = []
    for index in indices:
        image = Image.fromarray(read_downscaled(dataset.groups["positive"][index])[..., ::-1])
        for box, weight in zip(boxes[index].tolist(), dataset.box_weights[index], strict=False):
            color, width = "lime" if weight else "orange", max(image.size) // 100 + 1
            ImageDraw.Draw(image).rectangle(box[:4], outline=color, width=width)
        images.append(image)
    create_contact_sheet(images, _SHEET_COLUMNS, (_CELL_WIDTH, _CELL_HEIGHT)).save(path, quality=90)
