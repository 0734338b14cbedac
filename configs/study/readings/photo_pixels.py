_base_ = "weight_16th.py"

model = dict(roi_head=dict(partitions=(150, 270), reference_size=208))
