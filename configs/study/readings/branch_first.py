_base_ = "weight_16th.py"

model = dict(roi_head=dict(branch_first=True))
