_base_ = "base.py"

_base_.train_dataloader.dataset.pipeline[4].prob = 0.0
