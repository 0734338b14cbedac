"""The hook that resolves SAN's ``auto`` sizes."""

import numpy as np
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmsan.datasets.object_sizes import compute_object_sizes, find_resize_transform
from mmsan.engine.runner import Runner
from mmsan.models.san.branches import ScaleBranches
from mmsan.models.san.partitions import derive_sizes
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger


@HOOKS.register_module()
class SANSizesHook(Hook):
    """Derives the sizes from the training boxes, as the test pipeline would resize them."""

    def before_run(self, runner: Runner) -> None:
        if not runner.is_training or runner.cfg.get("resume"):  # The checkpoint has the sizes.
            return
        for branches in runner.detector.modules():
            if isinstance(branches, ScaleBranches) and branches.awaits_sizes:
                sizes = _measure_training_boxes(runner)
                branches.use_sizes(derive_sizes(sizes))
                logger.info(
                    f"SAN, from {len(sizes)} objects: partitions {branches.partitions}, "
                    f"reference size {branches.reference_size}."
                )


def _measure_training_boxes(runner: Runner) -> np.ndarray:
    resize = find_resize_transform(runner.cfg.test_dataloader.dataset.pipeline)
    dataset = runner.train_dataloader.dataset
    sizes = []
    for info in map(dataset.get_data_info, range(len(dataset))):
        boxes = [instance["bbox"] for instance in info["instances"] if not instance["ignore_flag"]]
        image_size = (info["width"], info["height"])
        sizes += compute_object_sizes(np.reshape(boxes, (-1, 4)), image_size, resize).tolist()
    if not sizes:
        raise UserError("SAN's 'auto' sizes need ground truth, and the training set has no boxes.")
    return np.array(sizes)
