import json
import shutil
from pathlib import Path

import pytest
from helpers import TINY, run_python, write_image

from mmsan import apis
from mmsan.cli import main
from mmsan.models import TimmBackbone
from mmsan.models.labeling import features
from mmsan.utils.errors import UserError


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Two class directories, whose images have the same file names."""
    backbone = TimmBackbone("vit_tiny_patch16_224", None, [0], frozen_stages=1)
    monkeypatch.setattr(features, "build_backbone", lambda: backbone)
    monkeypatch.setattr(features, "_LONG_SIDE", 80)
    monkeypatch.chdir(tmp_path)
    for index in range(10):
        write_image(tmp_path / "project/data" / ("cat", "other")[index % 2] / f"{index // 2}.jpg")
    return Path("project/data")


def test_output_is_marked_and_usable_after_a_move(data, tmp_path, monkeypatch):
    assert main(["label", str(data), "--out", "project/test/labels.json"]) == 0
    content = json.loads(Path("project/test/labels.json").read_text())
    assert content["info"]["description"].startswith("model-labelled")
    assert [category["name"] for category in content["categories"]] == ["cat"]
    names = {image["id"]: image["file_name"] for image in content["images"]}
    rows = content["annotations"]
    assert {names[row["image_id"]] for row in rows} == {f"cat/{i}.jpg" for i in range(5)}
    assert len(names) == 10 and all(0 < row["score"] <= 1 for row in rows)
    assert Path("project/test/contact-sheet-labels-001.jpg").is_file()

    shutil.move("project", "moved")
    monkeypatch.chdir("moved/data/cat")
    labels = "../../test/labels.json"
    output_directory = apis.convert(labels, "yolo", tmp_path / "yolo")
    lines = [path.read_text().splitlines() for path in output_directory.glob("labels/*/*.txt")]
    assert sum(map(len, lines)) == len(rows)
    options = {"train_cfg.max_iters": 1}
    result = apis.train(TINY, labels, tmp_path / "run", options=options)
    assert apis.load(result.checkpoint).classes == ("cat",)


def test_output_inside_the_data_is_not_read_by_the_next_call(data):
    apis.label(data, data / "labels.json")
    write_image(data / "cat/new.jpg")
    assert "cat/new.jpg" in apis.label(data, data / "labels.json").read_text()


def test_moved_images_are_reported(data):
    path = apis.label(data, "labels.json")
    (data / "cat/0.jpg").unlink()
    with pytest.raises(UserError, match=r"0\.jpg cannot be read"):
        apis.convert(path, "voc", "voc")
    shutil.rmtree(data)
    with pytest.raises(UserError, match=r"info\.image_root"):
        apis.check(path)


def test_invalid_arguments_fail_before_pytorch_is_imported(data, tmp_path):
    Path("mine.json").write_text("{}")
    program = """
import sys
from mmsan.cli import main
sys.stderr = sys.stdout
for options in (["a.txt"], ["mine.json"], ["a.json", "--classes", "dog"]):
    assert main(["label", "project/data", "--out", *options]) == 2
assert "torch" not in sys.modules
"""
    output = run_python(program, tmp_path)
    assert all(text in output for text in ("ends in .json", "did not write it", "has 'dog'"))
    assert Path("mine.json").read_text() == "{}"
