"""The Python interface, on a model whose outputs are known."""

import json

import cv2
import numpy as np
import pytest
from detection_fixtures import create_blob_detector, draw_blobs, write_video
from mmdet.structures import DetDataSample
from PIL import ExifTags, Image

from mmsan import UserError
from mmsan.datasets.images import read_image

BLUE_BOX = [20, 40, 60, 70]


@pytest.fixture
def detector():
    return create_blob_detector()


@pytest.fixture
def image_path(tmp_path):
    cv2.imwrite(str(tmp_path / "image.png"), draw_blobs())
    return tmp_path / "image.png"


def get_labels(result):
    return result.pred_instances.labels.tolist()


def test_call_accepts_path_pil_image_and_arrays(detector, image_path):
    bgra = np.dstack([draw_blobs(), np.full((120, 160), 255, np.uint8)])
    inputs = [image_path, str(image_path), Image.open(image_path), draw_blobs(), bgra]
    for result in detector([*inputs, draw_blobs().astype(np.uint16) * 16]):
        assert isinstance(result, DetDataSample)
        assert (result.pred_instances.bboxes[0].tolist(), get_labels(result)) == (
            BLUE_BOX,
            [0, 1, 2],
        )
    assert detector(draw_blobs()[..., 0]).pred_instances.bboxes.tolist() == [BLUE_BOX] * 3
    assert detector([]) == []


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_call_rotates_pil_image_as_its_file(detector, tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(draw_blobs()).save(path := tmp_path / f"a{suffix}", exif=exif)
    np.testing.assert_array_equal(detector(Image.open(path)).image, read_image(path))
    assert detector(path).ori_shape == (160, 120)


@pytest.mark.parametrize(
    "image",
    [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), "u1"), np.zeros((1, 201, 3), "u1"), "absent.jpg", 7],
    ids=["float", "channels_first", "aspect_ratio", "missing_file", "integer"],
)
def test_call_rejects_invalid_image(detector, image):
    with pytest.raises(UserError, match="image"):
        detector(image)


def test_call_rejects_inputs_with_several_images(detector, tmp_path):
    cv2.imwritemulti(str(tmp_path / "pages.tif"), [draw_blobs()] * 2)
    for source in (tmp_path, tmp_path / "pages.tif", "a.mp4", "rtsp://user:secret@127.0.0.1"):
        with pytest.raises(UserError, match=r"detector\.stream") as error:
            detector(source)
        assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "returned", "displayed"),
    [
        ({}, [0, 1, 2], [0]),
        ({"threshold": 0.3}, [0, 1], [0, 1]),
        ({"threshold": 1}, [], []),
        ({"classes": "green"}, [1], []),
        ({"classes": [2, "blue"], "threshold": 0}, [0, 2], [0, 2]),
    ],
)
def test_call_options_select_detections(detector, options, returned, displayed):
    result = detector(draw_blobs(), **options)
    assert get_labels(result) == returned
    assert [row["label"] for row in json.loads(result.to_json())] == displayed
    assert get_labels(detector(draw_blobs())) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 40}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"classes": ["dog"]}, "no class 'dog'.*blue, green"),
        ({"classes": [3]}, "no class 3"),
        ({"classes": []}, "empty"),
    ],
)
def test_call_rejects_invalid_options(detector, options, message):
    with pytest.raises(UserError, match=message):
        detector(draw_blobs(), **options)


def test_to_json_has_names_scores_and_boxes(detector):
    expected = {"name": "blue", "label": 0, "score": pytest.approx(0.9), "box": BLUE_BOX}
    assert json.loads(detector(draw_blobs()).numpy().to_json()) == [expected]


def test_plot_draws_only_boxes_at_threshold_on_copy_of_input(detector):
    pixels = draw_blobs()
    result = detector(pixels)
    pixels[:] = 7
    plotted = result.cpu().plot()
    assert plotted[55, 20].tolist() == [102, 102, 255]
    assert plotted[55, 40].tolist() == [255, 0, 0]
    np.testing.assert_array_equal(plotted[80:], draw_blobs()[80:])


def test_save_writes_plot_and_never_replaces_input(detector, image_path):
    result = detector(image_path)
    for _ in range(2):
        result.save(image_path.with_name("out.png"))
    np.testing.assert_array_equal(read_image(image_path.with_name("out.png")), result.plot())
    with pytest.raises(UserError, match="would overwrite"):
        result.save(image_path)


def test_stream_reads_video_directory_and_iterable(detector, image_path):
    video = write_video(image_path.with_name("a.mp4"), [draw_blobs(10 * i) for i in range(5)])
    results = list(detector.stream(str(video), frame_stride=2))
    assert [(x.frame_index, x.timestamp) for x in results] == [(0, 0), (2, 0.08), (4, 0.16)]
    assert [x.pred_instances.bboxes[0, 0] for x in results] == [20, 40, 60]
    paths = [result.img_path for result in detector.stream(image_path.parent)]
    assert paths == [str(video)] * 5 + [str(image_path)]
    assert len(list(detector.stream(iter([image_path, draw_blobs()])))) == 2
    assert len(list(detector.stream(draw_blobs()))) == 1


def test_stream_yields_batch_that_precedes_unreadable_input(detector, image_path):
    detector.batch_size, results = 8, []
    with pytest.raises(UserError, match="absent"):
        results.extend(detector.stream([image_path, image_path, "absent.jpg"]))
    assert len(results) == 2


def test_supervision_reads_result(detector):
    supervision = pytest.importorskip("supervision")
    detections = supervision.Detections.from_mmdetection(detector(draw_blobs(), threshold=0.2))
    assert detections.xyxy.tolist() == [BLUE_BOX, [10, 90, 40, 110]]
    assert detections.class_id.tolist() == [0, 1]
    assert detections.confidence.tolist() == pytest.approx([0.9, 0.3])
