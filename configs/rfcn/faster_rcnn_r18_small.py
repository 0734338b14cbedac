_base_ = "rfcn_r18_small.py"

model = dict(
    type="FasterRCNN",
    neck=dict(in_channels=512, out_channels=128),
    rpn_head=dict(in_channels=256),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=2),
            out_channels=128,
            featmap_strides=[16],
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead", in_channels=128, fc_out_channels=256, reg_class_agnostic=True
        ),
    ),
    # Hard examples and one box for all classes: a rare class has few iterations to learn from.
    train_cfg=dict(
        rcnn=dict(sampler=dict(type="OHEMSampler", num=96, pos_fraction=0.5), ohem=None)
    ),
)
optim_wrapper = dict(
    paramwise_cfg=dict(
        custom_keys={"bbox_head": dict(lr_mult=0.5), "bbox_head.fc_": dict(lr_mult=2.5)}
    )
)
