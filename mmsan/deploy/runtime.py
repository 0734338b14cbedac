"""Running an ONNX graph on OpenVINO or ONNX Runtime. Nothing here imports PyTorch."""

import functools
import json
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsan.deploy import compiled_cache
from mmsan.deploy.libraries import import_optional, is_installed
from mmsan.deploy.onnx_file import FORMAT_KEY, FORMAT_VERSION
from mmsan.utils.errors import UserError

RUNTIMES = ("openvino", "onnxruntime")
_DEVICE_PROPERTIES = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")


class Session(NamedTuple):
    """A compiled graph of one input, and the file's unparsed metadata."""

    run: Callable[[np.ndarray], list[np.ndarray]]
    entries: Mapping[str, str]


class ExportedModel:
    """A file that ``mmsan export`` wrote, compiled for the CPU.

    Args:
        path: The ONNX file.
        runtime: One of ``RUNTIMES``. By default, the first that is installed.

    Attributes:
        metadata: The file's metadata, with JSON values parsed.
        classes: The class names, in label order.

    Raises:
        UserError: The runtime is not installed, or the file is missing, corrupt, from another
            program or of a later format.
    """

    def __init__(self, path: Path, runtime: str | None = None) -> None:
        self.runtime = runtime or get_default_runtime()
        if not path.is_file():
            raise UserError(f"There is no exported model {path}.")
        try:
            self._session = create_session(path.read_bytes(), self.runtime, use_cache=True)
        except (UserError, OSError):
            raise
        except Exception as error:  # The libraries share no exception type.
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(f"{path} is corrupt, or is not an ONNX file: {cause}") from None
        self.metadata = {key: _parse_entry(text) for key, text in self._session.entries.items()}
        match self.metadata.get(FORMAT_KEY), self.metadata.get("classes"):
            case int(version), _ if version > FORMAT_VERSION:
                raise UserError(f"{path} has export format {version}. Upgrade mmsan.")
            case int(), list(classes):
                self.classes = [str(name) for name in classes]
            case _:
                raise UserError(f"{path} was not written by `mmsan export`.")

    def run(self, array: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs for its one input. Later calls do not overwrite them."""
        return self._session.run(np.ascontiguousarray(array))


def get_default_runtime() -> str:
    """Return the first of ``RUNTIMES`` that is installed, or the first if none is."""
    return next(filter(is_installed, RUNTIMES), RUNTIMES[0])


def get_thread_count() -> int:
    """Return the number of CPUs that this process may use, limited by ``OMP_NUM_THREADS``."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpu_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(limit) or cpu_count, cpu_count) if limit.isdecimal() else cpu_count


def create_session(content: bytes, runtime: str, use_cache: bool = False) -> Session:
    """Compile a serialized ONNX model.

    Args:
        content: The model. It is passed as bytes, so that it has no directory of external data.
        runtime: One of ``RUNTIMES``.
        use_cache: Keep OpenVINO's compiled model on disk, and reuse it.

    Raises:
        UserError: The runtime is not installed.
    """
    library = import_optional(runtime)
    if runtime == "openvino":
        return _create_openvino_session(library, content, use_cache)
    return _create_onnxruntime_session(library, content)


def _parse_entry(text: str) -> Any:
    """mmsan's entries are JSON. Other tools may have added plain text."""
    try:
        return json.loads(text)
    except ValueError:
        return text


@functools.cache
def _get_openvino_core(openvino: Any) -> Any:
    """One for the process: after several are destroyed, the next handled signal can segfault."""
    return openvino.Core()


def _create_openvino_session(openvino: Any, content: bytes, use_cache: bool) -> Session:
    core = _get_openvino_core(openvino)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # Newer CPUs would otherwise round to bfloat16.
        "INFERENCE_NUM_THREADS": get_thread_count(),
        "ENABLE_CPU_PINNING": False,  # Concurrent processes would all pin to the first CPUs.
    }
    cache_path = None
    if use_cache:
        device = [core.get_property("CPU", key) for key in _DEVICE_PROPERTIES]
        cache_path = compiled_cache.get_entry_path(
            content, [openvino.__version__, device, settings]
        )
    if cache_path and (cached := compiled_cache.read_entry(cache_path)):
        entries, blob = cached
        compiled = core.import_model(blob, "CPU", settings)
    else:
        model = core.read_model(content)
        entries = model.get_rt_info(["framework"]).value if model.has_rt_info(["framework"]) else {}
        compiled = core.compile_model(model, "CPU", settings)
        if cache_path:
            compiled_cache.write_entry(cache_path, entries, compiled.export_model().getvalue())
    lock = threading.Lock()  # All calls share one inference request.

    def run(array: np.ndarray) -> list[np.ndarray]:
        with lock:
            return list(compiled(array, share_inputs=False).to_tuple())

    return Session(run, entries)


def _create_onnxruntime_session(onnxruntime: Any, content: bytes) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_thread_count(), 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    entries = session.get_modelmeta().custom_metadata_map
    return Session(lambda array: session.run(None, {name: array}), entries)
