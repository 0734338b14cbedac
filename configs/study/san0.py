_base_ = "rfcn.py"

model = dict(
    type="SANDetector",
    roi_head=dict(
        type="SANRoIHead",
        # The paper's 160 and 288 as pixels of VOC's images, most of which shrink from 375 to 352.
        partitions=(150, 270),
        reference_size=208,
        patches_per_image=2,
        patch_jitter=0.4,  # The same patches of an image in every epoch, so they are cached too.
        loss_weight=0,
    ),
)
