import json
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, TINY, run_python, write_image

from mmsan.checkpoint.io import read_checkpoint
from mmsan.cli import main
from mmsan.compat import has_mmcv_kernels
from mmsan.utils.resources import list_pretrained_models


def run_tool(name, *args, cwd):
    command = [sys.executable, ROOT / "tools" / name, *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def test_missing_dataset_error_names_download_command(tmp_path):
    result = run_tool("train.py", ROOT / "configs/san/rfcn_r101_voc.py", cwd=tmp_path)
    assert result.returncode == 2
    for expected in ("VOC2012/trainval in data/VOCdevkit", "mmsan download voc", "--data"):
        assert expected in result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_train_prints_progress_without_warnings(scenes, tmp_path):
    options = ("--cfg-options", "train_cfg.max_iters=3", "train_dataloader.num_workers=1")
    result = run_tool("train.py", TINY, "--data", scenes, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "3/3 [" in result.stderr
    assert "<00:00" in result.stderr
    assert "warning" not in (result.stdout + result.stderr).lower()
    assert "leaked" not in result.stderr
    assert len(result.stdout.splitlines()) < 20
    assert (tmp_path / "work_dirs/san/rfcn_tiny_scenes/best.pth").is_file()


@pytest.mark.parametrize(("number", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_killed_run_resumes(scenes, tmp_path, number, status):
    """The signal reaches the data loader's worker too, as a job scheduler's does."""
    minutes = 0 if number == "SIGKILL" else 5
    options = ["train_dataloader.num_workers=1", f"default_hooks.checkpoint.minutes={minutes}"]
    arguments = ["train", TINY, "--data", str(scenes), "--work-dir", str(tmp_path)]
    arguments += ["--cfg-options", "default_hooks.logger.interval=2", *options]
    with subprocess.Popen(
        [sys.executable, "-m", "mmsan", *arguments], start_new_session=True
    ) as run:
        while run.poll() is None and not any(tmp_path.glob("*/vis_data/scalars.json")):
            time.sleep(0.05)
        os.killpg(run.pid, getattr(signal, number))
    assert run.returncode == status
    iterations = read_checkpoint(tmp_path / "last.pth").training["images_seen"] // 4
    assert 1 <= iterations < 150
    assert main([*arguments, f"train_cfg.max_iters={iterations + 1}", "--resume"]) == 0
    assert read_checkpoint(tmp_path / "last.pth").training["images_seen"] == 4 * (iterations + 1)


def test_test_with_dumped_config_writes_detections(trained, scenes, tmp_path, capsys):
    dumped = trained.checkpoint.with_name("rfcn_tiny_scenes.py")  # It has the data_root.
    assert (
        main(["test", str(dumped), str(trained.checkpoint), "--out", str(tmp_path / "out.json")])
        == 0
    )
    assert "AP (voc07)" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "out.json").read_text())["images"]) == 25


def test_detect_continues_after_unreadable_file(trained, scenes, tmp_path, capsys):
    (tmp_path / "bad.jpg").write_text("not an image")
    inputs = [str(tmp_path / "bad.jpg"), str(scenes / "JPEGImages/test_0000.jpg")]
    assert main(["detect", str(trained.checkpoint), *inputs, "--out", str(tmp_path / "out")]) == 2
    assert "bad.jpg" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/**/test_0000.jpg"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train san/rfcn_r102_voc", "san/rfcn_r101_voc"),
        (f"train {TINY} --data nowhere", "nowhere"),
        (f"train {TINY} --data SCENES --cfg-options model.roi_head.poling=max", "poling"),
        (f"train {TINY} --data SCENES --cfg-options model.neck.type=Nek", "Nek"),
        (f"train {TINY} --data SCENES --cfg-options train_cfg.max_iters=0", "max_iters"),
        (f"train {TINY} --data SCENES --device cuda:99", "no device 'cuda:99'"),
        ("test MODEL", "Pass --data"),
        (f"train {TINY} --data SCENES --launcher pytorch", "dist_train.sh"),
        (f"test {TINY} absent.pth", "no checkpoint absent.pth"),
        (f"test {TINY} MODEL --data SCENES --out results.pkl", ".json"),
        ("detect MODEL absent.jpg --out out", "absent.jpg"),
        ("detect MODEL SCENES --out out --threshold 50", "0 to 1"),
        ("check nowhere", "nowhere"),
        ("eval SCENES absent.json --protocol coco", "no detections file"),
        ("analyze scales SCENES --split tset --out out", "no split 'tset'"),
        ("analyze rmse discnn-car --data SCENES --out out", "trained on boxes"),
        ("analyze cam discnn-car SCENES --out out", "trained on boxes"),
        ("analyze robustness MODEL --data SCENES --factors 0 --out out", "--factors"),
        ("demo --out SCENES", "not empty"),
    ],
)
def test_user_error_exits_with_status_2(
    arguments, message, trained, scenes, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    paths = {"MODEL": str(trained.checkpoint), "SCENES": str(scenes)}
    assert main([paths.get(word, word) for word in arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_env_lists_kernels(capsys):
    assert main(["env"]) == 0
    kernel = "mmcv's kernel" if has_mmcv_kernels("cpu") else "portable kernel"
    assert f"psroi_pool on cpu {kernel}" in " ".join(capsys.readouterr().out.split())


def test_help_does_not_load_pytorch(tmp_path):
    code = "import sys, mmsan.cli; mmsan.cli.build_parser(); print('torch' in sys.modules)"
    assert run_python(code, tmp_path).strip() == "False"


def test_check_and_eval_do_not_load_pytorch(scenes, tmp_path):
    (tmp_path / "none.json").write_text("[]")
    code = f"""
import sys, mmsan.cli
assert mmsan.cli.main(["check", {str(scenes)!r}]) == 0
assert mmsan.cli.main(["eval", {str(scenes)!r}, "none.json", "--protocol", "coco"]) == 0
assert "torch" not in sys.modules
"""
    assert "No problems." in run_python(code, tmp_path)


def test_argument_errors_do_not_load_pytorch(tmp_path):
    commands = [
        "train",
        "train san/typo",
        f"train {TINY} --data nowhere",
        "train --data . --from typo",
        f"train {TINY} --resume typo.pth",
        f"train {TINY} --device 0",
        "test typo.pth",
        f"test {TINY}",
        "test rfcn-san-voc --out results.pkl",
        "browse . --out sheets --config typo",
        f"browse nowhere --out sheets --config {TINY}",
        "label nowhere --out labels.json",
        "analyze rmse typo.pth --data . --out analysis",
    ]
    code = f"""
import sys, mmsan.cli
print({{mmsan.cli.main(command.split()) for command in {commands}}}, "torch" in sys.modules)
"""
    assert run_python(code, tmp_path).strip() == "{2} False"


def test_test_without_config_reports_draws_and_augments(trained, scenes, tmp_path, capsys):
    arguments = ["test", str(trained.checkpoint), "--data", str(scenes), "--device", "cpu"]
    assert (
        main([*arguments, "--work-dir", f"{tmp_path}/a", "--show-dir", f"{tmp_path}/images"]) == 0
    )
    output = capsys.readouterr().out
    for expected in ("AP (coco)", "AP50", "AP small", "triangle", "Best score threshold"):
        assert expected in output
    assert len(list(tmp_path.glob("images/test_*.jpg"))) == 25
    assert main([*arguments, "--work-dir", f"{tmp_path}/b", "--tta"]) == 0
    plain, augmented = (
        json.loads((tmp_path / name / "test_metrics.json").read_text())["coco/AP50"]
        for name in "ab"
    )
    assert augmented != plain
    assert augmented > plain - 0.1  # Boxes that were not flipped back would be false positives.


def test_train_options_reach_the_run(scenes, tmp_path):
    arguments = f"train {TINY} --data {scenes} --work-dir {tmp_path} --epochs 2 --batch-size 3 "
    arguments += "--image-size 96 --lr 0.002 --seed 5 --device cpu --max-minutes 1e-9"
    assert main(arguments.split()) == 0
    checkpoint = read_checkpoint(tmp_path / "last.pth")
    assert (checkpoint.training["images_seen"], checkpoint.training["seed"]) == (3, 5)
    assert checkpoint.config["train_cfg"]["max_epochs"] == 2
    assert checkpoint.config["optim_wrapper"]["optimizer"]["lr"] == 0.002
    assert checkpoint.config["test_dataloader"]["dataset"]["pipeline"][1]["scale"] == (96, 96)


@pytest.mark.parametrize(("splits", "expected"), [([""], False), (["train", "test"], True)])
def test_discnn_training_suggests_test_only_with_a_test_split(
    tmp_path, monkeypatch, capsys, splits, expected
):
    for split in splits:
        for name in ("car", "other"):
            write_image(tmp_path / split / name / "a.png")
    result = (list_pretrained_models()["discnn-car"], {"images/AUC": 1.0})
    monkeypatch.setattr("mmsan.apis.training.train", lambda **_: result)
    assert main(["train", "discnn/discnn_stl10_car", "--data", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "mmsan detect" in output
    assert ("mmsan test" in output) == expected
