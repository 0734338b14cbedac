"""``mmsan study``. Its checks of single arguments are tested with those of the analyses."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import TINY

from mmsan import UserError, apis
from mmsan.apis.study_runs import complete_runs
from mmsan.cli import main

SHORT_RUN = {"train_cfg.max_iters": 3, "model.test_cfg.rcnn.max_per_img": 20}
OVERRIDES = {
    "base": "",
    "twin": "",
    "worse": "model = dict(test_cfg=dict(rpn=dict(nms_pre=1, min_bbox_size=60)))",
}


@pytest.fixture(scope="module")
def configs(tmp_path_factory, trained):
    """All start from trained weights. The last keeps too few proposals to detect much."""
    directory = tmp_path_factory.mktemp("configs")
    base = f"_base_ = 'mmsan::{TINY}.py'\nload_from = {str(trained.checkpoint)!r}\n"
    for name, override in OVERRIDES.items():
        (directory / f"{name}.py").write_text(base + override)
    return [directory / f"{name}.py" for name in OVERRIDES]


def test_study_pairs_runs_and_reuses_only_those_with_same_settings(configs, scenes, tmp_path):
    arguments = dict(data=scenes, seeds=2, images=4, factors=[0.5], options=SHORT_RUN)
    arguments["against"] = [configs[1]]
    result = apis.study(configs, tmp_path, **arguments)
    summaries = json.loads((tmp_path / "study.json").read_bytes())["recipes"]
    gain = summaries["twin"]["gain"]
    assert [row["factor"] for row in gain["by_factor"]] == [0.5, 1]
    for row in (gain, *gain["by_size"], *gain["by_factor"]):
        assert (row["mAP"], row["by_seed"], row["interval"]) == (0, [0, 0], [0, 0])
    gain = summaries["worse"]["gain"]
    assert summaries["worse"]["gain_over"] == {"twin": gain}
    assert gain["interval"][0] < gain["mAP"] < gain["interval"][1] < 0
    metrics = apis.evaluate(configs[0], tmp_path / "base/1/last.pth", scenes, options=SHORT_RUN)
    assert summaries["base"]["by_seed"][1] == pytest.approx(metrics["voc07/mAP"])
    assert "| worse | twin | " in result.tables
    assert all(path.stat().st_size for path in result.files)

    write_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/*.pth")}
    (tmp_path / "twin/0/measured.json").unlink()  # As after an interrupt during evaluation.
    del write_times[tmp_path / "twin/0/last.pth"]
    assert apis.study(configs, tmp_path, **arguments) == result
    assert write_times == {path: path.stat().st_mtime_ns for path in write_times}

    for path in list(tmp_path.glob("*/*/*.pth")):  # Their results must not pass for the new ones.
        path.unlink()
    with pytest.raises(UserError, match="other settings"):
        apis.study(configs, tmp_path, **arguments | {"options": {"train_cfg.max_iters": 4}})


@pytest.mark.parametrize(
    ("process_count", "first_runs"),
    [
        (1, {"a/0"}),
        (3, {"a/0", "a/1", "a/2"}),
        (5, {"a/0", "a/1", "a/2", "b/0", "b/1"}),
    ],
)
def test_parallel_processes_start_with_different_seeds(process_count, first_runs, tmp_path):
    trained_names, has_started, may_finish = [], threading.Semaphore(0), threading.Event()

    def complete(name, *_):
        if name not in trained_names:
            trained_names.append(name)
            has_started.release()
            assert may_finish.wait(10)
        return name

    def build_run(name):
        return SimpleNamespace(work_dir=tmp_path / name, complete=partial(complete, name))

    runs = {seed: [build_run(f"{config}/{seed}") for config in "ab"] for seed in range(3)}
    with ThreadPoolExecutor(process_count) as executor:
        futures = []
        for _ in range(process_count):
            futures.append(executor.submit(complete_runs, runs, tmp_path, 0, [1]))
            assert has_started.acquire(timeout=10)
        actual_first_runs = set(trained_names)
        may_finish.set()
    assert actual_first_runs == first_runs
    names = ["a/0", "b/0", "a/1", "b/1", "a/2", "b/2"]
    assert all(future.result() == {tmp_path / name: name for name in names} for future in futures)
    if process_count == 1:  # An interrupted study then has complete seeds.
        assert trained_names == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{TINY} configs/{TINY}.py", "each once"),
        ("study/rfcn study/san --against study/san0", "--against"),
        ("study/rfcn study/san --against study/san", "but the last"),
        ("san/rfcn_r101_voc san/rfcn_r101_coco", "different test splits"),
        ("rfcn/rfcn_r18_voc san/rfcn_r18_voc", "missing"),
        (f"discnn/discnn_voc07_car {TINY}", "trained on boxes"),
    ],
)
def test_study_rejects_unusable_configs_before_training(arguments, message, tmp_path, capsys):
    assert main(["study", *arguments.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
