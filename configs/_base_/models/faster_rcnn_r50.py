# Faster R-CNN on R-FCN's backbone, as in the Deformable ConvNets repository: a dilated res5, a 1x1
# conv to 256 channels, 7x7 pooling and two fully connected layers.
_base_ = "rfcn_r50.py"

model = dict(
    type="FasterRCNN",
    neck=dict(in_channels=2048, out_channels=256),
    rpn_head=dict(in_channels=1024),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=2),
            out_channels=256,
            featmap_strides=[16],
        ),
        bbox_head=dict(type="Shared2FCBBoxHead", in_channels=256, fc_out_channels=1024),
    ),
    train_cfg=dict(rcnn=dict(sampler=dict(num=128, pos_fraction=0.25), ohem=None)),
)
