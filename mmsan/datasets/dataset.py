"""The validated annotations as an MMDetection dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmsan.compat  # noqa: F401  A spawned loader worker imports this module first.

# isort: split
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from mmsan.datasets.directory import SplitState
from mmsan.datasets.images import replace_image_loader
from mmsan.datasets.splits import read_splits
from mmsan.datasets.training_tiles import TileCropper, split_into_tiles


@DATASETS.register_module()
class DetectionDataset(BaseDetDataset):
    """Every image and box of the named splits. Nothing is filtered for being small or empty.

    In training, crowds are ignored regions and difficult objects are background, as in R-FCN's
    reference implementations. In ``test_mode`` each sample has its ``instances``, for the metrics.

    Args:
        splits: Splits of the data in ``data_root``, such as ``"train"``, or of a subdirectory, such
            as ``"VOC2007/trainval"``.
        split_state: What a run records of its splits. See ``mmsan.datasets.split_state``.
        pipeline: The transforms. ``LoadImageFromFile`` decodes with mmsan's decoder.
        tile: For training: the samples are tiles with this side in pixels, not whole images.
        **kwargs: Those of ``BaseDetDataset``. ``metainfo["classes"]`` gives the label order.
    """

    METAINFO = {"palette": "random"}  # noqa: RUF012

    def __init__(
        self,
        splits: str | Sequence[str],
        split_state: SplitState | None = None,
        pipeline: Sequence[Any] = (),
        tile: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.splits = [splits] if isinstance(splits, str) else list(splits)
        self.split_state, self.tile = split_state, tile
        steps = replace_image_loader(pipeline)
        if tile:
            steps.insert(1, TileCropper())  # Step 0 reads the file.
        super().__init__(pipeline=steps, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        annotations = read_splits(Path(self.data_root), self.splits, self.split_state)
        annotations.log_problems()
        classes = self._metainfo.setdefault("classes", annotations.classes)
        # In training an ignored box applies to every class, so one copy is enough.
        annotations = annotations.expand_ignore_regions(classes if self.test_mode else classes[:1])
        labeled_images = zip(annotations.images, annotations.get_labels(classes), strict=True)
        infos = [
            {
                "img_id": image_index,
                "img_path": str(image.path),
                "width": image.width,
                "height": image.height,
                "instances": [
                    {
                        "bbox": image.boxes[index].tolist(),
                        "bbox_label": label,
                        "ignore_flag": int(image.ignore[index]),
                        "crowd": bool(image.crowd[index]),
                        "area": float(image.areas[index]),
                    }
                    for index, label in enumerate(labels)
                    if self.test_mode or image.crowd[index] or not image.ignore[index]
                ],
            }
            for image_index, (image, labels) in enumerate(labeled_images)
        ]
        if self.tile:
            return [tile for info in infos for tile in split_into_tiles(info, self.tile)]
        return infos

    def prepare_data(self, idx: int) -> Any:
        info = self.get_data_info(idx)
        instances = info["instances"]
        data = self.pipeline(info)
        if self.test_mode and "data_samples" in data:
            samples = data["data_samples"]
            for sample in samples if isinstance(samples, list) else [samples]:  # A list with TTA.
                sample.set_metainfo({"instances": instances})
        return data
