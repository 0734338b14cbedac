import pytest
import torch
from helpers import TINY, build_model, create_batch, format_voc_object, write_voc

from mmsan import UserError, apis
from mmsan.checkpoint.stored_config import validate_config_types
from mmsan.models import DilatedResNet, TimmBackbone
from mmsan.models.backbones.cache import FeatureCache


def build_frozen_backbone(directory):
    torch.manual_seed(0)
    cache = directory and str(directory)
    return DilatedResNet(18, None, frozen_stages=4, base_channels=8, feature_cache=cache)


def count_entries(directory):
    return len(list(directory.rglob("*.safetensors")))


def test_feature_cache_computes_once_within_quantization_error(tmp_path):
    plain, cached, images = (
        build_frozen_backbone(None),
        build_frozen_backbone(tmp_path),
        torch.randn(3, 3, 48, 64),
    )
    computed = []
    cached.layer4.register_forward_hook(lambda _, __, maps: computed.append(len(maps)))
    first, whole, again = cached(images[1:2]), cached(images), cached(images)
    assert computed == [1, 2]
    for exact, single, batched, reread in zip(plain(images), first, whole, again, strict=True):
        assert batched.equal(reread)
        assert single.equal(batched[1:2])
        assert ((batched - exact).abs() <= exact.amax((2, 3), keepdim=True) / 510 + 1e-5).all()


def test_feature_cache_key_covers_weights_shape_and_precision(tmp_path):
    backbone, image = build_frozen_backbone(tmp_path), torch.randn(1, 3, 32, 32)
    before = backbone(image)[1]
    build_frozen_backbone(tmp_path)(image)
    assert count_entries(tmp_path) == 1
    backbone.load_state_dict({"conv1.weight": -backbone.conv1.weight}, strict=False)
    assert not backbone(image)[1].allclose(before)
    backbone(image.view(1, 3, 16, 64))
    assert count_entries(tmp_path) == 3
    with torch.autocast("cpu"):
        backbone(image)
    assert count_entries(tmp_path) == 4


def test_feature_cache_holds_fixed_patches(tmp_path):
    options = {
        "model.backbone": dict(frozen_stages=4, norm_eval=True, feature_cache=str(tmp_path)),
        "model.roi_head.patch_jitter": 0.4,
    }
    model = build_model(TINY, options).train()
    for _ in range(2):
        model(*create_batch([[[8, 8, 60, 80]], []]), mode="loss")["loss_san"].backward()
        assert (
            count_entries(tmp_path) == 2 + model.roi_head.patches_per_image + 1
        )  # One for padding.


def test_feature_cache_requires_frozen_backbone(tmp_path):
    with pytest.raises(UserError, match="frozen_stages=4"):
        DilatedResNet(18, None, frozen_stages=3, feature_cache=str(tmp_path))


def test_stored_config_drops_feature_cache():
    stored = dict(type="DilatedResNet", feature_cache="anywhere")
    assert validate_config_types(stored, "a.pth") == dict(type="DilatedResNet")


def test_feature_cache_stops_storing_at_its_limit_without_changing_results(tmp_path):
    unlimited, limited = (build_frozen_backbone(tmp_path / name) for name in ("all", "some"))
    images = torch.randn(5, 3, 32, 32)
    expected = unlimited(images)
    entry_size = next(tmp_path.rglob("*.safetensors")).stat().st_size
    limited.cache = FeatureCache(tmp_path / "some", max_bytes=2.5 * entry_size)
    torch.testing.assert_close(limited(images), expected)
    assert count_entries(tmp_path / "some") == 2


def test_feature_cache_hook_computes_each_input_once_and_deletes_cache(tmp_path, monkeypatch):
    annotations = {name: format_voc_object("pear", (11, 11, 16, 16)) for name in "abc"}
    data = write_voc(tmp_path / "data", annotations, splits=("train", "val"))
    input_widths, compute = [], TimmBackbone._compute_stages

    def record_width(backbone, images):
        input_widths.append(images.shape[3])
        return compute(backbone, images)

    monkeypatch.setattr(TimmBackbone, "_compute_stages", record_width)
    options = {
        "model.backbone": dict(name="test_vit", weights=None, out_indices=(0,)),
        "model.neck.out_channels": 8,
        "auto_image_size": dict(candidates=(64, 96, 128), min_object_size=5),
    }
    apis.train(
        "san/rfcn_dinov2_small", data, tmp_path / "run", options=options, epochs=3, device="cpu"
    )
    assert input_widths.count(96) == 3  # 6 of 100 pixels are 5 or more from a long side of 84.
    assert not list(tmp_path.glob("run/**/*.safetensors"))
