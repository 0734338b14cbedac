import socket
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from detection_fixtures import draw_blobs, write_video

from mmsan.datasets import streams
from mmsan.datasets.video import read_frames
from mmsan.utils.errors import UserError

FRAMES = [draw_blobs(2 * index) for index in range(40)]


def find_offset(frame):
    return int((frame.pixels[55, :, 0] > 127).argmax()) - 20


@contextmanager
def serve_once(send):
    """Yield the loopback port on which ``send(connection)`` answers one client."""

    def accept_client():
        with suppress(OSError), server.accept()[0] as connection:
            send(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        (thread := threading.Thread(target=accept_client)).start()
        yield server.getsockname()[1]
        thread.join()


def test_read_frames_applies_stride_and_keeps_source_indices(tmp_path):
    frames = list(read_frames(write_video(tmp_path / "a:%d.mp4", FRAMES), stride=15))
    assert [(frame.number, frame.timestamp) for frame in frames] == [(0, 0), (15, 0.6), (30, 1.2)]
    assert list(map(find_offset, frames)) == [0, 30, 60]


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_read_frames_accepts_variable_frame_rate(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", FRAMES[:5], [0, 40, 80, 3000, 9000])
    assert [frame.timestamp for frame in read_frames(path)] == [0, 0.04, 0.08, 3, 9]


def test_read_frames_accepts_video_trimmed_by_edit_list(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, [40 * index - 800 for index in range(40)])
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 40
    assert list(map(find_offset, read_frames(path))) == list(range(40, 80, 2))


def test_read_frames_accepts_longer_audio(tmp_path):
    source = write_video(tmp_path / "video.mkv", FRAMES[:5])
    with av.open(str(source)) as video, av.open(str(tmp_path / "a.mkv"), "w") as output:
        video_stream = output.add_stream_from_template(video.streams.video[0])
        audio_stream = output.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 80_000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts, silence.time_base = 8000, 0, Fraction(1, 8000)
        output.mux(audio_stream.encode(silence))
        for packet in video.demux():
            if packet.size:
                packet.stream = video_stream
                output.mux(packet)
    assert len(list(read_frames(tmp_path / "a.mkv"))) == 5


@pytest.mark.parametrize("extra_bytes", [0, 14], ids=["between_packets", "within_packet"])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_read_frames_reports_truncation_after_readable_frames(tmp_path, suffix, extra_bytes):
    options = {"movflags": "faststart"} if suffix == ".mp4" else {}
    path = write_video(tmp_path / f"cut{suffix}", FRAMES, codec="mpeg4", options=options)
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux() if packet.size][38]
    path.write_bytes(path.read_bytes()[: position + extra_bytes])
    frames = []
    with pytest.raises(UserError, match=f"cut{suffix} is corrupt or truncated"):
        frames.extend(read_frames(path))
    assert len(frames) in (38, 39)


def test_read_frames_reports_corruption_in_middle(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    with av.open(str(path)) as container:
        packet = list(container.demux())[20]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    with pytest.raises(UserError, match="corrupt"):
        list(read_frames(path))


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_read_frames_applies_rotation_as_opencv_does(tmp_path, rotation):
    path = write_video(tmp_path / "a.mp4", FRAMES[:2], rotation=rotation)
    expected = cv2.VideoCapture(str(path)).read()[1]
    assert expected.shape[:2] == ((120, 160) if rotation == 180 else (160, 120))
    assert np.abs(next(read_frames(path)).pixels.astype(int) - expected).mean() < 2


def test_read_frames_refuses_playlist_named_as_video(tmp_path):
    write_video(tmp_path / "private.mp4", FRAMES[:2])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(UserError, match=r"list\.mp4 cannot be read"):
        list(read_frames(tmp_path / "list.mp4"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://user:secret@camera:554/live?token=secret", "rtsp://camera:554"),
        ("rtmp://host/app/secret", "rtmp://host"),
        ("rtsp://user:sec@ret@camera/live", "rtsp://camera"),
        ("rtsp://secret:secret/x@camera/live", "rtsp://..."),
        ("http://host/?token=x@secret", "http://..."),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert streams.redact_url(url) == expected


def test_read_url_drops_frames_for_slow_consumer():
    frame_count = 60

    def send_mjpeg(connection):
        connection.recv(4096)
        connection.sendall(
            b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=b\r\n\r\n"
        )
        for index in range(frame_count):
            jpeg = cv2.imencode(".jpg", draw_blobs(index))[1].tobytes()
            header = b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            connection.sendall(header + jpeg + b"\r\n")
            time.sleep(0.01)

    frames, start_time = [], time.monotonic()
    with serve_once(send_mjpeg) as port, pytest.raises(UserError):  # The server disconnects.
        for frame in streams.read_url(f"http://127.0.0.1:{port}/video"):
            frames.append(frame)
            time.sleep(0.15)
    assert 2 <= len(frames) < frame_count / 2
    assert frames[-1].number == frame_count - 1
    assert list(map(find_offset, frames)) == [frame.number for frame in frames]
    assert 0.3 < frames[-1].timestamp <= time.monotonic() - start_time


def test_read_url_keeps_every_frame_of_recording(tmp_path):
    content = write_video(tmp_path / "a.mkv", FRAMES).read_bytes()
    numbers = []
    with serve_once(lambda connection: connection.sendall(content)) as port:
        for frame in streams.read_url(f"tcp://127.0.0.1:{port}"):
            numbers.append(frame.number)
            time.sleep(0.005)
    assert numbers == list(range(40))


def test_read_url_times_out_without_leaking_password(monkeypatch):
    def ignore_request(connection):
        while connection.recv(4096):
            pass

    monkeypatch.setattr(streams, "TIMEOUT_SECONDS", 0.3)
    with serve_once(ignore_request) as port, pytest.raises(UserError, match="no data") as error:
        list(streams.read_url(f"http://user:secret@127.0.0.1:{port}/secret"))
    assert "secret" not in str(error.value)


def test_read_camera_yields_newest_frame_and_releases_device(monkeypatch):
    class Camera:
        is_released = False

        def isOpened(self):
            return True

        def read(self):
            time.sleep(0.002)
            return True, FRAMES[0]

        def release(self):
            self.is_released = True

    camera = Camera()
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: camera)
    frames = streams.read_camera(0)
    first_number = next(frames).number
    time.sleep(0.3)
    assert next(frames).number > first_number + 2
    frames.close()
    assert camera.is_released
