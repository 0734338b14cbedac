# R-FCN on a fine-tuned DINOv2-S, with IoU-aware scores. It is not in the papers.
_base_ = "rfcn_r50_voc.py"

model = dict(
    data_preprocessor=dict(
        _delete_=True, type="BatchDataPreprocessor", train_scales=(0.6, 0.8, 0.9, 1.1)
    ),
    backbone=dict(
        _delete_=True,
        type="TimmBackbone",
        name="vit_small_patch14_reg4_dinov2.lvd142m",
        weights="timm/vit_small_patch14_reg4_dinov2.lvd142m",
        out_indices=(2, 5, 8, 11),
        frozen_stages=0,
        drop_path_rate=0.1,
    ),
    neck=dict(_delete_=True, type="FusionNeck", out_channels=256, num_convs=2),
    rpn_head=dict(
        feat_channels=256,
        anchor_generator=dict(strides=[14], scales=[1.5, 3, 6, 12, 24]),
        jittered=2,
    ),
    roi_head=dict(
        bbox_head=dict(
            _delete_=True,
            type="IoUAwareRFCNHead",
            num_classes=20,
            roi_feat_size=7,
            mlp=dict(hidden_channels=256),
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        )
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.6, min_pos_iou=0.1)),
        rpn_proposal=dict(nms_pre=1000, max_per_img=200),
        rcnn=dict(sampler=dict(add_gt_as_proposals=False), ohem=None),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=1000, max_per_img=200),
        rcnn=dict(score_thr=0.01, nms=dict(iou_threshold=0.5), max_per_img=100),
    ),
)

_base_.train_dataloader.dataset.pipeline[2:3] = [
    dict(type="RandomScaleCrop", size=(560, 420), ratio_range=(0.6, 1.6), mosaic_prob=0.0),
    dict(type="RandomColorGain"),
]
_base_.val_dataloader.dataset.pipeline[1].scale = (448, 448)
_base_.test_dataloader.dataset.pipeline[1].scale = (448, 448)
train_dataloader = dict(batch_size=32)

auto_scale_lr = dict(base_batch_size=32)
train_cfg = dict(max_iters=8000)
own_data = dict(if_max_iters=8000, epochs=30, min_iters=300)
# The backbone's learning rate falls by a fifth with each block from the last.
backbone_rates = {
    f"blocks.{i}.": dict(lr_mult=0.05 * 0.8 ** (11 - i), muon=False) for i in range(12)
}
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=1e-3, weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys={
            **backbone_rates,
            "backbone": dict(muon=False),
            "bbox_head.conv": dict(lr_mult=4, decay_mult=0, muon=False),
            "branches": dict(decay_mult=0, muon=False),
        },
        bias_decay_mult=0,
        norm_decay_mult=0,
    ),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.01, end=400),
    dict(type="PolyLR", by_epoch=False, begin=400, power=1.0),
]
del backbone_rates
