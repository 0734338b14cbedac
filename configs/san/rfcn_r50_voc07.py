# The recipe of `rfcn-san-voc`: the small one, with trainable res4 and res5, at many image sizes.
_base_ = "rfcn_r50_voc07_small.py"

model = dict(
    backbone=dict(frozen_stages=2),
    neck=dict(out_channels=256),
    roi_head=dict(
        # The paper's sizes, scaled with the short side from 600 to about 400.
        partitions=(107, 192),
        reference_size=144,
        loss_weight=1 / 256,
        bbox_head=dict(loss_bbox=dict(beta=0.1, loss_weight=1.5)),
    ),
    train_cfg=dict(rpn_proposal=dict(max_per_img=200)),
    test_cfg=dict(rpn=dict(max_per_img=150)),
)
_base_.train_dataloader.dataset.pipeline[2] = dict(
    type="RandomResize", scale=(640, 384), ratio_range=(0.7, 1.25), keep_ratio=True
)
_base_.val_dataloader.dataset.pipeline[1].scale = (693, 416)
_base_.test_dataloader.dataset.pipeline[1].scale = (693, 416)

train_cfg = dict(max_iters=5600)
own_data = dict(if_max_iters=5600, epochs=3, min_iters=500)
optim_wrapper = dict(
    optimizer=dict(lr=2e-4),
    paramwise_cfg=dict(
        custom_keys={
            "backbone": dict(lr_mult=0.05),
            "bbox_head": dict(lr_mult=20),
            "branches": dict(lr_mult=1),
        }
    ),
)
