import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import av
import cv2
import numpy as np
import pytest
from detection_fixtures import create_blob_detector, draw_blobs, read_detections, write_video
from helpers import ROOT, run_python
from pycocotools.coco import COCO

from mmsan import UserError
from mmsan.apis import check, detect_files
from mmsan.cli import main
from mmsan.datasets import streams
from mmsan.datasets.images import read_image
from mmsan.datasets.video import VideoFrame, read_frames

# `mmsan detect` in another process, on the blob detector, with an optional limit on file sizes.
COMMAND = """
import resource, sys
import detection_fixtures, mmsan.apis.loading, mmsan.cli
mmsan.apis.loading.load = lambda *_, **__: detection_fixtures.create_blob_detector(delay=0.02)
if limit := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
sys.exit(mmsan.cli.main(["detect", *sys.argv[2:]]))
"""
EXPORT = ROOT / "tests/format1/rfcn_san.onnx"


@pytest.fixture
def detector():
    return create_blob_detector()


@pytest.fixture
def images(tmp_path):
    """A directory with two different images of one name."""
    for offset, name in ((0, "a"), (10, "b")):
        (tmp_path / "images" / name).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "images" / name / "é 1.PNG"), draw_blobs(offset))
    return tmp_path / "images"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def start_command(*args, file_size_limit=0):
    python_path = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, *map(str, [file_size_limit, EXPORT, *args])],
        env={**os.environ, "PYTHONPATH": python_path, "PYTHONDONTWRITEBYTECODE": "1"},
        stderr=subprocess.PIPE,
        text=True,
    )


def read_journal(directory):
    path = directory / "detections.journal.jsonl"
    return list(map(json.loads, path.read_bytes().split(b"\n")[1:-1])) if path.exists() else []


def wait_for_results(process, directory, count):
    while len(read_journal(directory)) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_detections_json_is_coco_file_of_every_detection(detector, images, out):
    assert detect_files(detector, [images], out) == (2, 2, [], {"blue": 2})
    coco = COCO(str(out / "detections.json"))
    assert [image["file_name"] for image in coco.imgs.values()] == ["a/é 1.PNG", "b/é 1.PNG"]
    assert list(coco.anns) == [1, 2, 3, 4, 5, 6]
    assert [(coco.cats[x["category_id"]]["name"], x["bbox"]) for x in coco.imgToAnns[2]] == [
        ("blue", [30, 40, 40, 30]),
        ("green", [10, 90, 30, 20]),
        ("=red", [100, 90, 30, 20]),
    ]
    np.testing.assert_array_equal(read_image(out / "b/é 1.PNG"), detector(draw_blobs(10)).plot())
    assert sorted(path.name for path in out.iterdir()) == ["a", "b", "detections.json"]


def test_classes_and_save_images_options_limit_outputs(detector, images, out):
    detect_files(detector, images, out, classes=["green"], save_images=False)
    assert [row["category_id"] for row in read_detections(out)["annotations"]] == [2, 2]
    assert [path.name for path in out.iterdir()] == ["detections.json"]


@pytest.mark.parametrize("name", ["cut.png", "phone.HEIC", "bad.mp4"])
def test_unreadable_file_does_not_affect_other_results(detector, images, out, name):
    (images / name).write_bytes((images / "a/é 1.PNG").read_bytes()[:100])
    result = detect_files(detector, [images], out)
    assert result.images == 2
    assert [name in failure for failure in result.failures] == [True]


def test_user_files_are_never_overwritten(detector, images, out):
    write_video(images / "a/clip.mp4", [draw_blobs()])
    before = {path: path.read_bytes() for path in images.rglob("*.*")}
    cases = [(images, images), (images / "a", images / "b"), (images / "a/clip.mp4", images / "a")]
    for source, directory in cases:
        with pytest.raises(UserError, match="would overwrite"):
            detect_files(detector, [source], directory)
    assert before == {path: path.read_bytes() for path in images.rglob("*.*")}
    out.mkdir()
    (out / "detections.json").write_text('{"images": []}')
    with pytest.raises(UserError, match="not written by mmsan"):
        detect_files(detector, [images], out)


def test_rerun_replaces_earlier_outputs_and_does_not_read_them(detector, images):
    write_video(images / "clip.mp4", [draw_blobs()])
    for source in (images, images / "a/é 1.PNG", images):
        result = detect_files(detector, [source], images / "out")
    assert result.images == 3


@pytest.mark.parametrize(
    ("names", "label_format"),
    [(["a.bmp", "a.bmp.jpg"], "coco"), (["a.jpg", "a.png"], "voc"), (["classes.jpg"], "yolo")],
)
def test_colliding_output_names_are_rejected(detector, tmp_path, out, names, label_format):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="would share"):
        detect_files(detector, [tmp_path], out, label_format=label_format)


def test_every_tiff_page_is_detected(detector, tmp_path, out):
    cv2.imwritemulti(str(tmp_path / "a.tif"), [draw_blobs(0), draw_blobs(10)])
    detect_files(detector, [tmp_path / "a.tif"], out, classes="blue")
    content = read_detections(out)
    assert [row["bbox"][0] for row in content["annotations"]] == [20, 30]
    assert [(out / image["file_name"]).exists() for image in content["images"]] == [True, True]


@pytest.mark.parametrize("size", [(160, 120), (161, 121)])
def test_video_gives_h264_mp4_and_timestamped_detections(detector, tmp_path, out, size):
    frames = [draw_blobs(10 * index, size) for index in range(5)]
    path = write_video(tmp_path / "a.mkv", frames, [0, 40, 80, 1000, 3000])
    detect_files(detector, [path], out, frame_stride=2)
    content = read_detections(out)
    positions = [(x["source"], x["frame_index"], x["timestamp"]) for x in content["images"]]
    assert positions == [("a.mkv", 0, 0), ("a.mkv", 2, 0.08), ("a.mkv", 4, 3)]
    assert {row["category_id"] for row in content["annotations"]} == {1, 2}  # Scores from 0.05.
    assert sorted(path.name for path in out.iterdir()) == ["a.mkv.mp4", "detections.json"]
    with av.open(str(out / "a.mkv.mp4")) as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
    annotated = list(read_frames(out / "a.mkv.mp4"))
    assert [frame.timestamp for frame in annotated] == [0, 0.08, 3]
    assert annotated[2].pixels[55, 60].tolist() == pytest.approx([102, 102, 255], abs=40)
    assert annotated[2].pixels[55, 80].tolist() == pytest.approx([255, 0, 0], abs=10)


def test_stream_outputs_omit_url_and_survive_clock_restart(detector, out, monkeypatch):
    frames = [VideoFrame(draw_blobs(), *position) for position in enumerate([0, 0.1, 0, 0.1])]
    monkeypatch.setattr(streams, "read_url", lambda *_: iter(frames))
    detect_files(detector, "rtsp://user:secret@127.0.0.1/secret", out, label_format="csv")
    assert not any(b"secret" in bytes(path) + path.read_bytes() for path in out.iterdir())
    (video,) = out.glob("stream-*.mp4")
    assert [frame.timestamp for frame in read_frames(video)] == [0, 0.1, 0.2, 0.3]


def test_yolo_format_writes_five_columns_at_threshold(detector, images, out):
    detect_files(detector, [images], out, label_format="yolo")
    row = list(map(float, (out / "labels/a/é 1.txt").read_text().split()))
    assert row == pytest.approx([0, 40 / 160, 55 / 120, 40 / 160, 30 / 120])
    assert (out / "labels/classes.txt").read_text().split() == ["blue", "green", "=red"]


@pytest.mark.parametrize("label_format", ["yolo", "voc", "csv"])
def test_pre_labeled_directory_has_no_problems(detector, out, label_format):
    (out / "images").mkdir(parents=True)
    cv2.imwrite(str(out / "images/a.png"), draw_blobs())
    detect_files(detector, out / "images", out, save_images=False, label_format=label_format)
    report = check(out)
    assert (report["format"], report["boxes"], report["problems"]) == (label_format, 1, [])


def test_detections_file_without_detections_is_no_problem(detector, out):
    (out / "images").mkdir(parents=True)
    cv2.imwrite(str(out / "images/a.png"), draw_blobs())
    detect_files(detector, out / "images", out, save_images=False, label_format="voc")
    content = json.loads((out / "detections.json").read_text())
    (out / "detections.json").write_text(json.dumps(content | {"annotations": []}))
    assert check(out)["problems"] == []


def test_voc_format_writes_unannotated_video_frames(detector, tmp_path, out):
    detect_files(
        detector, [write_video(tmp_path / "a.mp4", [draw_blobs()])], out, label_format="voc"
    )
    root = ElementTree.parse(out / "labels/a.mp4.frames/000000.xml").getroot()
    assert [float(corner.text) for corner in root.find("object/bndbox")] == [21, 41, 60, 70]
    pixels = read_image(out / "labels/a.mp4.frames" / root.findtext("filename"))
    assert pixels[30:38, 20:60].max() < 100  # No caption.


def test_csv_format_escapes_spreadsheet_formulas(images, out):
    detect_files(create_blob_detector(threshold=0), [images], out, label_format="csv")
    with (out / "detections.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == ["blue", "green", "'=red"] * 2
    assert (rows[3]["filename"], float(rows[3]["xmin"])) == ("b/é 1.PNG", 30)


@pytest.mark.parametrize(
    ("label_format", "name"),
    [("yolo", "labels/a/é 1.txt"), ("voc", "labels/a/é 1.xml"), ("csv", "detections.csv")],
)
def test_rerun_replaces_labels_unless_edited(detector, images, out, label_format, name):
    for _ in range(2):
        detect_files(detector, [images], out, label_format=label_format)
    (out / name).write_text("corrected")
    with pytest.raises(UserError, match="was edited"):
        detect_files(detector, [images], out, label_format=label_format)
    assert (out / name).read_text() == "corrected"


def test_failed_visualization_raises_and_keeps_detections(detector, images, out):
    out.mkdir()
    (out / "b").touch()
    with pytest.raises(OSError, match="out/b"):
        detect_files(detector, [images], out)
    assert len(read_detections(out)["images"]) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_keeps_results_and_allows_rerun(detector, tmp_path, out, signal_number):
    path = write_video(tmp_path / "a.mp4", [draw_blobs()] * 300)
    with start_command(path, "--out", out) as process:
        wait_for_results(process, out, 40)
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    image_count = len(read_detections(out)["images"])
    if signal_number == signal.SIGTERM:
        assert process.returncode == 143, stderr
        assert 40 <= image_count == len(list(read_frames(out / "a.mp4"))) < 300
    else:
        assert 1 <= image_count <= len(read_journal(out)) >= 40
        assert len(list(read_frames(out / "a.mp4.partial"))) >= 25
    assert detect_files(detector, [path], out).images == 300
    assert sorted(path.name for path in out.iterdir()) == ["a.mp4", "detections.json"]


@pytest.mark.parametrize(("limit", "options"), [(5000, ["--no-images"]), (50_000, [])])
def test_write_error_keeps_finished_results(tmp_path, out, limit, options):
    noise = np.random.default_rng(0).integers(0, 60, (100, 120, 160, 1), np.uint8)
    path = write_video(tmp_path / "a.mp4", list(noise | draw_blobs()))
    with start_command(path, "--out", out, *options, file_size_limit=limit) as process:
        stderr = process.stderr.read()
    assert process.returncode == 2 and "File too large" in stderr, stderr
    assert len(read_detections(out)["images"]) >= 10


@pytest.mark.parametrize(
    "arguments",
    [
        "absent.pth images",
        "discnn-car absent.jpg",
        "discnn-car images --frame-stride 0",
        "discnn-car images --threshold -1",
        "discnn-car images --config absent.py",
        "discnn-car images --out images",
        "discnn-car images 0",
        "discnn-car ftp://user:secret@127.0.0.1/a",
    ],
)
def test_command_rejects_invalid_arguments_before_importing_torch(images, arguments):
    code = (
        "import contextlib, sys, mmsan.cli\n"
        "with contextlib.redirect_stderr(sys.stdout):\n"
        f"    status = mmsan.cli.main({['detect', *arguments.split()]})\n"
        "print(status, 'torch' in sys.modules)"
    )
    output = run_python(code, images.parent)
    assert output.endswith("2 False\n") and "secret" not in output


def test_command_runs_export_without_torch(images):
    pytest.importorskip("openvino")
    code = (
        "import sys, mmsan.cli\n"
        f"status = mmsan.cli.main(['detect', {str(EXPORT)!r}, 'images', '--tile', '100'])\n"
        "print(status, {'torch', 'mmdet', 'mmengine'} & sys.modules.keys())"
    )
    assert run_python(code, images.parent).endswith("0 set()\n")
    assert len(read_detections(images.parent / "work_dirs/detect1")["images"]) == 2


def test_command_passes_options_and_numbers_default_directory(trained, images, monkeypatch):
    monkeypatch.chdir(images.parent)
    Path("work_dirs/detect1").mkdir(parents=True)
    options = "--classes square --threshold 0 --image-size 96 --no-images --format yolo"
    assert main(["detect", str(trained.checkpoint), "images", *options.split()]) == 0
    assert not list(Path("work_dirs").rglob("*.PNG"))
    lines = Path("work_dirs/detect2/labels/a/é 1.txt").read_text().splitlines()
    assert {line.split()[0] for line in lines} == {"1"}
