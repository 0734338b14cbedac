# The schedule as the paper prints it: 29k iterations of 2 images, a quarter of the usual.
_base_ = "rfcn_r101_voc.py"

train_cfg = dict(max_iters=29_000)
param_scheduler = [dict(type="MultiStepLR", by_epoch=False, milestones=[20_000], gamma=0.1)]
