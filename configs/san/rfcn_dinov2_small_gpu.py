# The default recipe on a GPU: the backbone is trainable, with augmentation and mixed precision.
_base_ = "rfcn_dinov2_small.py"

model = dict(
    backbone=dict(frozen_stages=0),
    roi_head=dict(patch_jitter=None, bbox_head=dict(sampling_ratio=2)),
)
default_hooks = dict(feature_cache=None)
_base_.train_dataloader.dataset.pipeline[2:3] = [
    dict(type="RandomScaleCrop", size=(448, 336), ratio_range=(0.7, 1.4)),
    dict(type="RandomColorGain"),
    dict(type="RandomFlip", prob=0.5),
]
train_dataloader = dict(batch_size="auto")
auto_amp = True
auto_image_size = dict(
    candidates=(448, 560, 672, 784, 896), min_object_size=35, tiled_object_size=28
)

auto_scale_lr = dict(base_batch_size=16)
train_cfg = dict(max_iters=20_000)
own_data = dict(if_max_iters=20_000, epochs=60, min_iters=750)
optim_wrapper = dict(optimizer=dict(lr=7e-4))
