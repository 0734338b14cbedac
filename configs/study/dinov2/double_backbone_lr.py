_base_ = "base.py"

for index in range(12):
    _base_.optim_wrapper.paramwise_cfg.custom_keys[f"blocks.{index}."].lr_mult *= 2
del index
