import pytest
import torch
from architectures import ARCHITECTURES, build_architecture

from mmsan.checkpoint.class_remapping import remap_class_weights
from mmsan.checkpoint.state_dicts import load_weights_strictly

KNOWN = ["cat", "dog", "cow"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_remap_class_weights_keeps_outputs_of_known_classes(architecture):
    old = build_architecture(architecture).eval()
    for parameter in old.roi_head.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    new = build_architecture(architecture, {"model.roi_head.bbox_head.num_classes": 4}).eval()
    weights = remap_class_weights(new, old.state_dict(), KNOWN, ["Cow", "yak", "ox", "cat"])
    load_weights_strictly(new, weights, "old", "")
    maps = old.extract_feat(torch.randn(1, 3, 64, 64))
    rois = torch.tensor([[0.0, 4, 8, 50, 60]])
    before, after = (model.roi_head._bbox_forward(maps, rois) for model in (old, new))
    torch.testing.assert_close(after["cls_score"][:, [0, 3]], before["cls_score"][:, [2, 0]])
    torch.testing.assert_close(after["cls_score"][:, 4:], before["cls_score"][:, 3:])
    torch.testing.assert_close(after["cls_score"][:, 1], after["cls_score"][:, 2])
    torch.testing.assert_close(after["bbox_pred"][:, :4], before["bbox_pred"][:, -4:])


def test_remap_class_weights_keeps_renamed_and_moves_swapped_classes():
    model = build_architecture("rfcn")
    weights, key = model.state_dict(), "roi_head.bbox_head.conv_cls.weight"
    assert remap_class_weights(model, weights, KNOWN, ["Katze", "dog", "Kuh"])[key].equal(
        weights[key]
    )
    swapped = remap_class_weights(model, weights, KNOWN, ["dog", "cat", "cow"])[key]
    assert swapped.chunk(4)[0].equal(weights[key].chunk(4)[1])
