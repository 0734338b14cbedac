"""``mmsan export`` from its arguments to the use of its file."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, generate_noise, run_python

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import read_checkpoint, write_checkpoint
from mmsan.cli import main


def measure_map(model, scenes, output_directory, *options):
    inputs = map(str, scenes.glob("JPEGImages/test_*"))
    assert main(["detect", str(model), *inputs, "--out", str(output_directory), *options]) == 0
    return apis.score_file(scenes, output_directory / "detections.json", "voc12")["mAP"]


@pytest.fixture(scope="module")
def int8_path(onnx, trained, scenes, tmp_path_factory):
    """At another image size, from a checkpoint that stores a tile size and a threshold."""
    directory, checkpoint = tmp_path_factory.mktemp("int8"), read_checkpoint(trained.checkpoint)
    config, about = {**checkpoint.config, "tile": 400}, {"threshold": 0.375}
    write_checkpoint(directory / "model.pth", replace(checkpoint, config=config, about=about))
    options = ["--out", directory / "model.onnx", "--int8", "--data", scenes, "--image-size", 224]
    assert main(["export", *map(str, [directory / "model.pth", *options])]) == 0
    return directory / "model.onnx"


def test_int8_export_keeps_map(int8_path, exported_path, trained, scenes, runtime, tmp_path):
    assert int8_path.stat().st_size < 0.5 * exported_path.stat().st_size
    expected = measure_map(trained.checkpoint, scenes, tmp_path / "pytorch", "--image-size", "224")
    assert expected > 0.4
    actual = measure_map(int8_path, scenes, tmp_path / "int8", "--device", runtime)
    assert actual == pytest.approx(expected, abs=0.06)


def test_export_stores_image_size_tile_and_threshold(int8_path, onnx):
    detector = mmsan.load(int8_path)
    assert (detector.tile, detector.thresholds[0]) == (400, 0.375)
    nodes = {node.output[0].partition("__")[0]: node for node in onnx.load(int8_path).graph.node}
    assert nodes["long_target"].attribute[0].i == 224


@pytest.fixture(scope="module")
def discnn_path(onnx, tmp_path_factory):
    return apis.export("discnn-car", tmp_path_factory.mktemp("discnn") / "car.onnx")


def test_discnn_export_matches_pytorch(discnn_path, runtime):
    assert mmsan.load(discnn_path).thresholds == mmsan.load("discnn-car").thresholds
    detector = mmsan.load(discnn_path, runtime, threshold=0.01)
    reference, image = mmsan.load("discnn-car", "cpu", threshold=0.01), generate_noise(70, 90)
    torch.testing.assert_close(
        detector.model.score_windows(image), reference.model.score_windows(image), atol=1e-3, rtol=0
    )
    actual, expected = (x(image).pred_instances.to_dict() for x in (detector, reference))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_manual_example_runs_without_mmsan(onnxruntime, exported_path, scenes, tmp_path):
    manual = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    code = re.search(r"## Without mmsan.*?```python\n(.*?)```", manual, re.S)[1]
    shutil.copy(exported_path, tmp_path / "model.onnx")
    shutil.copy(scenes / "JPEGImages/test_0001.jpg", tmp_path / "street.jpg")
    output = run_python(f"{code}\nimport sys; assert 'mmsan' not in sys.modules", tmp_path)
    scores = mmsan.load(exported_path)(tmp_path / "street.jpg").pred_instances.scores
    assert len(output.splitlines()) == (scores >= 0.5).sum() > 0


@pytest.mark.parametrize(
    ("model", "out", "options", "message"),
    [
        ("a.onnx", "b.onnx", {}, "must be a checkpoint"),
        ("discnn-car,discnn-car", "b.onnx", {}, "takes one model"),
        ("missing.pth", "b.onnx", {}, r"missing\.pth"),
        ("discnn-car", "b.pt", {}, r"ends in \.onnx or \.pth"),
        ("discnn-car", "b.pth", {"int8": True}, r"need an --out that ends in \.onnx"),
        ("discnn-car", "b.onnx", {"int8": True}, "go together"),
        ("discnn-car", "b.onnx", {"data": "."}, "go together"),
        ("discnn-car", "b.onnx", {"int8": True, "data": "missing"}, "does not exist"),
        ("discnn-car", "b.onnx", {"image_size": 3}, "image_size must be"),
        ("discnn-car", "a.onnx", {}, "overwritten"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, monkeypatch, model, out, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.onnx").write_text("another program's model")
    with pytest.raises(UserError, match=message):
        apis.export(model, out, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another program's model"]


def test_arguments_are_checked_before_pytorch_is_imported(tmp_path):
    code = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from mmsan.cli import main
status = main(["export", "rfcn-san-voc", "--out", "model.onnx", "--int8"])
print(status != 0, "torch" in sys.modules)"""
    assert run_python(code, tmp_path) == "True False\n"
