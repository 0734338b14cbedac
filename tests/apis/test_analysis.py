"""The SAN paper's analyses, through the command line and on worked examples."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from architectures import SAN, build_architecture
from helpers import TINY, build_model, format_voc_object, run_python, write_voc
from PIL import Image

from mmsan import UserError, apis
from mmsan.cli import main
from mmsan.models.san.analysis import cam, plots, rmse


def run_analysis(name, *arguments, out):
    assert main(["analyze", name, *map(str, arguments), "--out", str(out)]) == 0
    plot = Image.open(out / f"{name}.png")
    assert plot.width > 1000
    assert np.std(plot.convert("L")) > 10
    return json.loads((out / f"{name}.json").read_bytes())


@pytest.mark.parametrize("sign", [1, -1])
def test_cam_selects_channels_by_magnitude_and_orders_them_by_size(sign):
    def backbone(image):
        """Channel s responds to images of about the size s."""
        distances = (torch.arange(500.0) - image.shape[2] - 0.1).abs()
        return [(sign / (1 + distances)).view(1, -1, 1, 1)]

    model = SimpleNamespace(backbone=backbone)
    matrices = cam.compute_activation_matrices(model, [torch.ones(1, 3, 9, 9)], 224)
    normalized, plain = matrices
    assert plain.layer == "backbone"
    assert sorted(normalized.channels) == list(range(220, 230))
    assert normalized.similarity == pytest.approx(1)
    assert set(plain.channels) == {size + offset for size in cam.SIZES for offset in range(-4, 6)}
    peak_rows = (sign * plain.activations).argmax(axis=0)
    assert plain.channels[peak_rows].tolist() == list(cam.SIZES)
    assert (np.diff(peak_rows) > 0).all()
    assert cam.SIZES[plain.similarity.argmax()] == 224
    (heat_map,) = plots.plot_activation_matrices(matrices, 224).axes[1].images
    assert (heat_map.norm.vmin < 0) == (sign < 0)


def test_cam_shows_neck_and_branches_of_san_checkpoint(trained, scenes, tmp_path, capsys):
    image = scenes / "JPEGImages/test_0000.jpg"
    matrices = run_analysis("cam", trained.checkpoint, image, out=tmp_path)["matrices"]
    assert [matrix["layer"] for matrix in matrices] == ["res5"] * 2 + ["neck"] * 3
    assert matrices[3]["similarity"] != matrices[4]["similarity"]
    (row,) = (line for line in capsys.readouterr().out.splitlines() if cam.AFTER_BRANCH in line)
    assert row.endswith(f"{np.mean(matrices[4]['similarity']):.2f}")


def test_cam_accepts_bare_resnet_with_weights_file(scenes, tmp_path, monkeypatch):
    torch.save(torchvision.models.resnet18().state_dict(), weights := tmp_path / "resnet18.pth")
    monkeypatch.setattr(cam, "SIZES", (8, 112, 224, 336, 448))  # For speed.
    image = scenes / "JPEGImages/test_0000.jpg"
    result = run_analysis("cam", "resnet18", image, "--weights", weights, out=tmp_path)
    assert [matrix["similarity"][2] for matrix in result["matrices"]] == pytest.approx([1, 1])


def test_box_rmse_equals_equations_3_and_4(monkeypatch):
    model = build_model().eval()  # Its partitions are 36 and 72.
    monkeypatch.setattr(model, "extract_feat", lambda _: [torch.full((1, 64, 8, 8), 3.0)])
    monkeypatch.setattr(model, "encode_patches", lambda *_: [torch.ones(2, 64, 3, 3)])
    model.roi_head.branches[2].weight.data *= 0.5
    boxes = np.array([[0, 0, 10, 40], [0, 0, 100, 100]])
    rows = rmse.compute_box_rmse(model, torch.zeros(1, 3, 128, 128), boxes)
    np.testing.assert_allclose(rows, [[20, 2, 2], [100, 2, 0.5]], rtol=1e-5)
    summary = rmse.summarize_rmse(rows, ["b", "a"])
    assert summary["by_class"]["a"] == pytest.approx(dict(objects=1, before=2, after=0.5))
    assert [round(row["from"]) for row in summary["by_size"]] == [16, 91]


def test_cam_and_rmse_accept_vision_transformer(monkeypatch):
    """With a box that fills an image of the reference size, patch and image are the same."""
    monkeypatch.setattr(cam, "SIZES", (8, 64))  # 8 is less than one patch.
    model = build_architecture("vit", SAN | {"model.roi_head.reference_size": 64}).eval()
    image = torch.randn(1, 3, 64, 64)
    matrices = cam.compute_activation_matrices(model, [image], 64)
    assert [matrix.layer for matrix in matrices] == ["backbone"] * 2 + ["neck"] * 3
    assert matrices[1].activations.min() < 0
    assert matrices[1].similarity[0] < matrices[1].similarity[1] == pytest.approx(1)
    whole, part = rmse.compute_box_rmse(model, image, np.array([[0, 0, 64, 64], [0, 0, 16, 16]]))
    assert whole[1] < part[1] / 4


def test_rmse_is_lower_after_trained_branches(trained, scenes, tmp_path, capsys):
    result = run_analysis("rmse", trained.checkpoint, "--data", scenes, out=tmp_path)
    assert list(result["by_class"]) == ["disc", "square", "triangle"]
    assert result["all"]["after"] < result["all"]["before"]
    assert f"{result['all']['after']:.3f}" in capsys.readouterr().out


def test_scales_measures_objects_in_resized_image(tmp_path, capsys):
    boxes = [(1, 1, 8, 8), (1, 1, 8, 32), (1, 1, 72, 72)]  # The short side goes from 80 to 600.
    body = "".join(format_voc_object("$\\bad{$", box) for box in boxes)
    body += format_voc_object("ignored", (1, 1, 9, 9), "<difficult>1</difficult>")
    result = run_analysis("scales", write_voc(tmp_path / "data", {"a": body}), out=tmp_path)
    (statistics,) = result["by_class"].values()
    assert (statistics["median"], statistics["std"]) == pytest.approx((120, np.std([60, 120, 540])))
    assert "median 120 pixels" in capsys.readouterr().out


def test_robustness_equals_evaluate_at_factor_one(trained, scenes, tmp_path, capsys):
    models = [trained.checkpoint, trained.checkpoint.with_name("last.pth")]
    result = run_analysis("robustness", *models, "--data", scenes, "--factors", 0.2, out=tmp_path)
    assert list(result["models"]) == ["best.pth", "last.pth"]
    shrunk, unscaled = (row["mAP"] for row in result["models"]["best.pth"]["by_factor"])
    assert f" {100 * unscaled:.1f}\n" in capsys.readouterr().out
    assert unscaled == pytest.approx(apis.evaluate(TINY, models[0], scenes)["voc07/mAP"])
    assert shrunk < unscaled / 2


def test_analysis_refuses_to_replace_foreign_file(scenes, tmp_path):
    (tmp_path / "scales.json").write_text("{}")
    with pytest.raises(UserError, match="not written by mmsan"):
        apis.analyze_scales(scenes, tmp_path)


def test_analysis_rejects_discnn(scenes, tmp_path):
    with pytest.raises(UserError, match="trained on boxes"):
        apis.analyze_robustness(["discnn-car"], scenes, tmp_path)


INVALID_COMMANDS = {
    "eval . typo.json --protocol coco": "typo.json",
    "analyze errors typo file --out out": "no file or directory typo",
    "analyze scales . --out file/out": "is a file",
    "analyze cam resnet18 typo.jpg --out out": "typo.jpg",
    "analyze cam file . --weights file --out out": "--weights applies only",
    "analyze rmse file --data . --images -1 --out out": "--images",
    "analyze robustness file --data . --factors nan --out out": "--factors",
    "analyze patches discnn-car typo.jpg --out out": "typo.jpg",
    "analyze robustness file typo.pth --data . --out out": "typo.pth",
    "analyze cam resnet19 . --out out": "resnet19",
    "analyze scales . --config san/typo --out out": "san/typo",
    f"study {TINY} san/typo --out out": "san/typo",
    f"study {TINY} --out out": "at least one other",
    f"study {TINY} {TINY} --out out": "each once",
    f"study {TINY} san/rfcn_r18_voc --seeds 0 --out out": "--seeds",
    f"study {TINY} san/rfcn_r18_voc --data typo --out out": "no file or directory typo",
}


def test_invalid_arguments_fail_before_pytorch_is_imported(tmp_path):
    (tmp_path / "file").touch()
    code = f"""
import sys
from mmsan.cli import main
sys.stderr = sys.stdout
for command in {list(INVALID_COMMANDS)}:
    print("status", main(command.split()), "torch" in sys.modules)
"""
    *outputs, remainder = run_python(code, tmp_path).split("status 2 False\n")
    assert remainder == ""
    for output, message in zip(outputs, INVALID_COMMANDS.values(), strict=True):
        assert message in output
    assert not (tmp_path / "out").exists()
