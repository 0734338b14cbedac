# The study's baseline: the small recipe, with the frozen ResNet-50's features computed once.
_base_ = "../rfcn/rfcn_r50_voc07_small.py"

model = dict(
    backbone=dict(feature_cache="work_dirs/features"),
    neck=dict(out_channels=256),
    rpn_head=dict(feat_channels=128),
    train_cfg=dict(rpn_proposal=dict(max_per_img=150)),
)
del _base_.train_dataloader.dataset.pipeline[3]  # Flips would double the cache.

train_cfg = dict(max_iters=None, max_epochs=1)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"bbox_head": dict(lr_mult=20)}))
