"""Hooks that draw a model's predictions during validation and testing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmsan.datasets.images import read_image
from mmsan.engine.evaluations import get_best_threshold
from mmsan.engine.hooks import LastAndBestHook
from mmsan.engine.runner import Runner
from mmsan.evaluation.metrics import DetectionCollector, extract_detections
from mmsan.structures.detections import ImageDetections
from mmsan.utils.errors import UserError
from mmsan.utils.files import compute_relative_names

_SAMPLE_COUNT = 12


def _draw_image(
    detections: ImageDetections, classes: Sequence[str], thresholds: Sequence[float]
) -> Any:
    from mmsan.visualization.boxes import draw_detections

    shown = detections.filter_by_threshold(thresholds)
    return draw_detections(read_image(Path(detections.file_name)), shown, classes)


@HOOKS.register_module()
class PredictionReportHook(Hook):
    """Writes ``precision_recall.png``, ``confusion_matrix.png`` and ``predictions.jpg``.

    They describe ``best.pth`` on the validation set, whose evaluator must collect detections.
    """

    @master_only
    def after_val(self, runner: Runner) -> None:
        checkpoints = runner.get_hook(LastAndBestHook)
        collectors = [
            metric
            for metric in runner.val_evaluator.metrics
            if isinstance(metric, DetectionCollector)
        ]
        if not collectors or checkpoints is None or not checkpoints.is_latest_best:
            return
        if (threshold := get_best_threshold(checkpoints.best_metrics or {})) is None:
            return
        from mmsan.visualization.contact_sheet import create_contact_sheet
        from mmsan.visualization.errors import save_error_plots

        work_dir, collector = Path(runner.work_dir), collectors[0]
        classes = runner.val_dataloader.dataset.metainfo["classes"]
        save_error_plots(collector.ground_truths, collector.detections, classes, work_dir)
        stride = max(len(collector.detections) // _SAMPLE_COUNT, 1)
        samples = collector.detections[::stride][:_SAMPLE_COUNT]
        images = [
            _draw_image(detections, classes, [threshold] * len(classes)) for detections in samples
        ]
        create_contact_sheet(images).save(work_dir / "predictions.jpg", quality=90)


class DrawTestImagesHook(Hook):
    """Writes each test image with its detections, for ``--show-dir``.

    Args:
        output_directory: Images keep their paths below their common directory.
        thresholds: The lowest score that is drawn, for each class.
    """

    def __init__(self, output_directory: Path, thresholds: Sequence[float]) -> None:
        self.output_directory, self.thresholds = output_directory, thresholds

    def before_test(self, runner: Runner) -> None:
        from mmsan.visualization.boxes import get_visualization_path, require_replaceable_image

        dataset = runner.test_dataloader.dataset
        paths = [dataset.get_data_info(index).get("img_path") for index in range(len(dataset))]
        if None in paths:
            raise UserError(
                f"--show-dir needs image files, which {type(dataset).__name__} does not list. "
                "Use `mmsan detect`."
            )
        self._output_paths = {
            path: get_visualization_path(self.output_directory, name)
            for path, name in zip(paths, compute_relative_names(paths), strict=True)
        }
        for path in self._output_paths.values():
            require_replaceable_image(path)

    def after_test_iter(self, runner: Runner, outputs: Sequence[DetDataSample], **_: Any) -> None:
        from mmsan.visualization.boxes import save_visualization

        classes = runner.test_dataloader.dataset.metainfo["classes"]
        for sample in outputs:
            image = _draw_image(extract_detections(sample.to_dict()), classes, self.thresholds)
            save_visualization(image, self._output_paths[sample.img_path])
