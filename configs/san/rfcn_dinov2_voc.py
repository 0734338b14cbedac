_base_ = "../rfcn/rfcn_dinov2_voc.py"

model = dict(
    type="SANDetector",
    roi_head=dict(
        type="SANRoIHead", partitions=(112, 224), reference_size=168, patches_per_image=1
    ),
)
