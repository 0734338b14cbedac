# Table 1's FPN baseline (Lin et al., 2017), with MMDetection's settings and the paper's schedule.
_base_ = [
    "../_base_/models/faster_rcnn_r50.py",
    "../_base_/datasets/coco.py",
    "../_base_/schedules/coco_1920k.py",
    "../_base_/default_runtime.py",
]

proposals = dict(nms_pre=1000, max_per_img=1000)
model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(type="ImageNetResNet", depth=101, weights="timm/resnet101.tv_in1k"),
    neck=dict(type="FPN", in_channels=[256, 512, 1024, 2048], num_outs=5),
    rpn_head=dict(
        type="RPNHead",
        in_channels=256,
        feat_channels=256,
        anchor_generator=dict(strides=[4, 8, 16, 32, 64], scales=[8]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(featmap_strides=[4, 8, 16, 32]), bbox_head=dict(num_classes=80)
    ),
    train_cfg=dict(rpn_proposal=dict(proposals, nms_pre=2000), rcnn=dict(sampler=dict(num=512))),
    test_cfg=dict(rpn=proposals, rcnn=dict(nms=dict(iou_threshold=0.5))),
)
del proposals
