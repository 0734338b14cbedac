# The recommended recipe for a GPU, with 32 times as many patches.
_base_ = "discnn_voc07_car.py"

train_dataloader = dict(batch_size=32)
auto_scale_lr = dict(base_batch_size=32)
train_cfg = dict(max_iters=12000)
optim_wrapper = dict(optimizer=dict(lr=3e-3, weight_decay=0.1))
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=100),
    dict(type="PolyLR", by_epoch=False, begin=4800, power=1.0),
]
