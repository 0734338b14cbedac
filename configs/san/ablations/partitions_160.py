_base_ = "../rfcn_r101_voc.py"

model = dict(roi_head=dict(partitions=(160,), reference_size=160))
