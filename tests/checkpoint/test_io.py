import json

import pytest
import torch
from helpers import TINY

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import Checkpoint, read_checkpoint, write_checkpoint


@pytest.mark.parametrize("name", ["best.pth", "last.pth"])
def test_checkpoint_is_plain_data_without_local_paths(trained, scenes, name):
    content = torch.load(trained.checkpoint.with_name(name), weights_only=True)
    assert content["meta"]["mmsan_format"] == 1
    assert content["meta"]["dataset_meta"]["classes"] == ["disc", "square", "triangle"]
    assert ("training" in content) == (name == "last.pth")
    text = json.dumps(content["meta"])
    assert str(scenes) not in text
    assert str(trained.checkpoint.parent) not in text


def test_failed_write_keeps_previous_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "last.pth"
    write_checkpoint(path, Checkpoint({"w": torch.ones(1)}, ["a"], {}))

    def save_to_full_disk(content, file):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save_to_full_disk)
    with pytest.raises(UserError, match="No space left"):
        write_checkpoint(path, Checkpoint({"w": torch.zeros(1)}, ["a"], {}))
    assert read_checkpoint(path).weights["w"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_memory_mapped_weights_never_write_to_file(tmp_path):
    path = tmp_path / "last.pth"
    write_checkpoint(path, Checkpoint({"w": torch.ones(4)}, ["a"], {}))
    assert read_checkpoint(path, memory_map=True).weights["w"].add_(1).tolist() == [2] * 4
    assert read_checkpoint(path).weights["w"].tolist() == [1] * 4


def test_later_format_asks_for_upgrade(tmp_path):
    torch.save({"meta": {"mmsan_format": 99}}, tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        mmsan.load(tmp_path / "model.pth")


@pytest.mark.parametrize("kind", ["missing", "empty", "text", "truncated", "state dict", "tensor"])
def test_invalid_file_error_names_file(trained, tmp_path, kind):
    path = tmp_path / "model.pth"
    contents = {"empty": b"", "text": b"hello", "truncated": trained.checkpoint.read_bytes()[:5000]}
    if kind in contents:
        path.write_bytes(contents[kind])
    elif kind != "missing":
        torch.save({"w": torch.ones(1)} if kind == "state dict" else torch.ones(1), path)
    with pytest.raises(UserError, match=r"model\.pth"):
        mmsan.load(path)


def test_evaluate_rejects_reordered_classes(trained, scenes):
    options = {
        "test_dataloader.dataset.data_root": str(scenes),
        "test_dataloader.dataset.metainfo.classes": ["square", "disc", "triangle"],
    }
    with pytest.raises(UserError, match="same order"):
        apis.evaluate(TINY, trained.checkpoint, options=options)


def test_evaluate_rejects_weights_of_other_architecture(trained, scenes):
    with pytest.raises(UserError, match=r"do not fit.*missing \(roi_head\.branches\.3"):
        apis.evaluate(
            TINY, trained.checkpoint, scenes, options={"model.roi_head.partitions": (1, 2, 3)}
        )
