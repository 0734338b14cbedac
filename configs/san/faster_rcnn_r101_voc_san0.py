# SAN0: the branches without the scale-aware loss.
_base_ = "faster_rcnn_r101_voc.py"

model = dict(roi_head=dict(loss_weight=0))
