_base_ = "rfcn_r50_voc.py"

model = dict(backbone=dict(depth=18, weights="timm/resnet18.tv_in1k"))
