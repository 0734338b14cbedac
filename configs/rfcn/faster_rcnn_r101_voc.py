_base_ = "faster_rcnn_r50_voc.py"

model = dict(backbone=dict(depth=101, weights="timm/resnet101.tv_in1k"))
