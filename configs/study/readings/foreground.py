_base_ = "weight_16th.py"

model = dict(roi_head=dict(patch_jitter=0.1))
