import json
import os
import shutil
import sys

import numpy as np
import pytest
from helpers import ROOT, generate_noise, run_python

from mmsan import UserError
from mmsan.deploy import compiled_cache, libraries
from mmsan.deploy.runtime import ExportedModel, get_thread_count

STORED_EXPORT = ROOT / "tests/format1/rfcn_san.onnx"


@pytest.fixture
def cache_all_models(cache_directory, monkeypatch):
    monkeypatch.setattr(compiled_cache, "MIN_MODEL_BYTES", 0)


def write_model(onnx, path, score=0.5, **metadata):
    """Written from the manual, not by the exporter, so it cannot change along with that."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 16]>
        stored (uint8[height, width, 3] image)
            => (float[1, 4] boxes, float[1] scores, int64[1] labels) {{
            boxes = Constant <value = float[1, 4] {{1, 2, 3, 4}}> ()
            scores = Constant <value = float[1] {{{score}}}> ()
            labels = Constant <value = int64[1] {{1}}> ()
        }}""")
    metadata = {"mmsan_format": 1, "classes": ["cat", "dog"], **metadata}
    entries = {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, {**entries, "note": "plain text"})
    onnx.save(model, path)
    return path


def test_exported_model_reads_format_1(onnx, runtime, tmp_path):
    model = ExportedModel(write_model(onnx, tmp_path / "model.onnx", tile=640), runtime)
    assert [array.tolist() for array in model.run(generate_noise(9, 9))] == [
        [[1, 2, 3, 4]],
        [0.5],
        [1],
    ]
    assert model.classes == ["cat", "dog"]
    assert (model.metadata["tile"], model.metadata["note"]) == (640, "plain text")


def test_exported_model_imports_no_framework_and_no_telemetry(runtime, tmp_path):
    code = f"""
import os, pathlib, sys, numpy
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.path.insert(0, {str(ROOT)!r})
from mmsan.deploy.runtime import ExportedModel
model = ExportedModel(pathlib.Path({str(STORED_EXPORT)!r}), {runtime!r})
model.run(numpy.zeros((50, 50, 3), "uint8"))
unexpected = {{"torch", "mmdet", "mmsan.compat", "openvino_telemetry"}}
print(unexpected & sys.modules.keys(), os.environ["ORT_DISABLE_TELEMETRY"])"""
    assert run_python(code, tmp_path) == "set() 1\n"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"mmsan_format": None}, "not written by"),
        ({"classes": "cat"}, "not written by"),
        ({"mmsan_format": 9, "classes": None}, "format 9. Upgrade"),
    ],
)
def test_foreign_or_later_file_is_rejected(onnx, runtime, tmp_path, metadata, message):
    with pytest.raises(UserError, match=message):
        ExportedModel(write_model(onnx, tmp_path / "model.onnx", **metadata), runtime)


@pytest.mark.parametrize("size", [0, 5000])
def test_truncated_file_is_rejected(runtime, tmp_path, size):
    (tmp_path / "model.onnx").write_bytes(STORED_EXPORT.read_bytes()[:size])
    with pytest.raises(UserError, match="corrupt"):
        ExportedModel(tmp_path / "model.onnx", runtime)


def test_missing_runtime_error_has_install_command(monkeypatch):
    monkeypatch.setattr(libraries, "is_installed", lambda _: False)
    with pytest.raises(UserError, match=r"^openvino is not installed\. Run: pip install openvino"):
        ExportedModel(STORED_EXPORT, "openvino")


@pytest.mark.parametrize(
    ("setting", "expected"), [("", 4), ("2", 2), ("3,1", 3), ("64", 4), ("0", 4), ("many", 4)]
)
def test_thread_count_follows_affinity_and_omp_num_threads(monkeypatch, setting, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert get_thread_count() == expected


@pytest.mark.usefixtures("cache_all_models")
class TestCompiledCache:
    def test_second_load_does_not_compile(self, openvino, monkeypatch):
        first = ExportedModel(STORED_EXPORT, "openvino")
        monkeypatch.setattr(openvino.Core, "compile_model", None)
        second = ExportedModel(STORED_EXPORT, "openvino")
        assert second.metadata == first.metadata
        np.testing.assert_equal(
            second.run(generate_noise(90, 120)), first.run(generate_noise(90, 120))
        )

    def test_changed_file_is_recompiled_and_old_entries_are_evicted(
        self, onnx, openvino, tmp_path, cache_directory
    ):
        for score in np.arange(1, 7) / 8:
            model = ExportedModel(write_model(onnx, tmp_path / "model.onnx", score), "openvino")
            assert model.run(generate_noise(9, 9))[1] == score
        assert len(list(cache_directory.iterdir())) == 4

    def test_corrupt_entry_is_replaced(self, openvino, cache_directory):
        ExportedModel(STORED_EXPORT, "openvino")
        (entry,) = cache_directory.iterdir()
        entry.write_bytes(entry.read_bytes()[:-100] + b"\xff" * 100)
        assert compiled_cache.read_entry(entry) is None
        ExportedModel(STORED_EXPORT, "openvino")
        assert compiled_cache.read_entry(entry) is not None

    @pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
    def test_directory_must_be_private(self, cache_directory):
        assert compiled_cache.get_entry_path(b"model", None).parent == cache_directory
        cache_directory.chmod(0o755)
        assert compiled_cache.get_entry_path(b"model", None) is None

    @pytest.mark.parametrize("setting", ["", "model.onnx/cache"])
    def test_disabled_or_unusable_cache_writes_nothing(
        self, openvino, tmp_path, monkeypatch, setting
    ):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv(compiled_cache.DIRECTORY_VARIABLE, setting)
        shutil.copy(STORED_EXPORT, "model.onnx")
        assert ExportedModel(tmp_path / "model.onnx", "openvino").classes
        assert os.listdir() == ["model.onnx"]


def test_signal_handler_runs_after_several_models_are_released(tmp_path):
    pytest.importorskip("openvino")
    code = f"""
import gc, pathlib, signal
from mmsan.deploy.runtime import ExportedModel
path = pathlib.Path({str(STORED_EXPORT)!r})
first, second = (ExportedModel(path, "openvino") for _ in range(2))
del first
gc.collect()
del second
gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""
    assert run_python(code, tmp_path) == "handled\n"
