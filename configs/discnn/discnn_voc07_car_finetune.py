# The recommended recipe within minutes on a CPU: the last layers of `--from MODEL` alone.
_base_ = "discnn_voc07_car.py"

model = dict(
    backbone=dict(frozen_blocks=2), mined_per_scene=3, replay=dict(capacity=30000, ratio=5)
)
train_dataloader = dict(batch_size=8, dataset=dict(held_out=0.1, shares=(2, 2, 1)))
val_dataloader = dict(dataset=dict(held_out=0.1))
auto_scale_lr = dict(base_batch_size=8)
train_cfg = dict(max_iters=800)
optim_wrapper = dict(optimizer=dict(weight_decay=0.1))
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=30),
    dict(type="PolyLR", by_epoch=False, begin=320, power=1.0),
]
