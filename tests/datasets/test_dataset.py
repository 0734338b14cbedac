import numpy as np
import pytest
from label_files import format_object, write_coco, write_labelimg, write_xml
from PIL import Image

from mmsan import UserError
from mmsan.datasets.dataset import DetectionDataset
from mmsan.datasets.images import read_image

LOAD_IMAGE = [dict(type="LoadImageFromFile")]


def read_instances(root, classes, test_mode):
    dataset = DetectionDataset(
        "all", data_root=str(root), metainfo=dict(classes=classes), test_mode=test_mode
    )
    return [dataset.get_data_info(index)["instances"] for index in range(len(dataset))]


def test_dataset_keeps_small_boxes_and_empty_images(tmp_path):
    difficult_dog = format_object("Dog", (1, 1, 2, 2), "<difficult>1</difficult>")
    write_labelimg(tmp_path, "a", format_object(" CAR ", (3, 3, 5, 5)) + difficult_dog)
    write_labelimg(tmp_path, "b", "")
    car = dict(bbox=[2, 2, 5, 5], bbox_label=1, ignore_flag=0, crowd=False, area=9)
    dog = dict(bbox=[0, 0, 2, 2], bbox_label=0, ignore_flag=1, crowd=False, area=4)
    assert read_instances(tmp_path, ["dog", "car"], test_mode=True) == [[car, dog], []]
    assert read_instances(tmp_path, ["dog", "car"], test_mode=False) == [[car], []]
    with pytest.raises(UserError, match=r"a\.jpg has an object of class 'Dog'"):
        read_instances(tmp_path, ["car"], test_mode=False)


@pytest.mark.parametrize(("test_mode", "expected_labels"), [(True, [0, 1]), (False, [0])])
def test_ignore_region_is_crowd_of_every_evaluated_class(tmp_path, test_mode, expected_labels):
    rows = [{}, dict(category_id=1, iscrowd=1)]
    write_coco(tmp_path / "labels.json", ["a.jpg"], rows, ["car", "DontCare"])
    ((car, *regions),) = read_instances(tmp_path, ["bus", "Car"], test_mode)
    assert car["bbox_label"] == 1
    assert [region["bbox_label"] for region in regions] == expected_labels
    assert all(region["crowd"] and region["ignore_flag"] for region in regions)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_rotation_agrees_between_annotations_and_pipeline(tmp_path, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = 6
    Image.linear_gradient("L").resize((100, 80)).save(path, exif=exif)
    write_xml(tmp_path / "a.xml")
    sample = DetectionDataset("all", data_root=str(tmp_path), pipeline=LOAD_IMAGE)[0]
    assert sample["img"].shape == (sample["height"], sample["width"], 3) == (100, 80, 3)
    np.testing.assert_array_equal(sample["img"], read_image(path))


def test_image_corrupted_during_run_is_named(tmp_path):
    write_labelimg(tmp_path, "a")
    dataset = DetectionDataset("all", data_root=str(tmp_path), pipeline=LOAD_IMAGE)
    (tmp_path / "a.jpg").write_bytes(b"")
    with pytest.raises(UserError, match=r"a\.jpg cannot be read"):
        dataset[0]
