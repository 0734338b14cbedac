# COCO 2017. Its train2017 and val2017 are the paper's trainval35k and minival.
_base_ = "voc0712.py"

coco = dict(
    data_root="data/coco",
    metainfo=dict(
        classes=(
            "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,"
            "fire hydrant,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,"
            "bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,"
            "sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,"
            "bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,"
            "carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,"
            "laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,"
            "book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
        ).split(",")
    ),
)
train_dataloader = dict(dataset=dict(coco, splits=["train2017"]))
val_dataloader = dict(dataset=dict(coco, splits=["val2017"]))
test_dataloader = val_dataloader
test_evaluator = dict(_delete_=True, type="COCOMeanAP")
val_evaluator = test_evaluator
del coco
