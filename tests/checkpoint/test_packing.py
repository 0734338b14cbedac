import json
import runpy
import sys
from dataclasses import replace

import huggingface_hub
import pytest
import timm
import torch
from helpers import ROOT, TINY, format_voc_object, write_voc
from mmdet.apis import DetInferencer, init_detector
from safetensors.torch import save_file

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import Checkpoint, read_checkpoint, write_checkpoint
from mmsan.checkpoint.pretrained import PINNED_REVISIONS
from mmsan.utils.errors import DownloadError

REPOSITORY, REVISION = "timm/resnet18.made_up", "0123456789" * 4
ABOUT = dict(recipe="san/rfcn_tiny_scenes", threshold=0.25)


@pytest.fixture
def hub_file(trained, tmp_path):
    """Initial backbone weights, of which the trained model changed only the last stage."""
    weights = {
        key.removeprefix("backbone."): (value * 0.9 if "layer4" in key else value).to(value.dtype)
        for key, value in read_checkpoint(trained.checkpoint).weights.items()
        if key.startswith("backbone.")
    }
    (tmp_path / REVISION).mkdir()
    save_file(weights, tmp_path / REVISION / "model.safetensors")
    return tmp_path / REVISION / "model.safetensors"


@pytest.fixture
def hub_requests(hub_file, monkeypatch):
    requests = []

    def download_file(repository, file_name, revision):
        requests.append((repository, revision))
        return hub_file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return requests


@pytest.fixture
def packed_path(trained, hub_requests, tmp_path):
    checkpoint = replace(read_checkpoint(trained.checkpoint), about=ABOUT)
    write_checkpoint(tmp_path / "packed.pth", checkpoint, REPOSITORY)
    hub_requests.clear()
    return tmp_path / "packed.pth"


def test_packing_shrinks_file_with_small_error(trained, packed_path):
    assert packed_path.stat().st_size < trained.checkpoint.stat().st_size / 3
    expected, actual = (read_checkpoint(path).weights for path in (trained.checkpoint, packed_path))
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key] - tensor).abs().max() <= tensor.abs().max() / 2000, key
    assert actual["backbone.conv1.weight"].equal(expected["backbone.conv1.weight"])


def test_packing_fine_tuned_vit_fits_30_mb(tmp_path):
    torch.manual_seed(0)
    with torch.device("meta"):
        shapes = timm.create_model("vit_small_patch14_reg4_dinov2").state_dict()
    source = {key: torch.rand(tensor.shape) for key, tensor in shapes.items()}
    save_file(source, source_file := tmp_path / "source.safetensors")
    weights = {
        f"backbone.model.{key}": tensor + 0.01 * torch.rand(tensor.shape)
        for key, tensor in source.items()
        if not key.startswith("norm.")
    }
    weights["backbone.model.pos_embed"][0, 0] += 1  # Must not coarsen the other tokens.
    weights["backbone.model.reg_token"] = torch.rand(1, 2, 384)  # The source has 4.
    weights |= {f"neck.{index}.weight": torch.rand(250, 1000) for index in range(14)}
    weights["neck.indices"] = torch.tensor([[4099, 70001]])
    weights["neck.areas"] = torch.tensor([[1e6, 2.0]])
    path = tmp_path / "packed.pth"
    write_checkpoint(path, Checkpoint(weights, ["a"], {}), "timm/vit.made_up", source_file)

    assert path.stat().st_size <= 30e6
    actual = read_checkpoint(path, source_file=source_file).weights
    assert actual.keys() == weights.keys()
    for key, tensor in weights.items():
        errors = (actual[key] - tensor).abs()
        assert (errors[:, 1:] if key.endswith("pos_embed") else errors).max() < 3e-4, key
        assert actual[key].dtype == tensor.dtype


def test_unpacking_requests_the_revision_that_was_packed(packed_path, hub_requests):
    read_checkpoint(packed_path)
    assert hub_requests == [(REPOSITORY, REVISION)]


def test_unpacking_without_stored_revision_requests_the_pinned_one(hub_requests):
    with pytest.raises(UserError, match="not the file"):
        read_checkpoint("rfcn-san-voc")
    assert hub_requests == [("timm/resnet50.tv_in1k", PINNED_REVISIONS["timm/resnet50.tv_in1k"])]


def test_dropped_download_raises_download_error(packed_path, monkeypatch):
    class RemoteProtocolError(Exception):
        """Like that of the Hub client's HTTP library, it is no OSError."""

    def drop_connection(*args, **kwargs):
        raise RemoteProtocolError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", drop_connection)
    with pytest.raises(DownloadError, match=r"RemoteProtocolError.*try again"):
        read_checkpoint(packed_path)


@pytest.mark.parametrize(
    "load_model",
    [
        lambda config, path: init_detector(config, path, palette="random", device="cpu"),
        lambda config, path: DetInferencer(config, path, "cpu", palette="random").model,
    ],
    ids=["init_detector", "DetInferencer"],
)
def test_mmdet_api_loads_packed_weights(packed_path, load_model):
    model = load_model(apis.load_config(TINY), str(packed_path))
    torch.testing.assert_close(dict(model.state_dict()), read_checkpoint(packed_path).weights)


def test_exported_checkpoint_needs_no_hub_and_keeps_threshold(packed_path, tmp_path, monkeypatch):
    full_path = apis.export(packed_path, tmp_path / "full.pth")
    with pytest.raises(UserError, match="overwritten"):
        apis.export(packed_path, full_path)
    monkeypatch.undo()
    assert mmsan.load(full_path).thresholds == (0.25,) * 3
    with pytest.raises(DownloadError, match=r"mmsan export .* --out full.pth"):
        mmsan.load(packed_path)


def test_unpacking_rejects_source_with_other_digest(packed_path, hub_file):
    save_file({"conv1.weight": torch.zeros(1)}, hub_file)
    with pytest.raises(UserError, match="not the file"):
        read_checkpoint(packed_path)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"source": "someone/resnet18.a1"}, r"timm/\* repository"),
        ({"source": "timm/../../weights.pth"}, r"timm/\* repository"),
        ({"revision": "refs/pr/1"}, "commit hash"),
        ({"source": 5}, "corrupt"),
    ],
)
def test_unpacking_rejects_other_sources(packed_path, hub_requests, entry, message):
    content = torch.load(packed_path)
    content["packed"] |= entry
    torch.save(content, packed_path)
    with pytest.raises(UserError, match=message):
        read_checkpoint(packed_path)
    assert not hub_requests


def test_fine_tuning_packed_weights_remaps_classes(packed_path, tmp_path):
    boxes = {f"{n}": format_voc_object(("disc", "star")[n % 2], (9, 9, 50, 50)) for n in range(4)}
    data = write_voc(tmp_path / "data", boxes, splits=("train", "val"))
    options = {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0}
    run = apis.train(TINY, data, tmp_path / "run", options=options, start_from=packed_path)
    before, after = read_checkpoint(packed_path), read_checkpoint(run.checkpoint)
    assert after.classes == ["disc", "star"]
    assert "recipe" not in after.about
    key = "roi_head.bbox_head.conv_cls.weight"
    assert after.weights[key].chunk(3)[0].equal(before.weights[key].chunk(4)[0])
    with pytest.raises(UserError, match="Its config is san/rfcn_tiny_scenes"):
        apis.train("san/rfcn_r18_small", data, tmp_path / "other", start_from=packed_path)


def test_pack_weights_tool_works_offline(trained, hub_file, tmp_path, monkeypatch):
    config, checkpoint_path, out = (tmp_path / name for name in ("a.py", "last.pth", "model.pth"))
    config.write_text(
        f"_base_ = 'mmsan::{TINY}.py'\nmodel = dict(backbone=dict(weights='{REPOSITORY}'))"
    )
    checkpoint_path.write_bytes(trained.checkpoint.with_name("last.pth").read_bytes())
    out.with_suffix(".md").write_text("# Model\n## Terms\nApache-2.0\n")
    (tmp_path / "metrics.json").write_text(json.dumps({"voc07/mAP": 0.5}))
    arguments = [config, checkpoint_path, out, "--threshold", 0.4, "--source-file", hub_file]
    arguments += ["--metrics", tmp_path / "metrics.json"]
    monkeypatch.setattr(sys, "argv", ["pack_weights.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "tools/pack_weights.py"), run_name="__main__")

    packed = read_checkpoint(out, source_file=hub_file)
    assert packed.about == dict(
        recipe=str(config), threshold=0.4, terms="Apache-2.0", figures={"voc07/mAP": 0.5}
    )
    assert packed.training is None
    assert packed.config["model"]["backbone"]["weights"] == REPOSITORY
    unpacked = read_checkpoint(tmp_path / "unpacked.pth")
    torch.testing.assert_close(unpacked.weights, packed.weights, rtol=0, atol=0)
