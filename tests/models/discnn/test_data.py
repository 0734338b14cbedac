import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DISCNN_PAPER, format_voc_object, generate_noise, write_image, write_voc
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmsan import UserError, apis
from mmsan.models.discnn.crops import crop_resized
from mmsan.models.discnn.data import augmentation
from mmsan.models.discnn.data.config import configure_one_class_data
from mmsan.models.discnn.data.framed_patches import FramedPatches
from mmsan.models.discnn.data.one_class import ScoredImages
from mmsan.models.discnn.data.patches import CentredPatches
from mmsan.models.discnn.data.pyramids import warp_batch, warp_sequentially
from mmsan.models.discnn.framing import compute_framing, compute_framing_windows
from mmsan.models.discnn.pseudo_boxes import read_pseudo_boxes
from mmsan.models.discnn.windows import OverhangingWindows


def write_class_directories(root, image_counts):
    for name, count in image_counts.items():
        for index in range(count):
            write_image(root / name / f"{index}.png")


@pytest.mark.parametrize(
    ("classes", "positive", "negatives", "expected_count"),
    [
        ("bird car cat deer dog horse monkey ship", None, None, 6),
        ("bird car cat deer dog horse monkey ship", "dog", None, 0),
        ("car cat tree", None, None, 0),
        ("car cat tree", None, ["tree"], 1),
    ],
)
def test_default_negatives_apply_only_to_matching_data(
    tmp_path, classes, positive, negatives, expected_count
):
    write_class_directories(tmp_path, dict.fromkeys(classes.split(), 1))
    original = apis.load_config(DISCNN_PAPER)
    snapshot = original.to_dict()
    cfg = configure_one_class_data(original, "train", tmp_path, positive, negatives)
    assert len(cfg.val_dataloader.dataset.negatives or ()) == expected_count
    assert original.to_dict() == snapshot


def test_scored_images_include_difficult_only_in_full_test_set(tmp_path):
    car, difficult_car = (
        format_voc_object("car", (1, 1, 9, 9), f"<difficult>{n}</difficult>") for n in "01"
    )
    cat = format_voc_object("cat", (1, 1, 9, 9))
    annotations = dict(a=car, b=car + difficult_car, c=difficult_car, d="", e=cat, f="")
    write_voc(tmp_path, annotations, splits=("trainval", "test"))
    options = dict(centred=True, split="test", positive="car", data_root=str(tmp_path))
    assert len(ScoredImages(**options)) == 6
    assert len(ScoredImages(**options, max_negatives=2)) == 4


@given(st.integers(5, 300), st.integers(5, 300), st.integers(-60, 300), st.integers(-60, 300))
def test_crop_resized_matches_resize_then_crop(width, height, x, y):
    image = Image.fromarray(generate_noise(70, 90))
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    padded = np.pad(resized, ((60, 400), (60, 400), (0, 0)), constant_values=128).astype(int)
    crop = crop_resized(image, (width, height), (x, y), (50, 40))
    np.testing.assert_allclose(crop, padded[y + 60 : y + 100, x + 60 : x + 110], atol=1)


@given(st.integers(0, 10_000))
def test_every_object_has_positive_detection_window(seed):
    rng = np.random.default_rng(seed)
    sides = rng.uniform(50, 150, 2)
    corner = rng.uniform(0, (200, 150) - sides)
    box = torch.from_numpy(np.r_[corner, corner + sides])
    tiles = OverhangingWindows(min_size=70, shrink=0.72)(Image.new("RGB", (200, 150)))
    boxes = torch.from_numpy(np.concatenate([boxes for _, boxes in tiles]))
    windows = torch.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2] - boxes[:, 0]])
    assert compute_framing(windows, box).max() > 0.9


def test_framing_matches_manual_values():
    box = torch.tensor([60.0, 60, 140, 140])
    assert compute_framing_windows(box).tolist() == [100, 100, 140]
    windows = torch.tensor([[120, 100, 140], [100, 140.6, 140], [100, 100, 60], [160, 100, 140]])
    assert compute_framing(windows, box).tolist() == pytest.approx([1, 0.5, 0, 0], abs=1e-5)


def test_framed_patch_box_matches_object_pixels(tmp_path, monkeypatch):
    for name in ("_MAX_ROTATION", "_MAX_NOISE", "_OCCLUSION_PROBABILITY"):
        monkeypatch.setattr(augmentation, name, 1e-9)
    monkeypatch.setattr(
        augmentation,
        "sample_color_transforms",
        lambda count, *_: np.tile(np.eye(3, 4), (count, 1, 1)),
    )
    write_class_directories(tmp_path, {"car": 2, "cat": 2})
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[80:120, 100:190] = 255
    data = FramedPatches(shares=(2, 1, 1), split="train", positive="car", data_root=str(tmp_path))
    Image.fromarray(pixels).save(data.groups["positive"][0].path)
    data.load_images(torch.device("cpu"))
    data.set_pseudo_boxes([np.array([[100.0, 80, 190, 120, 1], [0, 0, 60, 60, 0.1]])])
    batch = data.sample_batch([0] * 10, np.random.default_rng(0))
    assert batch.scenes.shape == (5, 288, 288, 3)
    for patch, box in zip(batch.patches[::2], batch.boxes[::2], strict=True):
        ys, xs = np.nonzero(patch[..., 0].numpy() > 128)
        object_box = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        np.testing.assert_allclose(box.clip(0, 96), object_box, atol=2)
    framing = compute_framing(torch.tensor([48, 48, 96]), batch.boxes)
    assert framing[::2].min() > 0.5
    assert (framing[1::2] == 0).sum() >= 5


@given(st.integers(0, 10_000))
def test_batched_warp_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    pixels = torch.from_numpy(generate_noise(50, 20).reshape(-1, 3))
    layout = np.array([[0, 20, 30], [600, 25, 16]])
    transforms = rng.normal(0, (0.2, 0.2, 4), (2, 2, 3)) + np.eye(2, 3)
    limits = np.stack([rng.integers(0, 5, (2, 2)), layout[:, 1:] - rng.integers(1, 5, (2, 2))], 1)
    (actual, mask), (expected, expected_mask) = (
        warp(pixels, layout, transforms, limits, 24) for warp in (warp_batch, warp_sequentially)
    )
    torch.testing.assert_close(actual, expected, atol=9, rtol=0)  # OpenCV rounds to 1/32 pixel.
    assert (mask != expected_mask).float().mean() < 0.03


def test_read_pseudo_boxes_matches_paths_and_scales_boxes(tmp_path):
    names = ["x/a/1.jpg", "x/b/1.jpg"]
    rows = [(0, 1, [10, 20, 200, 30], 0.5), (0, 2, [0, 0, 9, 9], 1), (1, 1, [300, 0, 9, 9], 1)]
    content = {
        "images": [
            dict(id=i, file_name=name, width=200, height=100) for i, name in enumerate(names)
        ],
        "annotations": [dict(image_id=i, category_id=c, bbox=b, score=s) for i, c, b, s in rows],
        "categories": [dict(id=1, name="Car"), dict(id=2, name="cat")],
    }
    (file := tmp_path / "labels.json").write_text(json.dumps(content))
    paths, sizes = (
        list(map(Path, ["/y/a/1.jpg", "/y/b/1.jpg", "/y/2.jpg"])),
        np.full((3, 2), (100, 50)),
    )
    actual = read_pseudo_boxes(file, paths, sizes, "car")
    assert [boxes.tolist() for boxes in actual] == [[[5, 10, 100, 25, 0.5]], [], []]
    with pytest.raises(UserError, match="several entries"):
        read_pseudo_boxes(file, [Path("c/1.jpg")], sizes[:1], "car")
    with pytest.raises(UserError, match="no pseudo_box_file"):
        read_pseudo_boxes(tmp_path / "missing.json", paths, sizes, "car")


def test_training_patches_sample_groups_at_their_frequencies(tmp_path):
    write_class_directories(tmp_path / "data", {"car": 4, "cat": 11})
    write_class_directories(tmp_path, {"streets": 2})
    data = CentredPatches(
        shares=(1, 2, 0.6),
        hard_negatives=str(tmp_path / "streets"),
        split="train",
        positive="car",
        data_root=str(tmp_path / "data"),
    )
    roles = [entry["role"] for entry in data.data_list]
    assert list(map(roles.count, ("positive", "negative", "mined"))) == [5, 10, 3]
    assert len({entry["example"] for entry in data.data_list}) == 3 + 10 + 2
