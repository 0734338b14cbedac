_base_ = "san0.py"

model = dict(roi_head=dict(loss_weight=1 / 256))
