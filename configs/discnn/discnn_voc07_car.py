# The recommended recipe: the paper's network, trained on whole images with image-level labels.
_base_ = "discnn_stl10_car.py"

model = dict(
    loss=dict(_delete_=True, type="FramingLoss"),
    mined_per_scene=2,
    test_cfg=dict(
        windows=dict(type="OverhangingWindows", min_size=70, shrink=0.72, min_share=0.04),
        scorer=dict(type="ScreeningScorer", min_score=6.0),
        threshold=dict(factor=0.6),
        clustering=dict(_delete_=True, type="GreedyOverlap", iou=0.35, inside=2),
        box=dict(type="VotedBox", iou=0.5, sharpness=1.5),
    ),
)
# pseudo_box_file is the output of `mmsan label`. Without it, training labels the images first.
custom_hooks = [dict(type="FindObjectsHook", pseudo_box_file=None)]

data = dict(data_root="data/VOCdevkit", negatives=None, held_out=0.2)
train_dataloader = dict(
    batch_size=4, num_workers=0, dataset=dict(data, type="FramedPatches", shares=(2, 3, 1))
)
val_dataloader = dict(dataset=dict(data, centred=False, max_negatives=160))
test_dataloader = dict(dataset=dict(data, centred=False))
default_hooks = dict(calibration=dict(recall=1.0, false_alarms=0.05))
del data

auto_scale_lr = dict(base_batch_size=4)
train_cfg = dict(max_iters=3000)
