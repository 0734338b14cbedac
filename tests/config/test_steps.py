"""The steps that need no data: run length, options, loading and dumping."""

import copy

import pytest
from helpers import TINY

from mmsan import UserError
from mmsan.config.dumping import dump_config
from mmsan.config.loading import apply_options, load_config
from mmsan.config.overrides import configure_epochs, configure_image_size
from mmsan.config.paths import find_builtin_config
from mmsan.config.schedule import (
    configure_dataset_schedule,
    configure_inherited_run_length,
    configure_run_length,
    restore_recipe_schedule,
)

PAPER = "san/rfcn_r50_voc"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"train_cfg.max_iters": 1000}, {"max_iters": 116_000}),
        ({"train_cfg.max_epochs": 3}, {"max_iters": 116_000}),
        ({"train_cfg.max_iters": 200_000}, None),
        ({"train_cfg.max_iters": 1000, "param_scheduler.0.end": 10}, None),
    ],
)
def test_run_length_rescales_only_an_inherited_schedule(options, expected):
    base = load_config(PAPER)
    cfg = configure_run_length(apply_options(base, options), base)
    assert cfg.train_cfg.get("scheduler_length") == expected
    assert bool(cfg.train_cfg.max_iters) != bool(cfg.train_cfg.get("max_epochs"))


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        (f"mmsan::{PAPER}.py", {"max_iters": 116_000}),
        ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", {"max_epochs": 12}),
    ],
)
def test_max_iters_in_a_config_file_overrides_its_base(tmp_path, base, expected):
    (tmp_path / "short.py").write_text(f"_base_ = '{base}'\ntrain_cfg = dict(max_iters=100)")
    (tmp_path / "child.py").write_text("_base_ = 'short.py'")
    loop = configure_inherited_run_length(load_config(tmp_path / "child.py")).train_cfg
    assert (loop.max_iters, loop.get("max_epochs"), loop.scheduler_length) == (100, None, expected)


def test_epochs_replace_max_iters_and_its_interval():
    loop = configure_epochs(load_config(TINY), 7).train_cfg
    assert (loop.max_epochs, loop.max_iters, loop.scheduler_length) == (7, None, {"max_iters": 600})
    assert "val_interval" not in loop


def test_dataset_schedule_shortens_only_the_recipe_length():
    cfg = configure_dataset_schedule(load_config(PAPER), image_count=400)
    assert cfg.train_cfg.max_iters == 15 * 400 // 2
    assert restore_recipe_schedule(cfg).train_cfg.max_iters == 116_000
    explicit = load_config(PAPER, {"train_cfg.max_iters": 50_000})
    assert configure_dataset_schedule(explicit, 400).train_cfg.max_iters == 50_000


@pytest.mark.parametrize(
    ("config", "key", "expected"),
    [
        (PAPER, "scale", (224, 224)),
        ("san/rfcn_r50_voc07", "scale", (207, 207)),  # It trains at 640/693 of its test size.
        ("rfcn/rfcn_dinov2_voc", "size", None),
    ],
)
def test_image_size_scales_every_stage_once(config, key, expected):
    base = load_config(config)
    original = copy.deepcopy(base.to_dict())
    cfg = configure_image_size(base, 224)
    assert base.to_dict() == original
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        assert loader.dataset.pipeline[1].scale == (224, 224)
    if expected is None:
        factor = 224 / max(base.test_dataloader.dataset.pipeline[1].scale)
        expected = tuple(
            round(side * factor) for side in base.train_dataloader.dataset.pipeline[2][key]
        )
    assert cfg.train_dataloader.dataset.pipeline[2][key] == expected


def test_dumped_config_keeps_class_names_as_text(tmp_path):
    classes = ["{{$HOME:x}}", "{{ fileDirname }}", "{{{_base_.x}}}", "\\{{'a\"", "größe\n"]
    cfg = load_config(TINY, {"train_dataloader.dataset.metainfo.classes": classes})
    dump_config(cfg, tmp_path / "dumped.py")
    assert load_config(tmp_path / "dumped.py").train_dataloader.dataset.metainfo.classes == classes


@pytest.mark.parametrize(
    ("custom_imports", "others"),
    [(None, []), (dict(imports="json"), ["json"]), (dict(imports=["mmsan.models"]), [])],
)
def test_dumped_config_imports_mmsan(tmp_path, custom_imports, others):
    dump_config(load_config(TINY, {"custom_imports": custom_imports}), tmp_path / "dumped.py")
    assert load_config(tmp_path / "dumped.py").custom_imports.imports == ["mmsan.models", *others]


def test_failed_custom_import_names_the_missing_module(tmp_path, monkeypatch):
    (tmp_path / "my_heads.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"'my_heads'.*'absent_dependency'"):
        load_config(TINY, {"custom_imports.imports": ["my_heads"]})


def test_recipe_name_cannot_refer_to_another_file():
    assert find_builtin_config(TINY).is_file()
    assert find_builtin_config("../tools/train") is None
