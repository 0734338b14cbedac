# DisCNN as in its paper: STL-10's cars against its six animals, and Algorithm 1.
_base_ = "../_base_/default_runtime.py"

model = dict(
    type="DisCNNDetector",
    backbone=dict(type="DisCNN"),
    loss=dict(type="N2OLoss", origin_weight=0.1, classify_negatives=False),
    test_cfg=dict(
        windows=dict(type="SlidingWindows", max_size=None, min_size=64, shrink=0.95),
        scorer=dict(type="SharedScorer"),
        threshold=dict(type="LengthThreshold"),
        clustering=dict(type="LinkedCentres", reach=1.0),
        box=dict(type="EnclosingBox"),
    ),
)

data = dict(
    data_root="data/stl10_binary",
    positive="car",
    negatives=["bird", "cat", "deer", "dog", "horse", "monkey"],
    held_out=0.1,
)
evaluation_data = dict(
    data,
    type="ScoredImages",
    centred=True,
    test_mode=True,
    pipeline=[
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations", with_bbox=True),
        dict(type="PackDetInputs"),
    ],
)
sequential = dict(batch_size=1, num_workers=0, sampler=dict(type="DefaultSampler", shuffle=False))
train_dataloader = dict(
    batch_size=32,
    sampler=dict(type="SeekableSampler"),
    dataset=dict(data, type="CentredPatches", split="train", shares=(1, 2, 0.3)),
)
val_dataloader = dict(sequential, dataset=dict(evaluation_data, split="val"))
test_dataloader = dict(sequential, dataset=dict(evaluation_data, split="test"))
val_evaluator = dict(type="OneClassMetric")
test_evaluator = dict(type="OneClassMetric", protocol="voc07")
default_hooks = dict(calibration=dict(type="CalibrationHook", recall=0.75, false_alarms=0.01))
del data, evaluation_data, sequential

auto_scale_lr = dict(enable=True, base_batch_size=32)
train_cfg = dict(type="ResumableLoop", max_iters=2500, val_interval=None)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.05))
param_scheduler = [
    dict(type="LinearLR", by_epoch=False, start_factor=0.05, end=100),
    dict(type="PolyLR", by_epoch=False, begin=100, power=1.0),
]
