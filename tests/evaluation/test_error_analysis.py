"""``mmsan analyze errors`` and its plots."""

import json
import warnings

import numpy as np
import pytest
from helpers import run_python, write_coco
from PIL import Image

from mmsan.cli import main
from mmsan.evaluation.error_analysis import compute_error_analysis
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth
from mmsan.visualization.errors import plot_confusion_matrix, save_error_plots

LEFT, RIGHT, BACKGROUND = [0, 0, 30, 30], [50, 0, 30, 30], [0, 50, 20, 20]
GROUND_TRUTH = {"a.jpg": [("cat", LEFT), ("dog", RIGHT)], "b.jpg": [("cat", LEFT), ("cat", RIGHT)]}
DETECTIONS = {
    "a.jpg": [("cat", LEFT, dict(score=0.9)), ("cat", RIGHT, dict(score=0.8))],
    "b.jpg": [("cat", LEFT, dict(score=0.7)), ("dog", BACKGROUND, dict(score=0.2))],
}


def write_inputs(directory, detections):
    """Return the command line that analyzes them."""
    write_coco(gt_path := directory / "data/gt.json", GROUND_TRUTH, directory / "data")
    write_coco(path := directory / "detections.json", detections)
    return ["analyze", "errors", str(gt_path), str(path), "--out", str(directory / "out")]


def analyze_errors(directory, detections):
    assert main(write_inputs(directory, detections)) == 0
    return json.loads((directory / "out/errors.json").read_bytes())


def build_image(boxes, gt_labels, labels, ignore=False):
    boxes, flags = np.array(boxes, dtype=float), np.full(len(boxes), ignore)
    gt = GroundTruth(boxes, np.array(gt_labels), flags, np.zeros_like(flags), np.ones(len(boxes)))
    return gt, ImageDetections("a.jpg", 0, 0, boxes, np.ones(len(boxes)), np.array(labels))


def test_analyze_errors_equals_worked_example(tmp_path, capsys):
    result = analyze_errors(tmp_path, DETECTIONS)
    assert result["best"] == pytest.approx(
        dict(threshold=0.7, precision=2 / 3, recall=0.5, F1=4 / 7)
    )
    assert result["confusion"]["counts"] == [[2, 0, 1], [1, 0, 0], [0, 0, 0]]
    assert [(row["missed"], row["false"]) for row in result["worst"]] == [(1, 1), (1, 0)]
    assert result["by_class"]["cat"]["AP"] == pytest.approx((1 + 2 / 3) / 3)
    assert result["by_class"]["cat"]["precision"] == pytest.approx(
        [1] * 34 + [2 / 3] * 33 + [0] * 34
    )
    stdout = capsys.readouterr().out
    assert "threshold: 0.7, with F1 57.1" in stdout
    assert "dog detected as cat (1)" in stdout
    assert "Lowest AP (voc12): dog, 0.0" in stdout
    assert (tmp_path / "out/errors.worst.png").is_file()

    assert analyze_errors(tmp_path, GROUND_TRUTH)["worst"] == []
    assert not (tmp_path / "out/errors.worst.png").exists()


def test_analyze_errors_accepts_no_detections_and_imports_no_pytorch(tmp_path):
    arguments = write_inputs(tmp_path, dict.fromkeys(GROUND_TRUTH, ()))
    code = (
        f"import sys; from mmsan.cli import main; print(main({arguments}), 'torch' in sys.modules)"
    )
    stdout = run_python(code, tmp_path)
    assert stdout.endswith("0 False\n")
    assert "no true positive" in stdout
    assert "False negatives: 4." in stdout


def test_confusion_matrix_omits_ignored_objects_and_their_detections():
    gt, detections = build_image([[0, 0, 9, 9], [20, 0, 29, 9]], [0, 1], [0, 1], [False, True])
    counts = compute_error_analysis([gt], [detections], "ab").confusion_matrix
    assert counts.tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 0]]


def test_confusion_plot_keeps_classes_with_most_errors():
    counts = 5 * np.eye(1201, dtype=int)
    counts[1100, 1150] = 7
    axes = plot_confusion_matrix(counts, [f"c{label}" for label in range(1200)], 0.5).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names[-4:] == ["c1100", "c1150", "(1160 others)", "(background)"]
    assert sum(int(text.get_text()) for text in axes.texts) == counts.sum()


def test_error_plots_distinguish_class_names_in_any_script(tmp_path):
    gt, detections = build_image([[0, 0, 9, 9], [20, 0, 29, 9]], [0, 1], [0, 1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing from")  # A glyph that would be a placeholder.
        first, second = (
            save_error_plots([gt], [detections], [name, "$\\bad{$"], tmp_path / str(index))
            for index, name in enumerate("猫犬")
        )
    for first_path, second_path in zip(first, second, strict=True):
        assert not np.array_equal(Image.open(first_path), Image.open(second_path))
