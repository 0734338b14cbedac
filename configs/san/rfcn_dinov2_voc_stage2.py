# The second stage of the DINOv2 recipe for two CPU cores. Pass the first stage's checkpoint as
# --from. It adds the RoI MLP, Muon and two trainable blocks, for 20,000 more crops.
_base_ = "rfcn_dinov2_voc_short.py"

model = dict(
    backbone=dict(frozen_stages=6),
    roi_head=dict(bbox_head=dict(mlp=dict(_delete_=True, hidden_channels=256))),
)
_base_.train_dataloader.dataset.pipeline[2].ratio_range = (0.8, 1.6)
train_dataloader = dict(batch_size=2)

auto_scale_lr = dict(base_batch_size=4)
train_cfg = dict(max_iters=5000)
own_data = dict(if_max_iters=5000)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW"))
randomness = dict(seed=1)  # Another order of the images than the first stage's.
