_base_ = "base.py"

model = dict(backbone=dict(frozen_stages=8))
