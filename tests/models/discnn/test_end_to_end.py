"""DisCNN from class directories to visualizations, on generated shapes."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import (
    DISCNN_PAPER,
    DISCNN_RECOMMENDED,
    TINY,
    format_voc_object,
    generate_noise,
    write_voc,
)
from mmdet.apis import DetInferencer, inference_detector, init_detector

import mmsan
from mmsan import UserError, apis
from mmsan.checkpoint.io import read_checkpoint, write_checkpoint
from mmsan.cli import main
from mmsan.config.dumping import dump_config
from mmsan.engine.config_source import load_model_config
from mmsan.models.discnn import windows
from mmsan.models.discnn.analysis import compute_heat_map
from mmsan.models.labeling import generator
from mmsan.structures.boxes import compute_iou
from mmsan.utils.resources import PRETRAINED_DIR

STRIPES_BOX = (130, 50, 210, 130)
SHORT_RUN = {
    "val_dataloader.dataset.held_out": 0.01,
    "train_dataloader.batch_size": 3,
    "auto_scale_lr.base_batch_size": 3,
    "train_cfg.max_iters": 2,
    "param_scheduler": None,
}


def create_scene():
    pixels = generate_noise(160, 240) // 4
    pixels[50:130, 130:210] = np.arange(80)[:, None, None] // 8 % 2 * 255
    return pixels


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 8)):
        for name in ("stripes", "plain"):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 64, (80, 80, 3), dtype=np.uint8)
                if name == "stripes":
                    pixels[:] = np.arange(80)[:, None, None] // rng.integers(6, 11) % 2 * 255
                cv2.imwrite(str(root / split / name / f"{index}.png"), pixels)
    return root


@pytest.fixture(scope="module")
def run(data_root, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("discnn")
    cv2.imwrite(str(work_dir / "scene.png"), create_scene())
    options = {
        "train_dataloader.batch_size": 8,
        "auto_scale_lr.base_batch_size": 8,
        "train_cfg.max_iters": 60,
        "default_hooks.calibration.recall": 1.0,
        "val_dataloader.dataset.held_out": 0.3,
        "param_scheduler": None,
    }
    negatives_directory = data_root / "test/plain"
    return apis.train(
        DISCNN_PAPER,
        data_root,
        work_dir,
        options=options,
        positive="stripes",
        hard_negatives=negatives_directory,
    )


def test_training_separates_classes_and_stores_threshold(run, data_root, tmp_path):
    detector = mmsan.load(run.checkpoint)
    assert detector.classes == ("stripes",)
    last = mmsan.load(run.checkpoint.with_name("last.pth"))
    assert detector.thresholds == last.thresholds != (1,)
    assert run.checkpoint.with_name("lengths.png").is_file()
    assert str(data_root) not in str(read_checkpoint(run.checkpoint).config)
    metrics = apis.evaluate(DISCNN_PAPER, run.checkpoint, data_root, tmp_path / "a.json")
    assert metrics == {"images/AUC": 1}
    assert (tmp_path / "a.lengths.png").is_file()
    scores = [
        annotation["score"]
        for annotation in json.loads((tmp_path / "a.json").read_text())["annotations"]
    ]
    assert min(scores[:8]) > 1 > max(scores[8:])


def test_detector_finds_object_and_nothing_in_background(run):
    detector = mmsan.load(run.checkpoint, windows=(70, 60))
    instances = detector(create_scene()).pred_instances.cpu()
    assert compute_iou(instances.bboxes.numpy(), np.array([STRIPES_BOX])).item() > 0.5
    for background in (generate_noise(90, 90) // 4, generate_noise(1, 1)):
        assert len(detector(background).pred_instances) == 0
    assert len(mmsan.load(run.checkpoint, threshold=1e6)(create_scene()).pred_instances) == 0


def test_evaluation_on_voc_reports_ap_and_corloc(run, tmp_path, capsys):
    voc_root = write_voc(
        tmp_path, dict(a=format_voc_object("Stripes", STRIPES_BOX), b=""), splits=["test"]
    )
    cv2.imwrite(str(voc_root / "JPEGImages/a.jpg"), create_scene())
    sizes = [f"model.test_cfg.windows.{option}" for option in ("max_size=70", "min_size=60")]
    command = [
        "test",
        DISCNN_PAPER,
        str(run.checkpoint),
        "--data",
        str(voc_root),
        "--cfg-options",
        *sizes,
    ]
    assert main(command) == 0
    assert re.search(r"stripes +100.0\n.*\nCorLoc +1.0000\nAUC", capsys.readouterr().out)


def test_combined_models_share_tiles_and_merge_detections(run, tmp_path, monkeypatch):
    sources = [run.checkpoint, tmp_path / "b.pth", "discnn-car"]
    other = read_checkpoint(run.checkpoint)
    other.classes, other.weights["threshold"] = ["bars"], other.weights["threshold"] / 2
    write_checkpoint(sources[1], other)
    crop_calls, crop_resized = [], windows.crop_resized
    monkeypatch.setattr(
        windows, "crop_resized", lambda *args: crop_calls.append(1) or crop_resized(*args)
    )
    separate_results = [
        mmsan.load(path, windows=(70, 60))(create_scene()).pred_instances for path in sources
    ]
    crop_calls.clear()
    detector = mmsan.load(",".join(map(str, sources)), windows=(70, 60))
    merged = detector(create_scene()).pred_instances
    assert detector.classes == ("stripes", "bars", "car")
    assert len(crop_calls) == 4 + len(list(detector.model[2].windows.iterate_sides((240, 160))))
    assert {0, 1} <= set(merged.labels.tolist())
    assert (merged.scores.diff() <= 0).all()
    for label, expected in enumerate(separate_results):
        torch.testing.assert_close(merged[merged.labels == label].bboxes, expected.bboxes)


def test_analyze_patches_matches_detect_and_keeps_foreign_files(run, tmp_path, capsys):
    arguments = [str(run.checkpoint), str(run.checkpoint.with_name("scene.png"))]
    arguments += ["--out", str(tmp_path), "--windows", "70", "60", "--threshold", "2"]
    assert main(["detect", *arguments]) == 0
    assert "at least 2: 1." in capsys.readouterr().out
    for _ in range(2):
        assert main(["analyze", "patches", *arguments, "--sizes", "160", "80"]) == 0
    (detected,) = json.loads((tmp_path / "detections.json").read_text())["annotations"]
    report = json.loads((tmp_path / "scene.png.json").read_text())
    assert report["objects"][0][:2] == pytest.approx(detected["bbox"][:2], abs=0.01)
    scores = [window[4] for window in report["best_by_side"]["80"]]
    assert scores == sorted(scores, reverse=True)
    assert len(scores) == 7 * 4
    shutil.copy(arguments[1], tmp_path / "scene.png.heat.png")
    assert main(["analyze", "patches", *arguments]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_heat_map_averages_covering_windows():
    scored_windows = np.array([[-5, 0, 2, 1, 4], [1, 0, 3, 2, 2]], dtype=np.float32)
    assert compute_heat_map(scored_windows, (4, 2)).tolist() == [[4, 3, 2, 0], [0, 2, 2, 0]]


def test_mmdet_apis_match_mmsan_load(run):
    config, image_path = (
        apis.load_config(DISCNN_PAPER).filename,
        str(run.checkpoint.with_name("scene.png")),
    )
    expected = mmsan.load(run.checkpoint)(image_path).pred_instances.bboxes
    assert len(expected)
    model = init_detector(config, str(run.checkpoint), device="cpu")
    torch.testing.assert_close(
        inference_detector(model, image_path).pred_instances.bboxes, expected.cpu()
    )
    inferencer = DetInferencer(config, str(run.checkpoint), device="cpu", show_progress=False)
    results = inferencer(image_path, return_vis=True)
    torch.testing.assert_close(torch.tensor(results["predictions"][0]["bboxes"]), expected.cpu())


@pytest.fixture
def mock_labeling(monkeypatch):
    """One fixed box for each tagged image, because the real generator downloads its backbone."""

    def generate_boxes(paths, tags, device):
        box = np.array([[10.0, 10, 60, 50]])
        return [SimpleNamespace(boxes=box[: len(tag)], scores=np.ones(len(tag))) for tag in tags]

    monkeypatch.setattr(generator, "generate_boxes", generate_boxes)


def test_recommended_config_ignores_gt_boxes_and_resumes_exactly(
    scenes, tmp_path, monkeypatch, mock_labeling
):
    def train_weights(data, name, iterations, resume=False):
        options = SHORT_RUN | {"train_cfg.max_iters": iterations}
        apis.train(
            DISCNN_RECOMMENDED, data, tmp_path / name, resume, options=options, positive="disc"
        )
        return read_checkpoint(tmp_path / name / "last.pth").weights

    shifted_scenes = shutil.copytree(scenes, tmp_path / "shifted_scenes")
    for path in shifted_scenes.glob("Annotations/*"):
        path.write_text(re.sub(r"min>\d+<", "min>1<", path.read_text()))
    expected = train_weights(scenes, "a", 3)
    assert (tmp_path / "a/found.jpg").is_file()
    train_weights(shifted_scenes, "b", 2)
    monkeypatch.delattr(generator, "generate_boxes")  # The checkpoint has the pseudo-boxes.
    torch.testing.assert_close(
        train_weights(shifted_scenes, "b", 3, resume=True), expected, atol=0, rtol=0
    )


def test_dumped_config_with_resnet_generator_trains(scenes, tmp_path, mock_labeling):
    checkpoint_path = Path(__file__).parents[2] / "format1/discnn.pth"
    dump_config(load_model_config(read_checkpoint(checkpoint_path), "a.pth"), tmp_path / "a.py")
    assert "ObjectFinder" in (tmp_path / "a.py").read_text()
    options = SHORT_RUN | {"train_cfg.max_iters": 1}
    result = apis.train(tmp_path / "a.py", scenes, tmp_path, options=options, positive="disc")
    assert "ObjectFinder" not in str(read_checkpoint(result.checkpoint).config)


def test_fine_tuning_on_pseudo_box_file_changes_only_trainable_layers(scenes, tmp_path):
    names = [path.name for path in scenes.glob("JPEGImages/*")]
    content = {
        "images": [dict(id=name, file_name=name, width=100, height=100) for name in names],
        "annotations": [dict(image_id=name, category_id=1, bbox=[9, 9, 50, 50]) for name in names],
        "categories": [dict(id=1, name="Disc")],
    }
    (file := tmp_path / "labels.json").write_text(json.dumps(content))
    options = SHORT_RUN | {"custom_hooks.0.pseudo_box_file": str(file), "model.replay.capacity": 40}
    arguments = dict(options=options, start_from="discnn-car", data=scenes)
    result = apis.train(
        f"{DISCNN_RECOMMENDED}_finetune", work_dir=tmp_path / "a", positive="disc", **arguments
    )
    before, after = read_checkpoint("discnn-car"), read_checkpoint(result.checkpoint)
    for name, tensor in before.weights.items():
        assert tensor.equal(after.weights[name]) == name.startswith(
            ("backbone.blocks.0", "backbone.blocks.1")
        ), name
    assert str(file) not in str(after.config)
    with pytest.raises(UserError, match="images with square have no pseudo-box"):
        apis.train(
            DISCNN_RECOMMENDED,
            work_dir=tmp_path / "b",
            positive="square",
            **arguments | {"options": {"custom_hooks.0.pseudo_box_file": str(file)}},
        )


def test_invalid_arguments_raise_specific_errors(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call, message in [
        (lambda: mmsan.load("discnn-cat"), "models are discnn-car"),
        (lambda: mmsan.load("discnn-car,discnn-car"), "one model for each class"),
        (lambda: mmsan.load(f"discnn-car,{trained.checkpoint}"), "cannot be combined"),
        (lambda: mmsan.load(trained.checkpoint, windows=(60, 40)), "--windows cannot"),
        (lambda: mmsan.load("discnn-car", windows=(40, 60)), "220 180"),
        (lambda: mmsan.load("discnn-car", threshold=-1), "must be >= 0"),
        (lambda: apis.train(DISCNN_PAPER), "stl10_binary.tar.gz"),
        (lambda: apis.train(TINY, positive="car"), "--positive cannot"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_pretrained_model_is_small_and_matches_recommended_config():
    assert (PRETRAINED_DIR / "discnn-car.pth").stat().st_size < 10**6
    config = apis.load_config(f"{DISCNN_RECOMMENDED}_finetune")
    assert read_checkpoint("discnn-car").config["model"] == config.model
