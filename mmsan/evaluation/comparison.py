"""Comparing configs that were each trained with several seeds, in pairs of runs with one seed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmsan.evaluation.bootstrap import (
    compute_paired_interval,
    compute_resampled_maps,
    sample_counts,
)
from mmsan.evaluation.protocols import summarize_aps
from mmsan.evaluation.robustness import compute_ap_by_size, format_column_name
from mmsan.evaluation.voc import compute_class_aps, match_dataset
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth

Record = Mapping[str, Any]
_RESAMPLE_COUNT = 2000


def evaluate_run(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[ImageDetections],
    classes: Sequence[str],
) -> dict[str, Any]:
    """Evaluate one run by the VOC07 protocol.

    Returns:
        ``mAP``, ``AP/CLASS``, ``by_size``, and ``resampled``: the mAP of bootstrap resamples that
        are the same for every run on these images. Each size has its own ``resampled``.
    """
    matches, counts = match_dataset(ground_truths, detections), _sample_images(len(detections))
    return {
        **summarize_aps(compute_class_aps(matches, "voc07"), classes),
        "resampled": compute_resampled_maps(matches, counts).tolist(),
        "by_size": compute_ap_by_size(ground_truths, detections, "voc07", counts),
    }


def evaluate_factors(
    ground_truths: Sequence[GroundTruth],
    detections_by_factor: Mapping[float, Sequence[ImageDetections]],
) -> list[dict[str, Any]]:
    """Return ``factor``, ``mAP`` and ``resampled`` for each scale factor of the input size."""
    counts, rows = _sample_images(len(ground_truths)), []
    for factor, detections in detections_by_factor.items():
        matches = match_dataset(ground_truths, detections)
        mean_ap = float(np.mean(list(compute_class_aps(matches, "voc07").values())))
        resampled = compute_resampled_maps(matches, counts).tolist()
        rows.append({"factor": factor, "mAP": mean_ap, "resampled": resampled})
    return rows


def _sample_images(image_count: int) -> np.ndarray:
    return sample_counts(image_count, _RESAMPLE_COUNT, np.random.default_rng(0))


def summarize_runs(
    runs_by_config: Mapping[str, Sequence[Record]],
    averaged_keys: Sequence[str],
    references: Sequence[str] = (),
) -> dict[str, dict[str, Any]]:
    """Aggregate the runs of each config, and pair them by seed with those of the first config.

    Args:
        runs_by_config: For each config's name, the result of ``evaluate_run`` for each seed.
        averaged_keys: Nested measurements to average over the seeds, where the runs have them.
        references: Further configs, each of which is compared with the configs that follow it.

    Returns:
        For each config: the mean ``mAP``, its standard deviation ``spread`` (None for one seed),
        ``by_seed``, the averaged keys and, except for the baseline, ``gain`` and ``gain_over``,
        which has a gain for each earlier reference. A gain has ``mAP``, ``by_seed``, the 95%
        confidence ``interval``, and the same for each row of ``by_size`` and ``by_factor``.
    """
    names, summaries = list(runs_by_config), {}
    for index, (name, runs) in enumerate(runs_by_config.items()):
        maps = [run["mAP"] for run in runs]
        spread = float(np.std(maps, ddof=1)) if len(runs) > 1 else None
        summary: dict[str, Any] = {"mAP": float(np.mean(maps)), "spread": spread, "by_seed": maps}
        if index:
            summary["gain"] = _compute_gain(runs, runs_by_config[names[0]])
            summary["gain_over"] = {
                reference: _compute_gain(runs, runs_by_config[reference])
                for reference in names[1:index]
                if reference in references
            }
        for key in averaged_keys:
            if key in runs[0]:
                summary[key] = _average_nested([run[key] for run in runs])
        summaries[name] = summary
    return summaries


def _compute_gain(runs: Sequence[Record], reference_runs: Sequence[Record]) -> dict[str, Any]:
    def subtract_values(key: str) -> np.ndarray:
        return np.subtract([run[key] for run in runs], [run[key] for run in reference_runs])

    gains, interval = subtract_values("mAP"), None
    # A stored result may have rows without resamples.
    if all("resampled" in run for run in (*runs, *reference_runs)):
        interval = compute_paired_interval(subtract_values("resampled"), np.random.default_rng(0))
    gain = {"mAP": float(gains.mean()), "by_seed": gains.tolist(), "interval": interval}
    for key in ("size", "factor"):
        if (field := f"by_{key}") in runs[0]:
            rows, reference_rows = (
                zip(*(run[field] for run in group), strict=True) for group in (runs, reference_runs)
            )
            gain[field] = [
                {key: row[0][key], **_compute_gain(row, reference_row)}
                for row, reference_row in zip(rows, reference_rows, strict=True)
            ]
    return gain


def _average_nested(values: list) -> Any:
    """Average JSON values of one structure. A leaf that is equal in all of them is kept as is."""
    if isinstance(values[0], dict):
        keys = (key for key in values[0] if key != "resampled")
        return {key: _average_nested([value[key] for value in values]) for key in keys}
    if isinstance(values[0], list):
        return [_average_nested(list(column)) for column in zip(*values, strict=True)]
    return values[0] if len(set(values)) == 1 else float(np.mean(values))


def iterate_gains(summaries: Mapping[str, Record]) -> Iterator[tuple[str, str, Record]]:
    """Yield a config, its reference and their gain from ``summarize_runs``, by reference."""
    baseline, *names = summaries
    yield from ((name, baseline, summaries[name]["gain"]) for name in names)
    for reference in names:
        for name in names:
            if gain := summaries[name]["gain_over"].get(reference):
                yield name, reference, gain


def tabulate_gains(summaries: Mapping[str, Record]) -> list[list[str]]:
    """Tabulate the mAP and the gain of each config in the result of ``summarize_runs``."""
    rows = [["Config", "mAP", "By seed", "Gain", "95% interval", "Gain by seed"]]
    for name, summary in summaries.items():
        mean = _format_percentages([summary["mAP"]])
        if summary["spread"] is not None:
            mean += f" ± {_format_percentages([summary['spread']])}"
        gain_cells = ["", "", ""]
        if gain := summary.get("gain"):
            gain_cells = [
                _format_percentages([gain["mAP"]], "+"),
                _format_percentages(gain["interval"], "+", " to "),
                _format_percentages(gain["by_seed"], "+"),
            ]
        rows.append([name, mean, _format_percentages(summary["by_seed"]), *gain_cells])
    return rows


def tabulate_intervals(summaries: Mapping[str, Record], key: str, title: str) -> list[list[str]]:
    """Tabulate every gain in the result of ``summarize_runs``, with its confidence interval.

    Args:
        key: ``size`` or ``factor``, which selects the columns. With ``size``, the first one is
            for all objects.
        title: The header of the first column.
    """
    rows = []
    for name, reference, gain in iterate_gains(summaries):
        columns = {"All": gain} if key == "size" else {}
        columns |= {format_column_name(row[key]): row for row in gain[f"by_{key}"]}
        rows.append([name, reference, *map(_format_gain, columns.values())])
    return [[title, "Over", *columns], *rows]


def _format_gain(gain: Record) -> str:
    interval = gain["interval"] and f" ({_format_percentages(gain['interval'], '+', ' to ')})"
    return _format_percentages([gain["mAP"]], "+") + (interval or "")


def _format_percentages(values: Sequence[float], sign: str = "", separator: str = ", ") -> str:
    return separator.join(f"{100 * value:{sign}.2f}" for value in values)
