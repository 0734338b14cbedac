_base_ = "rfcn_r18_small.py"

model = dict(
    backbone=dict(deform_groups=4), roi_head=dict(bbox_head=dict(type="DeformableRFCNHead"))
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"conv_offset": dict(lr_mult=0.5)}))
