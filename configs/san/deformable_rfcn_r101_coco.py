_base_ = "../rfcn/deformable_rfcn_r101_coco.py"

model = dict(
    type="SANDetector",
    roi_head=dict(type="SANRoIHead", partitions=(64, 192), reference_size=128),
)
