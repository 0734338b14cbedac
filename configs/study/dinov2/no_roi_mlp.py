_base_ = "base.py"

model = dict(roi_head=dict(bbox_head=dict(mlp=None)))
