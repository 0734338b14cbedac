import copy
import json
import shutil

import pytest
import torch
from helpers import TINY, format_voc_object, write_coco, write_voc

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import Checkpoint, read_checkpoint, write_checkpoint
from mmsan.config.box_data import configure_box_testing, configure_box_training
from mmsan.config.loading import load_config
from mmsan.datasets.splits import read_splits

SMALL = "san/rfcn_r50_voc07_small"
SIZES_KEY = "roi_head.branches.sizes"
PETS = dict.fromkeys(
    "abcde", format_voc_object("dog", (1, 1, 9, 9)) + format_voc_object("Axolotl", (1, 1, 9, 9))
)
NO_PLOTS = dict.fromkeys(("default_hooks.report", "default_hooks.prediction_report"))


def configure_small(data):
    return configure_box_training(load_config(SMALL), data)


def list_splits(cfg):
    loaders = (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader)
    return [loader and loader.dataset.splits[0] for loader in loaders]


def write_voc2007(directory):
    classes = load_config(SMALL).train_dataloader.dataset.metainfo.classes
    objects = {"a": "".join(format_voc_object(name, (1, 1, 9, 9)) for name in classes)}
    write_voc(directory / "VOCdevkit/VOC2007", objects, splits=("trainval", "test"))


@pytest.mark.parametrize("subdirectory", [".", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_devkit_is_found_at_any_level_and_never_tunes_on_test(tmp_path, subdirectory):
    write_voc2007(tmp_path)
    cfg = configure_small(tmp_path / subdirectory)
    assert cfg.train_dataloader.dataset.data_root == str(tmp_path / "VOCdevkit")
    assert list_splits(cfg) == ["VOC2007/trainval", "VOC2007/test", "VOC2007/test"]
    assert (cfg.train_cfg.val_interval, cfg.val_evaluator.type) == (None, "VOCMeanAP")


def test_partial_devkit_names_the_missing_split(tmp_path):
    write_voc2007(tmp_path)
    with pytest.raises(UserError, match="VOC2012/trainval"):
        configure_box_training(load_config("san/rfcn_r50_voc"), tmp_path)


@pytest.mark.parametrize("tree", ["pets", "VOCdevkit/VOC2007"])
@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (("train", "val", "trainval", "test"), ["train", "val", "test"]),
        (("train", "val"), ["train", "val", "val"]),
        (("train", "test"), ["train:kept", "train:held-out", "test"]),
        (("trainval", "val", "test"), ["trainval:kept", "trainval:held-out", "test"]),
        ((), ["all:kept", "all:held-out", "all:held-out"]),
    ],
)
def test_custom_dataset_determines_splits_and_classes(tmp_path, tree, present, expected):
    write_voc(tmp_path / tree, PETS, splits=present)
    cfg = configure_small(tmp_path)
    assert list_splits(cfg) == expected
    assert cfg.test_dataloader.dataset.metainfo.classes == ["Axolotl", "dog"]
    assert cfg.model.roi_head.bbox_head.num_classes == 2
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (1000, 200)


def test_steps_leave_their_argument_unchanged(tmp_path):
    cfg = load_config(SMALL)
    original = copy.deepcopy(cfg.to_dict())
    configure_box_training(cfg, write_voc(tmp_path, PETS))
    configure_box_testing(cfg, tmp_path, Checkpoint({}, ["Axolotl", "dog"], None))
    assert cfg.to_dict() == original


def test_single_image_trains_without_validation(tmp_path):
    assert list_splits(configure_small(write_voc(tmp_path, {"a": PETS["a"]})))[:2] == [
        "train",
        None,
    ]


def test_unsplit_data_is_tested_whole_unless_trained_on(tmp_path):
    trained = configure_small(write_voc(tmp_path / "old", PETS, splits=()))
    write_voc(
        tmp_path / "new", dict.fromkeys("vwxyz", format_voc_object("dog", (2, 2, 9, 9))), splits=()
    )
    checkpoint = Checkpoint({}, ["Axolotl", "dog"], trained.to_dict())
    for name, expected in (("old", "all:held-out"), ("new", "all")):
        cfg = configure_box_testing(load_config(SMALL), tmp_path / name, checkpoint)
        assert list_splits(cfg)[2] == expected


def test_max_per_img_scales_with_max_gt_count(tmp_path):
    objects = "".join(
        format_voc_object("dog", (1 + i % 20, 1 + i // 20, 50, 50)) for i in range(400)
    )
    model = configure_small(write_voc(tmp_path, dict.fromkeys("ab", objects))).model
    sections = (model.train_cfg.rpn_proposal, model.test_cfg.rpn, model.test_cfg.rcnn)
    assert [section.max_per_img for section in sections] == [800] * 3


def test_low_max_per_img_warns_without_data_option(trained, scenes, capsys):
    options = {"test_dataloader.dataset.data_root": str(scenes)}
    options["model.test_cfg.rcnn.max_per_img"] = 1
    limited = apis.evaluate(TINY, trained.checkpoint, options=options)
    assert "max_per_img=1 limits" in capsys.readouterr().err
    raised = apis.evaluate(TINY, trained.checkpoint, scenes, options=options)
    assert "limits the recall" not in capsys.readouterr().err
    assert raised["voc07/mAP"] > limited["voc07/mAP"]


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="COCO"):
        configure_small(tmp_path)


def test_truncated_test_image_fails_before_training(scenes, tmp_path):
    truncated = shutil.copytree(scenes, tmp_path / "data") / "JPEGImages/test_0003.jpg"
    truncated.write_bytes(truncated.read_bytes()[:-500])
    with pytest.raises(UserError, match=r"test_0003\.jpg cannot be read"):
        apis.train(TINY, tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("config", [SMALL, "san/rfcn_r18_small"])
def test_small_recipes_use_one_scale_in_every_stage(config):
    cfg = load_config(config)
    loaders = (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader)
    transforms = [transform for loader in loaders for transform in loader.dataset.pipeline]
    first, *others = (transform.scale for transform in transforms if transform.type == "Resize")
    assert others == [first] * 2


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
def test_train_test_and_eval_agree_on_coco_data(trained, scenes, tmp_path, protocol):
    objects = {}
    for image in read_splits(scenes, ["test"]).images:
        boxes = [[x, y, x2 - x, y2 - y] for x, y, x2, y2 in image.boxes.tolist()]
        extras = [dict(area=200 * box[2], iscrowd=int(box[2] > 90)) for box in boxes]
        objects[image.path.name] = list(zip(image.names, boxes, extras, strict=True))
    path = tmp_path / "data/labels.json"
    write_coco(path, objects, categories=["shapes", "triangle", "square", "disc"])
    path.write_text(path.read_text().replace(', "width": 100, "height": 80', ""))
    for name in objects:
        shutil.copy(scenes / "JPEGImages" / name, path.parent)
    options = {"train_cfg.max_iters": 1, "load_from": str(trained.checkpoint), **NO_PLOTS}
    if protocol == "coco":
        evaluator = dict(_delete_=True, type="COCOMeanAP")
        options |= {"val_evaluator": evaluator, "test_evaluator": dict(evaluator)}
    result = apis.train(TINY, path.parent, tmp_path / "run", options=options)
    detections_path = tmp_path / "detections.json"
    metrics = apis.evaluate(TINY, result.checkpoint, path.parent, detections_path, options)
    assert metrics == result.metrics
    assert metrics[f"{protocol}/mAP"] > 0.1
    file_metrics = apis.score_file(path, detections_path, protocol)
    assert (
        file_metrics.pop("split"),
        file_metrics.pop("images"),
        file_metrics.pop("protocol"),
    ) == (
        "all:held-out",
        5,
        protocol,
    )
    assert file_metrics == pytest.approx(
        {key: metrics[f"{protocol}/{key}"] for key in file_metrics}
    )


def test_auto_san_sizes_are_stored_and_override_the_config(trained, scenes, tmp_path):
    options = {f"model.roi_head.{key}": "auto" for key in ("partitions", "reference_size")}
    options |= NO_PLOTS
    first = apis.train(TINY, scenes, tmp_path / "a", options=options | {"train_cfg.max_iters": 1})
    apis.train(TINY, scenes, tmp_path / "a", True, options=options | {"train_cfg.max_iters": 2})
    apis.analyze_scales(scenes, tmp_path, config=TINY)
    head = mmsan.load(tmp_path / "a/last.pth").model.roi_head
    low, high = head.partitions
    suggested = f'"partitions": [{low:g}, {high:g}], "reference_size": {head.reference_size}'
    assert suggested in (tmp_path / "scales.json").read_text()
    assert 18 < low < high < 120
    stored_sizes = read_checkpoint(first.checkpoint).weights[SIZES_KEY]
    assert stored_sizes.tolist() == [low, high, head.reference_size]
    # Stored sizes decide the routing, whether the config says auto or (36, 72).
    checkpoint = read_checkpoint(first.checkpoint)
    checkpoint.weights = {
        **read_checkpoint(trained.checkpoint).weights,
        SIZES_KEY: torch.tensor([20.0, 21, 32]).double(),
    }
    write_checkpoint(tmp_path / "sized.pth", checkpoint)
    detections = []
    for model, overrides in (("sized.pth", options), ("sized.pth", {}), (trained.checkpoint, {})):
        apis.evaluate(TINY, tmp_path / model, scenes, tmp_path / "out.json", overrides)
        detections.append(json.loads((tmp_path / "out.json").read_text())["annotations"])
    assert detections[0] == detections[1] != detections[2]

    options = {"load_from": str(first.checkpoint), "train_cfg.max_iters": 1, **NO_PLOTS}
    second = apis.train(TINY, scenes, tmp_path / "b", options=options)
    assert mmsan.load(second.checkpoint).model.roi_head.partitions == (36, 72)


@pytest.mark.parametrize("partitions", [(5, 500), "auto"])
def test_evaluate_and_resume_use_stored_san_sizes(scenes, trained, tmp_path, partitions):
    other = {"model.roi_head.partitions": partitions, "model.roi_head.reference_size": 32}
    apis.evaluate(TINY, trained.checkpoint, scenes, tmp_path / "stored.json")
    apis.evaluate(TINY, trained.checkpoint, scenes, tmp_path / "other.json", other)
    assert (tmp_path / "stored.json").read_bytes() == (tmp_path / "other.json").read_bytes()

    shutil.copy(trained.checkpoint.with_name("last.pth"), tmp_path)
    apis.train(
        TINY, scenes, tmp_path, True, options=other | {"train_cfg.max_iters": 151, **NO_PLOTS}
    )
    head = mmsan.load(tmp_path / "last.pth").model.roi_head
    assert (head.partitions, head.reference_size) == ((36, 72), 48)
