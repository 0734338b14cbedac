_base_ = "base.py"

_base_.train_dataloader.dataset.pipeline[2].ratio_range = (1, 1)
