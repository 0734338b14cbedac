# 232k images, with the learning rate divided by 10 after 160k. Iteration counts and the learning
# rate are stated for `base_batch_size`, and are converted to the actual batch size.
auto_scale_lr = dict(enable=True, base_batch_size=2)
train_cfg = dict(type="ResumableLoop", max_iters=116_000, val_interval=None)
optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=5e-4)
)
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.1, end=1000),
    dict(type="MultiStepLR", by_epoch=False, milestones=[80_000], gamma=0.1),
]
# With --data, and unless max_iters is changed, a smaller dataset is trained for this many epochs.
own_data = dict(if_max_iters=116_000, epochs=15, min_iters=2000)
