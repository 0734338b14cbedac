# The default recipe on a CPU: the DINOv2 recipe on a frozen backbone, whose features are
# computed once. So it has no augmentation, and the same patches of an image in every epoch.
_base_ = "rfcn_dinov2_voc.py"

model = dict(
    data_preprocessor=dict(train_scales=()),
    backbone=dict(frozen_stages=12),
    rpn_head=dict(jittered=4),
    roi_head=dict(
        partitions="auto", patch_jitter=0.2, reference_size=112, bbox_head=dict(sampling_ratio=1)
    ),
    train_cfg=dict(rpn_proposal=dict(max_per_img=100)),
    # With fewer proposals, those of frequent classes displace those of rare and small objects.
    test_cfg=dict(rpn=dict(nms_pre=2000, max_per_img=400)),
)
default_hooks = dict(feature_cache=dict(type="FeatureCacheHook"))
_base_.train_dataloader.dataset.pipeline[2:5] = [
    dict(type="Resize", scale=(448, 448), keep_ratio=True)
]
train_dataloader = dict(batch_size=1)
auto_image_size = dict(
    candidates=(448, 560, 672), min_object_size=28, tile_below=14, tiled_object_size=18
)
auto_anchors = dict(if_scales=[1.5, 3, 6, 12, 24], if_ratios=[0.5, 1.0, 2.0])

auto_scale_lr = dict(base_batch_size=1)
train_cfg = dict(max_iters=50_000)
own_data = dict(if_max_iters=50_000, epochs=5, min_iters=700)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
