"""The entry point of ``mmsan study``: several configs and seeds, compared with a baseline."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from mmengine.config import Config

from mmsan.apis.analysis.arguments import (
    DEFAULT_FACTORS,
    find_reference_indices,
    validate_arguments,
    validate_study_configs,
)
from mmsan.apis.analysis.inputs import require_box_family
from mmsan.apis.study_runs import LOCK_NAME, StudyRun, complete_runs
from mmsan.config.data import get_dataset_configs
from mmsan.config.loading import load_config
from mmsan.evaluation.comparison import summarize_runs, tabulate_gains, tabulate_intervals
from mmsan.evaluation.robustness import tabulate_maps
from mmsan.models.san.analysis.plots import plot_rmse
from mmsan.models.san.analysis.rmse import tabulate_rmse
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write, compute_relative_names
from mmsan.utils.tables import format_markdown_table
from mmsan.visualization.report import Report
from mmsan.visualization.robustness import plot_robustness
from mmsan.visualization.study import plot_study

_NO_VALIDATION = dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))


class StudyResult(NamedTuple):
    """The result ``tables`` in Markdown, and the ``files`` that summarize the study."""

    tables: str
    files: list[Path]


def study(
    configs: Sequence[str | Path],
    out: str | Path,
    data: str | Path | None = None,
    seeds: int = 3,
    images: int = 500,
    factors: Sequence[float] = DEFAULT_FACTORS,
    amp: bool = False,
    options: Mapping[str, Any] | None = None,
    against: Sequence[str | Path] = (),
) -> StudyResult:
    """Train each config with several seeds, and compare its VOC07 mAP with that of the first.

    Finished runs in ``out`` are reused, and interrupted ones are resumed.

    Args:
        configs: The baseline, then at least one other config.
        out: The directory for the runs and the results.
        data: A dataset that replaces the configs' own.
        seeds: The number of runs of each config.
        images: The size of the test subset for RMSE and ``factors``, or 0 for all images.
        factors: Scale factors of the input size. The factor 1 is always included.
        amp: Train and evaluate in mixed precision.
        options: Config overrides by dotted key, for every run.
        against: Some of ``configs``. Each is also compared with the configs that follow it.

    Returns:
        The tables and the summary files.

    Raises:
        UserError: An argument is invalid, the configs cannot be compared, or ``out`` holds a run
            with other settings.
    """
    validate_arguments(out, [data], images, factors, seeds)
    reference_indices = find_reference_indices(configs, against)
    overrides = {**(options or {}), **_NO_VALIDATION}
    cfgs = [load_config(config, overrides) for config in configs]
    names = _name_configs(cfgs)
    _require_comparable_configs(cfgs, data)
    report = Report("study", out, ("", "robustness", *(f"rmse.{name}" for name in names)))
    runs_by_seed: dict[int, list[StudyRun]] = {seed: [] for seed in range(seeds)}
    for seed, runs in runs_by_seed.items():
        for name, config in zip(names, configs, strict=True):
            run_options = {**overrides, "randomness.seed": seed}
            runs.append(StudyRun(config, data, Path(out, name, str(seed)), amp, run_options))
            runs[-1].record_recipe()
    results = complete_runs(runs_by_seed, Path(out), images, sorted({*factors, 1}))
    runs_by_config = {
        name: [results[runs[index].work_dir] for runs in runs_by_seed.values()]
        for index, name in enumerate(names)
    }
    references = [names[index] for index in reference_indices]
    summaries = summarize_runs(runs_by_config, ("by_size", "by_factor", "rmse"), references)
    test_set = runs_by_config[names[0]][0]["scored_on"]
    with FileLock(Path(out, LOCK_NAME)):
        return _save_summary(report, Path(out), summaries, test_set, images)


def _name_configs(cfgs: Sequence[Config]) -> list[str]:
    """Name each config's directory and table row by its path below the common directory."""
    paths = [Path(cfg.filename).resolve().with_suffix("") for cfg in cfgs]
    validate_study_configs(paths)
    names = [re.sub(r"[^\w+-]", "-", name) for name in compute_relative_names(paths)]
    validate_study_configs(names)
    return names


def _require_comparable_configs(cfgs: Sequence[Config], data: str | Path | None) -> None:
    for cfg in cfgs:
        require_box_family(cfg, cfg.filename)
    if data is None:
        test_splits = [
            [(dataset.get("data_root"), dataset.get("splits")) for dataset in datasets]
            for datasets in (get_dataset_configs(cfg, ["test"]) for cfg in cfgs)
        ]
        if any(splits != test_splits[0] for splits in test_splits):
            raise UserError("These configs have different test splits, so they cannot be compared.")


def _save_summary(
    report: Report,
    output_directory: Path,
    summaries: dict[str, dict[str, Any]],
    test_set: Mapping[str, Any],
    image_count: int,
) -> StudyResult:
    title = f"{test_set['images']} images of {' + '.join(test_set['splits'])}"
    subset_size = min(image_count or test_set["images"], test_set["images"])
    rmse = {name: summary["rmse"] for name, summary in summaries.items() if "rmse" in summary}
    robustness_title = f"Mean over the seeds, on {title} (left: {subset_size} of them)"
    plots = {
        "": partial(plot_study, summaries, title),
        "robustness": partial(plot_robustness, summaries, robustness_title),
        **{f"rmse.{name}": partial(plot_rmse, summary) for name, summary in rmse.items()},
    }
    files = report.save({**test_set, "subset": subset_size, "recipes": summaries}, plots)
    tables = [tabulate_gains(summaries)]
    for key, label in (("size", "size"), ("factor", "scale factor")):
        tables.append(tabulate_maps(summaries, key, f"mAP by {label}"))
        tables.append(tabulate_intervals(summaries, key, f"Gain by {label}"))
    if rmse:
        tables.append(tabulate_rmse(rmse))
    text = "\n".join(map(format_markdown_table, tables))
    with atomic_write(tables_path := output_directory / "study.tables.md") as file:
        file.write(text.encode())
    return StudyResult(text, [*files, tables_path])
