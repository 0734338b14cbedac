_base_ = "../rfcn/rfcn_r18_small.py"

model = dict(
    type="SANDetector",
    roi_head=dict(type="SANRoIHead", partitions="auto", reference_size="auto", patches_per_image=2),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"branches": dict(lr_mult=0.25)}))
