# R-FCN (Dai, Li, He and Sun, 2016), with the settings of its reference implementations.
proposals = dict(
    nms_pre=6000, nms=dict(type="nms", iou_threshold=0.7), max_per_img=300, min_bbox_size=0
)

model = dict(
    type="RFCN",  # It takes the strides and each part's in_channels from the backbone.
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=16,
    ),
    backbone=dict(
        type="DilatedResNet",
        depth=50,
        weights="timm/resnet50.tv_in1k",
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        norm_eval=True,
    ),
    neck=dict(type="RFCNNeck", out_channels=1024),
    rpn_head=dict(
        type="Res4RPNHead",
        feat_channels=512,
        anchor_generator=dict(
            type="AnchorGenerator",
            strides=[16],
            scales=[8, 16, 32],
            ratios=[0.5, 1.0, 2.0],
            center_offset=0.5,
        ),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder"),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True),
        loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9),
    ),
    roi_head=dict(
        type="RFCNRoIHead",
        bbox_head=dict(
            type="RFCNHead",
            num_classes=20,
            roi_feat_size=7,
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(type="CrossEntropyLoss"),
            loss_bbox=dict(type="SmoothL1Loss", beta=1.0),
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            # Each ground-truth box also takes its best anchor, however small the box is.
            assigner=dict(
                type="CrowdAwareAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=1e-4
            ),
            sampler=dict(
                type="RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=proposals,
        rcnn=dict(
            assigner=dict(
                type="CrowdAwareAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
            ),
            # This samples every proposal and ground-truth box: OHEM chooses among them.
            sampler=dict(
                type="RandomSampler", num=100_000, pos_fraction=1.0, add_gt_as_proposals=True
            ),
            ohem=128,
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=proposals,
        rcnn=dict(score_thr=0.001, nms=dict(type="nms", iou_threshold=0.3), max_per_img=300),
    ),
)
del proposals
