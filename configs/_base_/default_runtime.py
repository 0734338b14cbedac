custom_imports = dict(imports=["mmsan.models"])
default_scope = "mmdet"

val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=20, log_metric_by_epoch=False),
    checkpoint=dict(type="LastAndBestHook", minutes=5),
    progress=dict(type="ProgressHook"),
    report=dict(type="ReportHook"),
)
log_processor = dict(window_size=20, by_epoch=False)
visualizer = dict(
    type="DetLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
env_cfg = dict(mp_cfg=dict(opencv_num_threads=0), dist_cfg=dict(backend="nccl"))
randomness = dict(seed=0)
