_base_ = "base.py"

_base_.train_dataloader.dataset.pipeline[2].mosaic_prob = 0.5
