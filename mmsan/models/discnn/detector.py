"""DisCNN as a detector: it trains on patches, and detects by Algorithm 1."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample, SampleList
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor, nn

from mmsan.datasets.pixels import require_bgr
from mmsan.models.discnn.crops import PATCH_SIZE, STRIDE
from mmsan.models.discnn.losses import FramingLoss, refine_windows
from mmsan.models.discnn.replay import ReplayBuffer
from mmsan.models.discnn.scoring import SharedScorer
from mmsan.models.discnn.screening import ScreeningScorer
from mmsan.models.discnn.windows import SlidingWindows, Tile
from mmsan.utils.errors import UserError
from mmsan.utils.memory import release_freed_memory

_WINDOWS_PER_RELEASE = 5000


@MODELS.register_module()
class DisCNNDetector(BaseDetector):
    """Detects one class. A score is the L2 norm of the network's output, so it has no upper bound.

    Args:
        backbone: The network.
        loss: ``N2OLoss`` or ``FramingLoss``.
        test_cfg: Algorithm 1's stages: ``windows``, ``scorer``, ``threshold``, ``clustering``
            and ``box``.
        mined_per_scene: The number of hard negatives in a batch, per negative scene.
        data_preprocessor: As in mmdet's detectors.
        replay: The arguments of a ``ReplayBuffer``. It applies if the network has frozen blocks.

    Attributes:
        threshold: The score above which a window is positive. Training calibrates it.
    """

    threshold: Tensor

    def __init__(
        self,
        backbone: ConfigDict,
        loss: ConfigDict,
        test_cfg: ConfigDict,
        mined_per_scene: int = 2,
        data_preprocessor: ConfigDict | None = None,
        replay: ConfigDict | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor)
        self.backbone, self.criterion = MODELS.build(backbone), MODELS.build(loss)
        self.mined_per_scene = mined_per_scene
        self.replay = None if replay is None else ReplayBuffer(**replay)
        self.windows, self.scorer, self.selector, self.clustering, self.box_builder = (
            TASK_UTILS.build(test_cfg[stage])
            for stage in ("windows", "scorer", "threshold", "clustering", "box")
        )
        self.register_buffer("threshold", torch.ones(()))

    def extract_feat(self, batch_inputs: Tensor) -> Tensor:
        return self.backbone(batch_inputs)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: None = None) -> Tensor:
        return self.backbone(batch_inputs)

    def loss(self, batch_inputs: Any, batch_data_samples: SampleList) -> dict[str, Tensor]:
        """Compute the losses from a list of tensors for each field of ``PatchBatch``."""
        if isinstance(batch_inputs[0], int):
            raise UserError("FramedPatches requires FindObjectsHook in the config's custom_hooks.")
        patches, is_positive, boxes, scenes = map(torch.cat, batch_inputs)
        if len(scenes):
            patches = torch.cat([patches, hard_negatives := self.mine_hard_negatives(scenes)])
            is_positive = torch.cat([is_positive, is_positive.new_zeros(len(hard_negatives))])
            boxes = torch.cat([boxes, boxes.new_zeros(len(hard_negatives), 4)])
        patches = patches.permute(0, 3, 1, 2)
        if getattr(self.backbone, "frozen_blocks", 0):
            cells = self.backbone.apply_frozen_blocks(patches)
            if self.replay is not None:
                cells, is_positive, boxes = self.replay.extend_batch(cells, is_positive, boxes)
            outputs = self.backbone.apply_trainable_layers(cells)
        else:
            outputs = self.backbone(patches)
        with torch.autocast(outputs.device.type, enabled=False):
            return self.criterion(outputs.float(), is_positive, boxes)

    def mine_hard_negatives(self, scenes: Tensor) -> Tensor:
        """Return the top-scoring (P, 96, 96, 3) patches of (N, S, S, 3) negative ``scenes``."""
        scene_count, side = scenes.shape[:2]
        columns = torch.arange(0, side - PATCH_SIZE + 1, STRIDE, device=scenes.device)
        rows = (side * torch.arange(scene_count, device=scenes.device)[:, None] + columns).ravel()
        pixels = scenes.flatten(0, 1)
        # These two scorers also take tensors, which then stay on their device.
        tile = Tile(pixels, rows, columns)  # type: ignore[arg-type]
        # Estimates are enough to rank the windows.
        is_screened = isinstance(self.scorer, ScreeningScorer)
        scorer = ScreeningScorer(math.inf) if is_screened else SharedScorer()
        with torch.autocast(scenes.device.type, enabled=False):
            scores = scorer(self.backbone)(tile).norm(dim=1)
        top_indices = scores.topk(min(self.mined_per_scene * scene_count, len(scores))).indices
        steps = torch.arange(PATCH_SIZE, device=scenes.device)
        ys, xs = rows[top_indices // len(columns)], columns[top_indices % len(columns)]
        return pixels[(ys[:, None] + steps)[:, :, None], (xs[:, None] + steps)[:, None]]

    def predict(self, batch_inputs: list[Tensor], batch_data_samples: SampleList) -> SampleList:
        """Detect in (3, H, W) BGR images. A sample with ``is_patch`` set is scored as one box."""
        for image, sample in zip(batch_inputs, batch_data_samples, strict=True):
            if sample.get("is_patch"):
                height, width = sample.ori_shape
                patch = image[None].contiguous(memory_format=torch.channels_last)
                sample.image_score = (scores := self.score_patches(patch)).item()
                sample.pred_instances = _create_instances(
                    [[0, 0, width, height]], scores, 0, scores.device
                )
            else:
                _add_predictions(sample, [self], image)
        return batch_data_samples

    @torch.no_grad()
    def score_patches(self, patches: Tensor | np.ndarray) -> Tensor:
        """Run the network on each patch.

        Args:
            patches: (B, 3, 96, 96) BGR pixels in 0..255.

        Returns:
            (B,) scores.

        Raises:
            UserError: ``patches`` has another shape.
        """
        if isinstance(patches, np.ndarray):
            patches = torch.from_numpy(patches.copy())
        if patches.shape[1:] != (3, PATCH_SIZE, PATCH_SIZE):
            raise UserError(f"patches must be (B, 3, 96, 96), got {tuple(patches.shape)}.")
        return self.backbone(patches.to(self.threshold.device)).norm(dim=1)

    @torch.no_grad()
    def score_windows(
        self, image: np.ndarray, max_size: float | None = None, min_size: float = 40
    ) -> tuple[Tensor, Tensor]:
        """Score every window of Algorithm 1, whatever the config's ``windows`` stage is.

        Args:
            image: (H, W, 3) BGR uint8.
            max_size: The largest window side in pixels. Defaults to the image's short side.
            min_size: Window sides stay above this.

        Returns:
            (W, 4) boxes in image pixels, and (W,) scores.

        Raises:
            UserError: ``image`` has another shape or type, or the sizes are invalid.
        """
        require_bgr(image)
        boxes, scores = [self.threshold.new_zeros(0, 4)], [self.threshold.new_zeros(0)]
        tiles = scan_windows([self], SlidingWindows(max_size, min_size), image, is_exact=True)
        for windows, (outputs,) in tiles:
            boxes.append(windows.to(outputs.device))
            scores.append(outputs.norm(dim=1))
        return torch.cat(boxes), torch.cat(scores)

    def select_positive_windows(self, windows: Tensor, outputs: Tensor) -> Tensor:
        """(W, 4) windows and (W, 16) outputs -> (P, 5) boxes and scores above the threshold."""
        scores = outputs.norm(dim=1)
        is_positive = self.selector(scores, self.threshold)
        boxes = windows.to(outputs.device)[is_positive]
        if isinstance(self.criterion, FramingLoss):
            boxes = refine_windows(boxes, outputs[is_positive])
        return torch.cat([boxes, scores[is_positive, None]], dim=1)

    def merge_windows(self, positives: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """(P, 5) positive windows -> (N, 5) detections, clipped to the width and height."""
        boxes, scores = positives[:, :4].clip(0, size * 2), positives[:, 4]
        is_visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        boxes, scores = boxes[is_visible], scores[is_visible]
        if not len(boxes):
            return positives[:0]
        return np.column_stack(self.box_builder(boxes, scores, self.clustering(boxes, scores)))


class DisCNNGroup(nn.ModuleList):
    """Several one-class detectors, on any devices, as one model. Labels follow their order."""

    def test_step(self, data: dict[str, list]) -> SampleList:
        for image, sample in zip(data["inputs"], data["data_samples"], strict=True):
            _add_predictions(sample, list(self), image)
        return data["data_samples"]


def scan_windows(
    models: Sequence[DisCNNDetector],
    windows: SlidingWindows,
    image: np.ndarray,
    is_exact: bool = False,
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Run several models over an image, resizing each tile only once.

    Nothing here synchronizes with a device, so models on different GPUs run concurrently.

    Args:
        models: The detectors.
        windows: Generates the tiles.
        image: (H, W, 3) BGR uint8.
        is_exact: Compute every output exactly, even if a model's scorer would estimate some.

    Yields:
        A tile's (W, 4) windows in image pixels, and each model's (W, 16) outputs for them.
    """
    scorers = [
        model.scorer(model.backbone, 0 if is_exact else model.threshold)
        if isinstance(model.scorer, ScreeningScorer)
        else model.scorer(model.backbone)
        for model in models
    ]
    window_count = 0
    for tile, boxes in windows(Image.fromarray(image)):
        yield torch.from_numpy(boxes), [score_tile(tile) for score_tile in scorers]
        # The kernels that PyTorch caches for each tile shape fragment the heap, by more than a
        # gigabyte over a large image.
        window_count += len(boxes) * len(models)
        if window_count > _WINDOWS_PER_RELEASE:
            release_freed_memory()
            window_count = 0


@torch.no_grad()
def _add_predictions(sample: DetDataSample, models: Sequence[Any], image: Tensor) -> None:
    """Set ``pred_instances``, and ``image_score``: the top score of any window."""
    pixels = image.permute(1, 2, 0).byte().cpu().numpy()
    positives = {model: [torch.zeros(0, 5)] for model in models}
    sample.image_score = 0.0
    for windows in dict.fromkeys(model.windows for model in models):
        group = [model for model in models if model.windows == windows]
        for boxes, group_outputs in scan_windows(group, windows, pixels):
            for model, outputs in zip(group, group_outputs, strict=True):
                positives[model].append(model.select_positive_windows(boxes, outputs).cpu())
                sample.image_score = max(sample.image_score, outputs.norm(dim=1).max().item())
    size = (pixels.shape[1], pixels.shape[0])
    by_class = [model.merge_windows(torch.cat(positives[model]).numpy(), size) for model in models]
    labels = np.repeat(np.arange(len(models)), list(map(len, by_class)))
    detections = np.concatenate(by_class)
    boxes = detections[:, :4] / np.tile(sample.get("scale_factor", (1, 1)), 2)
    device = models[0].threshold.device
    sample.pred_instances = _create_instances(boxes, detections[:, 4], labels, device)


def _create_instances(boxes: Any, scores: Any, labels: Any, device: torch.device) -> InstanceData:
    instances = InstanceData(
        bboxes=torch.as_tensor(boxes, dtype=torch.float32, device=device),
        scores=torch.as_tensor(scores, dtype=torch.float32, device=device),
        labels=torch.as_tensor(labels, device=device).view(-1),
    )
    return instances[instances.scores.argsort(descending=True, stable=True)]
