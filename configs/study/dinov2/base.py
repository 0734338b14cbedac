# A short run of the DINOv2 recipe: 8 epochs on VOC 2007 train, evaluated on val.
_base_ = "../../san/rfcn_dinov2_voc.py"

train_dataloader = dict(dataset=dict(splits=["VOC2007/train"]))
val_dataloader = test_dataloader = dict(dataset=dict(splits=["VOC2007/val"]))
val_evaluator = [dict(type="VOCMeanAP"), dict(type="DetectionSummary")]
train_cfg = dict(max_iters=625)
_base_.param_scheduler[0].end = _base_.param_scheduler[1].begin = 60
