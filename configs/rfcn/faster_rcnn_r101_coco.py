_base_ = [
    "../_base_/models/faster_rcnn_r50.py",
    "../_base_/datasets/coco.py",
    "../_base_/schedules/coco_1920k.py",
    "../_base_/default_runtime.py",
]

model = dict(
    backbone=dict(depth=101, weights="timm/resnet101.tv_in1k"),
    rpn_head=dict(anchor_generator=dict(scales=[4, 8, 16, 32])),
    roi_head=dict(bbox_head=dict(num_classes=80)),
)
