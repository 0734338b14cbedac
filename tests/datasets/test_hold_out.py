"""The automatic split: near-duplicates, and keeping the split of a checkpoint."""

import shutil

import numpy as np
import pytest
from label_files import (
    count_problems,
    format_object,
    generate_pixels,
    write_image,
    write_labelimg,
    write_xml,
)

from mmsan import UserError
from mmsan.apis import check
from mmsan.datasets import perceptual_hash
from mmsan.datasets.split_state import (
    compute_fingerprints,
    get_split_state,
    plan_test_split,
    record_split_state,
)
from mmsan.datasets.splits import read_splits

VERSION_1 = {"version": 1}


def read_stems(root, split="all:held-out", state=None):
    return {image.path.stem for image in read_splits(root, [split], state).images}


def write_clips(directory, frame_counts, name="clip{clip}_{frame}", body=None):
    """Each clip pans by one pixel in each frame."""
    for clip, frame_count in enumerate(frame_counts):
        panorama = generate_pixels(clip, size=(130, 80))
        for frame in range(frame_count):
            stem = name.format(clip=clip, frame=frame)
            write_image(directory / f"{stem}.png", panorama[:, frame : frame + 100])
            write_xml(directory / f"{stem}.xml", body)
    return directory


def build_config(root, split, state=None):
    """Return the parts of a checkpoint's config that concern splits. 0.3.0 stored no state."""
    images = read_splits(root, [split], state or VERSION_1).images
    dataset = {"splits": [split], **({"split_state": state} if state else {})}
    return {"train_dataloader": {"dataset": dataset}, "trained_on": compute_fingerprints(images)}


def test_hold_out_is_deterministic_and_keeps_copies_and_rare_classes(tmp_path):
    original = write_labelimg(tmp_path / "a", map(str, range(20)))
    write_labelimg(original, ["rare"], format_object("yeti"))
    for path in list(original.glob("[0-9]*")):
        shutil.copy(path, original / f"copy of {path.name}")
    held_out = read_stems(original)
    assert held_out == read_stems(shutil.copytree(original, tmp_path / "b"))
    assert len(held_out) == 8 and "rare" not in held_out
    assert len({stem.removeprefix("copy of ") for stem in held_out}) == 4


@pytest.mark.parametrize("name", ["{clip}_{frame}", "{frame}_{clip}"])
def test_hold_out_keeps_clips_together(tmp_path, name):
    held_out = read_stems(write_clips(tmp_path, [6] * 10, name))
    clips = {stem.split("_")[name.startswith("{frame}")] for stem in held_out}
    assert (len(held_out), len(clips), check(tmp_path)["problems"]) == (12, 2, [])


@pytest.mark.parametrize(("frame_counts", "expected"), [([24, 2, 2], 4), ([12, 14], 12)])
def test_hold_out_never_takes_largest_clip(tmp_path, frame_counts, expected):
    assert len(read_stems(write_clips(tmp_path, frame_counts))) == expected


def test_single_clip_holds_out_last_frames_and_reports_overlap(tmp_path):
    assert read_stems(write_clips(tmp_path, [15])) == {"clip0_12", "clip0_13", "clip0_14"}
    assert count_problems(check(tmp_path)) == {"near-duplicates in all:kept and all:held-out": 3}


def test_check_reports_copies_and_near_duplicates_across_splits(tmp_path):
    write_labelimg(tmp_path / "train", "abc")
    write_labelimg(tmp_path / "val", "xyz")
    shutil.copy(tmp_path / "train/a.jpg", tmp_path / "val/x.jpg")
    write_image(tmp_path / "train/b.jpg", generate_pixels(0))
    write_image(tmp_path / "val/z.jpg", generate_pixels(0, size=(70, 64)) // 2 + 40)
    examples = {problem["kind"]: problem["example"] for problem in check(tmp_path)["problems"]}
    assert examples == {
        "images shared between train and val": str(tmp_path / "val/x.jpg"),
        "near-duplicates in train and val": str(tmp_path / "val/z.jpg"),
    }


def test_perceptual_hash_separates_letterboxed_and_blank_images():
    thumbnails = np.stack(
        [generate_pixels(seed, (32, 32))[..., 0] // 8 + 200 for seed in range(50)]
    )
    thumbnails[:, :8] = thumbnails[:, -8:] = 0
    thumbnails[:10] = 128
    assert perceptual_hash.find_similar_pairs(thumbnails, [np.arange(50)]).size == 0


def test_perceptual_hash_finds_distant_pairs_among_many():
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 230, (1500, 32, 32), dtype=np.uint8)
    thumbnails = np.concatenate(
        [originals, originals + rng.integers(0, 20, originals.shape, dtype=np.uint8)]
    )
    pairs = perceptual_hash.find_similar_pairs(thumbnails, [np.arange(3000)])
    assert {tuple(sorted(pair)) for pair in pairs.T.tolist()} == {
        (i, i + 1500) for i in range(1500)
    }


def test_perceptual_hash_work_is_linear_for_identical_images():
    thumbnail = generate_pixels(0, (32, 32))[..., 0]
    small, large = (
        perceptual_hash.find_similar_pairs(np.stack([thumbnail] * count), [np.arange(count)]).size
        for count in (200, 2000)
    )
    assert 9 * small < large < 11 * small


def test_recorded_hold_out_survives_new_images_edited_labels_and_moving(tmp_path):
    root = write_labelimg(tmp_path / "a", map(str, range(10)))
    expected, state = read_stems(root), record_split_state(root, ["all:held-out"])
    config = build_config(root, "all:kept", state)
    write_labelimg(root, map(str, range(10, 40)))
    for index in range(10):
        write_xml(root / f"{index}.xml", format_object("car", (2, 2, 9, 9)))
    root = root.rename(tmp_path / "b")
    assert read_stems(root) != expected
    assert read_stems(root, state=get_split_state(config)) == expected
    assert plan_test_split(root, config) == ("all:held-out", state)


def test_other_unsplit_data_is_tested_whole(tmp_path):
    root = write_labelimg(tmp_path / "a", "abcde")
    config = build_config(root, "all:kept", record_split_state(root, ["all:held-out"]))
    other = write_labelimg(tmp_path / "b", "abcde", format_object("car", (2, 2, 9, 9)))
    assert plan_test_split(other, config) == ("all", None)


def test_version_1_reproduces_hold_out_and_fingerprints_of_release_0_3_0(tmp_path):
    write_clips(tmp_path, [5] * 3, body=format_object("car", (0, 5, 9, 9)))
    # Release 0.3.0 gave these values for this data.
    config = {"trained_on": ["06c2a403c1468dd9"]}
    assert plan_test_split(tmp_path, config) == ("all:held-out", VERSION_1)
    assert read_stems(tmp_path, state=VERSION_1) == {"clip0_4", "clip1_1", "clip2_1"}


def test_version_1_checkpoint_is_not_tested_on_directory_it_trained_on(tmp_path):
    for directory in ("train", "val", "holdout"):
        write_labelimg(tmp_path / directory, [directory])
    assert read_stems(tmp_path, "train", VERSION_1) == {"train", "holdout"}
    assert plan_test_split(tmp_path, build_config(tmp_path, "train")) == ("val", VERSION_1)
    assert plan_test_split(tmp_path, {"trained_on": ["other data"]}) == ("test", None)


def test_newer_split_state_is_refused(tmp_path):
    with pytest.raises(UserError, match="Upgrade mmsan"):
        read_stems(write_labelimg(tmp_path, "ab"), state={"version": 99})
