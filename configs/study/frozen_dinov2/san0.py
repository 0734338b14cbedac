_base_ = "rfcn.py"

model = dict(
    type="SANDetector",
    roi_head=dict(
        type="SANRoIHead",
        partitions=(112, 224),
        reference_size=168,
        patches_per_image=1,
        patch_jitter=0.4,  # The same patch of an image in every epoch, so it is cached too.
        loss_weight=0,
    ),
)
