import hashlib
import http.server
import io
import random
import shutil
import tarfile
import threading

import pytest
from helpers import format_voc_object, write_coco, write_voc

from mmsan import UserError, apis
from mmsan.cli import main
from mmsan.config.data import require_data
from mmsan.datasets.downloads import STANDARD_DATASETS


class FileHandler(http.server.BaseHTTPRequestHandler):
    """Sends at most the next of ``server.byte_limits``, and then closes or stalls."""

    def do_GET(self):
        server, path = self.server, self.server.directory / self.path[1:]
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.has_ranges else 0
        server.offsets.append(offset)
        if not path.is_file() or offset >= path.stat().st_size:
            return self.send_error(416 if path.is_file() else 404)
        body = path.read_bytes()[offset:]
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        byte_limit = server.byte_limits.pop(0) if server.byte_limits else None
        self.wfile.write(body[:byte_limit])
        if byte_limit is not None and server.stalls:
            server.stopped.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves ``tmp_path`` on the loopback interface. The test runs in ``tmp_path/home``."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), FileHandler)
    server.directory, server.stopped = tmp_path, threading.Event()
    server.offsets, server.byte_limits, server.has_ranges, server.stalls = [], [], True, False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.stopped.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def serve_archive(server, tmp_path, monkeypatch):
    """Replaces a standard dataset's archives with a file in ``tmp_path``."""

    def serve_archive(name, file_name, md5=None):
        md5 = md5 or hashlib.md5((tmp_path / file_name).read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{file_name}"
        archive = STANDARD_DATASETS[name][0]._replace(url=url, md5=md5)
        monkeypatch.setitem(STANDARD_DATASETS, name, [archive])

    return serve_archive


@pytest.fixture
def payload(serve_archive, tmp_path):
    """The content of ``data.bin`` in the archive that is served as stl10."""
    content = random.Random(0).randbytes(50_000)
    (tmp_path / "data.bin").write_bytes(content)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "data.bin", "data.bin")
    serve_archive("stl10", "a.tar")
    return content


@pytest.mark.parametrize(("has_ranges", "offsets"), [(True, [0, 1000, 3000]), (False, [0, 0, 0])])
def test_download_retries_dropped_connection(server, payload, tmp_path, has_ranges, offsets):
    server.byte_limits, server.has_ranges = [1000, 2000], has_ranges
    apis.download("stl10")
    assert server.offsets == offsets
    assert (tmp_path / "home/data/data.bin").read_bytes() == payload


def test_download_times_out_and_later_resumes(server, payload, tmp_path, capsys):
    server.byte_limits, server.stalls = [1000, 0], True
    assert main(["download", "stl10", "--timeout", "1"]) == 2
    assert "timed out" in capsys.readouterr().err
    assert main(["download", "stl10"]) == 0
    assert server.offsets == [0, 1000, 1000]
    assert (tmp_path / "home/data/data.bin").read_bytes() == payload


@pytest.mark.parametrize(("name", "size"), [("a.tar", 700), ("a.tar.partial", None)])
def test_download_completes_existing_file(server, payload, tmp_path, name, size):
    content = (tmp_path / "a.tar").read_bytes()[:size]
    (archives := tmp_path / "home/data/archives").mkdir(parents=True)
    (archives / name).write_bytes(content)
    apis.download("stl10")
    assert server.offsets == [len(content)]
    assert [path.name for path in archives.iterdir()] == ["a.tar"]
    assert (tmp_path / "home/data/data.bin").read_bytes() == payload


def test_download_voc_matches_configs_and_keeps_edited_files(tmp_path, serve_archive):
    objects = {"a": format_voc_object("car", (1, 1, 9, 9))}
    write_voc(tmp_path / "source/VOCdevkit/VOC2007", objects, splits=("trainval", "test"))
    shutil.make_archive(tmp_path / "voc", "tar", tmp_path / "source")
    serve_archive("voc", "voc.tar")
    assert main(["download", "voc"]) == 0
    require_data(apis.load_config("san/rfcn_r50_voc07_small"), ["train", "test"])
    voc_root = tmp_path / "home/data/VOCdevkit/VOC2007"
    (voc_root / "Annotations/a.xml").write_text("edited")
    (voc_root / "JPEGImages/a.jpg").unlink()
    (tmp_path / "voc.tar").unlink()  # So a second download would fail.
    apis.download("voc")
    assert (voc_root / "Annotations/a.xml").read_text() == "edited"
    assert (voc_root / "JPEGImages/a.jpg").is_file()


def test_download_coco_matches_configs(tmp_path, serve_archive):
    source = tmp_path / "source"
    objects = {"a.jpg": [("car", [1, 1, 9, 9])]}
    write_coco(source / "annotations/instances_val2017.json", objects, source / "val2017")
    shutil.make_archive(tmp_path / "coco", "zip", source)
    serve_archive("coco", "coco.zip")
    apis.download("coco")
    require_data(apis.load_config("san/rfcn_r101_coco"), ["test"])
    assert apis.check("data/coco")["boxes"] == 1


@pytest.mark.parametrize(("file_name", "message"), [("a.tar", "MD5"), ("absent.tar", "404")])
def test_failed_download_leaves_no_file(tmp_path, serve_archive, file_name, message):
    (tmp_path / "a.tar").write_text("corrupt")
    serve_archive("stl10", file_name, md5="0" * 32)
    with pytest.raises(UserError, match=message):
        apis.download("stl10")
    assert [path for path in (tmp_path / "home").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("is_link", [False, True])
def test_extraction_stays_inside_output_directory(tmp_path, serve_archive, is_link):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        if is_link:
            member = tarfile.TarInfo("up")
            member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
            tar.addfile(member)
        tar.addfile(tarfile.TarInfo("up/planted" if is_link else "../../planted"), io.BytesIO())
    serve_archive("voc", "a.tar")
    with pytest.raises(UserError, match="Could not extract"):
        apis.download("voc")
    assert list(tmp_path.rglob("planted")) == []
