import pytest
from helpers import format_voc_object, write_voc

from mmsan import UserError
from mmsan.config.box_data import configure_box_training
from mmsan.config.geometry import reset_geometry, restore_geometry
from mmsan.config.loading import load_config
from mmsan.config.overrides import configure_image_size
from mmsan.config.paths import DEFAULT_CONFIG

ANCHORS = "model.rpn_head.anchor_generator"


def configure_default(directory, objects, size=(1000, 600), image_size=None, options=None):
    """Fit the default recipe to five images. ``objects`` are a class, a width and a height."""
    body = "".join(format_voc_object(name, (1, 1, *sides)) for name, *sides in objects)
    write_voc(directory, dict.fromkeys("abcde", body), size=size)
    cfg = configure_image_size(load_config(DEFAULT_CONFIG, options), image_size)
    return configure_box_training(cfg, directory)


def get_geometry(cfg):
    sides = {
        max(step["scale"])
        for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader)
        for step in loader.dataset.pipeline
        if step["type"] == "Resize"
    }
    return *sides, cfg.tile


@pytest.mark.parametrize(
    ("object_size", "requested", "expected"),
    [(70, None, 448), (55, None, 560), (45, None, 672), (22, None, 672), (45, 280, 280)],
)
def test_auto_image_size_gives_smallest_class_28_pixels(tmp_path, object_size, requested, expected):
    objects = [("dog", 500, 500), ("flea", object_size, object_size)]
    cfg = configure_default(tmp_path, objects, image_size=requested)
    assert get_geometry(cfg) == (expected, 0)
    assert cfg.val_cfg.type == "ValLoop"


@pytest.mark.parametrize(
    ("object_size", "width", "options", "expected"),
    [
        (36, 2400, {}, (448, 896)),  # 36 pixels become 18.
        (9, 2400, {}, (448, 448)),  # A tile is never enlarged.
        (9, 640, {}, (672, 0)),  # Tiles would magnify no more than the largest input.
        (36, 2400, {"tile": 0}, (672, 0)),
        (200, 2400, {"tile": 1000}, (448, 1000)),
    ],
)
def test_small_objects_in_large_images_select_tiles(
    tmp_path, object_size, width, options, expected
):
    cfg = configure_default(tmp_path, [("ant", *[object_size] * 2)], (width, 300), options=options)
    assert get_geometry(cfg) == expected
    assert cfg.train_dataloader.dataset.get("tile", 0) == cfg.tile
    assert (cfg.val_cfg.type == "TiledValLoop") == bool(cfg.tile)


def test_rare_class_does_not_select_tiles(tmp_path):
    objects = [("dog", 200 + index, 200) for index in range(30)] + [("flea", 9, 9)]
    assert get_geometry(configure_default(tmp_path, objects, (2400, 300))) == (448, 0)


def test_invalid_tile_size_is_rejected(tmp_path):
    with pytest.raises(UserError, match="tile must be >= 32"):
        configure_default(tmp_path, [("dog", 99, 99)], options={"tile": "large"})


def test_anchors_span_the_objects_unless_they_are_set(tmp_path):
    """The objects are twice as high as wide, and resized by a half to sizes of 28 and 141."""
    objects = [("pin", 40, 80), ("pole", 200, 400)]
    anchors = configure_default(tmp_path / "a", objects, (896, 600)).model.rpn_head.anchor_generator
    expected = [28.3 / 14 * 5 ** (index / 4) for index in range(5)]
    assert anchors.scales == pytest.approx(expected, rel=0.01)
    assert anchors.ratios == [1.43, 2, 2.8]
    cfg = configure_default(tmp_path / "b", objects, options={f"{ANCHORS}.scales": [2, 4]})
    assert cfg.model.rpn_head.anchor_generator.scales == [2, 4]


def test_geometry_is_restored_for_the_same_run_and_reset_for_other_data(tmp_path):
    first = configure_default(tmp_path / "a", [("ant", 36, 36)], (2400, 300))
    restored = restore_geometry(load_config(DEFAULT_CONFIG), first.to_dict())
    assert get_geometry(restored) == (448, 896)
    assert restored.model.rpn_head == first.model.rpn_head

    expected = configure_default(tmp_path / "b", [("dog", 50, 55)])
    refitted = configure_box_training(reset_geometry(first), tmp_path / "b")
    assert get_geometry(refitted) == get_geometry(expected) == (560, 0)
    assert refitted.model.rpn_head == expected.model.rpn_head
    assert "tile" not in refitted.train_dataloader.dataset
    assert refitted.test_cfg.type == "TestLoop"
