"""Small labeled datasets for the tests of ``mmsan.datasets``. Every image is 100x80."""

import json

import numpy as np
from PIL import Image

from mmsan.datasets.splits import read_splits

SIZE = (100, 80)
BOX = [10, 20, 50, 60]  # 0-based corners. Each format's default object is a car in this box.
YOLO_LINE = "0 0.3 0.5 0.4 0.5\n"


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def generate_pixels(seed, size=SIZE):
    cells = np.random.default_rng(seed).integers(0, 250, (8, 10, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(cells).resize(size))


def write_image(path, pixels=None):
    """By default the pixels depend on the path, so that no two images are near-duplicates."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = list("/".join(path.parts[-4:]).encode())
    Image.fromarray(generate_pixels(seed) if pixels is None else pixels).save(path)
    return path


def format_object(name="car", corners=(11, 21, 50, 60), extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{box}</bndbox></object>"


def write_xml(path, body=None):
    return write_text(path, f"<annotation>{format_object() if body is None else body}</annotation>")


def write_labelimg(directory, stems, body=None):
    """Write an image and an XML file beside it for each of ``stems``."""
    for stem in stems:
        write_image(directory / f"{stem}.jpg")
        write_xml(directory / f"{stem}.xml", body)
    return directory


def write_voc_tree(tree, stems, lists, body=None):
    """``lists`` maps the stem of a split list to its text."""
    for stem in stems:
        write_image(tree / f"JPEGImages/{stem}.jpg")
        write_xml(tree / f"Annotations/{stem}.xml", body)
    for name, text in lists.items():
        write_text(tree / f"ImageSets/Main/{name}.txt", text)
    return tree


def build_coco(file_names, rows=None, categories=("car",)):
    """``rows`` override the fields of a car in image 0. By default each image has one car."""
    rows = [dict(image_id=index) for index in range(len(file_names))] if rows is None else rows
    default_row = dict(image_id=0, category_id=0, bbox=[10, 20, 40, 40])
    return dict(
        images=[
            dict(id=index, file_name=name, width=100, height=80)
            for index, name in enumerate(file_names)
        ],
        categories=[dict(id=index, name=name) for index, name in enumerate(categories)],
        annotations=[{"id": index, **default_row, **row} for index, row in enumerate(rows)],
    )


def write_coco(path, file_names, rows=None, categories=("car",), with_images=True):
    for name in file_names if with_images else ():
        write_image(path.parent / name)
    return write_text(path, json.dumps(build_coco(file_names, rows, categories)))


def read_objects(root, split="all"):
    """Return each image's stem -> its (class name, box) pairs."""
    return {
        image.path.stem: list(
            zip(image.names, image.boxes.astype(float).round(2).tolist(), strict=True)
        )
        for image in read_splits(root, [split]).images
    }


def count_images(report):
    return {name: split["images"] for name, split in report["splits"].items()}


def count_problems(report):
    return {problem["kind"]: problem["count"] for problem in report["problems"]}
