import huggingface_hub
import pytest
import torch
import torchvision
from safetensors.torch import save_file

from mmsan import UserError
from mmsan.models import DilatedResNet


@pytest.fixture(scope="module")
def imagenet():
    return torchvision.models.resnet18().state_dict()


def build_pretrained_backbone(source, depth=18):
    backbone = DilatedResNet(depth, str(source))
    backbone.init_weights()
    backbone.eval()
    return backbone


@pytest.mark.parametrize("depth", [18, 50, 101])
def test_dilated_resnet_has_stride_16_and_dilated_res5(depth):
    backbone = DilatedResNet(depth, None)
    convs = [x for x in backbone.layer4.modules() if getattr(x, "kernel_size", 0) == (3, 3)]
    assert {conv.dilation for conv in convs} == {(2, 2)}
    assert [maps.shape[2:] for maps in backbone(torch.zeros(1, 3, 64, 96))] == [(4, 6), (4, 6)]


@pytest.mark.parametrize(("name", "save"), [("a.pth", torch.save), ("a.safetensors", save_file)])
def test_local_weights_reproduce_torchvision_res4(tmp_path, imagenet, name, save):
    save(dict(imagenet), tmp_path / name)
    reference = torchvision.models.resnet18().eval()
    reference.load_state_dict(imagenet)
    image = torch.randn(1, 3, 64, 64)
    expected = torch.nn.Sequential(*list(reference.children())[:7])(image)
    torch.testing.assert_close(build_pretrained_backbone(tmp_path / name)(image)[0], expected)


def test_hub_weights_are_downloaded(tmp_path, imagenet, monkeypatch):
    save_file(dict(imagenet), tmp_path / "model.safetensors")
    files = {("timm/resnet18.tv_in1k", "model.safetensors"): tmp_path / "model.safetensors"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key, **_: files[key])
    assert build_pretrained_backbone("timm/resnet18.tv_in1k").conv1.weight.equal(
        imagenet["conv1.weight"]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer3.0.bn1.running_var": None}, r"1 missing \(layer3.0.bn1.running_var"),
        ({"layer5.weight": torch.ones(1)}, r"1 unexpected \(layer5.weight"),
        ({"conv1.weight": torch.ones(64, 1, 7, 7)}, r"conv1.weight is \[64, 1, 7, 7\]"),
    ],
)
def test_mismatched_tensor_is_rejected(tmp_path, imagenet, change, message):
    weights = {key: value for key, value in (imagenet | change).items() if value is not None}
    torch.save(weights, tmp_path / "a.pth")
    with pytest.raises(UserError, match=message):
        build_pretrained_backbone(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent.pth", "no file absent.pth"), ("not a repository", "weights=FILE")],
)
def test_unavailable_weights_are_rejected(source, message):
    with pytest.raises(UserError, match=message):
        build_pretrained_backbone(source)


def test_init_cfg_is_rejected():
    with pytest.raises(UserError, match="weights="):
        DilatedResNet(18, None, init_cfg=dict(type="Pretrained", checkpoint="a.pth"))
