_base_ = "san0.py"

model = dict(roi_head=dict(loss_weight=None))  # The default: a mean over the channels.
