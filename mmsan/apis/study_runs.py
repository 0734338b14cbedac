"""The runs of a study: training and measuring each one once, also across processes."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from mmsan.apis.analysis.inputs import select_subset
from mmsan.apis.loading import load
from mmsan.apis.training import train
from mmsan.checkpoint.io import read_checkpoint
from mmsan.checkpoint.stored_config import serialize_config
from mmsan.config.data import get_dataset_configs, require_data
from mmsan.config.family import get_family
from mmsan.config.loading import load_config
from mmsan.datasets.splits import read_splits
from mmsan.engine.amp import enable_mixed_precision
from mmsan.engine.runner import LAST_CHECKPOINT
from mmsan.evaluation.comparison import evaluate_factors, evaluate_run
from mmsan.evaluation.detections_file import write_detections
from mmsan.inference.dataset_inference import detect_dataset
from mmsan.inference.detector import Detector
from mmsan.models.backbones.cache import FeatureCache
from mmsan.models.san.analysis.rmse import compute_dataset_rmse, has_san
from mmsan.structures.annotations import Annotations
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import build_ground_truths
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write
from mmsan.utils.logging import logger

LOCK_NAME = ".study.lock"
_RECIPE_NAME, _RESULT_NAME = "recipe.json", "measured.json"


@dataclass(frozen=True)
class StudyRun:
    """One config with one seed. The fields are arguments of ``train``."""

    config: str | Path
    data: str | Path | None
    work_dir: Path
    amp: bool
    options: Mapping[str, Any]

    def record_recipe(self) -> None:
        """Store the settings of a new run, or check that an existing run has the same.

        Raises:
            UserError: The data is missing, or ``work_dir`` holds a run with other settings.
        """
        cfg = load_config(self.config, self.options)
        if self.data is None:
            require_data(cfg, ("train", "test"))
        sources = [self.data and os.path.abspath(self.data), cfg.get("load_from")]
        sources += [dataset.get("data_root") for dataset in get_dataset_configs(cfg)]
        recipe = [serialize_config(cfg.to_dict()), serialize_config(sources), self.amp]
        content, path = json.dumps(recipe, sort_keys=True).encode(), self.work_dir / _RECIPE_NAME
        if not any((self.work_dir / name).exists() for name in (LAST_CHECKPOINT, _RESULT_NAME)):
            with atomic_write(path, shared=True) as file:
                file.write(content)
        elif not path.exists() or path.read_bytes() != content:
            raise UserError(
                f"{self.work_dir} was trained with other settings or data. Use another --out."
            )

    def complete(self, image_count: int, factors: list[float]) -> dict[str, Any]:
        """Train and measure, unless that is done, and return the content of ``measured.json``.

        Args:
            image_count: The size of the subset for RMSE and the scale factors, or 0 for all.
            factors: The scale factors of the input size.
        """
        path, checkpoint = self.work_dir / _RESULT_NAME, self.work_dir / LAST_CHECKPOINT
        stored = json.loads(path.read_bytes()) if path.exists() else None
        if stored and stored["asked"] == [image_count, factors]:
            return stored
        if not (stored and checkpoint.exists()):
            train(
                self.config,
                self.data,
                self.work_dir,
                resume=checkpoint.exists(),
                amp=self.amp,
                options=self.options,
            )
        result = {"asked": [image_count, factors], **self._measure(image_count, factors)}
        with atomic_write(path) as file:
            file.write(json.dumps(result).encode())
        logger.info(f"{self.work_dir}: {100 * result['mAP']:.2f} mAP")
        return json.loads(path.read_bytes())  # With lists for tuples, as a later call returns it.

    def _measure(self, image_count: int, factors: list[float]) -> dict[str, Any]:
        cfg, checkpoint = load_config(self.config, self.options), self.work_dir / LAST_CHECKPOINT
        detector = load(checkpoint)
        if cache_directory := cfg.model.backbone.get("feature_cache"):  # Checkpoints omit it.
            detector.model.backbone.cache = FeatureCache(cache_directory)
        data = None if self.data is None else Path(self.data)
        stored = read_checkpoint(checkpoint, memory_map=True)
        cfg = get_family(cfg.model).configure_testing(cfg, data, stored, None)
        (dataset,) = get_dataset_configs(cfg, ["test"])
        annotations = read_splits(
            Path(dataset.data_root), dataset.splits, dataset.get("split_state")
        )
        subset = select_subset(annotations, image_count, dataset.data_root)
        seed = cfg.randomness.seed
        with enable_mixed_precision(detector.model) if self.amp else nullcontext():
            detections = _detect_in_seeded_order(detector, annotations, seed, "test")
            write_detections(self.work_dir / "detections.json", detections, detector.classes)
            by_image = dict(zip(annotations.images, detections, strict=True))
            detections_by_factor = {
                factor: [by_image[image] for image in subset.images]
                if factor == 1
                else _detect_in_seeded_order(
                    detector.rescale(factor), subset, seed, f"scale {factor:g}"
                )
                for factor in factors
            }
            ground_truths = build_ground_truths(annotations, detector.classes)
            result = evaluate_run(ground_truths, detections, detector.classes)
            result["by_factor"] = evaluate_factors(
                build_ground_truths(subset, detector.classes), detections_by_factor
            )
            if has_san(detector.model):
                result["rmse"] = compute_dataset_rmse(detector, subset)
        result["scored_on"] = {"splits": list(dataset.splits), "images": len(annotations.images)}
        return result


def _detect_in_seeded_order(
    detector: Detector, annotations: Annotations, seed: int, description: str
) -> list[ImageDetections]:
    """As ``detect_dataset``. Each seed processes the images in another order.

    Parallel runs then fill different entries of a feature cache. Images of one size stay
    consecutive, so that a GPU can batch them.
    """
    images, indices_by_size = annotations.images, defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(images)):
        indices_by_size[images[index].width, images[index].height].append(index)
    order = np.concatenate(list(indices_by_size.values()))
    shuffled = replace(annotations, images=[images[index] for index in order])
    detections = detect_dataset(detector, shuffled, description)
    return [detections[position] for position in np.argsort(order)]


def complete_runs(
    runs_by_seed: Mapping[int, Sequence[StudyRun]],
    output_directory: Path,
    image_count: int,
    factors: list[float],
) -> dict[Path, dict[str, Any]]:
    """Complete all runs, together with any other processes that work on this study.

    Runs with one seed read the images in the same order, so in parallel they would all compute the
    same cached features. A process therefore first takes whole seeds that no other one has, then
    any run that is not locked, and at last waits for the rest.

    Args:
        runs_by_seed: The runs of each seed, in the order of the configs.
        output_directory: Holds the seeds' lock files.
        image_count, factors: Passed to ``StudyRun.complete``.

    Returns:
        The result of ``StudyRun.complete``, by the run's ``work_dir``.
    """
    results = {}

    def complete_unlocked_runs(runs: Iterable[StudyRun], timeout: float) -> None:
        for run in runs:
            if run.work_dir not in results:
                with suppress(Timeout), FileLock(run.work_dir / LOCK_NAME, timeout=timeout):
                    results[run.work_dir] = run.complete(image_count, factors)

    for seed, runs in runs_by_seed.items():
        with suppress(Timeout), FileLock(output_directory / f".seed-{seed}.lock", timeout=0):
            complete_unlocked_runs(runs, timeout=0)
    for timeout in (0, -1):  # By config, so that further processes spread over the seeds.
        for runs in zip(*runs_by_seed.values(), strict=True):
            complete_unlocked_runs(runs, timeout)
    return results
