_base_ = "../rfcn/rfcn_r50_voc07_small.py"

model = dict(
    type="SANDetector",
    roi_head=dict(
        type="SANRoIHead",
        # The paper's sizes as pixels of VOC's images, which did best in the study.
        partitions=(150, 270),
        reference_size=208,
        patches_per_image=1,
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"branches": dict(lr_mult=0.25)}))
