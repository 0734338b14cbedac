"""Builders and writers that several test files use."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmsan.models  # noqa: F401

# isort: split
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from mmsan.apis import load_config

ROOT = Path(__file__).parents[1]
TINY = "san/rfcn_tiny_scenes"
DISCNN_PAPER, DISCNN_RECOMMENDED = "discnn/discnn_stl10_car", "discnn/discnn_voc07_car"
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def build_model(config=TINY, options=None):
    """Build ``config``'s model with random initialization."""
    torch.manual_seed(0)
    cfg = load_config(config, {"model.backbone.weights": None, **(options or {})})
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model)
        model.init_weights()
    return model


def build_discnn(config=DISCNN_PAPER):
    torch.manual_seed(0)
    return MODELS.build({**load_config(config).model, "_scope_": "mmdet"})


def generate_noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def create_batch(boxes_by_image, size=(96, 128), device="cpu"):
    """Preprocessed noise images and their samples, with all objects in class 0."""
    samples = []
    for boxes in boxes_by_image:
        shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), size)
        gt_instances = InstanceData(
            bboxes=torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
            labels=torch.zeros(len(boxes), dtype=torch.long),
        )
        sample = DetDataSample(
            metainfo={**shapes, "scale_factor": (1, 1)}, gt_instances=gt_instances
        )
        samples.append(sample.to(device))
    images = torch.randn(len(samples), 3, *size, generator=torch.Generator().manual_seed(0))
    return images.to(device), samples


def format_voc_object(name, box, extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def write_voc(tree, annotations, size=(100, 80), splits=("train",)):
    """Write a VOC tree. ``annotations`` maps an id to the body of its XML file."""
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tree / directory).mkdir(parents=True, exist_ok=True)
    for image_id, body in annotations.items():
        write_image(tree / "JPEGImages" / f"{image_id}.jpg", size)
        write_xml(tree / "Annotations" / f"{image_id}.xml", body)
    for split in splits:
        (tree / f"ImageSets/Main/{split}.txt").write_text("\n".join(annotations), encoding="utf-8")
    return tree


def write_coco(path, images, image_directory=None, categories=None, first_id=1):
    """``images`` maps a file name to its (class, [x, y, w, h]) objects. Returns the content."""
    names = categories or sorted({item[0] for objects in images.values() for item in objects})
    content = dict(images=[], annotations=[])
    content["categories"] = [dict(id=3 * i, name=name) for i, name in enumerate(names)]
    for index, (name, objects) in enumerate(images.items(), first_id):
        content["images"].append(dict(id=index, file_name=name, width=100, height=80))
        if image_directory is not None:
            write_image(image_directory / name)
        for label, box, *extra in objects:
            row = dict(image_id=index, category_id=3 * names.index(label), bbox=list(box))
            content["annotations"].append(dict(row, id=len(content["annotations"]), **dict(*extra)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return content


def write_image(path, size=(100, 80)):
    """Noise that depends on the file's path, so that no two images are duplicates."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(list("/".join(path.parts[-3:]).encode()))
    Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize(size).save(path)


def write_xml(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<annotation>{body}</annotation>", encoding="utf-8")


def run_python(code, cwd):
    """Run ``code`` in a new interpreter, assert that it succeeds, and return its output."""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
