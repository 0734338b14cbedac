"""Bootstrap resampling of mAP, and the comparison of runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmsan.evaluation.bootstrap import (
    compute_paired_interval,
    compute_resampled_maps,
    sample_counts,
)
from mmsan.evaluation.comparison import (
    evaluate_factors,
    evaluate_run,
    summarize_runs,
    tabulate_gains,
    tabulate_intervals,
)
from mmsan.evaluation.voc import Matches, compute_class_aps
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth


def generate_matches(rng):
    labels = rng.integers(3, size=rng.integers(8))
    is_true_positive = rng.random(len(labels)) < 0.4
    false_negative_labels = rng.integers(4, size=rng.integers(1, 3))
    gt_labels = np.append(labels[is_true_positive], false_negative_labels)
    return Matches(labels, rng.random(len(labels)), is_true_positive, gt_labels)


@given(st.integers(0, 10_000), st.integers(1, 12))
def test_resampled_map_equals_map_of_repeated_images(seed, image_count):
    rng = np.random.default_rng(seed)
    images = [generate_matches(rng) for _ in range(image_count)]
    counts = sample_counts(image_count, 4, rng)
    assert (counts.sum(axis=0) == image_count).all()
    for column, actual in zip(counts.T, compute_resampled_maps(images, counts), strict=True):
        repeated = [images[index] for index in np.repeat(range(image_count), column.astype(int))]
        assert actual == pytest.approx(np.mean(list(compute_class_aps(repeated, "voc07").values())))


def test_paired_interval_covers_variance_of_images_and_seeds():
    rng = np.random.default_rng(0)
    image_variance_only = np.tile(rng.normal(5, 1, 20_000), (3, 1))
    assert compute_paired_interval(image_variance_only, rng) == pytest.approx(
        [3.04, 6.96], abs=0.05
    )
    # One seed is drawn three times with probability 1/27, which exceeds 2.5%.
    seed_variance_only = np.repeat([[1.0], [2], [6]], 20_000, axis=1)
    assert compute_paired_interval(seed_variance_only, rng) == pytest.approx([1, 6])


def test_summarize_runs_pairs_seeds_and_averages_nested_measurements():
    def build_runs(*maps):
        return [
            dict(mAP=value, resampled=[value] * 200, by_size=[dict(size="0-32", mAP=value / 2)])
            for value in maps
        ]

    runs = {"base": build_runs(0.4, 0.6), "new": build_runs(0.5, 0.9)}
    summaries = summarize_runs(runs, ["by_size", "absent"])
    assert summaries["new"]["by_size"] == [dict(size="0-32", mAP=pytest.approx(0.35))]
    assert tabulate_gains(summaries)[1:] == [
        ["base", "50.00 ± 14.14", "40.00, 60.00", "", "", ""],
        ["new", "70.00 ± 28.28", "50.00, 90.00", "+20.00", "+10.00 to +30.00", "+10.00, +30.00"],
    ]
    # Stored rows without resamples give a gain without an interval.
    assert tabulate_intervals(summaries, "size", "Gain")[1][3] == "+10.00"


def test_gains_over_each_reference_have_intervals_by_size_and_factor():
    boxes, labels = np.array([[0.0, 0, 20, 20], [100, 100, 400, 400]]), np.arange(2)
    flags = np.zeros(2, bool)
    ground_truths = [GroundTruth(boxes, labels, flags, flags, np.array([20**2, 300**2]))] * 5

    def build_run(*indices):
        rows = list(indices)
        detections = [ImageDetections("", 500, 500, boxes[rows], np.ones(2)[rows], labels[rows])]
        by_factor = evaluate_factors(ground_truths, {0.5: detections * 5})
        return evaluate_run(ground_truths, detections * 5, "ab") | {"by_factor": by_factor}

    runs = {
        "base": [build_run()] * 2,
        "control": [build_run(1)] * 2,
        "san": [build_run(0, 1), build_run(1)],  # Only one seed detects the small objects.
    }
    summaries = summarize_runs(runs, ["by_size"], ["control"])
    assert summaries["san"]["by_size"][0] == dict(size="0-32", objects=5, mAP=0.5)
    header, *rows = tabulate_intervals(summaries, "size", "Gain")
    assert header == ["Gain", "Over", "All", "0-32", "256+"]
    assert [row[:2] for row in rows] == [["control", "base"], ["san", "base"], ["san", "control"]]
    overall = "+25.00 (+0.00 to +50.00)"
    assert rows[2][2:] == [overall, "+50.00 (+0.00 to +100.00)", "+0.00 (+0.00 to +0.00)"]
    assert tabulate_intervals(summaries, "factor", "Gain")[3] == ["san", "control", overall]
