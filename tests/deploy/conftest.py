import pytest

from mmsan import apis
from mmsan.deploy.compiled_cache import DIRECTORY_VARIABLE
from mmsan.deploy.libraries import import_optional, is_installed
from mmsan.deploy.runtime import RUNTIMES


def import_or_skip(package):
    """``pytest.importorskip`` would import a runtime with its telemetry on."""
    if not is_installed(package):
        pytest.skip(f"{package} is not installed")
    return import_optional(package)


@pytest.fixture(scope="module", autouse=True)
def disable_compiled_cache():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(DIRECTORY_VARIABLE, "")
        yield


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def onnx():
    return import_or_skip("onnx")


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    import_or_skip(request.param)
    return request.param


@pytest.fixture
def openvino():
    return import_or_skip("openvino")


@pytest.fixture
def onnxruntime():
    return import_or_skip("onnxruntime")


@pytest.fixture(scope="session")
def exported_path(onnx, trained, tmp_path_factory):
    """The trained R-FCN-SAN's export. An export takes seconds, so tests share it."""
    return apis.export(trained.checkpoint, tmp_path_factory.mktemp("export") / "model.onnx")
