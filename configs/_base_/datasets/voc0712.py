# PASCAL VOC: train on 2007 and 2012 trainval, test on 2007 test.
voc = dict(
    type="DetectionDataset",
    data_root="data/VOCdevkit",
    metainfo=dict(
        classes=(
            "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
            "motorbike person pottedplant sheep sofa train tvmonitor"
        ).split()
    ),
)
load_image = dict(type="LoadImageFromFile")
load_boxes = dict(type="LoadAnnotations", with_bbox=True)
resize = dict(type="Resize", scale=(1000, 600), keep_ratio=True)
pack = dict(type="PackDetInputs")

train_dataloader = dict(
    batch_size=2,
    sampler=dict(type="SeekableSampler"),
    dataset=dict(
        voc,
        splits=["VOC2007/trainval", "VOC2012/trainval"],
        pipeline=[load_image, load_boxes, resize, dict(type="RandomFlip", prob=0.5), pack],
    ),
)
test_dataloader = dict(
    batch_size=1,  # No padding, so an image's result does not depend on its neighbors.
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        voc,
        splits=["VOC2007/test"],
        test_mode=True,
        # Boxes load after the resize, so that they stay in the original image's pixels.
        pipeline=[load_image, resize, load_boxes, pack],
    ),
)
test_evaluator = dict(type="VOCMeanAP", protocol="voc07")

# Nothing is held out of trainval. The schedules therefore evaluate only once, at the end, and no
# checkpoint is ever chosen by its test mAP.
val_dataloader = test_dataloader
val_evaluator = test_evaluator
del voc, load_image, load_boxes, resize, pack
