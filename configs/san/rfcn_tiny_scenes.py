# What `mmsan demo` trains: a narrow, randomly initialized ResNet-18, on small generated scenes.
_base_ = "rfcn_r18_voc.py"

model = dict(
    backbone=dict(
        weights=None,
        base_channels=16,
        frozen_stages=-1,
        norm_cfg=dict(requires_grad=True),
        norm_eval=False,
    ),
    neck=dict(out_channels=64),
    rpn_head=dict(
        feat_channels=64,
        anchor_generator=dict(scales=[1.5, 2.5, 4, 6.5], ratios=[1.0]),
    ),
    roi_head=dict(
        partitions=(36, 72),
        reference_size=48,
        patches_per_image=2,
        loss_weight=0.1,
        bbox_head=dict(num_classes=3, roi_feat_size=3),
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.5), sampler=dict(num=64)),
        rpn_proposal=dict(max_per_img=64),
        rcnn=dict(ohem=32),
    ),
    test_cfg=dict(rpn=dict(max_per_img=64)),
)

_base_.train_dataloader.dataset.pipeline[2].scale = (192, 144)
_base_.val_dataloader.dataset.pipeline[1].scale = (192, 144)
_base_.test_dataloader.dataset.pipeline[1].scale = (192, 144)
scenes = dict(data_root="data/scenes", metainfo=dict(classes=["disc", "square", "triangle"]))
train_dataloader = dict(batch_size=4, dataset=dict(scenes, splits=["train"]))
val_dataloader = dict(dataset=dict(scenes, splits=["val"]))
test_dataloader = dict(dataset=dict(scenes, splits=["test"]))
del scenes

auto_scale_lr = dict(base_batch_size=4)
train_cfg = dict(max_iters=600, val_interval=150)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=3e-3, weight_decay=0.05))
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.1, end=20),
    dict(type="PolyLR", by_epoch=False, begin=20, power=1.0),
]
