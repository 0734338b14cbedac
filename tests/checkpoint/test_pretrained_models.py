"""The built-in packed models, without the Hub. .ci/check_install.py also runs them."""

import pytest
import torch

from mmsan import apis
from mmsan.apis.demo import run_pretrained_model
from mmsan.checkpoint.pretrained import PINNED_REVISIONS
from mmsan.checkpoint.stored_config import serialize_config, validate_config_types
from mmsan.inference.building import build_model
from mmsan.utils.resources import list_pretrained_models


def get_weight_shapes(config, name):
    model = build_model(validate_config_types(config["model"], name))
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize("name", [name for name in list_pretrained_models() if "rfcn" in name])
def test_packed_model_matches_its_config_and_card(name):
    path = list_pretrained_models()[name]
    assert path.stat().st_size <= 30e6
    content = torch.load(path, weights_only=True)
    assert content["packed"]["source"] in PINNED_REVISIONS
    meta, card = content["meta"], path.with_suffix(".md").read_text(encoding="utf-8")
    about = meta["about"]
    stored, config = (
        meta["mmsan_config"],
        serialize_config(apis.load_config(about["recipe"]).to_dict()),
    )
    assert get_weight_shapes(stored, name) == get_weight_shapes(config, name)
    assert stored["model"]["test_cfg"] == config["model"]["test_cfg"]
    assert stored["train_cfg"]["max_iters"] == config["train_cfg"]["max_iters"]
    for key in ("train_dataloader", "test_dataloader"):
        assert stored[key]["dataset"]["pipeline"] == config[key]["dataset"]["pipeline"], key
    assert f"threshold, {about['threshold']}," in card
    assert about["terms"] in card


def test_offline_demo_skips_only_models_that_need_hub(tmp_path):
    summaries = {
        name: run_pretrained_model(name, tmp_path / name) for name in list_pretrained_models()
    }
    assert summaries["rfcn-san-voc"].startswith("skipped. Could not download")
    assert summaries["discnn-car"].startswith("no detections")
    assert [path.parent.name for path in tmp_path.glob("*/*.jpg")] == ["discnn-car"]
