_base_ = "base.py"

model = dict(neck=dict(upsample=True))
