_base_ = "../rfcn/deformable_rfcn_r101_voc.py"

model = dict(
    type="SANDetector",
    roi_head=dict(type="SANRoIHead", partitions=(160, 288), reference_size=224),
)
