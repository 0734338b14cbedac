import torch
from helpers import TINY, build_model

from mmsan.checkpoint.anchor_remapping import remap_anchor_weights
from mmsan.config.loading import load_config


def build_with_anchors(scales, ratios):
    options = {"model.rpn_head.anchor_generator": dict(scales=scales, ratios=ratios)}
    return build_model(TINY, options).eval(), load_config(TINY, options).to_dict()


@torch.no_grad()
def test_new_anchor_proposes_the_box_of_the_closest_old_anchor():
    old, old_config = build_with_anchors([2, 4, 8], [0.5, 2.0])
    new, new_config = build_with_anchors([2.5, 7], [0.6, 1.5, 3.0])
    for parameter in old.rpn_head.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    new.load_state_dict(remap_anchor_weights(old.state_dict(), old_config, new_config))
    maps = old.extract_feat(torch.randn(1, 3, 64, 64))

    def decode_proposals(head):
        outputs = head.score_anchors(maps)
        boxes = head.bbox_coder.decode(outputs.anchors[0], outputs.deltas[0])
        return torch.cat([boxes, outputs.logits[0]], dim=1).view(-1, 6, 5)

    expected = decode_proposals(old.rpn_head)[:, [0, 2, 3, 5, 3, 5]]
    torch.testing.assert_close(decode_proposals(new.rpn_head), expected, atol=1e-3, rtol=1e-4)
