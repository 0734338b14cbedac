_base_ = "rfcn_r101_voc.py"

model = dict(
    backbone=dict(deform_groups=4), roi_head=dict(bbox_head=dict(type="DeformableRFCNHead"))
)
