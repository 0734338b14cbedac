# The first stage of the DINOv2 recipe for two CPU cores: 14,000 small crops, 4 trainable blocks,
# AdamW, and no RoI MLP.
_base_ = "rfcn_dinov2_voc.py"

model = dict(
    data_preprocessor=dict(train_scales=()),
    backbone=dict(frozen_stages=8, drop_path_rate=0.0),
    rpn_head=dict(jittered=4),
    roi_head=dict(reference_size=112, bbox_head=dict(mlp=None)),
)
_base_.train_dataloader.dataset.pipeline[2:4] = [
    dict(type="RandomScaleCrop", size=(336, 252), ratio_range=(0.9, 1.5))
]
_base_.val_dataloader.dataset.pipeline[1].scale = (392, 392)
_base_.test_dataloader.dataset.pipeline[1].scale = (392, 392)
train_dataloader = dict(batch_size=1)

auto_scale_lr = dict(base_batch_size=2)
train_cfg = dict(max_iters=7000)
own_data = dict(if_max_iters=7000)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=5e-4))
_base_.param_scheduler[0].end = 200
_base_.param_scheduler[1].begin = 2000
