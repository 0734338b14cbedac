# For a few hundred images and no GPU: the small recipe on a ResNet-18 with trainable last stages.
_base_ = "rfcn_r50_voc07_small.py"

model = dict(
    backbone=dict(depth=18, weights="timm/resnet18.tv_in1k", frozen_stages=2),
    neck=dict(out_channels=256),
    rpn_head=dict(anchor_generator=dict(scales=[2, 4, 8, 16]), jittered=12),
    train_cfg=dict(rpn_proposal=dict(max_per_img=100)),
)

_base_.train_dataloader.dataset.pipeline[2].scale = (800, 480)
_base_.val_dataloader.dataset.pipeline[1].scale = (800, 480)
_base_.test_dataloader.dataset.pipeline[1].scale = (800, 480)

own_data = dict(epochs=3.5, min_iters=700)
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys={"backbone": dict(lr_mult=0.5), "bbox_head": dict(lr_mult=10)})
)
