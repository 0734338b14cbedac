# For machines without a GPU: a frozen backbone, narrow heads, short side 352, VOC 2007 alone.
_base_ = "rfcn_r50_voc.py"

model = dict(
    backbone=dict(frozen_stages=4),
    neck=dict(out_channels=512, centre=True),
    rpn_head=dict(feat_channels=256, anchor_generator=dict(scales=[2.5, 5, 10, 20])),
    train_cfg=dict(rpn=dict(assigner=dict(min_pos_iou=0.3)), rpn_proposal=dict(nms_pre=1500)),
    test_cfg=dict(rpn=dict(nms_pre=3000)),
)

_base_.train_dataloader.dataset.pipeline[2].scale = (587, 352)
_base_.val_dataloader.dataset.pipeline[1].scale = (587, 352)
_base_.test_dataloader.dataset.pipeline[1].scale = (587, 352)
train_dataloader = dict(batch_size=1, dataset=dict(splits=["VOC2007/trainval"]))

auto_scale_lr = dict(base_batch_size=1)
train_cfg = dict(max_iters=7500)
own_data = dict(if_max_iters=7500, epochs=5, min_iters=1000)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=4e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={"bbox_head": dict(lr_mult=2.5)}),
)
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=200),
    dict(type="PolyLR", by_epoch=False, begin=200, power=1.0),
]
