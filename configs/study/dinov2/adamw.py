_base_ = "base.py"

optim_wrapper = dict(optimizer=dict(type="AdamW"))
