# The study's baseline on a frozen DINOv2-S. Without augmentation, its features are computed once.
_base_ = "../../rfcn/rfcn_dinov2_voc.py"

model = dict(
    data_preprocessor=dict(train_scales=()),
    backbone=dict(frozen_stages=12, feature_cache="work_dirs/features"),
    neck=dict(num_convs=1),
)
_base_.train_dataloader.dataset.pipeline[2:5] = [
    dict(type="Resize", scale=(448, 448), keep_ratio=True)
]
train_dataloader = dict(batch_size=1, dataset=dict(splits=["VOC2007/trainval"]))

auto_scale_lr = dict(base_batch_size=1)
train_cfg = dict(max_iters=None, max_epochs=6)
optim_wrapper = dict(optimizer=dict(lr=3e-4))
