_base_ = [
    "../_base_/models/faster_rcnn_r50.py",
    "../_base_/datasets/voc0712.py",
    "../_base_/schedules/voc_232k.py",
    "../_base_/default_runtime.py",
]
